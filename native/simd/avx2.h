// AVX2 with FMA.
#pragma once

#include <immintrin.h>

namespace ropeway {
namespace {

// 12 of the 16 registers accumulate.
constexpr int kTileRows = 6;
constexpr int kPanelVectors = 2;
constexpr int kInt8InputBias = 0;

ROPEWAY_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}

// The unsigned side takes magnitudes, which keeps the 16-bit pair sums from saturating.
ROPEWAY_INLINE Ints dot_int8(Ints sums, Words inputs, Words weights) {
  const auto magnitudes = _mm256_abs_epi8((__m256i)weights);
  const auto pairs =
      _mm256_maddubs_epi16(magnitudes, _mm256_sign_epi8((__m256i)inputs, (__m256i)weights));
  return sums + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

ROPEWAY_INLINE Words look_up_nibbles(const int8_t* table, Words nibbles) {
  const auto entries = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return (Words)_mm256_shuffle_epi8(entries, (__m256i)nibbles);
}

}  // namespace
}  // namespace ropeway
