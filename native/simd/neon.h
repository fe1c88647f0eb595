// NEON with the dot-product extension.
#pragma once

#include <arm_neon.h>

namespace ropeway {
namespace {

// 24 of the 32 registers accumulate, and a panel is one cache line wide.
constexpr int kTileRows = 6;
constexpr int kPanelVectors = 4;
constexpr int kInt8InputBias = 0;

ROPEWAY_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

ROPEWAY_INLINE Ints dot_int8(Ints sums, Words inputs, Words weights) {
  return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)inputs, (int8x16_t)weights);
}

ROPEWAY_INLINE Words look_up_nibbles(const int8_t* table, Words nibbles) {
  return (Words)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)nibbles);
}

}  // namespace
}  // namespace ropeway
