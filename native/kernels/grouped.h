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

// Adds the dot products of a part of a group to the sum of each row and strip.
template <class Reader, int Rows, int Strips>
ROPEWAY_INLINE void add_dots(Ints (&sums)[Rows][Strips], const Reader (&weights)[Strips],
                             const InputGroup* inputs, int part) {
  constexpr int kCount = kGroupWords / Reader::kParts;
  [[maybe_unused]] Words pair_sums[Rows][Strips];
  ROPEWAY_UNROLL
  for (int i = 0; i < kCount; ++i) {
    ROPEWAY_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Words levels = Words{} + inputs[row].levels[part * kCount + i];
      ROPEWAY_UNROLL
      for (int v = 0; v < Strips; ++v) {
        const Words codes = weights[v].codes[part * kCount + i];
        Ints& sum = sums[row][v];
#if defined(ROPEWAY_HAS_PAIR_SUMS)
        if constexpr (Reader::kIsSmall) {
          // So many pair sums add up without overflowing.
          constexpr int kAtOnce = INT16_MAX / (2 * 127 * (Reader::kMaxLevel + Reader::kBias));
          Words& pairs = pair_sums[row][v];
          const Words next = sum_pairs(codes, levels);
          pairs = i % kAtOnce == 0 ? next : add_pair_sums(pairs, next);
          if ((i + 1) % kAtOnce == 0 || i + 1 == kCount) sum = add_widened(sum, pairs);
        } else {
          sum = dot_signed(sum, levels, codes);
        }
#else
        // Only the first side can be unsigned, and only the second can be -128.
        sum = kInt8InputBias ? dot_int8(sum, codes, levels) : dot_int8(sum, levels, codes);
#endif
      }
    }
  }
}

// Adds a group's products to the first `Strips` vectors of each of `Rows` rows.
template <int Rows, class Reader, int Strips>
ROPEWAY_INLINE void add_group(const Reader (&weights)[Strips], const InputGroup* inputs,
                              Floats* totals) {
  Floats products[Rows][Strips];
  ROPEWAY_UNROLL
  for (int part = 0; part < Reader::kParts; ++part) {
    Ints sums[Rows][Strips];
    ROPEWAY_UNROLL
    for (int i = 0; i < Rows * Strips; ++i) {
      sums[i / Strips][i % Strips] = Ints{} + start_of_sum<Reader>(inputs[i / Strips], part);
    }
    add_dots(sums, weights, inputs, part);
    ROPEWAY_UNROLL
    for (int i = 0; i < Rows * Strips; ++i) {
      const Ints sum = sums[i / Strips][i % Strips];
      const Floats scale = weights[i % Strips].scales[part];
      Floats& product = products[i / Strips][i % Strips];
      // A scale has few bits, so its product with the shift is exact.
      product = part == 0 ? multiply_add((Floats)sum, scale, scale * -kRoundingShift)
                          : multiply_add(__builtin_convertvector(sum, Floats), scale, product);
    }
  }
  ROPEWAY_UNROLL
  for (int i = 0; i < Rows * Strips; ++i) {
    const int row = i / Strips, v = i % Strips;
    Floats& stored = totals[row * kPanelVectors + v];
    Floats total = multiply_add(products[row][v], splat(inputs[row].step), stored);
    ROPEWAY_UNROLL
    for (int part = 0; part < Reader::kParts * Reader::kLayout.has_minimum(); ++part) {
      const float sum = Reader::kParts == 1 ? inputs[row].sum : inputs[row].half_sums[part];
      total = multiply_add(weights[v].minimums[part], splat(sum), total);
    }
    stored = total;
  }
}

struct StripTask {
  const Word* weights;
  size_t strip_words;  // From one strip to the next, where there are two.
  const InputGroup* inputs;
  int group_count;
  int rows_per_tile;
  int row_count;
};

// Two strips share each load of an input, where the registers hold the codes of both.
template <int Type>
constexpr int kMostStrips = kLanes == 16 && (GroupReader<Type>::kIsSmall || !kHasPairSums) ? 2 : 1;

template <int Type>
constexpr int kGroupBytes = (kBlockLayouts[Type].bits + 1) * sizeof(Words);

