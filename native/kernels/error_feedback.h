// Rounding int4 weights so that each makes up for the errors of those before it, as GPTQ does.
//
// Where two inputs go together, an error in one's weight is cancelled by moving the other's. The
// inputs' second moments, factored as (I + U) D (I + U)' with U strictly upper triangular, say by
// how much: weight `j` is rounded after adding U[i][j] times the error of each weight `i` < `j`.
//
// Every sum here is one running sum in a lane of its own, so every set chooses the same codes.
#pragma once

#include "kernels/packing.h"
#include "kernels/rows.h"

namespace ropeway {
namespace {

constexpr int kFeedbackRows = kTileRows >= 8 ? 8 : kTileRows >= 4 ? 4 : 2;
using FeedbackTile = Floats[kFeedbackRows][kPanelVectors];

struct Strided {
  const float* first;
  ptrdiff_t step;
};

// Adds `count` outer products: of numbers `row_stride` apart in `left`, and a panel's row in
// `right`. Exact ones, of two bfloat16 values, are fast on the portable set too.
template <bool IsExact>
ROPEWAY_INLINE void add_outer_products(FeedbackTile& sums, int count, Strided left,
                                       size_t row_stride, Strided right) {
  for (int k = 0; k < count; ++k) {
    Words columns[kPanelVectors];
    load_panel_row(columns, reinterpret_cast<const Word*>(right.first + k * right.step));
    ROPEWAY_UNROLL
    for (int row = 0; row < kFeedbackRows; ++row) {
      const Floats factor = splat(left.first[k * left.step + row * row_stride]);
      ROPEWAY_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        sums[row][v] = IsExact ? add_exact_product(factor, (Floats)columns[v], sums[row][v])
                               : multiply_add(factor, (Floats)columns[v], sums[row][v]);
      }
    }
  }
}

// Calls `body(vector, offset)` with each vector of a tile, and its place among rows `stride` apart.
template <class Body>
ROPEWAY_INLINE void for_each_vector(FeedbackTile& tile, size_t stride, const Body& body) {
  ROPEWAY_UNROLL
  for (int row = 0; row < kFeedbackRows; ++row) {
    ROPEWAY_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) body(tile[row][v], row * stride + v * kLanes);
  }
}

ROPEWAY_INLINE float* sample_at(const FeedbackView& view, int sample, int input) {
  const size_t panel = input / kPanelColumns;
  return view.samples + (panel * view.sample_count + sample) * kPanelColumns +
         input % kPanelColumns;
}

void store_sample(const FeedbackView& view, int sample, float* row, float weight) {
  rotate(view.input_width, [&](int i) { return load<Floats>(row + i); }, row);
  const float mean_square = sum_squares(row, view.input_width) / view.input_width;
  const float scale = __builtin_sqrtf(weight / (mean_square + 1e-30f));
  for (int i = 0; i < view.input_width; i += kLanes) {
    store(sample_at(view, sample, i), round_to_bfloat16(load<Floats>(row + i) * scale));
  }
}

void sum_moments(const FeedbackView& view, int panel) {
  const int column = panel * kPanelColumns, first = column / view.block_width * view.block_width;
  const int end = smaller(first + view.block_width, view.input_width);
  for (int row = column; row < end; row += kFeedbackRows) {
    FeedbackTile sums = {};
    add_outer_products<true>(sums, view.sample_count, {sample_at(view, 0, row), kPanelColumns}, 1,
                             {sample_at(view, 0, column), kPanelColumns});
    float* moments = view.shares + row * view.row_stride + column - first;
    for_each_vector(sums, view.row_stride, [&](Floats sum, size_t offset) ROPEWAY_INLINE_LAMBDA {
      store(moments + offset, sum);
    });
  }
}

// Cholesky's method, from the last row up. What lies past the diagonal means nothing.
void factor_moments(const FeedbackView& view, int block, float damping) {
  const int width = smaller(view.block_width, view.input_width - block * view.block_width);
  const ptrdiff_t stride = view.row_stride;
  const auto row_at = [&](int row) {
    return view.shares + (block * view.block_width + row) * stride;
  };
  const float* const last = row_at(width - 1);
  for (int end = width; end > 0; end -= kFeedbackRows) {
    const int first = end - kFeedbackRows;
    for (int column = 0; column < end; column += kPanelColumns) {
      float* cells = row_at(first) + column;
      FeedbackTile sums;  // Negated, so that the products are added.
      for_each_vector(sums, stride, [&](Floats& sum, size_t offset) ROPEWAY_INLINE_LAMBDA {
        sum = -load<Floats>(cells + offset);
      });
      add_outer_products<false>(sums, width - end, {last + first, -stride}, 1,
                                {last + column, -stride});
      for_each_vector(sums, stride, [&](Floats sum, size_t offset) ROPEWAY_INLINE_LAMBDA {
        store(cells + offset, sum);
      });
    }
    for (int j = end - 1; j >= first; --j) {
      float* row = row_at(j);
      const float inverse_root = 1 / __builtin_sqrtf(damping + larger(0.0f, -row[j]));
      for (int i = 0; i < j; ++i) row[i] *= -inverse_root;
      row[j] = inverse_root;
      for (int above = first; above < j; ++above) {
        float* other = row_at(above);
        for (int i = 0; i <= above; i += kLanes) {
          store(other + i,
                multiply_add(splat(row[above]), load<Floats>(row + i), load<Floats>(other + i)));
        }
      }
    }
  }
  for (int j = 0; j < width; ++j) {
    float* row = row_at(j);
    const float inverse_root = row[j];
    for (int i = 0; i < j; i += kLanes) {
      store(row + i, round_to_bfloat16(load<Floats>(row + i) * inverse_root));
    }
  }
}

