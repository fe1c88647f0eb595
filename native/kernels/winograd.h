// Int4 products with half the multiplications, by Winograd's inner product:
//
//   x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1
//
// The last two terms are summed once per row and once per column. Two byte additions replace a dot
// product, which is a third faster where the processor has spare pipes for them. Inputs and levels
// have 7 bits, so nothing overflows, and the sums are the very integers that the plain way gives.
#pragma once

#include "kernels/formats.h"

namespace ropeway {
namespace {

// A panel's first tile unpacks it to bytes as it goes, and the others read those.
template <bool Unpacks>
struct WinogradInt4 : Int4 {
  static constexpr bool kWinograd = true, kUnpacks = Unpacks;
};

// Levels with their sign bits flipped, which cancels the bias of x1, the signed side.
constexpr struct FlippedLevels {
  int8_t bytes[16] = {};
  constexpr FlippedLevels() {
    for (int i = 0; i < 16; ++i) bytes[i] = kInt4Levels[i] ^ INT8_MIN;
  }
} kFlippedLevels;

// Notes minus each column's sum of w0 * w1. The unsigned side's bias of 128 goes with w1.
ROPEWAY_INLINE void store_winograd_terms(const MatrixView& matrix, int panel) {
  const Word* weights = matrix.panels + panel * matrix.panel_words;
  for (int v = 0; v < kPanelVectors; ++v) {
    Ints sums = {};
    for (size_t word = v * kLanes; word < matrix.panel_words; word += kPanelColumns) {
      const Words packed = load<Words>(weights + word);
      sums = dot_int8(sums, Int4::unpack(packed, 1) ^ kByteSigns, Int4::unpack(packed, 0));
    }
    store(matrix.column_winograd_terms + column_index(matrix, panel, v), -sums);
  }
}

template <bool Unpacks, int Rows>
ROPEWAY_INLINE void multiply_winograd_step(Ints (&sums)[Rows][kPanelVectors], const Word* inputs,
                                           const Word* weights, Word* unpacked) {
  Words first[kPanelVectors], second[kPanelVectors];
  if constexpr (Unpacks) {
    ROPEWAY_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const Words packed = load<Words>(weights + v * kLanes);
      first[v] = look_up_low_nibbles(kFlippedLevels.bytes, packed);
      second[v] = Int4::unpack(packed, 1);
      store(unpacked + v * kLanes, first[v]);
      store(unpacked + kPanelColumns + v * kLanes, second[v]);
    }
  } else {
    load_panel_row(first, unpacked);
    load_panel_row(second, unpacked + kPanelColumns);
  }
  ROPEWAY_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const Words even = Words{} + inputs[row * kChunkWords];
    const Words odd = Words{} + inputs[row * kChunkWords + 1];
    ROPEWAY_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      sums[row][v] = dot_int8(sums[row][v], add_bytes(even, second[v]), add_bytes(odd, first[v]));
    }
  }
}

}  // namespace
}  // namespace ropeway
