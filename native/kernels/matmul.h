// Rows times a packed matrix. Each output is one running sum over its inputs in order, whatever
// tile it falls in.
#pragma once

#include <type_traits>

#include "elementary.h"
#include "paired.h"

namespace ropeway {
namespace {

// How far a lone tile fetches ahead of itself: enough to cover memory latency at full bandwidth.
constexpr int kStreamAheadBytes = 4096;
constexpr int kStepBytes = kPanelColumns * sizeof(Word);
constexpr int kLineBytes = kChunkWords * sizeof(Word);

// Bias, activation, gate and residual, for a tile of finished products.
void finish_tile(const Product& product, int panel, int first_row, int row_count,
                 const Floats (*tile)[kPanelVectors]) {
  const MatrixView& matrix = product.matrix;
  const Activation activation = product.activation;
  const bool gated = matrix.gated, accumulate = product.accumulate;
  const size_t stride = product.output_stride;
  for (int v = 0; v < kPanelVectors; v += gated ? 2 : 1) {
    const int column = column_index(matrix, panel, v);
    const Floats bias = load<Floats>(matrix.biases + column);
    const Floats up_bias = load<Floats>(matrix.biases + column + (gated ? matrix.output_width : 0));
    float* output = product.output + first_row * stride + column;
    for (int row = 0; row < row_count; ++row, output += stride) {
      Floats value = activate(activation, tile[row][v] + bias);
      if (gated) value *= tile[row][v + 1] + up_bias;
      if (accumulate) value += load<Floats>(output);
      store(output, value);
    }
  }
}

// A panel, and memory to draw into the cache a little at each of its steps.
struct PanelPass {
  int panel;
  const Word* weights;
  const int32_t* column_offsets[kPanelVectors];
  uintptr_t prefetch_address;
  size_t prefetch_bytes_per_step;
};

template <class F, int Rows>
__attribute__((noinline)) void multiply_tile(const Product& product, const PanelPass& pass,
                                             int first_row) {
  constexpr bool kPaired = std::is_same_v<F, PairedInt4>;
  const MatrixView& matrix = product.matrix;
  const EncodedRows& rows = product.input;
  const int panel = pass.panel;
  typename F::Sums sums[Rows][kPanelVectors];
  ROPEWAY_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    ROPEWAY_UNROLL
    for (int row = 0; row < Rows; ++row) {
      sums[row][v] = typename F::Sums{};
      if constexpr (F::kQuantized) sums[row][v] = load<Ints>(pass.column_offsets[v]);
      if constexpr (kPaired) sums[row][v] -= rows.pair_sums[first_row + row];
    }
  }

  for (int row = first_row; row < first_row + Rows; ++row) {
    for (int v = 0; v < kPanelVectors; v += matrix.gated ? 2 : 1) {
      __builtin_prefetch(
          product.output + row * product.output_stride + column_index(matrix, panel, v), 1);
    }
  }

  const Word* weights = pass.weights;
  const Word* chunk = rows.words + size_t(first_row) * rows.row_words;
  const int chunk_stride = rows.rows_per_tile * kChunkWords;
  uintptr_t prefetch_address = pass.prefetch_address;
  for (int chunks_left = rows.row_words / kChunkWords; chunks_left > 0; --chunks_left) {
#pragma GCC unroll 1
    for (int word = 0; word < kChunkWords; word += F::kParts) {
      ROPEWAY_UNROLL
      for (int offset = 0; offset < kStepBytes; offset += kLineBytes) {
        __builtin_prefetch(reinterpret_cast<const void*>(prefetch_address + offset), 0, 2);
      }
      prefetch_address += pass.prefetch_bytes_per_step;
      if constexpr (kPaired) {
        multiply_pair_step(sums, chunk + word, weights);
        weights += 2 * kPanelColumns;
      } else {
        Words step_weights[kPanelVectors];
        load_panel_row(step_weights, weights);
        multiply_step<F, kChunkWords>(sums, chunk + word, step_weights);
        weights += kPanelColumns;
      }
    }
    chunk += chunk_stride;
  }

  Floats tile[Rows][kPanelVectors];
  ROPEWAY_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    ROPEWAY_UNROLL
    for (int row = 0; row < Rows; ++row) {
      tile[row][v] = __builtin_convertvector(sums[row][v], Floats);
      if constexpr (F::kQuantized) {
        tile[row][v] *= load<Floats>(matrix.column_scales + column_index(matrix, panel, v));
        tile[row][v] *= rows.scales[first_row + row];
      }
    }
  }
  finish_tile(product, panel, first_row, Rows, tile);
}

template <class F>
ROPEWAY_INLINE void multiply_tiles(const Product& product, const PanelTask& task, PanelPass pass) {
  const EncodedRows& rows = product.input;
  for (int tile = task.first_tile; tile < task.end_tile; ++tile) {
    const int first_row = tile * rows.rows_per_tile;
    with_constant<kTileRows>(smaller(rows.rows_per_tile, rows.row_count - first_row),
                             [&]<int Rows>() { multiply_tile<F, Rows>(product, pass, first_row); });
    pass.prefetch_address +=
        product.matrix.panel_words / kPanelColumns * pass.prefetch_bytes_per_step;
  }
}

template <class F>
void multiply_panel(const Product& product, const PanelTask& task) {
  const MatrixView& matrix = product.matrix;
  const size_t steps = matrix.panel_words / kPanelColumns;
  const Word* weights = matrix.panels + task.panel * matrix.panel_words;
  PanelPass pass = {task.panel,
                    weights,
                    {},
                    reinterpret_cast<uintptr_t>(weights) + kStreamAheadBytes,
                    kStepBytes};
  for (int v = 0; v < kPanelVectors; ++v) {
    pass.column_offsets[v] = matrix.column_offsets + column_index(matrix, task.panel, v);
  }
  // A lone tile is bound by memory, and streams. Several are bound by arithmetic, and would stall
  // in the first of them: so each fetches its share of the next panel.
  const size_t tile_count = task.end_tile - task.first_tile, all_steps = steps * tile_count;
  if (tile_count == 1) return multiply_tiles<F>(product, task, pass);
  pass.prefetch_address = reinterpret_cast<uintptr_t>(task.upcoming);
  pass.prefetch_bytes_per_step =
      smaller<size_t>(kStepBytes, (task.upcoming_words * sizeof(Word) + all_steps - 1) / all_steps);

  if constexpr (F::kCanPair) {
    if (task.pairing_scratch) {
      int32_t column_offsets[kPanelColumns];
      widen_panel(weights, steps, task.pairing_scratch, column_offsets);
      pass.weights = task.pairing_scratch;
      for (int v = 0; v < kPanelVectors; ++v) pass.column_offsets[v] = column_offsets + v * kLanes;
      return multiply_tiles<PairedInt4>(product, task, pass);
    }
  }
  multiply_tiles<F>(product, task, pass);
}

}  // namespace
}  // namespace ropeway
