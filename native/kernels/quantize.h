// Rotating rows of floats and rounding them to integers.
#pragma once

#include "kernels/elementary.h"
#include "kernels/formats.h"
#include "kernels/quads.h"

namespace ropeway {
namespace {

// Each level goes through all the vectors, so that none waits for its own last result.
template <int Distance = 1, int Vectors>
ROPEWAY_INLINE void mix_lanes(Floats (&block)[Vectors]) {
  if constexpr (Distance < kLanes) {
    const Floats signs = (kLaneNumbers & Distance) == 0 ? splat(1) : splat(-1);
    ROPEWAY_UNROLL
    for (Floats& x : block) x = add_exact_product(x, signs, swap_lanes<Distance>(x));
    mix_lanes<Distance * 2>(block);
  }
}

// A Hadamard transform of each 64 values, which spreads an outlier over all of them. Applied twice
// it multiplies by 64. `read(i)` gives the vector at `i`. Returns the largest magnitude, or NaN.
template <class Read>
ROPEWAY_INLINE float rotate(int width, const Read& read, float* rotated) {
  constexpr int kVectors = kWidthStep / kLanes;
  Ints peak_bits = {};  // As an integer, NaN is the largest magnitude of all.
  for (int start = 0; start < width; start += kWidthStep) {
    Floats block[kVectors];
    ROPEWAY_UNROLL
    for (int v = 0; v < kVectors; ++v) block[v] = read(start + v * kLanes);
    mix_lanes(block);
    ROPEWAY_UNROLL
    for (int level = 0; level < __builtin_ctz(kVectors); ++level) {
      ROPEWAY_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (v >> level & 1) continue;
        const Floats a = block[v], b = block[v ^ 1 << level];
        block[v] = a + b;
        block[v ^ 1 << level] = a - b;
      }
    }
    ROPEWAY_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      store(rotated + start + v * kLanes, block[v]);
      peak_bits = larger(peak_bits, (Ints)magnitude(block[v]));
    }
  }
  return __builtin_bit_cast(float, lane_max(peak_bits));
}

// The step that takes `peak` to `max_level`. Never zero, and its inverse is finite.
ROPEWAY_INLINE float step_for(float peak, int max_level) {
  return larger(1e-30f, peak / max_level);
}

ROPEWAY_INLINE LaneBytes round_to_bytes(Floats values, float inverse_step, int bias) {
  const Floats shifted = multiply_add(values, splat(inverse_step), splat(kRoundingShift + bias));
  return low_bytes_of((Words)shifted);
}

ROPEWAY_INLINE LaneHalves round_to_halves(Floats values, float inverse_step) {
  const Floats shifted = multiply_add(values, splat(inverse_step), splat(kRoundingShift));
  return __builtin_convertvector((Words)shifted, LaneHalves);
}

struct RowSize {
  float peak;
  float length;  // Euclidean. Never zero, nor too small where the squares underflow.
};

// Also copies the row, whose vector at `i` is `read(i)`.
template <class Read>
ROPEWAY_INLINE RowSize measure_row(int width, const Read& read, float* copy) {
  Floats peaks[2] = {}, squares[4] = {};
  for (int start = 0; start < width; start += 4 * kLanes) {
    ROPEWAY_UNROLL
    for (int v = 0; v < 4; ++v) {
      const Floats values = read(start + v * kLanes);
      store(copy + start + v * kLanes, values);
      peaks[v % 2] = larger(peaks[v % 2], magnitude(values));
      squares[v] = multiply_add(values, values, squares[v]);
    }
  }
  const float energy = lane_sum(squares[0] + squares[1] + (squares[2] + squares[3]));
  return {lane_max(larger(peaks[0], peaks[1])), __builtin_sqrtf(energy + 1e-32f)};
}

