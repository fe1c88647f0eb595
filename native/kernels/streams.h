// A few rows times several distant panels at once.
//
// So few rows mostly wait for memory. A core's prefetcher keeps few lines in flight for each stream
// of addresses, so several long streams are read faster than one. Each output's sum is the same as
// in a tile.
#pragma once

#include "kernels/grouped.h"
#include "kernels/matmul.h"

namespace ropeway {
namespace {

// From further ahead, fetching takes the place of the prefetcher, and is slower.
constexpr int kEachStreamAheadBytes = 768;

template <int Bytes>
ROPEWAY_INLINE void prefetch_stream(const Word* position) {
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(position) + kEachStreamAheadBytes;
  ROPEWAY_UNROLL
  for (int offset = 0; offset < Bytes; offset += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + offset), 0, 3);
  }
}

// Reads a panel that is not compressed.
struct PlainReader {
  const Word* words;

  ROPEWAY_INLINE PlainReader(const MatrixView& matrix, int panel)
      : words(matrix.panels + panel * matrix.panel_words) {}

  ROPEWAY_INLINE void read(Words (&steps)[1][kPanelVectors]) {
    load_panel_row(steps[0], words);
    words += kPanelColumns;
  }
  ROPEWAY_INLINE const Word* position() const { return words; }
};

template <class F, class Reader, int Rows>
__attribute__((noinline)) void multiply_tile_streams(const Product& product,
                                                     const StreamPanels& panels) {
  constexpr int kSteps = F::kCompressed ? 2 : 1;
  const MatrixView& matrix = product.matrix;
  static_assert(kStreamCount == 4);
  Reader readers[] = {
      {matrix, panels[0]}, {matrix, panels[1]}, {matrix, panels[2]}, {matrix, panels[3]}};
  typename F::Sums sums[kStreamCount][Rows][kPanelVectors];
  ROPEWAY_UNROLL
  for (int stream = 0; stream < kStreamCount; ++stream) {
    prefetch_panel_columns<F>(matrix, panels[stream]);
    start_sums<F>(product, panels[stream], 0, sums[stream]);
  }
  for (size_t word = 0, end = product.input.row_words; word < end; word += kSteps * F::kParts) {
    const Word* inputs = product.input.words + word + (Rows - 1) * (word & -kChunkWords);
    ROPEWAY_UNROLL
    for (int stream = 0; stream < kStreamCount; ++stream) {
      prefetch_stream<F::kStepWords * sizeof(Word)>(readers[stream].position());
      Words steps[kSteps][kPanelVectors];
      readers[stream].read(steps);
      ROPEWAY_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        multiply_tile_step<F>(sums[stream], inputs + i * F::kParts, steps[i]);
      }
    }
  }
  ROPEWAY_UNROLL
  for (int stream = 0; stream < kStreamCount; ++stream) {
    finish_sums<F>(product, panels[stream], 0, sums[stream]);
  }
}

template <class F, class Reader = PlainReader>
void multiply_streams(const Product& product, const StreamPanels& panels) {
  with_constant<(kTileRows < kMaxStreamRows ? kTileRows : kMaxStreamRows)>(
      product.input.row_count,
      [&]<int Rows>() { multiply_tile_streams<F, Reader, Rows>(product, panels); });
}

// Adds up one strip of each stream. They are all of this type.
template <int Type>
__attribute__((noinline)) void multiply_strip_streams(
    const Product& product, const Strip* strip, int strip_step,
    Floats (*__restrict totals)[kMaxStreamRows][kPanelVectors], int vector) {
  GroupReader<Type> weights[kStreamCount][1];
  const int row_count = product.input.row_count;
  ROPEWAY_UNROLL
  for (int stream = 0; stream < kStreamCount; ++stream) {
    weights[stream][0].words = product.matrix.panels + strip[stream * strip_step].first_word;
  }
  const auto* inputs = reinterpret_cast<const InputGroup*>(product.input.words);
  for (int group = 0; group < product.matrix.input_width / kGroupValues;
       ++group, inputs += row_count) {
    ROPEWAY_UNROLL
    for (int stream = 0; stream < kStreamCount; ++stream) {
      prefetch_stream<kGroupBytes<Type>>(weights[stream][0].words);
      weights[stream][0].read(group);
#pragma GCC unroll 1
      for (int row = 0; row < row_count; ++row) {
        add_group<1>(weights[stream], inputs + row, &totals[stream][row][vector]);
      }
    }
  }
}

void multiply_grouped_streams(const Product& product, const StreamPanels& panels) {
  const Strip* strips = product.matrix.strips + panels.first * kPanelVectors;
  const int strip_step = panels.step * kPanelVectors;
  bool has_one_type = true;
  for (int stream = 0; stream < kStreamCount; ++stream) {
    prefetch_columns(product.matrix, product.matrix.biases, panels[stream]);
    for (int v = 0; v < kPanelVectors; ++v) {
      has_one_type &= strips[stream * strip_step + v].type == strips[v].type;
    }
  }
  Floats totals[kStreamCount][kMaxStreamRows][kPanelVectors] = {};
  for (int v = 0; has_one_type && v < kPanelVectors; ++v) {
    with_block_type(strips[v].type, [&]<int Type>() {
      multiply_strip_streams<Type>(product, strips + v, strip_step, totals, v);
    });
  }
  for (int stream = 0; stream < kStreamCount; ++stream) {
    if (has_one_type) {
      finish_tile(product, panels[stream], 0, product.input.row_count, totals[stream]);
    } else {
      multiply_strips(product, {panels[stream], 0, 1, nullptr, 0, nullptr, false});
    }
  }
}

}  // namespace
}  // namespace ropeway
