// Kernels that work along one row: norms, gates, rotary positions and logits.
#pragma once

#include "kernels/elementary.h"

namespace ropeway {
namespace {

// Heads lie side by side and may end within a vector, so these two touch only `count` floats.
ROPEWAY_INLINE Floats load_first(const float* from, int count) {
  if (__builtin_expect(count >= kLanes, true)) return load<Floats>(from);
  float values[kLanes] = {};
  for (int i = 0; i < count; ++i) values[i] = from[i];
  return load<Floats>(values);
}

ROPEWAY_INLINE void store_first(float* to, Floats vector, int count) {
  if (__builtin_expect(count >= kLanes, true)) return store(to, vector);
  float values[kLanes];
  store(values, vector);
  for (int i = 0; i < count; ++i) to[i] = values[i];
}

float sum_squares(const float* values, int count) {
  return sum_across(count, [&](Floats sums, int i) ROPEWAY_INLINE_LAMBDA {
    const Floats vector = load_first(values + i, count - i);
    return multiply_add(vector, vector, sums);
  });
}

void normalize_heads(const float* heads, int head_count, int head_dim, const float* gains,
                     float epsilon, bool accumulate, float* output) {
  for (int head = 0; head < head_count; ++head, heads += head_dim, output += head_dim) {
    const float scale = 1 / __builtin_sqrtf(sum_squares(heads, head_dim) / head_dim + epsilon);
    for (int i = 0; i < head_dim; i += kLanes) {
      const int left = head_dim - i;
      Floats vector = load_first(heads + i, left) * scale * load_first(gains + i, left);
      if (accumulate) vector += load_first(output + i, left);
      store_first(output + i, vector, left);
    }
  }
}

void multiply(float* values, const float* factors, int count) {
  for (int i = 0; i < count; ++i) values[i] *= factors[i];
}

void scale(float* values, float factor, int count) {
  for (int i = 0; i < count; ++i) values[i] *= factor;
}

void add_scaled(float* sums, const float* values, float scale, int count) {
  for (int i = 0; i < count; ++i) sums[i] += values[i] * scale;
}

// Turns dimension `i` of each head against dimension `i + rotated_dim / 2`.
void rotate_heads(float* heads, int head_count, int head_dim, int rotated_dim,
                  const float* cosines_and_sines) {
  const int half = rotated_dim / 2;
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

void cap_logits(float* logits, int count, float cap) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats capped = activate(Activation::kTanh, load_first(logits + i, count - i) / cap);
    store_first(logits + i, capped * cap, count - i);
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
  return sum_across(padded_count, [&](Floats sums, int i) ROPEWAY_INLINE_LAMBDA {
    const Floats vector = power_of_two((load<Floats>(logits + i) - peak) * (scale * kLog2OfE));
    store(weights + i, vector);
    return sums + vector;
  });
}

}  // namespace
}  // namespace ropeway
