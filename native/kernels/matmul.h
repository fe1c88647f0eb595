// Rows times a packed matrix. Each output is one running sum over its inputs in order, whatever
// tile it falls in.
#pragma once

#include <type_traits>

#include "kernels/compressed.h"
#include "kernels/elementary.h"
#include "kernels/fixed_point.h"
#include "kernels/low_rank.h"
#include "kernels/winograd.h"

namespace ropeway {
namespace {

// How far a lone tile fetches ahead of itself: enough to cover memory latency at full bandwidth.
constexpr int kStreamAheadBytes = 6144;
constexpr int kGeluRows = 4 / kPanelVectors;

void finish_rows(const Product& product, int panel, int first_row, int row_count,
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

// What an encoder's MLP expansion ends with.
void finish_gelu_rows(const Product& product, int panel, int first_row,
                      const Floats (*tile)[kPanelVectors]) {
  const int column = panel * kPanelColumns;
  Floats values[kGeluRows * kPanelVectors];
  ROPEWAY_UNROLL
  for (int i = 0; i < kGeluRows * kPanelVectors; ++i) {
    const int v = i % kPanelVectors;
    values[i] =
        tile[i / kPanelVectors][v] + load<Floats>(product.matrix.biases + column + v * kLanes);
  }
  gelu(values);
  float* output = product.output + first_row * product.output_stride + column;
  ROPEWAY_UNROLL
  for (int i = 0; i < kGeluRows * kPanelVectors; ++i) {
    store(output + i / kPanelVectors * product.output_stride + i % kPanelVectors * kLanes,
          values[i]);
  }
}

void finish_clamped_rows(const Product& product, int panel, int first_row, int row_count,
                         const Floats (*tile)[kPanelVectors]) {
  const MatrixView& matrix = product.matrix;
  const Floats limit = splat(product.clamped_gate->limit);
  for (int v = 0; v < kPanelVectors; v += 2) {
    const int column = column_index(matrix, panel, v);
    const float* biases = matrix.biases + column;
    for (int row = 0; row < row_count; ++row) {
      const Floats gate = smaller(limit, tile[row][v] + load<Floats>(biases));
      const Floats up = tile[row][v + 1] + load<Floats>(biases + matrix.output_width);
      store(product.output + (first_row + row) * product.output_stride + column,
            times_sigmoid(gate, gate * product.clamped_gate->alpha) *
                (larger(-limit, smaller(limit, up)) + 1.0f));
    }
  }
}

// Adapter, bias, activation, gate and residual, for a tile of finished products.
__attribute__((noinline)) void finish_tile(const Product& product, int panel, int first_row,
                                           int row_count, Floats (*tile)[kPanelVectors]) {
  if (product.clamped_gate) return finish_clamped_rows(product, panel, first_row, row_count, tile);
  if (product.low_rank_rows) add_low_ranks(product, panel, first_row, row_count, tile);
  if (product.activation == Activation::kGelu && !product.matrix.gated && !product.accumulate) {
    for (; row_count >= kGeluRows;
         row_count -= kGeluRows, first_row += kGeluRows, tile += kGeluRows) {
      finish_gelu_rows(product, panel, first_row, tile);
    }
  }
  finish_rows(product, panel, first_row, row_count, tile);
}

// An expert's biases and scales are needed only after its product, and no cache holds them.
ROPEWAY_INLINE void prefetch_columns(const MatrixView& matrix, const float* values, int panel) {
  ROPEWAY_UNROLL
  for (int v = 0; v < kPanelVectors; ++v)
    __builtin_prefetch(values + column_index(matrix, panel, v));
}

template <class F>
ROPEWAY_INLINE void prefetch_panel_columns(const MatrixView& matrix, int panel) {
  prefetch_columns(matrix, matrix.biases, panel);
  if constexpr (F::kQuantized || F::kFixedPoint)
    prefetch_columns(matrix, matrix.column_scales, panel);
}

// Keeps a step's weights for the other tiles, in the form that they are multiplied in.
template <class F>
ROPEWAY_INLINE void store_unpacked(Word* to, const Words (&weights)[kPanelVectors]) {
  ROPEWAY_UNROLL
  for (int i = 0; i < F::kParts * kPanelVectors; ++i) {
    store(to + i * kLanes, F::unpack(weights[i % kPanelVectors], i / kPanelVectors));
  }
}

// Memory to draw into the cache, a little for each word of inputs that a tile passes.
struct Prefetch {
  uintptr_t address;
  size_t bytes_per_word;
};

// Runs along a tile's inputs, calling `step(inputs)` at every `InputWords`th word.
template <class F, int InputWords, class Step>
ROPEWAY_INLINE void for_each_step(const EncodedRows& rows, int first_row, Prefetch prefetch,
                                  const Step& step) {
  const Word* chunk = rows.words + size_t(first_row) * rows.row_words;
  const int chunk_stride = rows.rows_per_tile * kChunkWords;
  for (int chunks_left = rows.row_words / kChunkWords; chunks_left > 0; --chunks_left) {
#pragma GCC unroll 1
    for (int word = 0; word < kChunkWords; word += InputWords) {
      ROPEWAY_UNROLL
      for (int offset = 0; offset < F::kStepWords; offset += kChunkWords) {
        __builtin_prefetch(reinterpret_cast<const Word*>(prefetch.address) + offset, 0, 2);
      }
      prefetch.address += prefetch.bytes_per_word * InputWords;
      step(chunk + word);
    }
    chunk += chunk_stride;
  }
}

template <class F, int Rows>
ROPEWAY_INLINE void start_sums(const Product& product, int panel, int first_row,
                               typename F::Sums (&sums)[Rows][kPanelVectors]) {
  const MatrixView& matrix = product.matrix;
  const EncodedRows& rows = product.input;
  const int32_t* offsets = F::kWinograd ? matrix.column_winograd_terms : matrix.column_offsets;
  ROPEWAY_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    const int column = column_index(matrix, panel, v);
    ROPEWAY_UNROLL
    for (int row = 0; row < Rows; ++row) {
      sums[row][v] = typename F::Sums{};
      if constexpr (F::kQuantized) sums[row][v] = load<Ints>(offsets + column);
      if constexpr (F::kWinograd) sums[row][v] -= rows.winograd_terms[first_row + row];
      if (column >= matrix.output_width) continue;
      __builtin_prefetch(product.output + (first_row + row) * product.output_stride + column, 1);
    }
  }
}

template <class F, int Rows>
ROPEWAY_INLINE void multiply_tile_step(typename F::Sums (&sums)[Rows][kPanelVectors],
                                       const Word* inputs, const Words (&weights)[kPanelVectors]) {
  if constexpr (std::is_same_v<F, Int4> && kHasPairSums) {
    multiply_int4_step(sums, inputs, weights);
  } else {
    multiply_step<F, kChunkWords>(sums, inputs, weights);
  }
}

template <class F, int Rows>
ROPEWAY_INLINE void finish_sums(const Product& product, int panel, int first_row,
                                typename F::Sums (&sums)[Rows][kPanelVectors]) {
  const MatrixView& matrix = product.matrix;
  Floats tile[Rows][kPanelVectors];
  ROPEWAY_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    ROPEWAY_UNROLL
    for (int row = 0; row < Rows; ++row) {
      tile[row][v] = __builtin_convertvector(sums[row][v], Floats);
      if constexpr (F::kQuantized || F::kFixedPoint) {
        tile[row][v] *= load<Floats>(matrix.column_scales + column_index(matrix, panel, v));
        tile[row][v] *= product.input.scales[first_row + row];
      }
    }
  }
  finish_tile(product, panel, first_row, Rows, tile);
}

template <class F, int Rows>
__attribute__((noinline)) void multiply_tile(const Product& product, const PanelTask& task,
                                             const Word* weights, int first_row,
                                             Prefetch prefetch) {
  const EncodedRows& rows = product.input;
  typename F::Sums sums[Rows][kPanelVectors];
  start_sums<F>(product, task.panel, first_row, sums);
  [[maybe_unused]] Word* unpacked = task.unpacked;
  if constexpr (F::kCompressed) {
    typename F::Reader reader(product.matrix, task.panel);
    for_each_step<F, 2 * F::kParts>(
        rows, first_row, prefetch, [&](const Word* inputs) ROPEWAY_INLINE_LAMBDA {
          Words steps[2][kPanelVectors];
          reader.read(steps);
          ROPEWAY_UNROLL
          for (int i = 0; i < 2; ++i, unpacked += F::kParts * kPanelColumns) {
            if constexpr (F::kKeeps) store_unpacked<F>(unpacked, steps[i]);
            multiply_step<F, kChunkWords>(sums, inputs + i * F::kParts, steps[i]);
          }
        });
  } else {
    for_each_step<F, F::kStepsAtOnce * F::kParts>(
        rows, first_row, prefetch, [&](const Word* inputs) ROPEWAY_INLINE_LAMBDA {
          ROPEWAY_UNROLL
          for (int i = 0; i < F::kStepsAtOnce; ++i, inputs += F::kParts, weights += kPanelColumns) {
            Words step_weights[kPanelVectors];
            load_panel_row(step_weights, weights);
            if constexpr (F::kWinograd) {
              multiply_winograd_step<F::kUnpacks>(sums, inputs, weights, unpacked);
              unpacked += 2 * kPanelColumns;
            } else {
              multiply_tile_step<F>(sums, inputs, step_weights);
            }
          }
        });
  }
  finish_sums<F>(product, task.panel, first_row, sums);
}

// A lone tile is bound by memory, and streams. Several are bound by arithmetic, and would stall in
// the first of them: so each fetches its share of the next panel.
ROPEWAY_INLINE Prefetch plan_prefetch(const Product& product, const PanelTask& task,
                                      const Word* weights) {
  const size_t row_words = product.input.row_words, tile_count = task.end_tile - task.first_tile;
  const size_t full_rate = product.matrix.panel_words * sizeof(Word) / row_words;
  if (tile_count == 1) return {reinterpret_cast<uintptr_t>(weights) + kStreamAheadBytes, full_rate};
  const size_t all_words = row_words * tile_count;
  return {reinterpret_cast<uintptr_t>(task.upcoming),
          smaller(full_rate, (task.upcoming_words * sizeof(Word) + all_words - 1) / all_words)};
}

// The first tile reads the panel as `First`, and the others read `rest_weights` as `Rest`.
template <class First, class Rest = First>
void multiply_tiles(const Product& product, const PanelTask& task,
                    const Word* rest_weights = nullptr) {
  const EncodedRows& rows = product.input;
  const Word* weights = product.matrix.panels + task.panel * product.matrix.panel_words;
  Prefetch prefetch = plan_prefetch(product, task, weights);
  prefetch_panel_columns<First>(product.matrix, task.panel);
  for (int tile = task.first_tile; tile < task.end_tile; ++tile) {
    const int first_row = tile * rows.rows_per_tile;
    with_constant<kTileRows>(
        smaller(rows.rows_per_tile, rows.row_count - first_row), [&]<int Rows>() {
          if (tile == task.first_tile) {
            multiply_tile<First, Rows>(product, task, weights, first_row, prefetch);
          } else {
            multiply_tile<Rest, Rows>(product, task, rest_weights ? rest_weights : weights,
                                      first_row, prefetch);
          }
        });
    prefetch.address += rows.row_words * prefetch.bytes_per_word;
  }
}

template <class F>
void multiply_panel(const Product& product, const PanelTask& task) {
  if constexpr (F::kHasWinograd) {
    if (task.has_spare_adders && task.end_tile - task.first_tile > 1) {
      return multiply_tiles<WinogradInt4<true>, WinogradInt4<false>>(product, task);
    }
  }
  multiply_tiles<F>(product, task);
}

#if defined(ROPEWAY_CAN_COMPRESS)
void multiply_compressed_panel(const Product& product, const PanelTask& task) {
  if (task.end_tile - task.first_tile == 1) return multiply_tiles<Compressed<false>>(product, task);
  multiply_tiles<Compressed<true>, Decompressed>(product, task, task.unpacked);
}
#endif

}  // namespace
}  // namespace ropeway
