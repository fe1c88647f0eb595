// Whatever the compiler makes of 128-bit vectors on any processor.
#pragma once

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace ropeway {
namespace {

// 8 accumulators, which leaves room in 16 registers for unfused products.
constexpr int kTileRows = 2;
constexpr int kPanelVectors = 4;
constexpr int kInt8InputBias = 0;

inline Floats multiply_add_lanes(Floats a, Floats b, Floats c) {
  return Floats{__builtin_fmaf(a[0], b[0], c[0]), __builtin_fmaf(a[1], b[1], c[1]),
                __builtin_fmaf(a[2], b[2], c[2]), __builtin_fmaf(a[3], b[3], c[3])};
}

#if defined(__SSE2__)
#define ROPEWAY_EMULATES_FUSING

// In doubles the product is exact. Rounding the sum twice goes wrong only if the first rounding
// lands halfway between two floats, so those cases and subnormals are left to the slow `fmaf`.
inline Floats multiply_add(Floats a, Floats b, Floats c) {
  const auto upper = [](Floats x)
                         ROPEWAY_INLINE_LAMBDA { return _mm_cvtps_pd(_mm_movehl_ps(x, x)); };
  const __m128d low = _mm_cvtps_pd(a) * _mm_cvtps_pd(b) + _mm_cvtps_pd(c);
  const __m128d high = upper(a) * upper(b) + upper(c);
  const Ints tails = (Ints)_mm_shuffle_ps((__m128)low, (__m128)high, 0x88) & 0x1FFFFFFF;
  const Ints heads = (Ints)_mm_shuffle_ps((__m128)low, (__m128)high, 0xDD) & 0x7FFFFFFF;
  const Ints doubtful = (tails == 0x10000000) | ((heads > 0) & (heads < (1023 - 126) << 20));
  if (__builtin_expect(_mm_movemask_ps((__m128)doubtful), 0)) return multiply_add_lanes(a, b, c);
  return _mm_movelh_ps(_mm_cvtpd_ps(low), _mm_cvtpd_ps(high));
}
#else
ROPEWAY_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return multiply_add_lanes(a, b, c);
}
#endif

ROPEWAY_INLINE Ints dot_int8(Ints sums, Words inputs, Words weights) {
  typedef int16_t Shorts __attribute__((vector_size(16)));
  const auto low_bytes = [](Words words) { return (Shorts)(words << 8) >> 8; };
  const auto high_bytes = [](Words words) { return (Shorts)words >> 8; };
  // Two products of at most 127 * 127 fit in 16 bits.
  const Shorts pairs =
      low_bytes(inputs) * low_bytes(weights) + high_bytes(inputs) * high_bytes(weights);
  return sums + ((Ints)((Words)pairs << 16) >> 16) + ((Ints)pairs >> 16);
}

ROPEWAY_INLINE Words look_up_nibbles(const int8_t* table, Words nibbles) {
  int8_t bytes[sizeof nibbles];
  store(bytes, nibbles);
  for (int8_t& byte : bytes) byte = table[byte];
  return load<Words>(bytes);
}

}  // namespace
}  // namespace ropeway
