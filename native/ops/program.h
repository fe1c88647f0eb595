// A forward pass as a list of steps over numbered buffers, each with a row per token.
#pragma once

#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "weights/low_rank.h"
#include "weights/matrix.h"

namespace ropeway {

// Looks up each token's id, its position or its type in a table.
struct Embed {
  std::shared_ptr<Matrix> table;
  int output;
  bool by_position;
  bool accumulate;
  float scale = 1;
  bool by_type = false;
};

// Rows that the caller writes into a buffer. A program that has these runs only in pieces.
struct Given {
  int output;
};

// The cosines, and then the sines, of each token's position times the frequencies.
struct Angles {
  std::vector<float> frequencies;
  float scale;
  int output;
  std::optional<std::vector<float>> long_frequencies = {};  // For segments that are long.
  std::vector<int> axes = {};  // Empty, or the rotary axis that each frequency follows.
};

struct Norm {
  std::vector<float> gains;
  std::vector<float> biases;  // May be empty.
  float epsilon;
  bool subtract_mean;
};

struct Linear {
  std::shared_ptr<Matrix> matrix;
  int input;
  int output;  // Unused in the step that gives the logits.
  std::optional<Norm> norm;
  Activation activation;
  bool accumulate;
  std::vector<std::shared_ptr<const LowRank>> low_ranks = {};  // By adapter. Any may be null.
};

// Queries are multiplied by `1 + rate * ln(1 + position / period_tokens)`, the quotient rounded
// down.
struct QueryGrowth {
  float rate;
  int period_tokens;
};

// Its input holds the query, key and value heads, in that order. With a source, the queries alone.
struct Attention {
  int input;
  int output;
  std::optional<int> angles;
  int head_count;
  int kv_head_count;
  int head_dim;
  float scale;
  int cache_group = 0;
  std::optional<Norm> query_norm = {};
  std::optional<Norm> key_norm = {};
  bool is_causal = true;
  // Empty, or [head][key's position less the query's], from `-reach` to `reach`. A Program pads it.
  std::vector<float> distance_biases = {};
  int reach = 0;
  std::optional<Norm> value_norm = {};
  std::vector<float> sinks = {};  // Empty, or by head: the score of a key whose value is zero.
  std::optional<QueryGrowth> query_growth = {};
  std::optional<int> source = {};  // An earlier step, whose keys and values it reads.
};

// RMSNorm of each run of `norm.gains.size()` values in a row, or LayerNorm of the whole row.
struct Normalize {
  int input;
  int output;
  Norm norm;
  bool accumulate;
};

// Multiplies `output` in place by as many columns of `input`, or by its only one.
struct Multiply {
  int input;
  int output;
  int first_column = 0;
};

// Multiplies `output` by one number, in place.
struct Scale {
  int output;
  float factor;
};

// A mixture of experts, which ropeway/compute/program.py writes out. A row is encoded once, so all
// the expansions must be packed with the same input means and scales.
struct Experts {
  int input;
  int scores;
  int output;
  std::vector<Linear> expansions;  // Their own buffer numbers are unused.
  std::vector<Linear> contractions;
  int active_count;
  bool renormalize;  // Whether the chosen shares are scaled to add up to 1.
  bool softmax = true;
  std::vector<float> selection_biases = {};  // These two are empty, or have one for each expert.
  std::vector<float> scales = {};
  std::optional<ClampedGate> clamped_gate = {};
  bool accumulate = true;
};

// Each channel's causal convolution over tokens.
struct Convolution {
  // A part's taps and state stay in the first-level cache, and each row is read 2 KiB at a time.
  static constexpr int kPartChannels = 512;

  int input;
  int output;
  int tap_count;
  // [tap][channel], oldest first. A Program pads these two, and gathers each part's taps.
  std::vector<float> taps;
  std::vector<float> biases;
  Activation activation;
};

// The gated delta rule, which ropeway/compute/program.py writes out.
struct DeltaRule {
  int input;
  int controls;
  int output;
  int key_head_count;
  int key_dim;
  int value_dim;
  std::vector<float> decay_rates;  // One for each value head,
  std::vector<float> step_biases;  // as here.
};

// Mamba-2's selective state space, which ropeway/compute/program.py writes out.
struct StateSpace {
  int input;
  int steps;
  int output;
  int state_dim;
  std::vector<float> decay_rates;  // These three have one for each head.
  std::vector<float> step_biases;
  std::vector<float> skip_gains;
};

enum class Pooling { kFirst, kMean, kMax };

// Reduces the rows of each segment's targets to one row. Later steps run on those alone.
struct Pool {
  int input;
  int output;
  Pooling mode;
};

using Step = std::variant<Embed, Angles, Linear, Attention, Normalize, Multiply, Experts, Scale,
                          Convolution, DeltaRule, StateSpace, Pool, Given>;

inline bool is_recurrent(const Step& step) {
  return std::holds_alternative<Convolution>(step) || std::holds_alternative<DeltaRule>(step) ||
         std::holds_alternative<StateSpace>(step);
}

// Checked on construction, so that running it stays within its buffers. It ends in logits or, if it
// pools, in a vector for each segment. One that is given its rows ends in rows.
struct Program {
  Program(const Kernels& kernels, std::vector<int> buffer_widths, std::vector<Step> steps,
          std::vector<std::optional<int>> cache_windows = {std::nullopt});

  const Linear& head() const { return std::get<Linear>(steps.back()); }  // If it gives logits.
  bool gives_logits() const { return !pooling && !is_given_rows; }
  int output_buffer() const;
  // Gives a Linear step a term for the segments that name `adapter`. Not while the program runs.
  void add_low_rank(int adapter, int step_index, SourceRows down, int input_width, SourceRows up);

  const Kernels& kernels;
  std::vector<int> buffer_widths;
  std::vector<Step> steps;
  std::vector<int> cache_windows;  // By cache group. With no window, more than any position.
  int vocab_size;                  // Token ids and
  int max_positions;               // positions are below these,
  int type_count;                  // as types are below this.
  std::optional<Pooling> pooling;
  bool is_given_rows;
  // Each segment is a whole text, and runs in one pass. No layer's keys are then needed again.
  bool takes_whole_texts = false;
  int adapter_count = 0;
  std::optional<float> logit_cap;  // A logit becomes `cap * tanh(logit / cap)`.
};

// One line more than the padded width: kernels may read a little past a row, and rows that are a
// power of two apart would share cache sets.
constexpr size_t row_stride(int width) { return round_up(width, kWidthStep) + 2 * kChunkWords; }

// A buffer's rows, some of them.
struct Rows {
  float* data;
  size_t stride;
  int count;

  float* operator[](int row) const { return data + row * stride; }
};

}  // namespace ropeway
