// AVX-512, with VNNI and BF16 where they are compiled in.
#pragma once

#include <immintrin.h>

#if !defined(__AVX512VNNI__)
#include "simd/pair_sums.h"
#endif

namespace ropeway {
namespace {

// 24 of the 32 registers accumulate. Narrow panels divide evenly among threads, and tall tiles
// read each weight from the cache fewer times.
constexpr int kTileRows = 12;
constexpr int kPanelVectors = 2;
constexpr int kInt8InputBias = 128;

ROPEWAY_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}

// The dot products are assembly because GCC copies the accumulator around their intrinsics.
#define ROPEWAY_HAS_FLOAT32_DOT

// Reading `input` within the instruction takes fewer instructions, and more loads.
ROPEWAY_INLINE Floats dot_float32(Floats sums, const uint32_t& input, Words weights,
                                  bool reads_within) {
  if (reads_within) {
    asm("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(weights), "m"(input));
  } else {
    asm("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(Words{} + input));
  }
  return sums;
}

#define ROPEWAY_HAS_INT16_DOT

ROPEWAY_INLINE Ints dot_int16(Ints sums, Words inputs, Words weights) {
#if defined(__AVX512VNNI__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
#else
  Words pairs;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
      : "+v"(sums), "=&v"(pairs)
      : "v"(inputs), "v"(weights));
#endif
  return sums;
}

#if defined(__AVX512VNNI__)
ROPEWAY_INLINE Ints dot_int8(Ints sums, Words inputs, Words weights) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
  return sums;
}
#endif

ROPEWAY_INLINE Words look_up_nibbles(const int8_t* table, Words nibbles) {
  const auto entries = _mm512_maskz_broadcast_i32x4(0xFFFF, load<__m128i>(table));
  return (Words)_mm512_shuffle_epi8(entries, (__m512i)nibbles);
}

#if defined(__AVX512BF16__)
#define ROPEWAY_HAS_BFLOAT16_DOT

ROPEWAY_INLINE Floats dot_bfloat16(Floats sums, Words inputs, Words weights) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
  return sums;
}

ROPEWAY_INLINE LaneHalves convert_to_bfloat16(Floats values) {
  return (LaneHalves)_mm512_cvtneps_pbh(values);
}
#endif

}  // namespace
}  // namespace ropeway
