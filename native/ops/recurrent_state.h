// Runs Convolution, DeltaRule and StateSpace steps over a pool of state slots.
#pragma once

#include "ops/batch.h"
#include "ops/program.h"

namespace ropeway {

// A slot holds one request's state in every recurrent layer, after a line that says how many
// tokens went into it. So a copy of its bytes is a whole snapshot.
//
// State cannot be rewound, so guessed tokens never go into it. They run on a copy of one small part
// at a time, which stays in the cache, and the slot keeps only their inputs to each layer. The next
// segment starts after those that were right, and first puts them through the layer again.
class RecurrentState {
 public:
  static constexpr int kMaxGuesses = 8;

  // Zero for a program with no recurrent layer.
  static size_t slot_bytes(const Program& program);

  RecurrentState(Cpu& cpu, const Program& program, std::span<uint8_t> memory);

  // Each segment must have a slot of its own, and start at 0, where that slot stopped, or after
  // any of its guesses.
  void check(std::span<const Segment> segments) const;
  // Between these two calls the slots are unusable, as they stay if the batch fails.
  void begin(std::span<const Segment> segments);
  void finish(std::span<const Segment> segments);

  // `tokens` must hold all of a segment's guesses or none, and the token before them.
  void convolve(int step_index, std::span<const TokenRow> tokens, Rows input, Rows output);
  void apply_delta_rule(int step_index, std::span<const TokenRow> tokens, Rows heads, Rows controls,
                        Rows output);
  void scan_state_space(int step_index, std::span<const TokenRow> tokens, Rows input, Rows steps,
                        Rows output);

 private:
  struct Header {
    int32_t token_count;
    int32_t guess_count;
    int32_t right_guess_count;  // While a batch runs.
  };

  // A step's share of a slot: its state, in parts that never meet, and then its guesses' inputs.
  struct Layout {
    size_t offset_floats = 0;
    size_t state_floats = 0;
    size_t part_floats = 0;  // The last may be smaller.
    int part_count = 0;
    int input_width = 0;
    int controls_width = 0;

    size_t guess_floats() const { return round_up(input_width + controls_width, kChunkWords); }
    size_t end_floats() const {
      return offset_floats + state_floats + kMaxGuesses * guess_floats();
    }
  };

  // Consecutive tokens of one request.
  struct Stretch {
    Rows input;
    Rows controls;
    Rows output;

    Stretch slice(int first, int count) const;
  };

  static std::vector<Layout> lay_out(const Program& program);
  // Calls `advance(part, stretch, state)` until every part has met every token.
  template <class Advance>
  void run(int step_index, std::span<const TokenRow> tokens, Stretch all, const Advance& advance);
  Stretch kept_guesses(const Segment& segment, const Layout& layout, float* output) const;
  void keep_guesses(const Segment& segment, const Layout& layout, Stretch guesses);
  float* slot(const Segment& segment) const;
  Header& header(const Segment& segment) const;

  Cpu& cpu_;
  const Program& program_;
  std::vector<Layout> layouts_;  // by step
  size_t slot_floats_;
  float* slots_;
  size_t slot_count_;
  Scratch<float> thread_scratch_;
};

}  // namespace ropeway
