// AVX2 with FMA.
#pragma once

#include <immintrin.h>

#include "simd/pair_sums.h"

namespace ropeway {
namespace {

// 12 of the 16 registers accumulate.
constexpr int kTileRows = 6;
constexpr int kPanelVectors = 2;
constexpr int kInt8InputBias = 128;

ROPEWAY_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}

#define ROPEWAY_HAS_INT16_DOT

ROPEWAY_INLINE Ints dot_int16(Ints sums, Words inputs, Words weights) {
  Words pairs;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
      : "+x"(sums), "=&x"(pairs)
      : "x"(inputs), "xm"(weights));
  return sums;
}

ROPEWAY_INLINE Words look_up_nibbles(const int8_t* table, Words nibbles) {
  const auto entries = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return (Words)_mm256_shuffle_epi8(entries, (__m256i)nibbles);
}

}  // namespace
}  // namespace ropeway
