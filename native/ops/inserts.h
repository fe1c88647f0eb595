// Runs of tokens whose embeddings the caller gives. ropeway/compute/batch.py describes the fields.
#pragma once

#include <algorithm>
#include <array>
#include <span>

namespace ropeway {

inline constexpr int kRotaryAxes = 3;

struct Insert {
  int start_position;
  int token_count;
  int grid_width;
  bool is_bidirectional;
  std::span<const float> embeddings = {};

  int end_position() const { return start_position + token_count; }
  bool holds(int position) const { return position >= start_position && position < end_position(); }
};

// A token's place along time, height and width. `lag` is what grids before `inserts` have saved.
inline std::array<int, kRotaryAxes> rotary_positions(std::span<const Insert> inserts, int lag,
                                                     int position) {
  for (const Insert& insert : inserts) {
    const int width = insert.grid_width;
    if (!width || position < insert.start_position) continue;
    const int corner = insert.start_position - lag, index = position - insert.start_position;
    if (insert.holds(position)) return {corner, corner + index / width, corner + index % width};
    lag += insert.token_count - std::max(width, insert.token_count / width);
  }
  return {position - lag, position - lag, position - lag};
}

}  // namespace ropeway
