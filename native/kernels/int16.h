// Products of 16-bit integers, which x86 multiplies faster than floats.
//
// A row's weights are aligned to one exponent, which makes them integers of up to 14 bits. Those
// too small for that lose their last bits. Inputs are rounded to 16-bit integers. The lengths of
// both rows are bounded, and so, by Cauchy and Schwarz, every sum fits in 32 bits.
#pragma once

#include "kernels/quantize.h"

#if defined(ROPEWAY_HAS_INT16_DOT)

namespace ropeway {
namespace {

struct Int16 : PlainSteps {
  using Sums = Ints;
  static constexpr bool kQuantized = false, kFixedPoint = true;
  static constexpr int kWeightsPerWord = 2, kInputsPerWord = 2, kParts = 1, kStepsAtOnce = 2;
  // Rounding adds at most 182 to the length of the widest row.
  static constexpr float kMaxInputLength = 32500, kMaxWeightLength = 65000, kMaxWeight = 255 * 64;

  static ROPEWAY_INLINE Words unpack(Words weights, int) { return weights; }
  static ROPEWAY_INLINE Ints dot(Ints sums, Words inputs, Words weights) {
    return dot_int16(sums, inputs, weights);
  }

  // Returns the power of two that the integers stand for multiples of.
  static float to_fixed_point(float* values, int width, Word* words) {
    const auto read = [&](int i) ROPEWAY_INLINE_LAMBDA { return load<Floats>(values + i); };
    const RowSize size = measure_row(width, read, values);
    const float least_step = larger(size.peak / kMaxWeight, size.length / kMaxWeightLength);
    const Word step_bits = (__builtin_bit_cast(Word, least_step) + 0x7FFFFF) & 0x7F800000;
    const float step = __builtin_bit_cast(float, step_bits), inverse_step = 1 / step;
    for (int i = 0; i < width; i += kLanes) {
      store(words + i / 2, round_to_halves(read(i), inverse_step));
    }
    return least_step < kInfinity ? step : __builtin_nanf("");
  }
};

}  // namespace
}  // namespace ropeway

#endif
