// Products with weights that have a scale for each group of 32, laid out as block_layout.h says.
//
// A group's codes are unpacked into registers once and meet every row of a tile. Each output adds
// up its groups' exact integer sums in order, whatever tile it falls in.
#pragma once

#include "kernels/encoding.h"
#include "kernels/matmul.h"

namespace ropeway {
namespace {

constexpr int kLineBytes = kChunkWords * sizeof(Word);

// A group of one row's inputs, which fills a chunk.
struct alignas(kLineBytes) InputGroup {
  Word levels[kGroupWords];  // signed bytes
  float step;
  float sum;                // Meets the weights' minimum.
  int32_t offset;           // Undoes the bias of codes, where they are held unsigned.
  int32_t half_offsets[2];  // The same for each half of the group.
};
static_assert(sizeof(InputGroup) == kChunkWords * sizeof(Word));

void encode_groups(const MatrixView& matrix, const InputRow& input, const EncodedRows& rows,
                   int row, float*) {
  constexpr int kVectors = kGroupValues / kLanes;
  const int place = row % rows.rows_per_tile;
  auto* group =
      reinterpret_cast<InputGroup*>(rows.words + size_t(row - place) * rows.row_words) + place;
  const RowReader read(input);
  for (int start = 0; start < matrix.input_width; start += kGroupValues) {
    Floats values[kVectors];
    Ints peak_bits = {};  // As an integer, NaN is the largest magnitude of all.
    ROPEWAY_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      values[v] = read(start + v * kLanes);
      peak_bits = larger(peak_bits, (Ints)magnitude(values[v]));
    }
    const float step = step_for(__builtin_bit_cast(float, lane_max(peak_bits)), 127);
    Ints halves[2] = {};
    ROPEWAY_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Words shifted = (Words)multiply_add(values[v], splat(1 / step), splat(kRoundingShift));
      store(group->levels + v * kLanes / 4, low_bytes_of(shifted));
      halves[2 * v / kVectors] += (Ints)(shifted << 24) >> 24;
    }
    const int32_t first = lane_sum(halves[0]), second = lane_sum(halves[1]);
    group->step = step;
    group->sum = step * (first + second);
    group->offset = -kInt8InputBias * (first + second);
    group->half_offsets[0] = -kInt8InputBias * first;
    group->half_offsets[1] = -kInt8InputBias * second;
    group += rows.rows_per_tile;
  }
}

// The low 16 bits of each word, as a finite float16. No step makes a subnormal, which is slow.
ROPEWAY_INLINE Floats from_halves(Words halves) {
  const Ints bits = (Ints)(halves & 0x7FFF);
  const Floats normal = (Floats)((bits << 13) + ((127 - 15) << 23));
  const Floats value = bits < 0x400 ? __builtin_convertvector(bits, Floats) * 0x1p-24f : normal;
  return (Floats)((Words)value | (halves << 16 & 0x80000000));
}

ROPEWAY_INLINE Floats from_signed_byte(Words words, int index) {
  return __builtin_convertvector((Ints)(words << (24 - 8 * index)) >> 24, Floats);
}

// Goes through a strip, a group at a time.
template <int Type>
struct GroupReader {
  static constexpr BlockLayout kLayout = kBlockLayouts[Type];
  static constexpr bool kHasMinimum = kLayout.zero == 0;
  static constexpr int kScaleCount = kLayout.scaling == Scaling::kTwoBytes ? 2 : 1;
  // Codes beside a minimum are small and positive, so they suit either side of a dot product.
  // Pair sums take codes as they are stored, unless those are large enough to saturate them.
  static constexpr int kBias = kHasMinimum         ? 0
                               : !kHasPairSums     ? kInt8InputBias
                               : kLayout.bits == 8 ? 0
                                                   : kLayout.zero;

  const Word* words;
  Words codes[kGroupWords] = {};  // Less their zero, plus kBias.
  Floats scales[kScaleCount] = {}, minimum = {};
  Floats factors[2] = {};
  Words scale_bits = {}, minimum_bits = {};

  ROPEWAY_INLINE void read(int group) {
    read_scales(group);
    Words packed[kLayout.bits];
    ROPEWAY_UNROLL
    for (int i = 0; i < kLayout.bits; ++i) packed[i] = next();
    ROPEWAY_UNROLL
    for (int i = 0; i < kGroupWords; ++i) {
      codes[i] =
          add_bytes(unpack(packed, i), Words{} + uint8_t(kBias - kLayout.zero) * 0x01010101u);
    }
  }

