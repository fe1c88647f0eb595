// Int4 products with half the multiplications, by Winograd's inner product:
//
//   x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1
//
// The last two terms are summed once per row and once per column. Two byte additions replace a dot
// product, which is a third faster where the processor has spare pipes for them. Inputs and levels
// have 7 bits, so nothing overflows, and the sums are the very integers that the plain way gives.
#pragma once

#include "formats.h"

namespace ropeway {
namespace {

// Stands for a panel of int4 weights that `widen_panel` has made bytes of.
struct PairedInt4 : Int4 {};

// Writes each step's two parts one after the other, and minus each column's sum of w0 * w1.
ROPEWAY_INLINE void widen_panel(const Word* weights, size_t steps, Word* widened,
                                int32_t* column_offsets) {
  Ints sums[kPanelVectors] = {};
  for (; steps > 0; --steps, weights += kPanelColumns, widened += 2 * kPanelColumns) {
    ROPEWAY_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const Words packed = load<Words>(weights + v * kLanes);
      const Words first = Int4::unpack(packed, 0), second = Int4::unpack(packed, 1);
      // x0 carries a bias of 128 into its sum, as the unsigned side must. Here x1's is cancelled.
      store(widened + v * kLanes, first ^ kByteSigns);
      store(widened + kPanelColumns + v * kLanes, second);
      sums[v] = dot_int8(sums[v], second ^ kByteSigns, first);
    }
  }
  ROPEWAY_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) store(column_offsets + v * kLanes, -sums[v]);
}

template <int Rows>
ROPEWAY_INLINE void multiply_pair_step(Ints (&sums)[Rows][kPanelVectors], const Word* inputs,
                                       const Word* widened) {
  Words first[kPanelVectors], second[kPanelVectors];
  load_panel_row(first, widened);
  load_panel_row(second, widened + kPanelColumns);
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
