// One tick's work and its results. ropeway/compute/batch.py describes the fields.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "ops/inserts.h"

namespace ropeway {

inline constexpr int32_t kSample = -1;
inline constexpr int32_t kNoToken = -2;
inline constexpr int32_t kNoPage = -1;
inline constexpr int kNoAdapter = -1;

struct Sampling {
  double temperature;
  int64_t top_k;
  double top_p;
  double min_p;
  uint64_t seed;
  uint64_t choice;
  std::optional<int> top_logprob_count;
  float presence_penalty;
  float frequency_penalty;
  float repetition_penalty;
  int prompt_length;
  std::vector<std::pair<int32_t, float>> logit_bias;
  std::vector<int32_t> suppressed_ids;
  int64_t suppressed_until;

  bool needs_history() const {
    return presence_penalty != 0 || frequency_penalty != 0 || repetition_penalty != 1;
  }
};

struct Segment {
  std::vector<int32_t> token_ids;
  int start_position;
  std::vector<int32_t> page_ids;
  std::vector<int32_t> targets;
  Sampling sampling;
  std::vector<int32_t> history;
  std::vector<std::span<const int32_t>> masks;  // An empty one allows every token.
  int state_slot = -1;
  bool is_long = false;
  std::vector<int32_t> type_ids = {};
  int adapter = kNoAdapter;
  std::vector<Insert> inserts = {};
  int rotary_lag = 0;
  int guess_count = 0;
};

// One token of a segment.
struct TokenRow {
  const Segment* segment;
  int index;

  int position() const { return segment->start_position + index; }
  int type_id() const { return segment->type_ids.empty() ? 0 : segment->type_ids[index]; }
  const Insert* insert() const {
    for (const Insert& insert : segment->inserts) {
      if (insert.holds(position())) return &insert;
    }
    return nullptr;
  }
  // The position after the last key that it sees in a causal layer.
  int visible_key_count() const {
    const Insert* around = insert();
    return around && around->is_bidirectional ? around->end_position() : position() + 1;
  }
  bool is_guess() const { return index >= std::ssize(segment->token_ids) - segment->guess_count; }
  // Negative for a token that has no target.
  int target_index() const {
    return index - static_cast<int>(segment->token_ids.size() - segment->targets.size());
  }
};

// The rows of a pass that belong to one segment.
struct RowRun {
  const Segment* segment;
  int first;
  int count;
};

inline std::vector<RowRun> runs_by_segment(std::span<const TokenRow> tokens) {
  std::vector<RowRun> runs;
  for (int row = 0; row < std::ssize(tokens); ++row) {
    const Segment* segment = tokens[row].segment;
    if (runs.empty() || runs.back().segment != segment) runs.push_back({segment, row, 0});
    ++runs.back().count;
  }
  return runs;
}

struct Outcome {
  int32_t token_id;
  float logprob;
  std::vector<std::pair<int32_t, float>> top_logprobs;
};

}  // namespace ropeway
