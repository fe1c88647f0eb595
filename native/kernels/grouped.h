// Products with weights that have a scale for each group of 32.
//
// A group's codes are unpacked into registers once and meet every row of a few tiles. Each output
// adds up its groups' exact integer sums in order, whatever tile and instruction set it falls to.
#pragma once

#include "kernels/encoding.h"
#include "kernels/group_reader.h"
#include "kernels/matmul.h"

namespace ropeway {
namespace {

constexpr int kLineBytes = kChunkWords * sizeof(Word);
// The most rows that share one unpacking. Their totals stay in the first cache.
constexpr int kPassRows = 48;

// An integer sum that starts from these bits is the float `kRoundingShift + sum`, unconverted.
constexpr int32_t kFloatStart = __builtin_bit_cast(int32_t, kRoundingShift);

// A group of one row's inputs, which fills a chunk.
struct alignas(kLineBytes) InputGroup {
  Word levels[kGroupWords];  // signed bytes
  float step;
  float sum;  // Meets the weights' minimum.
  float half_sums[2];
  int32_t starts[2];       // kFloatStart, less what each of kWholeBiases adds.
  int32_t half_starts[2];  // Undo kHalvedBias. Only the first has kFloatStart.
};
static_assert(sizeof(InputGroup) == kChunkWords * sizeof(Word));

void encode_groups(const MatrixView& matrix, const InputRow& input, const EncodedRows& rows,
                   int row, float*) {
  constexpr int kVectors = kGroupValues / kLanes;
  const int place = row % rows.rows_per_tile;
  auto* const first_group =
      reinterpret_cast<InputGroup*>(rows.words + size_t(row - place) * rows.row_words) + place;
  const RowReader read(input);
  for (int start = 0; start < matrix.input_width; start += kGroupValues) {
    const int index = start / kGroupValues;
    InputGroup* group = first_group + (matrix.group_places ? matrix.group_places[index] : index) *
                                          rows.rows_per_tile;
    Floats values[kVectors];
    Ints peak_bits = {};  // As an integer, NaN is the largest magnitude of all.
    ROPEWAY_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      values[v] = read(start + v * kLanes);
      peak_bits = larger(peak_bits, (Ints)magnitude(values[v]));
    }
    const float step = step_for(__builtin_bit_cast(float, lane_max(peak_bits)), 127);
    Words halves = {};  // The second half's sum is in the high 16 bits.
    ROPEWAY_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Words shifted = (Words)multiply_add(values[v], splat(1 / step), splat(kRoundingShift));
      store(group->levels + v * kLanes / 4, low_bytes_of(shifted));
      halves += (Words)((Ints)(shifted << 24) >> 24) << 2 * v / kVectors * 16;
    }
    const int32_t both = lane_sum(halves), first = int16_t(both), second = (both - first) >> 16;
    group->step = step;
    group->sum = step * (first + second);
    group->half_sums[0] = step * first;
    group->half_sums[1] = step * second;
    group->starts[0] = kFloatStart - kWholeBiases[0] * (first + second);
    group->starts[1] = kFloatStart - kWholeBiases[1] * (first + second);
    group->half_starts[0] = kFloatStart - kHalvedBias * first;
    group->half_starts[1] = -kHalvedBias * second;
  }
}

template <class Reader>
ROPEWAY_INLINE int32_t start_of_sum(const InputGroup& inputs, int part) {
  if constexpr (Reader::kBias == 0) return part == 0 ? kFloatStart : 0;
  if constexpr (Reader::kParts == 2) return inputs.half_starts[part];
  return inputs.starts[Reader::kBias != kWholeBiases[0]];
}

// Adds the dot products of a part of a group to each row's sum.
template <class Reader, int Rows>
ROPEWAY_INLINE void add_dots(Ints (&sums)[Rows], const Reader& weights, const InputGroup* inputs,
                             int part) {
  constexpr int kCount = kGroupWords / Reader::kParts;
  const int first = part * kCount;
  if constexpr (kHasPairSums && Reader::kIsSmall) {
    ROPEWAY_UNROLL
    for (int row = 0; row < Rows; ++row) {
      sums[row] = dot_small<kCount, 2 * 127 * (Reader::kMaxLevel + Reader::kBias)>(
          sums[row], [&](int i) ROPEWAY_INLINE_LAMBDA { return weights.codes[first + i]; },
          [&](int i) ROPEWAY_INLINE_LAMBDA { return Words{} + inputs[row].levels[first + i]; });
    }
    return;
  }
  ROPEWAY_UNROLL
  for (int i = first; i < first + kCount; ++i) {
    ROPEWAY_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Words levels = Words{} + inputs[row].levels[i];
#if defined(ROPEWAY_HAS_PAIR_SUMS)
      sums[row] = dot_signed(sums[row], levels, weights.codes[i]);
#else
      // Only the first side can be unsigned, and only the second can be -128.
      sums[row] = kInt8InputBias ? dot_int8(sums[row], weights.codes[i], levels)
                                 : dot_int8(sums[row], levels, weights.codes[i]);
#endif
    }
  }
}

