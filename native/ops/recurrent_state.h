// Runs Convolution and DeltaRule steps over a pool of state slots.
#pragma once

#include "ops/batch.h"
#include "ops/program.h"

namespace ropeway {

// A slot holds one request's state in every recurrent layer, after a line that says how many
// tokens went into it. So a copy of its bytes is a whole snapshot.
class RecurrentState {
 public:
  // Zero for a program with no recurrent layer.
  static size_t slot_bytes(const Program& program);

  RecurrentState(Cpu& cpu, const Program& program, std::span<uint8_t> memory);

  // Each segment must have a slot of its own, and start at 0 or where that slot stopped.
  void check(std::span<const Segment> segments) const;
  // Between these two calls the slots are unusable, as they stay if the batch fails.
  void begin(std::span<const Segment> segments);
  void finish(std::span<const Segment> segments);

  void convolve(int step_index, std::span<const TokenRow> tokens, Rows input, Rows output);
  void apply_delta_rule(int step_index, std::span<const TokenRow> tokens, Rows heads, Rows controls,
                        Rows output);

 private:
  float* slot(const Segment& segment) const;
  int32_t& token_count(const Segment& segment) const;

  Cpu& cpu_;
  const Program& program_;
  std::vector<size_t> step_offsets_floats_;  // Within a slot. The last is the slot's size.
  float* slots_;
  size_t slot_count_;
};

}  // namespace ropeway
