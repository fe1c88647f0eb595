// Rows times a packed matrix. Each output is one running sum over its inputs in order, whatever
// tile it falls in.
#pragma once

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

// Memory to draw into the cache, a little at every step of a tile.
struct Prefetch {
  uintptr_t address;
  size_t bytes_per_step;
};

template <class F, int Rows>
__attribute__((noinline)) void multiply_tile(const Product& product, const PanelTask& task,
                                             int first_row, Prefetch prefetch) {
  const MatrixView& matrix = product.matrix;
  const EncodedRows& rows = product.input;
  const int panel = task.panel;
  const int32_t* offsets = F::kPaired ? matrix.column_pair_offsets : matrix.column_offsets;
  typename F::Sums sums[Rows][kPanelVectors];
  ROPEWAY_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    const int column = column_index(matrix, panel, v);
    ROPEWAY_UNROLL
    for (int row = 0; row < Rows; ++row) {
      sums[row][v] = typename F::Sums{};
      if constexpr (F::kQuantized) sums[row][v] = load<Ints>(offsets + column);
      if constexpr (F::kPaired) sums[row][v] -= rows.pair_sums[first_row + row];
      if (column >= matrix.output_width) continue;
      __builtin_prefetch(product.output + (first_row + row) * product.output_stride + column, 1);
    }
  }

  const Word* weights = matrix.panels + panel * matrix.panel_words;
  [[maybe_unused]] Word* unpacked = task.pairing_scratch;
  const Word* chunk = rows.words + size_t(first_row) * rows.row_words;
  const int chunk_stride = rows.rows_per_tile * kChunkWords;
  for (int chunks_left = rows.row_words / kChunkWords; chunks_left > 0; --chunks_left) {
#pragma GCC unroll 1
    for (int word = 0; word < kChunkWords; word += F::kParts, weights += kPanelColumns) {
      ROPEWAY_UNROLL
      for (int offset = 0; offset < kStepBytes; offset += kLineBytes) {
        __builtin_prefetch(reinterpret_cast<const void*>(prefetch.address + offset), 0, 2);
      }
      prefetch.address += prefetch.bytes_per_step;
      if constexpr (F::kPaired) {
        multiply_pair_step<F::kUnpacks>(sums, chunk + word, weights, unpacked);
        unpacked += 2 * kPanelColumns;
      } else {
        Words step_weights[kPanelVectors];
        load_panel_row(step_weights, weights);
        multiply_step<F, kChunkWords>(sums, chunk + word, step_weights);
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
void multiply_tiles(const Product& product, const PanelTask& task, int first_tile, int end_tile,
                    Prefetch& prefetch) {
  const EncodedRows& rows = product.input;
  for (int tile = first_tile; tile < end_tile; ++tile) {
    const int first_row = tile * rows.rows_per_tile;
    with_constant<kTileRows>(
        smaller(rows.rows_per_tile, rows.row_count - first_row),
        [&]<int Rows>() { multiply_tile<F, Rows>(product, task, first_row, prefetch); });
    prefetch.address += product.matrix.panel_words / kPanelColumns * prefetch.bytes_per_step;
  }
}

// A lone tile is bound by memory, and streams. Several are bound by arithmetic, and would stall in
// the first of them: so each fetches its share of the next panel.
ROPEWAY_INLINE Prefetch plan_prefetch(const MatrixView& matrix, const PanelTask& task) {
  const size_t tile_count = task.end_tile - task.first_tile;
  if (tile_count == 1) {
    const Word* weights = matrix.panels + task.panel * matrix.panel_words;
    return {reinterpret_cast<uintptr_t>(weights) + kStreamAheadBytes, kStepBytes};
  }
  const size_t steps = matrix.panel_words / kPanelColumns * tile_count;
  const size_t bytes_per_step = (task.upcoming_words * sizeof(Word) + steps - 1) / steps;
  return {reinterpret_cast<uintptr_t>(task.upcoming), smaller<size_t>(bytes_per_step, kStepBytes)};
}

template <class F>
void multiply_panel(const Product& product, const PanelTask& task) {
  Prefetch prefetch = plan_prefetch(product.matrix, task);
  if constexpr (F::kCanPair) {
    const int second_tile = task.first_tile + 1;
    if (task.pairing_scratch && second_tile < task.end_tile) {
      multiply_tiles<PairedInt4<true>>(product, task, task.first_tile, second_tile, prefetch);
      multiply_tiles<PairedInt4<false>>(product, task, second_tile, task.end_tile, prefetch);
      return;
    }
  }
  multiply_tiles<F>(product, task, task.first_tile, task.end_tile, prefetch);
}

}  // namespace
}  // namespace ropeway
