// Int8 and int4 products on x86 without VNNI, a quad at a time: see quads.h.
//
// A quad's weights stay in registers while they meet many rows, whose sums wait in the first cache.
// The sums are the very integers that any other set gives.
#pragma once

#include "kernels/matmul.h"
#include "kernels/quads.h"

#if defined(ROPEWAY_HAS_PAIR_SUMS)

namespace ropeway {
namespace {

constexpr int kQuadPassRows = 48;
// Fewer rows gain nothing: they wait for memory, and share too little of each quad's unpacking.
constexpr int kLeastQuadRows = 7;

// The weights of one quad of a panel.
template <class F>
struct Quad {
  static constexpr bool kIsInt8 = F::kParts == 1;
  static constexpr int kPanelWords = kQuadWords / F::kParts * kPanelColumns;

  Words weights[kQuadWords][kPanelVectors];
  Words biases[kPanelVectors];  // What the bias of int8 inputs adds, which may wrap around.

  ROPEWAY_INLINE explicit Quad(const Word* from) {
    const auto ahead = reinterpret_cast<uintptr_t>(from) + kStreamAheadBytes;
    ROPEWAY_UNROLL
    for (int word = 0; word < kPanelWords; word += kChunkWords) {
      __builtin_prefetch(reinterpret_cast<const Word*>(ahead) + word, 0, 2);
    }
    ROPEWAY_UNROLL
    for (int i = 0; i < kQuadWords; ++i) {
      ROPEWAY_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const Words packed = load<Words>(from + i / F::kParts * kPanelColumns + v * kLanes);
        weights[i][v] = F::unpack(packed, i % F::kParts);
        if constexpr (kIsInt8) {
          const Words next = sum_pairs(Words{} + kByteSigns, packed);
          biases[v] = i == 0 ? next : add_pair_sums(biases[v], next);
        }
      }
    }
  }

  ROPEWAY_INLINE void multiply(const Word* inputs, Ints (&sums)[kPanelVectors]) const {
    Words pairs[kPanelVectors];
    ROPEWAY_UNROLL
    for (int i = 0; i < kQuadWords; ++i) {
      ROPEWAY_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const Words next = sum_pairs(Words{} + inputs[i], weights[i][v]);
        pairs[v] = i > 0     ? add_pair_sums(pairs[v], next)
                   : kIsInt8 ? subtract_pair_sums(next, biases[v])
                             : next;
      }
    }
    ROPEWAY_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) sums[v] += widen_pair_sums(pairs[v]);
  }
};

// Some rows that meet a whole panel together.
struct QuadPass {
  const Word* weights;
  int chunk_count;
  int chunk_stride;
  size_t row_count;
  const Word* rows[kQuadPassRows];
};

template <class F>
__attribute__((noinline)) void multiply_quads(const QuadPass& pass,
                                              Ints (*__restrict sums)[kPanelVectors]) {
  const Word* weights = pass.weights;
  const Word* const* const last = pass.rows + pass.row_count - 1;
  const size_t stride = pass.chunk_stride, end = pass.chunk_count * stride;
  for (size_t chunk = 0; chunk < end; chunk += stride) {
#pragma GCC unroll 1
    for (size_t word = chunk; word < chunk + kChunkWords; word += kQuadWords) {
      const Quad<F> quad(weights);
      weights += Quad<F>::kPanelWords;
      const Word* const* row = pass.rows;
      auto* sum = sums;
      for (; row < last; row += 2) {
        quad.multiply(row[0] + word, *sum++);
        quad.multiply(row[1] + word, *sum++);
      }
      if (row == last) quad.multiply(*row + word, *sum);
    }
  }
}

// `first_row` is the first of a tile.
template <class F>
void multiply_pass(const Product& product, int panel, int first_row, int row_count) {
  const MatrixView& matrix = product.matrix;
  const EncodedRows& rows = product.input;
  QuadPass pass;
  pass.weights = matrix.panels + panel * matrix.panel_words;
  pass.chunk_count = rows.row_words / kChunkWords;
  pass.chunk_stride = rows.rows_per_tile * kChunkWords;
  pass.row_count = row_count;
  for (int first = 0; first < row_count; first += rows.rows_per_tile) {
    const Word* tile = rows.words + size_t(first_row + first) * rows.row_words;
    for (int i = 0; i < rows.rows_per_tile; ++i) pass.rows[first + i] = tile + i * kChunkWords;
  }
  Ints sums[kQuadPassRows][kPanelVectors];
  for (int v = 0; v < kPanelVectors; ++v) {
    const int column = column_index(matrix, panel, v);
    const Ints offsets = Quad<F>::kIsInt8 ? Ints{} : load<Ints>(matrix.column_offsets + column);
    for (int row = 0; row < row_count; ++row) sums[row][v] = offsets;
    if (column >= matrix.output_width || (v > 0 && kPanelColumns <= kChunkWords)) continue;
    for (int row = first_row; row < first_row + row_count; ++row) {
      __builtin_prefetch(product.output + row * product.output_stride + column, 1);
    }
  }
  multiply_quads<F>(pass, sums);
  Floats products[kQuadPassRows][kPanelVectors];
  for (int v = 0; v < kPanelVectors; ++v) {
    const Floats scales = load<Floats>(matrix.column_scales + column_index(matrix, panel, v));
    for (int row = 0; row < row_count; ++row) {
      products[row][v] =
          __builtin_convertvector(sums[row][v], Floats) * scales * rows.scales[first_row + row];
    }
  }
  finish_tile(product, panel, first_row, row_count, products);
}

template <class F>
void multiply_panel_by_quads(const Product& product, const PanelTask& task) {
  const int tile_rows = product.input.rows_per_tile, first_row = task.first_tile * tile_rows;
  const int end_row = smaller(task.end_tile * tile_rows, product.input.row_count);
  if (end_row - first_row < kLeastQuadRows) return multiply_panel<F>(product, task);
  prefetch_panel_columns<F>(product.matrix, task.panel);
  const int pass_rows = kQuadPassRows / tile_rows * tile_rows;
  for (int row = first_row; row < end_row; row += pass_rows) {
    multiply_pass<F>(product, task.panel, row, smaller(pass_rows, end_row - row));
  }
}

}  // namespace
}  // namespace ropeway

#endif