// Adds a group's products to the first vector of each of `Rows` rows.
template <int Rows, class Reader>
ROPEWAY_INLINE void add_group(const Reader& weights, const InputGroup* inputs, Floats* totals) {
  Floats products[Rows];
  ROPEWAY_UNROLL
  for (int part = 0; part < Reader::kParts; ++part) {
    Ints sums[Rows];
    ROPEWAY_UNROLL
    for (int row = 0; row < Rows; ++row)
      sums[row] = Ints{} + start_of_sum<Reader>(inputs[row], part);
    add_dots(sums, weights, inputs, part);
    const Floats scale = weights.scales[part];
    ROPEWAY_UNROLL
    for (int row = 0; row < Rows; ++row) {
      // A scale has few bits, so its product with the shift is exact.
      products[row] = part == 0 ? multiply_add((Floats)sums[row], scale, scale * -kRoundingShift)
                                : multiply_add(__builtin_convertvector(sums[row], Floats), scale,
                                               products[row]);
    }
  }
  ROPEWAY_UNROLL
  for (int row = 0; row < Rows; ++row) {
    Floats total =
        multiply_add(products[row], splat(inputs[row].step), totals[row * kPanelVectors]);
    ROPEWAY_UNROLL
    for (int part = 0; part < Reader::kParts * Reader::kLayout.has_minimum(); ++part) {
      const float sum = Reader::kParts == 1 ? inputs[row].sum : inputs[row].half_sums[part];
      total = multiply_add(weights.minimums[part], splat(sum), total);
    }
    totals[row * kPanelVectors] = total;
  }
}

struct StripTask {
  const Word* weights;
  const InputGroup* inputs;
  int group_count;
  int rows_per_tile;
  int row_count;
};

template <int Type>
__attribute__((noinline)) void multiply_strip(StripTask task, Floats* __restrict totals) {
  // Enough separate sums to hide the latency of a dot product.
  constexpr int kRowsAtOnce = kTileRows > 6 ? 4 : kTileRows > 2 ? 3 : 2;
  constexpr int kGroupBytes = (kBlockLayouts[Type].bits + 1) * sizeof(Words);
  GroupReader<Type> weights = {task.weights};
  for (int group = 0; group < task.group_count; ++group) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(weights.words) + kStreamAheadBytes;
    ROPEWAY_UNROLL
    for (int offset = 0; offset < kGroupBytes; offset += kLineBytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + offset), 0, 2);
    }
    weights.read(group);
#pragma GCC unroll 1
    for (int row = 0; row < task.row_count;) {
      const InputGroup* inputs = task.inputs + row * task.group_count + group * task.rows_per_tile;
      const int end = smaller(row + task.rows_per_tile, task.row_count);
#pragma GCC unroll 1
      for (; row + kRowsAtOnce <= end; row += kRowsAtOnce, inputs += kRowsAtOnce) {
        add_group<kRowsAtOnce>(weights, inputs, totals + row * kPanelVectors);
      }
#pragma GCC unroll 1
      for (; row < end; ++row, ++inputs)
        add_group<1>(weights, inputs, totals + row * kPanelVectors);
    }
  }
}

template <class Body>
ROPEWAY_INLINE void with_block_type(BlockType type, const Body& body) {
  with_constant<kBlockTypeCount>(static_cast<int>(type) + 1,
                                 [&]<int Number>() { body.template operator()<Number - 1>(); });
}

void multiply_strips(const Product& product, const PanelTask& task) {
  const MatrixView& matrix = product.matrix;
  const EncodedRows& rows = product.input;
  const int pass_rows = kPassRows / rows.rows_per_tile * rows.rows_per_tile;
  const int end_row = smaller(task.end_tile * rows.rows_per_tile, rows.row_count);
  for (int row = task.first_tile * rows.rows_per_tile; row < end_row; row += pass_rows) {
    const int row_count = smaller(pass_rows, end_row - row);
    const auto* inputs =
        reinterpret_cast<const InputGroup*>(rows.words + size_t(row) * rows.row_words);
    Floats totals[kPassRows][kPanelVectors];
    __builtin_memset(totals, 0, row_count * sizeof totals[0]);
    for (int v = 0; v < kPanelVectors; ++v) {
      const Strip& strip = matrix.strips[task.panel * kPanelVectors + v];
      const StripTask strip_task = {matrix.panels + strip.first_word, inputs,
                                    matrix.input_width / kGroupValues, rows.rows_per_tile,
                                    row_count};
      with_block_type(strip.type,
                      [&]<int Type>() { multiply_strip<Type>(strip_task, totals[0] + v); });
    }
    finish_tile(product, task.panel, row, row_count, totals);
  }
}

void read_grouped_row(const MatrixView& matrix, int row, float* output) {
  const Strip& strip = matrix.strips[row / kLanes];
  const int lane = row % kLanes;
  with_block_type(strip.type, [&]<int Type>() {
    GroupReader<Type> weights = {matrix.panels + strip.first_word};
    for (int group = 0; group < matrix.input_width / kGroupValues; ++group) {
      weights.read(group);
#pragma GCC unroll 1
      for (int i = 0; i < kGroupValues; ++i) {
        const auto level = int8_t((weights.codes[i / 4][lane] >> i % 4 * 8) - weights.kBias);
        const int part = i * weights.kParts / kGroupValues;
        *output++ = weights.scales[part][lane] * level + weights.minimums[part][lane];
      }
    }
  });
}

// Matrix::pack_blocks stands in for `pack_panel`, and strips have sizes of their own.
constexpr MatrixKernels kGroupedMatrix = {
    1, kGroupValues / kChunkWords, nullptr, read_grouped_row, encode_groups, multiply_strips};

}  // namespace
}  // namespace ropeway
