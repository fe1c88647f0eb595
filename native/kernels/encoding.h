// Getting a row of floats ready for a product: its norm, then its format.
#pragma once

#include <type_traits>

#include "kernels/quantize.h"

namespace ropeway {
namespace {

// Reads a row as its matrix is to see it: normalized, and with zeros for padding.
class RowReader {
 public:
  ROPEWAY_INLINE explicit RowReader(const InputRow& row) : row_(row) {
    if (!row.norm.gains) return;
    if (row.norm.subtract_mean) {
      const auto add = [&](Floats sums, int i) ROPEWAY_INLINE_LAMBDA { return sums + centered(i); };
      mean_ = sum_across(row.width, add) / row.width;
    }
    const float energy = sum_across(row.width, [&](Floats sums, int i) ROPEWAY_INLINE_LAMBDA {
      return multiply_add(centered(i), centered(i), sums);
    });
    scale_ = 1 / __builtin_sqrtf(energy / row.width + row.norm.epsilon);
  }

  ROPEWAY_INLINE Floats operator()(int i) const {
    // Rows were last written by every thread, so they are seldom in this one's cache.
    __builtin_prefetch(row_.upcoming + i);
    if (!row_.norm.gains) return centered(i);
    return multiply_add(centered(i) * scale_, load<Floats>(row_.norm.gains + i),
                        load<Floats>(row_.norm.biases + i));
  }

 private:
  ROPEWAY_INLINE Floats centered(int i) const {
    const Floats values = load<Floats>(row_.values + i) - mean_;
    if (__builtin_expect(i + kLanes <= row_.width, true)) return values;
    return kLaneNumbers + i < row_.width ? values : Floats{};
  }

  const InputRow row_;
  float mean_ = 0;
  float scale_ = 1;
};

void normalize_row(const InputRow& input, float* output) {
  const RowReader read(input);
  for (int i = 0; i < input.width; i += kLanes) store(output + i, read(i));
}

// The sum of each even word of a row times the odd word after it: see winograd.h.
ROPEWAY_INLINE int32_t winograd_term(const Word* chunk, int chunk_count, int chunk_stride) {
  Ints sums = {};
  for (; chunk_count > 0; --chunk_count, chunk += chunk_stride) {
    for (int i = 0; i < kChunkWords; i += kLanes) {
      const Words words = load<Words>(chunk + i);
      sums = dot_int8(sums, words, swap_lanes<1>(words) ^ kByteSigns);
    }
  }
  return lane_sum((kLaneNumbers & 1) == 0 ? sums : Ints{});
}

ROPEWAY_INLINE Word* first_chunk_of(const EncodedRows& rows, int row) {
  const int place = row % rows.rows_per_tile;
  return rows.words + size_t(row - place) * rows.row_words + place * kChunkWords;
}

// `before_block(i)` is called as each `kWidthStep` columns begin.
template <class F, class BeforeBlock>
ROPEWAY_INLINE float rotate_evened(const MatrixView& matrix, const InputRow& input, int first,
                                   int end, float* rotated, const BeforeBlock& before_block) {
  const RowReader read(input);
  const float *means = matrix.input_means, *scales = matrix.input_scales;
  const auto evened = [&](int offset) ROPEWAY_INLINE_LAMBDA {
    const int i = first + offset;
    if (offset % kWidthStep == 0) before_block(i);
    return (read(i) - load<Floats>(means + i)) * load<Floats>(scales + i);
  };
  return step_for(rotate(end - first, evened, rotated + first), F::kMaxInput);
}

template <class F>
float rotate_columns(const MatrixView& matrix, const InputRow& input, int first, int end,
                     float* rotated) {
  return rotate_evened<F>(matrix, input, first, end, rotated, [](int) {});
}

template <class F>
void round_rotated(const MatrixView& matrix, const float* rotated, float step,
                   const EncodedRows& rows, int row) {
  static_assert(kChunkWords * F::kInputsPerWord == kWidthStep);
  const int width = matrix.input_width, chunk_stride = rows.rows_per_tile * kChunkWords;
  if constexpr (std::is_same_v<F, Int8>) {
    step = fit_int8_quads(rotated, width, step, kMaxInt8InputLength);
  }
  const Floats inverse_step = splat(1 / step), shift = splat(kRoundingShift + F::kInputBias);
  const auto rounded = [&](int i) ROPEWAY_INLINE_LAMBDA {
    return multiply_add(load<Floats>(rotated + i), inverse_step, shift);
  };
  Word *const first_chunk = first_chunk_of(rows, row), *chunk = first_chunk;
  for (int word = 0; word < rows.row_words; word += kChunkWords, chunk += chunk_stride) {
    ROPEWAY_UNROLL
    for (int i = 0; i < kChunkWords; i += kLanes) {
      store(chunk + i, stored_words(word + i, width, rounded));
    }
  }
  rows.scales[row] = step;
  if constexpr (F::kHasWinograd) {
    rows.winograd_terms[row] = winograd_term(first_chunk, width / kWidthStep, chunk_stride);
  }
}

template <class F>
void encode_rotated(const MatrixView& matrix, const InputRow& input, const EncodedRows& rows,
                    int row, float* scratch) {
  const Word* first_chunk = first_chunk_of(rows, row);
  const int chunk_stride = rows.rows_per_tile * kChunkWords;
  const float step = rotate_evened<F>(
      matrix, input, 0, matrix.input_width, scratch, [&](int i) ROPEWAY_INLINE_LAMBDA {
        __builtin_prefetch(first_chunk + i / kWidthStep * chunk_stride, 1);
      });
  round_rotated<F>(matrix, scratch, step, rows, row);
}

template <class F>
void encode_row(const MatrixView& matrix, const InputRow& input, const EncodedRows& rows, int row,
                float* scratch) {
  constexpr int kChunkValues = kChunkWords * F::kInputsPerWord;
  const int width = matrix.input_width, chunk_stride = rows.rows_per_tile * kChunkWords;
  const RowReader read(input);
  [[maybe_unused]] float inverse_step = 1;
  if constexpr (F::kFixedPoint) {
    rows.scales[row] = measure_row(width, read, scratch).length / F::kMaxInputLength;
    inverse_step = 1 / rows.scales[row];
  }
  Word* chunk = first_chunk_of(rows, row);
  for (int start = 0; start < width; start += kChunkValues, chunk += chunk_stride) {
    ROPEWAY_UNROLL
    for (int i = 0; i < kChunkValues; i += kLanes) {
      if constexpr (F::kFixedPoint) {
        store(chunk + i / 2, round_to_halves(load<Floats>(scratch + start + i), inverse_step));
      } else {
        F::store_inputs(chunk + i / F::kInputsPerWord, read(start + i));
      }
    }
  }
}

}  // namespace
}  // namespace ropeway
