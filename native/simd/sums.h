// Sums of floats across lanes, in an order that is the same for every width of vector.
//
// There are always 16 running sums, and element `i` goes to number `i % 16`. They end by halves:
// each takes the one 8 above it, then 4, 2 and 1.
#pragma once

#include "simd/vector.h"

namespace ropeway {
namespace {

constexpr int kSumLanes = 16;
constexpr int kSumVectors = kSumLanes / kLanes;

ROPEWAY_INLINE float sum_parts(const Floats (&parts)[kSumVectors]) {
  if constexpr (kSumVectors == 1) return lane_sum(parts[0]);
  if constexpr (kSumVectors == 2) return lane_sum(parts[0] + parts[1]);
  if constexpr (kSumVectors == 4) return lane_sum((parts[0] + parts[2]) + (parts[1] + parts[3]));
}

// `add(sums, i)` returns `sums` plus the vector at `i`, whose lanes past `count` must be zero.
template <class Add>
ROPEWAY_INLINE float sum_across(int count, const Add& add) {
  Floats parts[kSumVectors] = {};
  for (int start = 0; start < count; start += kSumLanes) {
    ROPEWAY_UNROLL
    for (int v = 0; v < kSumVectors; ++v) {
      if (v == 0 || start + v * kLanes < count) parts[v] = add(parts[v], start + v * kLanes);
    }
  }
  return sum_parts(parts);
}

}  // namespace
}  // namespace ropeway