// Calls `body(weights, group)` with each group of the strips unpacked.
template <int Type, int Strips, class Body>
ROPEWAY_INLINE void for_each_group(const StripTask& task, const Body& body) {
  GroupReader<Type> weights[Strips];
  ROPEWAY_UNROLL
  for (int v = 0; v < Strips; ++v) weights[v].words = task.weights + v * task.strip_words;
  for (int group = 0; group < task.group_count; ++group) {
    // Past its own end, each fetches the strip that will take its place.
    size_t ahead = (weights[0].words - task.weights) + kStreamAheadBytes / sizeof(Word) / Strips;
    if (ahead >= task.strip_words) ahead += (Strips - 1) * task.strip_words;
    ROPEWAY_UNROLL
    for (int v = 0; v < Strips; ++v) {
      const uintptr_t address =
          reinterpret_cast<uintptr_t>(task.weights) + (ahead + v * task.strip_words) * sizeof(Word);
      ROPEWAY_UNROLL
      for (int offset = 0; offset < kGroupBytes<Type>; offset += kLineBytes) {
        __builtin_prefetch(reinterpret_cast<const void*>(address + offset), 0, 2);
      }
      weights[v].read(group);
    }
    body(weights, group);
  }
}

// Its totals stay in registers, or each group would wait for the last one's to go through memory.
template <int Type, int Strips>
__attribute__((noinline)) void multiply_lone_row(StripTask task, Floats* totals) {
  Floats kept[Strips] = {};
  const InputGroup* inputs = task.inputs;
  for_each_group<Type, Strips>(task, [&](const auto& weights, int) ROPEWAY_INLINE_LAMBDA {
    add_group<1>(weights, inputs, kept);
    inputs += task.rows_per_tile;
  });
  ROPEWAY_UNROLL
  for (int v = 0; v < Strips; ++v) totals[v] = kept[v];
}

template <int Type, int Strips>
__attribute__((noinline)) void multiply_strip(StripTask task, Floats* __restrict totals) {
  // Enough separate sums to hide the latency of a dot product. A strip that could have had a
  // partner lacks one too seldom to be worth the code.
  constexpr int kRowsAtOnce = Strips < kMostStrips<Type> ? 1
                              : kTileRows > 6            ? 4 / Strips
                                                         : (kTileRows + 1) / 2;
  if constexpr (Strips == kMostStrips<Type>) {
    if (task.row_count == 1) return multiply_lone_row<Type, Strips>(task, totals);
  }
  for_each_group<Type, Strips>(task, [&](const auto& weights, int group) ROPEWAY_INLINE_LAMBDA {
#pragma GCC unroll 1
    for (int row = 0; row < task.row_count;) {
      const InputGroup* inputs = task.inputs + row * task.group_count + group * task.rows_per_tile;
      const int end = smaller(row + task.rows_per_tile, task.row_count);
#pragma GCC unroll 1
      for (; kRowsAtOnce > 1 && row + kRowsAtOnce <= end; row += kRowsAtOnce) {
        add_group<kRowsAtOnce>(weights, inputs, totals + row * kPanelVectors);
        inputs += kRowsAtOnce;
      }
#pragma GCC unroll 1
      for (; row < end; ++row) add_group<1>(weights, inputs++, totals + row * kPanelVectors);
    }
  });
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
  prefetch_columns(matrix, matrix.biases, task.panel);
  for (int row = task.first_tile * rows.rows_per_tile; row < end_row; row += pass_rows) {
    const int row_count = smaller(pass_rows, end_row - row);
    const auto* inputs =
        reinterpret_cast<const InputGroup*>(rows.words + size_t(row) * rows.row_words);
    Floats totals[kPassRows][kPanelVectors];
    __builtin_memset(totals, 0, row_count * sizeof totals[0]);
    for (int v = 0; v < kPanelVectors;) {
      const Strip* strip = matrix.strips + task.panel * kPanelVectors + v;
      const bool has_partner = v + 1 < kPanelVectors && strip[1].type == strip->type;
      const StripTask strip_task = {matrix.panels + strip->first_word,
                                    has_partner ? strip[1].first_word - strip->first_word : 0,
                                    inputs,
                                    matrix.input_width / kGroupValues,
                                    rows.rows_per_tile,
                                    row_count};
      with_block_type(strip->type, [&]<int Type>() {
        with_constant<kMostStrips<Type>>(1 + has_partner, [&]<int Strips>() {
          multiply_strip<Type, Strips>(strip_task, totals[0] + v);
          v += Strips;
        });
      });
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

}  // namespace
}  // namespace ropeway