 private:
  ROPEWAY_INLINE Words next() { return load<Words>((words += kLanes) - kLanes); }

  ROPEWAY_INLINE void read_scales(int group) {
    constexpr bool kHasFactors = kLayout.block_values == kSuperBlockValues;
    if (kHasFactors && group % (kSuperBlockValues / kGroupValues) == 0) {
      const Words both = next();
      factors[0] = from_halves(both);
      factors[1] = -from_halves(both >> 16);
    }
    const bool starts_pair = group % 2 == 0;
    scale_bits = starts_pair ? next() : scale_bits >> 16;
    scales[0] =
        kHasFactors ? factors[0] * from_signed_byte(scale_bits, 0) : from_halves(scale_bits);
    if constexpr (kLayout.scaling == Scaling::kHalfAndMinimum) {
      minimum_bits = starts_pair ? next() : minimum_bits >> 16;
      minimum = from_halves(minimum_bits);
    } else if constexpr (kLayout.scaling == Scaling::kByteAndMinimum) {
      minimum = factors[1] * from_signed_byte(scale_bits, 1);
    } else if constexpr (kLayout.scaling == Scaling::kTwoBytes) {
      scales[1] = factors[0] * from_signed_byte(scale_bits, 1);
    }
  }

  static ROPEWAY_INLINE Words unpack(const Words (&packed)[kLayout.bits], int i) {
    if constexpr (kLayout.bits == 8) return packed[i];
    const Words nibbles = packed[i % 4] >> (i / 4 * 4) & 0x0F0F0F0F;
    if constexpr (kLayout.bits == 4) return nibbles;
    const int place = i * (kLayout.bits - 4), shift = place % 8 - 4;
    const Words high = packed[4 + place / 8];
    return nibbles | ((shift < 0 ? high << -shift : high >> shift) &
                      (kLayout.bits == 5 ? 0x10101010 : 0x30303030));
  }
};

using TileRow = Floats[kPanelVectors];

// Adds the dot products of `Count` words, from `first` on, to each row's sum.
template <int Count, int Bits, int Rows>
ROPEWAY_INLINE void add_dots(Ints (&sums)[Rows], const Words* codes, const InputGroup* inputs,
                             int first) {
  if constexpr (kHasPairSums && Bits < 8) {
    ROPEWAY_UNROLL
    for (int row = 0; row < Rows; ++row) {
      sums[row] = dot_small<Count, 2 * 127 * ((1 << Bits) - 1)>(
          sums[row], [&](int i) ROPEWAY_INLINE_LAMBDA { return codes[first + i]; },
          [&](int i) ROPEWAY_INLINE_LAMBDA { return Words{} + inputs[row].levels[first + i]; });
    }
    return;
  }
  ROPEWAY_UNROLL
  for (int i = first; i < first + Count; ++i) {
    ROPEWAY_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Words levels = Words{} + inputs[row].levels[i];
#if defined(ROPEWAY_HAS_PAIR_SUMS)
      sums[row] = dot_signed(sums[row], levels, codes[i]);
#else
      // Only the first side can be unsigned, and only the second can be -128.
      sums[row] = kInt8InputBias ? dot_int8(sums[row], codes[i], levels)
                                 : dot_int8(sums[row], levels, codes[i]);
#endif
    }
  }
}

// Adds a group's products to the first vector of each of `Rows` rows.
template <int Rows, class Reader>
ROPEWAY_INLINE void add_group(const Reader& weights, const InputGroup* inputs, Floats* totals) {
  constexpr int kScaleCount = Reader::kScaleCount, kWords = kGroupWords / kScaleCount;
  Floats products[Rows];
  ROPEWAY_UNROLL
  for (int part = 0; part < kScaleCount; ++part) {
    Ints sums[Rows] = {};
    ROPEWAY_UNROLL
    for (int row = 0; row < Rows; ++row) {
      if constexpr (Reader::kBias != 0) {
        sums[row] += kScaleCount == 1 ? inputs[row].offset : inputs[row].half_offsets[part];
        sums[row] >>= __builtin_ctz(kInt8InputBias / Reader::kBias);
      }
    }
    add_dots<kWords, Reader::kLayout.bits>(sums, weights.codes, inputs, part * kWords);
    ROPEWAY_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Floats sum = __builtin_convertvector(sums[row], Floats), scale = weights.scales[part];
      products[row] = part == 0 ? sum * scale : multiply_add(sum, scale, products[row]);
    }
  }
  ROPEWAY_UNROLL
  for (int row = 0; row < Rows; ++row) {
    Floats& total = totals[row * kPanelVectors];
    const Floats sum = multiply_add(products[row], splat(inputs[row].step), total);
    total = Reader::kHasMinimum ? multiply_add(weights.minimum, splat(inputs[row].sum), sum) : sum;
  }
}