// The largest magnitude of two neighbours' sum.
ROPEWAY_INLINE float pair_peak(const float* values, int width) {
  Floats peaks = {};
  for (int i = 0; i < width; i += kLanes) {
    const Floats vector = load<Floats>(values + i);
    peaks = larger(peaks, magnitude(vector + swap_lanes<1>(vector)));
  }
  return lane_max(peaks);
}

struct QuantizedRow {
  float step;
  int32_t level_sum;
};

QuantizedRow quantize_int8(const float* values, int width, float peak, Word* words) {
  // Every set heeds the limit on pairs, so that all hold the same integers. Rounding can add 1.
  const float step = step_for(larger(pair_peak(values, width), peak), 127);
  auto* levels = reinterpret_cast<int8_t*>(words);
  for (int i = 0; i < width; i += kLanes) {
    store(levels + i, round_to_bytes(load<Floats>(values + i), 1 / step, 0));
  }
  int32_t level_sum = 0;
  for (int i = 0; i < width; ++i) level_sum += levels[i];
  return {step, level_sum};
}

struct Int4Codes {
  Ints codes;
  Ints levels;
};

ROPEWAY_INLINE Int4Codes nearest_int4(Floats values) {
  Int4Codes nearest = {Ints{}, Ints{} + kInt4Levels[0]};
  ROPEWAY_UNROLL
  for (int next = 1; next < 16; ++next) {
    const Ints above = values > (kInt4Levels[next - 1] + kInt4Levels[next]) / 2.0f;
    nearest.codes -= above;
    nearest.levels += above & (kInt4Levels[next] - kInt4Levels[next - 1]);
  }
  return nearest;
}

// Where a word holds the code of its `index`th weight.
constexpr int int4_shift(int index) { return index % 4 * 8 + index / 4 * 4; }

// This overwrites `values`.
QuantizedRow quantize_int8_row(float* values, int width, float peak, Word* words) {
  peak = 127 * fit_int8_quads(values, width, step_for(peak, 127), kMaxInt8WeightLength);
  const QuantizedRow row = quantize_int8(values, width, peak, reinterpret_cast<Word*>(values));
  for (int word = 0, quarter = width / 4 / kQuadWords; word < quarter; ++word) {
    for (int i = 0; i < kQuadWords; ++i) *words++ = load<Word>(values + i * quarter + word);
  }
  return row;
}

// This overwrites `values`.
QuantizedRow quantize_int4_row(float* values, int width, Word* words) {
  const float energy = sum_across(width, [&](Floats sums, int i) ROPEWAY_INLINE_LAMBDA {
    return sums + load<Floats>(values + i) * load<Floats>(values + i);
  });
  float inverse_step = kInt4LevelsPerDeviation / __builtin_sqrtf(energy / width + 1e-30f);
  const auto levels = [&](int i) ROPEWAY_INLINE_LAMBDA {
    const Int4Codes nearest = nearest_int4(load<Floats>(values + i) * inverse_step);
    return __builtin_convertvector(nearest.levels, Floats);
  };
  while (energy < kInfinity && int4_half_peak(width, levels) > kMaxInt4HalfSum) {
    inverse_step *= 0.93f;
  }
  Ints level_sums = {};
  const float overlap = sum_across(width, [&](Floats sums, int i) ROPEWAY_INLINE_LAMBDA {
    const Floats value = load<Floats>(values + i);
    const auto [code, level] = nearest_int4(value * inverse_step);
    level_sums += level;
    store(values + i, code);
    return sums + value * __builtin_convertvector(level, Floats);
  });
  for (int word = 0; word < width / 4; word += kLanes) {
    const Words codes = stored_words(word, width, [&](int i) { return load<Words>(values + i); });
    for (int i = 0; i < kLanes; i += 2) *words++ = codes[i] | codes[i + 1] << 4;
  }
  // This step leaves the error at right angles to the row, so that no product shrinks on average.
  return {energy > 0 ? energy / overlap : 0, lane_sum(level_sums)};
}

}  // namespace
}  // namespace ropeway