// Rounding a row with this step, before any feedback. What lies past the last level counts thrice,
// since no other weight can be moved that way to make up for it.
float rounding_cost(const float* row, int width, float step) {
  const float inverse_step = 1 / step;
  return step * step * sum_across(width, [&](Floats sums, int i) ROPEWAY_INLINE_LAMBDA {
           const Floats values = load<Floats>(row + i) * inverse_step;
           const Floats errors =
               values - __builtin_convertvector(nearest_int4(values).levels, Floats);
           return sums + errors * errors *
                             (magnitude(values) > float(kInt4Levels[15]) ? splat(3) : splat(1));
         });
}

// A row that a few weights dominate is far from normal even when rotated, and such rows make a
// model's largest activations. So wider steps are tried, as far as one that cuts nothing off.
float choose_step(const float* row, int width, float peak) {
  constexpr float kGrowth = 1.07f;
  float step = __builtin_sqrtf(sum_squares(row, width) / width) / kInt4LevelsPerDeviation;
  if (!(step > 0)) return step;
  const auto read = [&](int i) ROPEWAY_INLINE_LAMBDA { return load<Floats>(row + i); };
  step = larger(step, int4_half_peak(width, read) / kMaxInt4HalfSum);
  float best_step = step, least_cost = rounding_cost(row, width, step);
  while (step * kInt4Levels[15] < peak) {
    const float cost = rounding_cost(row, width, step *= kGrowth);
    if (cost < least_cost) best_step = step, least_cost = cost;
  }
  return best_step;
}

// Leaves a panel's weights in `values` as [input][column], evened out and in units of levels.
void read_levels(const MatrixView& matrix, int panel, const SourceRow* sources, int source_width,
                 float* row, float* values) {
  const int width = matrix.input_width;
  for (int i = 0; i < kPanelColumns; ++i) {
    const int column = column_index(matrix, panel, i / kLanes) + i % kLanes;
    read_source(sources[column], source_width, width, row);
    const float step = choose_step(row, width, even_out_weights(matrix, column, source_width, row));
    matrix.column_scales[column] = step / kWidthStep;
    const float inverse_step = step > 0 ? 1 / step : 0;
    for (int j = 0; j < width; ++j) values[j * kPanelColumns + i] = row[j] * inverse_step;
  }
}

// The nearest levels that fit what is left of a half quad's limits, above zero and below.
ROPEWAY_INLINE Int4Codes round_within(float* rooms, Floats values) {
  constexpr float kMostRounding = 8;
  const Floats above = load<Floats>(rooms), below = load<Floats>(rooms + kLanes);
  const Int4Codes nearest =
      nearest_int4(larger(smaller(values, above - kMostRounding), kMostRounding - below));
  const Floats levels = __builtin_convertvector(nearest.levels, Floats);
  store(rooms, above - larger(levels, Floats{}));
  store(rooms + kLanes, below + smaller(levels, Floats{}));
  return nearest;
}

void pack_panel_with_feedback(const MatrixView& matrix, const FeedbackView& view, int panel,
                              const SourceRow* sources, int source_width, float* scratch) {
  float* const values = scratch + matrix.input_width;  // Each gives way to its error.
  read_levels(matrix, panel, sources, source_width, scratch, values);
  Word* const packed = matrix.panels + panel * matrix.panel_words;
  Ints level_sums[kPanelVectors] = {};
  __builtin_memset(packed, 0, matrix.panel_words * sizeof(Word));
  // For each half of each quad, and each vector of columns: what is left of its two limits.
  float* const rooms = values + matrix.input_width * kPanelColumns;
  for (int i = 0; i < matrix.input_width / 4 * kPanelColumns; ++i) rooms[i] = kMaxInt4HalfSum;
  for (int first = 0; first < matrix.input_width; first += kFeedbackRows) {
    const int done = first % view.block_width;
    const float* shares = view.shares + first * view.row_stride;
    FeedbackTile sums = {};
    add_outer_products<true>(sums, done, {shares, 1}, view.row_stride,
                             {values + (first - done) * kPanelColumns, kPanelColumns});
    ROPEWAY_UNROLL
    for (int row = 0; row < kFeedbackRows; ++row) {
      const int input = first + row;
      const unsigned place = stored_place(input, matrix.input_width);
      float* const room = rooms + (place / 16 * 4 + (place & 2)) * kPanelColumns;
      Word* const words = packed + place / Int4::kWeightsPerWord * kPanelColumns;
      ROPEWAY_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        float* cell = values + input * kPanelColumns + v * kLanes;
        const Floats value = load<Floats>(cell);
        const Int4Codes nearest = round_within(room + 2 * v * kLanes, value + sums[row][v]);
        const auto error =
            (Floats)round_to_bfloat16(value - __builtin_convertvector(nearest.levels, Floats));
        store(cell, error);
        ROPEWAY_UNROLL
        for (int later = row + 1; later < kFeedbackRows; ++later) {
          const Floats share = splat(shares[later * view.row_stride + done + row]);
          sums[later][v] = add_exact_product(share, error, sums[later][v]);
        }
        level_sums[v] += nearest.levels;
        const Words codes = (Words)nearest.codes << int4_shift(place % Int4::kWeightsPerWord);
        store(words + v * kLanes, load<Words>(words + v * kLanes) | codes);
      }
    }
  }
  for (int v = 0; v < kPanelVectors; ++v) {
    store(matrix.column_offsets + column_index(matrix, panel, v),
          -Int4::kInputBias * level_sums[v]);
  }
  if constexpr (Int4::kHasWinograd) store_winograd_terms(matrix, panel);
}

constexpr FeedbackKernels kFeedback = {store_sample, sum_moments, factor_moments,
                                       pack_panel_with_feedback};

}  // namespace
}  // namespace ropeway
