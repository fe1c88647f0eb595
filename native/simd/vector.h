// The vector layer: the compiler's vector types, and what one instruction set adds to them.
//
// Everything under simd/ and kernels/ is compiled once per instruction set. It sits in an unnamed
// namespace and calls no inline library function, or the linker could give one set's copy to all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#if defined(ROPEWAY_PORTABLE)
#define ROPEWAY_VECTOR_BYTES 16
#elif defined(__AVX512F__)
#define ROPEWAY_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define ROPEWAY_VECTOR_BYTES 32
#else
#define ROPEWAY_VECTOR_BYTES 16
#endif

#define ROPEWAY_INLINE inline __attribute__((always_inline))
#define ROPEWAY_INLINE_LAMBDA __attribute__((always_inline))
// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define ROPEWAY_UNROLL _Pragma("GCC unroll 16")

namespace ropeway {
namespace {

constexpr int kLanes = ROPEWAY_VECTOR_BYTES / 4;
typedef float Floats __attribute__((vector_size(ROPEWAY_VECTOR_BYTES)));
typedef int32_t Ints __attribute__((vector_size(ROPEWAY_VECTOR_BYTES)));
typedef uint32_t Words __attribute__((vector_size(ROPEWAY_VECTOR_BYTES)));
typedef uint16_t LaneHalves __attribute__((vector_size(kLanes * 2)));
typedef uint8_t LaneBytes __attribute__((vector_size(kLanes)));

template <class Value>
ROPEWAY_INLINE Value load(const void* from) {
  Value value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
ROPEWAY_INLINE void store(void* to, Value value) {
  __builtin_memcpy(to, &value, sizeof value);
}

ROPEWAY_INLINE Floats splat(float value) { return value - Floats{}; }

}  // namespace
}  // namespace ropeway

// Each defines the register tile (kTileRows by kPanelVectors), a multiply_add that rounds once,
// dot_int8 with its kInt8InputBias, and look_up_nibbles.
#if defined(ROPEWAY_PORTABLE)
#include "simd/portable.h"
#elif defined(__AVX512F__)
#include "simd/avx512.h"
#elif defined(__AVX2__)
#include "simd/avx2.h"
#else
#include "simd/neon.h"
#endif

namespace ropeway {
namespace {

constexpr int kPanelColumns = kPanelVectors * kLanes;

#if defined(ROPEWAY_HAS_PAIR_SUMS)
constexpr bool kHasPairSums = true;
#else
constexpr bool kHasPairSums = false;
#endif

// Fused or not, whichever is faster. Where the product fits in a float, the bits are the same.
ROPEWAY_INLINE Floats add_exact_product(Floats a, Floats b, Floats c) {
#if defined(ROPEWAY_EMULATES_FUSING)
  return a * b + c;
#else
  return multiply_add(a, b, c);
#endif
}

// Adds `Count` dot products, each of `left(i)` and `right(i)`. No two products of bytes add up
// to more than `MaxPairSum` in size, so several pair sums can be added before they are widened.
template <int Count, int MaxPairSum, class Left, class Right>
ROPEWAY_INLINE Ints dot_small(Ints sums, const Left& left, const Right& right) {
#if defined(ROPEWAY_HAS_PAIR_SUMS)
  constexpr int kAtOnce = INT16_MAX / MaxPairSum;
  Words pair_sums = {};
  ROPEWAY_UNROLL
  for (int i = 0; i < Count; ++i) {
    const Words next = sum_pairs(left(i), right(i));
    pair_sums = i % kAtOnce == 0 ? next : add_pair_sums(pair_sums, next);
    if ((i + 1) % kAtOnce == 0 || i + 1 == Count) sums = add_widened(sums, pair_sums);
  }
#else
  ROPEWAY_UNROLL
  for (int i = 0; i < Count; ++i) sums = dot_int8(sums, left(i), right(i));
#endif
  return sums;
}

template <class Value>
ROPEWAY_INLINE Value larger(Value a, Value b) {
  return a > b ? a : b;
}

template <class Value>
ROPEWAY_INLINE Value smaller(Value a, Value b) {
  return a < b ? a : b;
}

template <int... Lane>
constexpr Ints numbered(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}
constexpr Ints kLaneNumbers = numbered(std::make_integer_sequence<int, kLanes>{});

template <int Distance, class Vector, int... Lane>
ROPEWAY_INLINE Vector swap_lanes(Vector vector, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(vector, vector, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(vector, Ints{(Lane ^ Distance)...});
#endif
}

// Exchanges lanes `i` and `i ^ Distance`.
template <int Distance, class Vector>
ROPEWAY_INLINE Vector swap_lanes(Vector vector) {
  return swap_lanes<Distance>(vector, std::make_integer_sequence<int, kLanes>{});
}

// Its order depends on the width, so floats go through sums.h.
template <int Distance = kLanes / 2, class Vector>
ROPEWAY_INLINE auto lane_sum(Vector vector) {
  if constexpr (Distance == 0) {
    return +vector[0];
  } else {
    return lane_sum<Distance / 2>(vector + swap_lanes<Distance>(vector));
  }
}

template <int Distance = kLanes / 2, class Vector>
ROPEWAY_INLINE auto lane_max(Vector vector) {
  if constexpr (Distance == 0) {
    return +vector[0];
  } else {
    return lane_max<Distance / 2>(larger(vector, swap_lanes<Distance>(vector)));
  }
}

// Left to itself, GCC narrows fourfold one lane at a time.
ROPEWAY_INLINE LaneBytes low_bytes_of(Words words) {
#if ROPEWAY_VECTOR_BYTES == 64
  return (LaneBytes)_mm512_maskz_cvtepi32_epi8(0xFFFF, (__m512i)words);
#else
  return __builtin_convertvector(__builtin_convertvector(words, LaneHalves), LaneBytes);
#endif
}

// Narrows lanes of 0 to 255. Each 16 bytes get the four lanes there of `a`, `b`, `c` and `d`.
ROPEWAY_INLINE Words interleave_bytes(Words a, Words b, Words c, Words d) {
#if ROPEWAY_VECTOR_BYTES == 64
  return (Words)_mm512_packus_epi16(_mm512_packus_epi32((__m512i)a, (__m512i)b),
                                    _mm512_packus_epi32((__m512i)c, (__m512i)d));
#elif ROPEWAY_VECTOR_BYTES == 32
  return (Words)_mm256_packus_epi16(_mm256_packus_epi32((__m256i)a, (__m256i)b),
                                    _mm256_packus_epi32((__m256i)c, (__m256i)d));
#else
  const auto word = [](Words lanes) { return __builtin_bit_cast(uint32_t, low_bytes_of(lanes)); };
  return Words{word(a), word(b), word(c), word(d)};
#endif
}

// As `look_up_nibbles`, whatever the high half of each byte holds.
ROPEWAY_INLINE Words look_up_low_nibbles(const int8_t* table, Words bytes) {
#if defined(__AVX512VBMI__) && ROPEWAY_VECTOR_BYTES == 64
  const auto entries = _mm512_maskz_broadcast_i32x4(0xFFFF, load<__m128i>(table));
  return (Words)_mm512_maskz_permutexvar_epi8(~0ull, (__m512i)bytes, entries);
#else
  return look_up_nibbles(table, bytes & 0x0F0F0F0F);
#endif
}

constexpr uint32_t kByteSigns = 0x80808080;

ROPEWAY_INLINE Words add_bytes(Words a, Words b) {
  typedef uint8_t Bytes __attribute__((vector_size(ROPEWAY_VECTOR_BYTES)));
  return (Words)((Bytes)a + (Bytes)b);
}

// To nearest, ties to even, in the high half of each word.
ROPEWAY_INLINE Words round_to_bfloat16(Floats values) {
  const Words bits = (Words)values;
  return (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
}

// Subnormals become zero, as they do in the instruction.
ROPEWAY_INLINE LaneHalves to_bfloat16(Floats values) {
#if defined(ROPEWAY_HAS_BFLOAT16_DOT)
  return convert_to_bfloat16(values);
#else
  const Words bits = (Words)values;
  const Words rounded = (bits & 0x7F800000) == 0 ? bits & 0x80000000 : round_to_bfloat16(values);
  return __builtin_convertvector(rounded >> 16, LaneHalves);
#endif
}

// Calls `body.operator()<Count>()` with `count`, which is 1 to Max, as a constant.
template <int Max, class Body>
ROPEWAY_INLINE void with_constant(int count, const Body& body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_constant<Max - 1>(count, body);
  }
  body.template operator()<Max>();
}

}  // namespace
}  // namespace ropeway
