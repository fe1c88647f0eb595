// Rows times a packed matrix. Each output is one running sum over its inputs in order, whatever
// tile it falls in.
#pragma once

#include "quantize.h"

namespace ropeway {
namespace {

// How far a lone tile fetches ahead of itself: enough to cover memory latency at full bandwidth.
constexpr int kStreamAheadBytes = 4096;
constexpr int kStepBytes = kPanelColumns * sizeof(Word);
constexpr int kLineBytes = kChunkWords * sizeof(Word);

template <class F>
void encode_row(const MatrixView& matrix, float* values, const EncodedRows& rows, int row) {
  constexpr int kChunkValues = kChunkWords * F::kInputsPerWord;
  const int place = row % rows.rows_per_tile;
  Word* chunk = rows.words + size_t(row - place) * rows.row_words + place * kChunkWords;
  [[maybe_unused]] float inverse_step = 1;
  if constexpr (F::kQuantized) {
    const auto evened = [&](int i) {
      return (load<Floats>(values + i) - load<Floats>(matrix.input_means + i)) *
             load<Floats>(matrix.input_scales + i);
    };
    rows.scales[row] = int8_step(rotate(matrix.input_width, evened, values));
    inverse_step = 1 / rows.scales[row];
  }
  for (int start = 0; start < matrix.input_width; start += kChunkValues) {
    ROPEWAY_UNROLL
    for (int i = 0; i < kChunkValues; i += kLanes) {
      const Floats vector = load<Floats>(values + start + i);
      if constexpr (F::kQuantized) {
        store(chunk + i / 4, round_to_bytes(vector, inverse_step, kInt8InputBias));
      } else {
        F::store_inputs(chunk + i / F::kInputsPerWord, vector);
      }
    }
    chunk += rows.rows_per_tile * kChunkWords;
  }
}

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
__attribute__((noinline)) void multiply_tile(const Product& product, int panel, int first_row,
                                             Prefetch prefetch) {
  constexpr int kLinesPerStep = kStepBytes / kLineBytes;
  const MatrixView& matrix = product.matrix;
  const EncodedRows& rows = product.input;
  typename F::Sums sums[Rows][kPanelVectors];
  ROPEWAY_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    typename F::Sums start = {};
    if constexpr (F::kQuantized) {
      start = load<Ints>(matrix.column_offsets + column_index(matrix, panel, v));
    }
    ROPEWAY_UNROLL
    for (int row = 0; row < Rows; ++row) sums[row][v] = start;
  }

  const Word* weights = matrix.panels + panel * matrix.panel_words;
  const Word* chunk = rows.words + size_t(first_row) * rows.row_words;
  const int chunk_stride = rows.rows_per_tile * kChunkWords;
  for (int chunks_left = rows.row_words / kChunkWords; chunks_left > 0; --chunks_left) {
#pragma GCC unroll 2
    for (int word = 0; word < kChunkWords; word += F::kParts) {
      ROPEWAY_UNROLL
      for (int line = 0; line < kLinesPerStep; ++line) {
        __builtin_prefetch(reinterpret_cast<const void*>(prefetch.address + line * kLineBytes), 0,
                           2);
      }
      prefetch.address += prefetch.bytes_per_step;
      Words step_weights[kPanelVectors];
      load_panel_row(step_weights, weights);
      multiply_step<F, kChunkWords>(sums, chunk + word, step_weights);
      weights += kPanelColumns;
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
void multiply_panel(const Product& product, int panel, int first_tile, int end_tile,
                    const Word* upcoming, size_t upcoming_words) {
  const MatrixView& matrix = product.matrix;
  const EncodedRows& rows = product.input;
  const size_t steps = matrix.panel_words / kPanelColumns, tile_count = end_tile - first_tile;
  // A lone tile is bound by memory, and streams. Several are bound by arithmetic, and would stall
  // in the first of them: so each fetches its share of the next panel.
  Prefetch prefetch;
  if (tile_count == 1) {
    const Word* weights = matrix.panels + panel * matrix.panel_words;
    prefetch = {reinterpret_cast<uintptr_t>(weights) + kStreamAheadBytes, kStepBytes};
  } else {
    const size_t all_steps = steps * tile_count;
    const size_t bytes_per_step = (upcoming_words * sizeof(Word) + all_steps - 1) / all_steps;
    prefetch = {reinterpret_cast<uintptr_t>(upcoming), smaller<size_t>(bytes_per_step, kStepBytes)};
  }
  for (int tile = first_tile; tile < end_tile; ++tile) {
    const int first_row = tile * rows.rows_per_tile;
    with_constant<kTileRows>(
        smaller(rows.rows_per_tile, rows.row_count - first_row),
        [&]<int Rows>() { multiply_tile<F, Rows>(product, panel, first_row, prefetch); });
    prefetch.address += steps * prefetch.bytes_per_step;
  }
}

}  // namespace
}  // namespace ropeway
