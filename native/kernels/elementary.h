// Exponentials and activation functions on vectors.
#pragma once

#include "kernels/table.h"
#include "simd/sums.h"

namespace ropeway {
namespace {

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2OfE = 1.44269504088896341f;
// Adding this to a small float leaves the nearest integer in the low bits of the sum.
constexpr float kRoundingShift = 0x1.8p23f;

constexpr double exp2_taylor_term(int power) {
  return power == 0 ? 1.0 : exp2_taylor_term(power - 1) * 0.693147180559945309 / power;
}

template <int Power, int Degree>
ROPEWAY_INLINE Floats exp2_series(Floats fraction) {
  constexpr auto kTerm = static_cast<float>(exp2_taylor_term(Power));
  if constexpr (Power == Degree) {
    return splat(kTerm);
  } else {
    return multiply_add(exp2_series<Power + 1, Degree>(fraction), fraction, splat(kTerm));
  }
}

// 2^x for x below 127: exactly 1 at 0, and exactly 0 from -127 down. The relative error is 2e-7.
ROPEWAY_INLINE Floats power_of_two(Floats x) {
  constexpr float kShiftToExponent = kRoundingShift + 127;
  x = larger(splat(-127), x);
  const Floats shifted = x + kShiftToExponent;
  return exp2_series<0, 6>(x - (shifted - kShiftToExponent)) * (Floats)((Words)shifted << 23);
}

// For results that are to be rounded to bfloat16, which hides a relative error of 8e-4. It is still
// exactly 1 at 0. Below -64 it is 0, which keeps products clear of the subnormals that only some
// processors flush.
ROPEWAY_INLINE Floats rough_power_of_two(Floats x) {
#if ROPEWAY_VECTOR_BYTES == 64
  constexpr int kNearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
  const Floats series = exp2_series<0, 3>(_mm512_maskz_reduce_ps(0xFFFF, x, kNearest));
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-64), _CMP_NLT_UQ), series,
                                _mm512_maskz_roundscale_ps(0xFFFF, x, kNearest));
#else
  const Floats shifted = x + kRoundingShift;
  const Words series = (Words)exp2_series<0, 3>(x - (shifted - kRoundingShift));
  return (Floats)((series + ((Words)shifted << 23)) & ~(Words)(x < -64));
#endif
}

ROPEWAY_INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7FFFFFFF); }

ROPEWAY_INLINE Floats times_sigmoid(Floats x, Floats argument) {
  return x / (1.0f + power_of_two(smaller(splat(126), argument * -kLog2OfE)));
}

// With erfc as in Abramowitz and Stegun, formula 7.1.26 (absolute error 1.5e-7).
// Each stage goes through all the vectors, since one vector's chain is too long to overlap the
// next.
template <int Count>
ROPEWAY_INLINE void gelu(Floats (&x)[Count]) {
  Floats t[Count], series[Count], powers[Count];
  ROPEWAY_UNROLL
  for (int i = 0; i < Count; ++i) {
    const Floats z = magnitude(x[i]) * 0.70710678f;
    t[i] = 1.0f / (1.0f + 0.3275911f * z);
    powers[i] = z * z * -kLog2OfE;
    series[i] = t[i] * 1.061405429f;
  }
  ROPEWAY_UNROLL
  for (int i = 0; i < Count; ++i) powers[i] = power_of_two(powers[i]);
  constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  ROPEWAY_UNROLL
  for (int i = 0; i < 4 * Count; ++i) {
    series[i % Count] = t[i % Count] * (kTerms[i / Count] + series[i % Count]);
  }
  ROPEWAY_UNROLL
  for (int i = 0; i < Count; ++i) {
    const Floats tail = 0.5f * series[i] * powers[i];
    x[i] *= x[i] > 0.0f ? 1.0f - tail : tail;
  }
}

ROPEWAY_INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kSilu:
      return times_sigmoid(x, x);
    case Activation::kGelu: {
      Floats alone[] = {x};
      gelu(alone);
      return alone[0];
    }
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is sigmoid(2u), and this is 2 * sqrt(2 / pi).
      return times_sigmoid(x, 1.59576912f * x * (1.0f + 0.044715f * x * x));
    case Activation::kRelu:
      return larger(Floats{}, x);
    case Activation::kSigmoid:
      return times_sigmoid(splat(1), x);
    case Activation::kTanh:
      return times_sigmoid(splat(2), x + x) - 1.0f;
  }
  return x;
}

}  // namespace
}  // namespace ropeway
