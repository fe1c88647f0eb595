// Elementary functions of one double, good to a few parts in 10^16.
//
// The C library's last bits depend on its version and on the processor. These use only the four
// operations that IEEE 754 rounds in one way. The parts above the kernels use them too.
#pragma once

#include <cstdint>

namespace ropeway {
namespace {

// Adding this to a small double leaves the nearest integer in the low bits of the sum.
constexpr double kDoubleRoundingShift = 0x1.8p52;
// The high part is short enough for its multiples to be exact.
constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;

constexpr double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

// 1/First! + x/(First + Stride)! + x^2/(First + 2 Stride)! and so on, as far as Last.
template <int First, int Stride, int Last>
inline double factorial_series(double x) {
  constexpr double kTerm = 1 / factorial(First);
  if constexpr (First >= Last) {
    return kTerm;
  } else {
    return kTerm + x * factorial_series<First + Stride, Stride, Last>(x);
  }
}

// Zero below -708, and infinite above 709.
inline double exponential(double x) {
  if (x < -708) return 0;
  if (x > 709) return __builtin_inf();
  const double shifted = x * 0x1.71547652b82fep0 + kDoubleRoundingShift;
  const double doublings = shifted - kDoubleRoundingShift;
  const uint64_t power_bits = (__builtin_bit_cast(uint64_t, shifted) + 1023) << 52;
  return factorial_series<0, 1, 13>(x - doublings * kLn2High - doublings * kLn2Low) *
         __builtin_bit_cast(double, power_bits);
}

// For positive normal numbers. Infinity and NaN come back as they are.
inline double logarithm(double x) {
  if (!(x < __builtin_inf())) return x;
  constexpr int64_t kRootHalfBits = 0x3FE6A09E667F3BCD;
  const int64_t bits = __builtin_bit_cast(int64_t, x), doublings = (bits - kRootHalfBits) >> 52;
  const double near_one = __builtin_bit_cast(double, bits - (doublings << 52));
  const double ratio = (near_one - 1) / (near_one + 1);  // The logarithm is 2 atanh of this.
  double series = 0;
#pragma GCC unroll 16
  for (int power = 21; power > 0; power -= 2) series = series * (ratio * ratio) + 2.0 / power;
  return doublings * kLn2High + (doublings * kLn2Low + ratio * series);
}

// The last factor makes up for the rounding of 1 + x.
inline double log_one_plus(double x) {
  const double sum = 1 + x;
  return sum == 1 || sum == __builtin_inf() ? x : logarithm(sum) * (x / (sum - 1));
}

struct CosineAndSine {
  double cosine;
  double sine;
};

// Past 2 * 10^8 radians it loses accuracy, though less than the angle did as a float.
inline CosineAndSine cosine_and_sine(double radians) {
  const double shifted = radians * 0x1.45f306dc9c883p-1 + kDoubleRoundingShift;
  const double quarters = shifted - kDoubleRoundingShift;
  const double x = radians - quarters * 0x1.921fb5p0 - quarters * 0x1.110b46p-26 -
                   quarters * 0x1.1a62633145c07p-54;
  const double cosine = factorial_series<0, 2, 16>(-x * x);
  const double sine = x * factorial_series<1, 2, 15>(-x * x);
  const double cycle[5] = {sine, cosine, -sine, -cosine, sine};
  const int quarter = __builtin_bit_cast(uint64_t, shifted) % 4;
  return {cycle[quarter + 1], cycle[quarter]};
}

}  // namespace
}  // namespace ropeway
