// Unpacks a strip of GGUF's blocks, laid out as block_layout.h says, a group at a time.
#pragma once

#include "kernels/block_layout.h"
#include "simd/vector.h"

namespace ropeway {
namespace {

// What is added to signed levels where one side of a dot product must be unsigned. Pair sums
// saturate, so they take as little as will do. Inputs come with the offsets that undo each.
constexpr int kWholeBiases[2] = {kHasPairSums ? 8 : kInt8InputBias, 16};
constexpr int kHalvedBias = kHasPairSums ? 32 : kInt8InputBias;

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

ROPEWAY_INLINE Floats from_nibble(Words words, int index) {
  return __builtin_convertvector((Ints)(words >> 4 * index & 15), Floats);
}

struct LevelTable {
  int8_t entries[16];
};

consteval LevelTable biased_levels(Levels levels, int bias) {
  LevelTable table = {};
  for (int i = 0; i < 16; ++i) table.entries[i] = kLevelTables[static_cast<int>(levels)][i] + bias;
  return table;
}

template <int Type>
struct GroupReader {
  static constexpr BlockLayout kLayout = kBlockLayouts[Type];
  static constexpr int kParts = kLayout.part_count();
  static constexpr int kMaxLevel = kLayout.levels == Levels::kEven
                                       ? (1 << kLayout.bits) - 1 - kLayout.zero
                                   : kLayout.levels == Levels::kFloat4 ? 12
                                                                       : 127;
  // Whether levels are small enough to be the unsigned side of pair sums.
  static constexpr bool kIsSmall = kMaxLevel < 127;
  // Levels beside a minimum are small and positive, so they suit either side of a dot product.
  static constexpr int kBias = kLayout.has_minimum() || (kHasPairSums && !kIsSmall) ? 0
                               : kParts == 2 ? kHalvedBias
                                             : kWholeBiases[kHasPairSums && kMaxLevel >= 8];

  const uint32_t* words;
  Words codes[kGroupWords] = {};  // Levels, plus kBias.
  Floats scales[kParts] = {}, minimums[kParts] = {};
  Floats factors[2] = {};
  Words scale_bits = {};

  ROPEWAY_INLINE void read(unsigned group) {
    read_scales(group);
    Words packed[kLayout.bits];
    ROPEWAY_UNROLL
    for (int i = 0; i < kLayout.bits; ++i) packed[i] = next();
    ROPEWAY_UNROLL
    for (int i = 0; i < kGroupWords; ++i) {
      if constexpr (kLayout.levels == Levels::kEven) {
        const Words shift = Words{} + uint8_t(kBias - kLayout.zero) * 0x01010101u;
        codes[i] = add_bytes(unpack(packed, i), shift);
      } else {
        static constexpr LevelTable kTable = biased_levels(kLayout.levels, kBias);
        codes[i] = look_up_low_nibbles(kTable.entries, packed[i % 4] >> i / 4 * 4);
      }
    }
  }

 private:
  ROPEWAY_INLINE Words next() { return load<Words>((words += kLanes) - kLanes); }

  ROPEWAY_INLINE void read_scales(unsigned group) {
    constexpr int kSharing = kLayout.groups_per_scale_word();
    if (kLayout.has_factors() && group % (kSuperBlockValues / kGroupValues) == 0) {
      const Words both = next();
      factors[0] = from_halves(both);
      factors[1] = -from_halves(both >> 16);
    }
    scale_bits = group % kSharing == 0 ? next() : scale_bits >> 32 / kSharing % 32;
    ROPEWAY_UNROLL
    for (int part = 0; part < kParts; ++part) {
      if constexpr (kLayout.scaling == Scaling::kExponent) {
        scales[part] = (Floats)((scale_bits & 0xFF) << 23);
      } else if constexpr (kLayout.scaling == Scaling::kFourNibbles) {
        scales[part] = factors[0] * from_nibble(scale_bits, 2 * part);
        minimums[part] = factors[1] * from_nibble(scale_bits, 2 * part + 1);
      } else if constexpr (kLayout.has_factors()) {
        scales[part] = factors[0] * from_signed_byte(scale_bits, part);
        if (kLayout.has_minimum()) minimums[part] = factors[1] * from_signed_byte(scale_bits, 1);
      } else {
        scales[part] = from_halves(scale_bits);
        if (kLayout.has_minimum()) minimums[part] = from_halves(scale_bits >> 16);
      }
    }
  }

  static ROPEWAY_INLINE Words unpack(const Words (&packed)[kLayout.bits], int i) {
    constexpr int kLow = kLayout.low_bits(), kHigh = kLayout.bits - kLow;
    const Words low = packed[i % kLow] >> i / kLow * kLow & ((1u << kLow) - 1) * 0x01010101;
    if constexpr (kHigh == 0) {
      return low;
    } else {
      const int shift = i * kHigh % 8 - kLow;
      const Words high = packed[kLow + i * kHigh / 8];
      return low | ((shift < 0 ? high << -shift : high >> shift) &
                    (((1u << kHigh) - 1) << kLow) * 0x01010101);
    }
  }
};

}  // namespace
}  // namespace ropeway
