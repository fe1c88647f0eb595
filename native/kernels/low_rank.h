// An adapter's term of a product: `up @ (down @ input)`, in float32 whatever the matrix's format.
#pragma once

#include "kernels/encoding.h"

namespace ropeway {
namespace {

constexpr int kDownAheadBytes = 4096;

// One vector of a block's weights, for its `r`th rank.
template <class Element>
ROPEWAY_INLINE Floats load_weights(const Element* block, int r, int lane) {
  if constexpr (sizeof(Element) == sizeof(float)) {
    return load<Floats>(block + r * kChunkWords + lane);
  } else {
    const Words pairs = load<Words>(block + 2 * (r / 2 * kChunkWords + lane));
    return (Floats)(r % 2 ? pairs & 0xFFFF0000 : pairs << 16);
  }
}

// The running sums of one vector of every chunk. A block's later vectors find it in the cache.
template <class Element, int Rows>
ROPEWAY_INLINE void sum_down(const DownTask& task, const Element* weights, int vector,
                             Floats (&parts)[Rows][kRankStep][kSumVectors]) {
  const int width = task.low_rank->input_width, lane = vector * kLanes;
  Floats sums[Rows][kRankStep] = {};
  for (int chunk = 0; chunk < width; chunk += kChunkWords, weights += kRankStep * kChunkWords) {
    ROPEWAY_UNROLL
    for (size_t byte = 0; byte < kRankStep * kChunkWords * sizeof(Element); byte += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(weights) +
                                                       kDownAheadBytes + byte));
    }
    ROPEWAY_UNROLL
    for (int r = 0; r < kRankStep; ++r) {
      const Floats factors = load_weights(weights, r, lane);
      ROPEWAY_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Floats inputs = load<Floats>(task.inputs + row * width + chunk + lane);
        sums[row][r] = multiply_add(inputs, factors, sums[row][r]);
      }
    }
  }
  ROPEWAY_UNROLL
  for (int i = 0; i < Rows * kRankStep; ++i) {
    parts[i / kRankStep][i % kRankStep][vector] = sums[i / kRankStep][i % kRankStep];
  }
}

template <class Element, int Rows>
void project_rows_down(const DownTask& task) {
  static_assert(kChunkWords == kSumLanes);
  const auto* weights = static_cast<const Element*>(task.low_rank->down);
  for (int rank = task.first_rank; rank < task.end_rank; rank += kRankStep) {
    Floats parts[Rows][kRankStep][kSumVectors];
    for (int v = 0; v < kSumVectors; ++v) {
      sum_down(task, weights + size_t(rank) * task.low_rank->input_width, v, parts);
    }
    ROPEWAY_UNROLL
    for (int row = 0; row < Rows; ++row) {
      ROPEWAY_UNROLL
      for (int r = 0; r < kRankStep; ++r) task.outputs[row][rank + r] = sum_parts(parts[row][r]);
    }
  }
}

void project_down(const DownTask& task) {
  with_constant<kDownRows>(task.row_count, [&]<int Rows>() {
    if (task.low_rank->is_bfloat16) return project_rows_down<uint16_t, Rows>(task);
    project_rows_down<float, Rows>(task);
  });
}

// Adds to `Count` vectors of one row, whose chunks have equally many ranks. Together they have
// enough sums that no addition waits for the one before.
template <class Element, int Count>
ROPEWAY_INLINE void project_up(const LowRankRow& row, const int* columns, Floats* products) {
  const Element* weights[Count];
  const float* projected[Count];
  int rank_count = 0;
  ROPEWAY_UNROLL
  for (int v = 0; v < Count; ++v) {
    const UpChunk& chunk = row.low_rank->up_chunks[unsigned(columns[v]) / kChunkWords];
    const size_t lane = unsigned(columns[v]) % kChunkWords * (sizeof(Word) / sizeof(Element));
    weights[v] = static_cast<const Element*>(row.low_rank->up) + chunk.first_weight + lane;
    projected[v] = row.projected + chunk.first_rank;
    rank_count = chunk.end_rank - chunk.first_rank;
  }
  Floats sums[Count][kRankStep] = {};
  for (ptrdiff_t rank = 0; rank < rank_count; rank += kRankStep) {
    ROPEWAY_UNROLL
    for (int i = 0; i < Count * kRankStep; ++i) {
      const int v = i / kRankStep, r = i % kRankStep;
      sums[v][r] = multiply_add(splat(projected[v][rank + r]),
                                load_weights(weights[v] + rank * kChunkWords, r, 0), sums[v][r]);
    }
  }
  static_assert(kRankStep == 4);
  ROPEWAY_UNROLL
  for (int v = 0; v < Count; ++v) {
    products[v] += (sums[v][0] + sums[v][1]) + (sums[v][2] + sums[v][3]);
  }
}

template <class Element>
ROPEWAY_INLINE void add_low_rank(const LowRankRow& row, const int (&columns)[kPanelVectors],
                                 Floats* products) {
  const auto rank_count = [&](int v) ROPEWAY_INLINE_LAMBDA {
    const UpChunk& chunk = row.low_rank->up_chunks[unsigned(columns[v]) / kChunkWords];
    return chunk.end_rank - chunk.first_rank;
  };
  for (int v = 0; v < kPanelVectors; v += 2) {
    if (rank_count(v) == rank_count(v + 1)) {
      project_up<Element, 2>(row, columns + v, products + v);
    } else {
      for (int i = v; i < v + 2; ++i) project_up<Element, 1>(row, columns + i, products + i);
    }
  }
}

// Adds each row's term, if it has an adapter, to a tile of products.
__attribute__((noinline)) void add_low_ranks(const Product& product, int panel, int first_row,
                                             int row_count, Floats (*tile)[kPanelVectors]) {
  int columns[kPanelVectors];
  for (int v = 0; v < kPanelVectors; ++v) columns[v] = column_index(product.matrix, panel, v);
  for (int i = 0; i < row_count; ++i) {
    const LowRankRow row = product.low_rank_rows[first_row + i];
    if (!row.low_rank) continue;
    if (row.low_rank->is_bfloat16) {
      add_low_rank<uint16_t>(row, columns, tile[i]);
    } else {
      add_low_rank<float>(row, columns, tile[i]);
    }
  }
}

}  // namespace
}  // namespace ropeway
