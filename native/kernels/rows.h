// Kernels that work along one row: rotary positions and logits.
#pragma once

#include "elementary.h"

namespace ropeway {
namespace {

// Turns dimension `i` of each head against dimension `i + head_dim / 2`.
void rotate_heads(float* heads, int head_count, int head_dim, const float* cosines_and_sines) {
  const int half = head_dim / 2;
  const float* __restrict cosines = cosines_and_sines;
  const float* __restrict sines = cosines_and_sines + half;
  for (int head = 0; head < head_count; ++head) {
    float* __restrict low = heads + head * head_dim;
    float* __restrict high = low + half;
    for (int i = 0; i < half; ++i) {
      const float x = low[i], y = high[i];
      low[i] = x * cosines[i] - y * sines[i];
      high[i] = y * cosines[i] + x * sines[i];
    }
  }
}

// The lowest id wins a tie.
LogitPeak find_peak(const float* logits, int padded_count) {
  Floats peaks = splat(-kInfinity);
  Ints starts = {}, unordered = {};
  for (int i = 0; i < padded_count; i += kLanes) {
    const Floats vector = load<Floats>(logits + i);
    starts = vector > peaks ? Ints{} + i : starts;
    peaks = larger(vector, peaks);
    unordered |= vector != vector;
  }
  if (lane_sum(unordered) != 0) return {__builtin_nanf(""), 0};
  const float peak = lane_max(peaks);
  return {peak, -lane_max(peaks == peak ? -(starts + kLaneNumbers) : Ints{} - padded_count)};
}

float exponentiate(const float* logits, int padded_count, float peak, float scale, float* weights) {
  Floats sums = {};
  for (int i = 0; i < padded_count; i += kLanes) {
    const Floats vector = power_of_two((load<Floats>(logits + i) - peak) * (scale * kLog2OfE));
    store(weights + i, vector);
    sums += vector;
  }
  return lane_sum(sums);
}

}  // namespace
}  // namespace ropeway
