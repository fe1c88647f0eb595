// Limits on int8 and int4 rows that let x86 without VNNI add eight products in 16 bits.
//
// There a dot product of bytes gives 16-bit sums of two neighbours, and widening those costs as
// much again. A quad is four words of bytes, whose pair sums are added before they are widened, so
// each half of it has eight values. It has a word from each quarter of the row, since a loud
// channel fills its whole rotated block. So rows are stored with their quarters interleaved.
//
// Int4's inputs are 0 to 127, so it is enough to bound a half's positive weights, and its negative
// ones. Int8 bounds a half's length on both sides, and so, by Cauchy and Schwarz, their product.
// The limits seldom make a step coarser. Every set heeds them, so that all hold the same integers.
#pragma once

#include "kernels/elementary.h"

namespace ropeway {
namespace {

constexpr int kQuadWords = 4;
constexpr int kMaxInt4HalfSum = INT16_MAX / 127;
// Rounding adds up to 1.42 to each.
constexpr float kMaxInt8InputLength = 206.5f, kMaxInt8WeightLength = 156;
static_assert((kMaxInt8InputLength + 1.5f) * (kMaxInt8WeightLength + 1.5f) <= INT16_MAX);

// Where a stored row has the value at `i` of a rotated one.
constexpr int stored_place(int i, int width) {
  const int quarter = width / kQuadWords, within = i % quarter;
  return (within / 4 * kQuadWords + i / quarter) * 4 + within % 4;
}

// The `kLanes` stored words from `word` on. `read(i)` has the values at `i` in its low bytes.
template <class Read>
ROPEWAY_INLINE Words stored_words(int word, int width, const Read& read) {
  const auto bytes = [&](int quarter) ROPEWAY_INLINE_LAMBDA {
    return (Words)read(quarter * (width / kQuadWords) + word) & 0xFF;
  };
  return interleave_bytes(bytes(0), bytes(1), bytes(2), bytes(3));
}

// The largest sum over half a quad of terms that are not negative. `term(i)` is the vector at `i`.
template <class Term>
ROPEWAY_INLINE float largest_half_sum(int width, const Term& term) {
  const int quarter = width / kQuadWords;
  Floats peaks = {};
  for (int i = 0; i < quarter; i += kLanes) {
    const Floats sums =
        (term(i) + term(i + quarter)) + (term(i + 2 * quarter) + term(i + 3 * quarter));
    peaks = larger(sums + swap_lanes<1>(sums), peaks);
  }
  return lane_max(peaks);
}

// The least step, no finer than `step`, at which no half of a quad is longer than `max_length`.
ROPEWAY_INLINE float fit_int8_quads(const float* values, int width, float step, float max_length) {
  if (step == kInfinity) return __builtin_nanf("");  // Its sums may wrap, and must not show.
  const float inverse_step = 1 / step;
  const float squares = largest_half_sum(width, [&](int i) ROPEWAY_INLINE_LAMBDA {
    const Floats levels = load<Floats>(values + i) * inverse_step;
    return levels * levels;
  });
  return step * larger(1.0f, __builtin_sqrtf(squares) / max_length);
}

// The most that the values of one sign add up to in half a quad.
template <class Read>
ROPEWAY_INLINE float int4_half_peak(int width, const Read& read) {
  return larger(largest_half_sum(width, [&](int i) { return larger(read(i), Floats{}); }),
                largest_half_sum(width, [&](int i) { return larger(-read(i), Floats{}); }));
}

}  // namespace
}  // namespace ropeway
