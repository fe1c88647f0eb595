// Runs a program over a batch, from token ids to sampled tokens or pooled vectors.
#pragma once

#include <functional>

#include "ops/experts.h"
#include "ops/linear.h"
#include "ops/paged_attention.h"
#include "ops/recurrent_state.h"
#include "ops/sampler.h"

namespace ropeway {

// Some steps of a program, on some of the rows of one segment.
struct Piece {
  int first_step;  // An Attention step may only be first, and every row must have come up to it.
  int end_step;
  int first_row;
  int end_row;
  // By buffer: the whole segment's rows for one that outlasts a piece, and empty for any other.
  std::vector<std::span<float>> lasting_buffers;
};

class Runner {
 public:
  // Is shown the input of a Linear or Experts step, as its matrices will see it, before it runs.
  using Observer = std::function<void(int step_index, const std::vector<float>& rows, int width)>;

  Runner(Cpu& cpu, const Program& program, Format kv_format, std::span<uint8_t> kv_memory,
         std::span<uint8_t> state_memory = {});

  // One outcome per target. An observed batch runs as one pass, however long it is.
  std::vector<Outcome> run(std::span<const Segment> segments, const Observer& observer = {});

  // For a program that pools: a vector for each segment that has targets, one after another.
  std::vector<float> run_pooled(std::span<const Segment> segments, const Observer& observer = {});

  // All that it leaves is in the piece's lasting buffers and the KV memory.
  void run_piece(const Segment& segment, const Piece& piece);

 private:
  void check_inserts(const Segment& segment) const;
  void check(const Segment& segment) const;
  void run_passes(std::span<const Segment> segments, const Observer& observer,
                  const std::function<void()>& finish_pass);
  void run_pass(const Observer& observer);
  void run_step(int index, const Embed& step);
  void run_step(int, const Given&) {}
  void run_step(int index, const Angles& step);
  void run_step(int index, const Linear& step);
  void run_step(int index, const Attention& step);
  void run_step(int index, const Normalize& step);
  void run_step(int index, const Multiply& step);
  void run_step(int index, const Scale& step);
  void run_step(int index, const Experts& step);
  void run_step(int index, const Convolution& step);
  void run_step(int index, const DeltaRule& step);
  void run_step(int index, const StateSpace& step);
  void run_step(int index, const Pool& step);
  void observe(int index, const Observer& observer);
  void keep_target_rows();
  void decide_targets(Outcome* outcomes);
  Rows buffer(int index) const;
  const Matrix* matrix_after(int index) const;

  Cpu& cpu_;
  const Program& program_;
  LinearRunner linear_;
  PagedAttention attention_;
  RecurrentState recurrent_;
  ExpertRunner experts_;
  // Past the last step that keeps anything for later tokens, only those with a target matter.
  int last_keeping_index_ = -1;
  bool keeps_first_target_only_ = false;
  std::vector<Scratch<float>> buffers_;
  std::vector<float*> buffer_rows_;  // Where each buffer has the first row of the pass.
  Scratch<float> thread_rows_;
  Scratch<float> logits_;
  std::vector<Sampler> samplers_;  // by thread
  std::vector<TokenRow> tokens_;   // The rows of the pass under way.
};

}  // namespace ropeway
