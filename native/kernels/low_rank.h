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

template <class Element>
ROPEWAY_INLINE Floats project_up(const LowRankRow& row, int column) {
  const UpChunk& chunk = row.low_rank->up_chunks[column / kChunkWords];
  const auto* weights = static_cast<const Element*>(row.low_rank->up);
  weights += chunk.first_weight;
  const int lane = unsigned(column) % kChunkWords;
  Floats sums[kRankStep] = {};  // Several, so that no addition waits for the one before.
  for (int rank = chunk.first_rank; rank < chunk.end_rank; rank += kRankStep) {
    ROPEWAY_UNROLL
    for (int r = 0; r < kRankStep; ++r) {
      sums[r] =
          multiply_add(splat(row.projected[rank + r]), load_weights(weights, r, lane), sums[r]);
    }
    weights += kRankStep * kChunkWords;
  }
  static_assert(kRankStep == 4);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// One vector of a row's products, with its adapter's term if it has one.
ROPEWAY_INLINE Floats add_low_rank(Floats products, const LowRankRow& row, int column) {
  if (!row.low_rank) return products;
  return products + (row.low_rank->is_bfloat16 ? project_up<uint16_t>(row, column)
                                               : project_up<float>(row, column));
}

}  // namespace
}  // namespace ropeway
