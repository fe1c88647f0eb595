// Putting weights into panels, and reading a row back out.
#pragma once

#include <type_traits>

#include "kernels/quantize.h"
#include "kernels/winograd.h"

namespace ropeway {
namespace {

ROPEWAY_INLINE float widen(uint16_t bfloat16) {
  return __builtin_bit_cast(float, Word{bfloat16} << 16);
}

void read_source(SourceRow source, int source_width, int width, float* values) {
  if (!source.values) source_width = 0;
  const auto* bytes = static_cast<const char*>(source.values);
  if (source.is_bfloat16) {
    for (int i = 0; i < source_width; ++i) values[i] = widen(load<uint16_t>(bytes + 2 * i));
  } else {
    for (int i = 0; i < source_width; ++i) values[i] = load<float>(bytes + 4 * i);
  }
  for (int i = source_width; i < width; ++i) values[i] = 0;
}

// Turns a row of weights into what is to be rounded, and returns its largest magnitude.
float even_out_weights(const MatrixView& matrix, int column, int source_width, float* values) {
  const int width = matrix.input_width;
  // Padding meets zeros, so it may hold anything. Zeros here too would make the rotated values
  // repeat, and their rounding errors add up.
  for (int i = source_width; i < width; ++i) values[i] = values[i % source_width] / 16;
  // The mean input is multiplied here, exactly, once and for all.
  matrix.biases[column] += sum_across(width, [&](Floats sums, int i) ROPEWAY_INLINE_LAMBDA {
    return sums + load<Floats>(values + i) * load<Floats>(matrix.input_means + i);
  });
  const auto scaled = [&](int i) {
    return load<Floats>(values + i) / load<Floats>(matrix.input_scales + i);
  };
  return rotate(width, scaled, values);
}

template <class F>
void encode_weights(const MatrixView& matrix, int column, int source_width, float* values,
                    Word* words) {
  const int width = matrix.input_width;
  if constexpr (F::kQuantized) {
    const float peak = even_out_weights(matrix, column, source_width, values);
    const QuantizedRow row = std::is_same_v<F, Int8> ? quantize_int8_row(values, width, peak, words)
                                                     : quantize_int4_row(values, width, words);
    matrix.column_scales[column] = row.step / kWidthStep;
    matrix.column_offsets[column] = -F::kInputBias * row.level_sum;
  } else if constexpr (F::kFixedPoint) {
    matrix.column_scales[column] = F::to_fixed_point(values, width, words);
  } else {
    for (int i = 0; i < width; i += kLanes) {
      F::store_weights(words + i / F::kWeightsPerWord, load<Floats>(values + i));
    }
  }
}

template <int Distance = 1>
ROPEWAY_INLINE void transpose(Words (&square)[kLanes]) {
  if constexpr (Distance < kLanes) {
    ROPEWAY_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i & Distance) continue;
      const Words upper = square[i], lower = square[i | Distance];
      const Ints is_left = (kLaneNumbers & Distance) == 0;
      square[i] = is_left ? upper : swap_lanes<Distance>(lower);
      square[i | Distance] = is_left ? swap_lanes<Distance>(upper) : lower;
    }
    transpose<Distance * 2>(square);
  }
}

template <class F>
void pack_panel(const MatrixView& matrix, int panel, const SourceRow* sources, int source_width,
                float* scratch, Word* packed) {
  const int row_words = matrix.input_width / F::kWeightsPerWord;
  Word* rows = reinterpret_cast<Word*>(scratch + matrix.input_width);
  const char* column_words[kPanelColumns];
  for (int i = 0; i < kPanelColumns; ++i) {
    const int column = column_index(matrix, panel, i / kLanes) + i % kLanes;
    const SourceRow source = sources[column];
    if (std::is_same_v<F, BFloat16> && source.is_bfloat16 && source_width == matrix.input_width) {
      column_words[i] = static_cast<const char*>(source.values);
      continue;
    }
    read_source(source, source_width, matrix.input_width, scratch);
    encode_weights<F>(matrix, column, source_width, scratch, rows + i * row_words);
    column_words[i] = reinterpret_cast<const char*>(rows + i * row_words);
  }

  // A row of int4 can end in half a vector. The other half is read from the scratch, and dropped.
  for (int word = 0; word < row_words; word += kLanes) {
    for (int v = 0; v < kPanelVectors; ++v) {
      Words square[kLanes];
      ROPEWAY_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        square[i] = load<Words>(column_words[v * kLanes + i] + word * sizeof(Word));
      }
      transpose(square);
      for (int i = 0; i < smaller(kLanes, row_words - word); ++i) {
        store(packed + (word + i) * kPanelColumns + v * kLanes, square[i]);
      }
    }
  }
  if constexpr (F::kHasWinograd) store_winograd_terms(matrix, panel);
}

template <class F>
ROPEWAY_INLINE float weight_in(Word word, int index) {
  if constexpr (F::kWeightsPerWord == 1) return __builtin_bit_cast(float, word);
  if constexpr (F::kFixedPoint) return static_cast<int16_t>(word >> 16 * index);
  if constexpr (F::kWeightsPerWord == 2) return widen(static_cast<uint16_t>(word >> 16 * index));
  if constexpr (F::kWeightsPerWord == 4) return static_cast<int8_t>(word >> 8 * index);
  return kInt4Levels[word >> int4_shift(index) & 15];
}

// Lets a model whose head is its embedding table keep one copy of it.
template <class F>
void read_row(const MatrixView& matrix, int row, float* output) {
  const Word* words =
      matrix.panels + row / kPanelColumns * matrix.panel_words + row % kPanelColumns;
  for (int i = 0; i < matrix.input_width; i += 4) {
    const int place = F::kQuantized ? stored_place(i, matrix.input_width) : i;
    ROPEWAY_UNROLL
    for (int j = 0; j < 4; ++j) {
      const unsigned index = place + j;
      output[i + j] = weight_in<F>(words[index / F::kWeightsPerWord * kPanelColumns],
                                   index % F::kWeightsPerWord);
    }
  }
  if constexpr (F::kQuantized) {
    const float step = matrix.column_scales[row];
    rotate(matrix.input_width, [&](int i) { return load<Floats>(output + i) * step; }, output);
    for (int i = 0; i < matrix.input_width; ++i) output[i] *= matrix.input_scales[i];
  } else if constexpr (F::kFixedPoint) {
    for (int i = 0; i < matrix.input_width; ++i) output[i] *= matrix.column_scales[row];
  }
}

}  // namespace
}  // namespace ropeway