// Memory to draw into the cache, a little at every group. With no address, a strip fetches ahead
// of itself.
struct GroupPrefetch {
  uintptr_t address;
  size_t bytes_per_group;
};

struct StripTask {
  const Word* weights;
  const InputGroup* inputs;
  int group_count;
  int group_stride;
  int row_count;
  GroupPrefetch prefetch;
};

template <int Type>
__attribute__((noinline)) void multiply_strip(StripTask task, Floats* __restrict totals) {
  // Enough separate sums to hide the latency of a dot product.
  constexpr int kRowsAtOnce = kTileRows > 2 ? kTileRows / 2 : kTileRows;
  constexpr int kGroupBytes = (kBlockLayouts[Type].bits + 1) * sizeof(Words);
  GroupReader<Type> weights = {task.weights};
  const InputGroup* inputs = task.inputs;
  for (int group = 0; group < task.group_count; ++group, inputs += task.group_stride) {
    const uintptr_t ahead = task.prefetch.address
                                ? task.prefetch.address + group * task.prefetch.bytes_per_group
                                : reinterpret_cast<uintptr_t>(weights.words) + kStreamAheadBytes;
    ROPEWAY_UNROLL
    for (int offset = 0; offset < kGroupBytes; offset += kLineBytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + offset), 0, 2);
    }
    weights.read(group);
    int row = 0;
#pragma GCC unroll 1
    for (; row + kRowsAtOnce <= task.row_count; row += kRowsAtOnce) {
      add_group<kRowsAtOnce>(weights, inputs + row, totals + row * kPanelVectors);
    }
#pragma GCC unroll 1
    for (; row < task.row_count; ++row) {
      add_group<1>(weights, inputs + row, totals + row * kPanelVectors);
    }
  }
}

template <class Body>
ROPEWAY_INLINE void with_block_type(BlockType type, const Body& body) {
  with_constant<kBlockTypeCount>(static_cast<int>(type) + 1,
                                 [&]<int Number>() { body.template operator()<Number - 1>(); });
}

// It fetches as `plan_prefetch` does.
void multiply_strips(const Product& product, const PanelTask& task) {
  const MatrixView& matrix = product.matrix;
  const EncodedRows& rows = product.input;
  const int group_count = matrix.input_width / kGroupValues;
  const int tile_count = task.end_tile - task.first_tile;
  const size_t steps = size_t(tile_count) * kPanelVectors * group_count;
  GroupPrefetch prefetch = {};
  if (tile_count > 1) {
    prefetch = {reinterpret_cast<uintptr_t>(task.upcoming),
                (task.upcoming_words * sizeof(Word) + steps - 1) / steps};
  }
  for (int tile = task.first_tile; tile < task.end_tile; ++tile) {
    const int first_row = tile * rows.rows_per_tile;
    const int row_count = smaller(rows.rows_per_tile, rows.row_count - first_row);
    const auto* inputs =
        reinterpret_cast<const InputGroup*>(rows.words + size_t(first_row) * rows.row_words);
    Floats totals[kTileRows * kPanelVectors];
    for (int i = 0; i < row_count * kPanelVectors; ++i) totals[i] = Floats{};
    for (int v = 0; v < kPanelVectors; ++v) {
      const Strip& strip = matrix.strips[task.panel * kPanelVectors + v];
      const StripTask strip_task = {matrix.panels + strip.first_word,
                                    inputs,
                                    group_count,
                                    rows.rows_per_tile,
                                    row_count,
                                    prefetch};
      with_block_type(strip.type,
                      [&]<int Type>() { multiply_strip<Type>(strip_task, totals + v); });
      prefetch.address += group_count * prefetch.bytes_per_group;
    }
    finish_tile(product, task.panel, first_row, row_count, reinterpret_cast<TileRow*>(totals));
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
        const float scale = weights.scales[i * weights.kScaleCount / kGroupValues][lane];
        *output++ = scale * level + weights.minimum[lane];
      }
    }
  });
}

// Matrix::pack_blocks stands in for `pack_panel`, and strips have sizes of their own.
constexpr MatrixKernels kGroupedMatrix = {
    1, kGroupValues / kChunkWords, nullptr, read_grouped_row, encode_groups, multiply_strips};

}  // namespace
}  // namespace ropeway
