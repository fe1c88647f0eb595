// Integer dot products on x86 without VNNI, which go by way of 16-bit sums of two products.
//
// Those sums saturate, so the formats choose their numbers to stay in range: see kernels/formats.h.
// The steps are assembly because GCC otherwise regroups the additions, and runs out of registers.
#pragma once

#define ROPEWAY_HAS_PAIR_SUMS

namespace ropeway {
namespace {

ROPEWAY_INLINE Words sum_pairs(Words unsigned_bytes, Words signed_bytes) {
  Words sums;
  asm("vpmaddubsw %2, %1, %0" : "=v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sums;
}

ROPEWAY_INLINE Words add_pair_sums(Words a, Words b) {
  asm("vpaddw %1, %0, %0" : "+v"(a) : "v"(b));
  return a;
}

ROPEWAY_INLINE Words subtract_pair_sums(Words a, Words b) {
  asm("vpsubw %1, %0, %0" : "+v"(a) : "v"(b));
  return a;
}

constexpr Words kOnes = Words{} + 0x00010001;

ROPEWAY_INLINE Ints widen_pair_sums(Words pair_sums) {
  asm("vpmaddwd %1, %0, %0" : "+v"(pair_sums) : "vm"(kOnes));
  return (Ints)pair_sums;
}

ROPEWAY_INLINE Ints add_widened(Ints sums, Words pair_sums) {
  asm("vpmaddwd %2, %1, %1; vpaddd %1, %0, %0" : "+v"(sums), "+&v"(pair_sums) : "vm"(kOnes));
  return sums;
}

ROPEWAY_INLINE Ints dot_int8(Ints sums, Words unsigned_bytes, Words signed_bytes) {
  return add_widened(sums, sum_pairs(unsigned_bytes, signed_bytes));
}

// For two signed sides. The unsigned side takes magnitudes, which cannot saturate.
ROPEWAY_INLINE Ints dot_signed(Ints sums, Words inputs, Words weights) {
#if ROPEWAY_VECTOR_BYTES == 64
  const auto magnitudes = _mm512_maskz_abs_epi8(~0ull, (__m512i)weights);
  const auto flipped = _mm512_mask_sub_epi8((__m512i)inputs, _mm512_movepi8_mask((__m512i)weights),
                                            __m512i{}, (__m512i)inputs);
  return add_widened(sums, (Words)_mm512_maddubs_epi16(magnitudes, flipped));
#else
  const auto flipped = _mm256_sign_epi8((__m256i)inputs, (__m256i)weights);
  return add_widened(sums, (Words)_mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)weights), flipped));
#endif
}

}  // namespace
}  // namespace ropeway
