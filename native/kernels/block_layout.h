// What the packer and the kernels both know of a block type.
//
// A weight is `scale * level + minimum`, with a scale and a minimum for each group of 32, or for
// each half of one. Its level is its code less a zero, or its code's entry in a table. Packing
// moves bits and changes no value. A packed row is a run of words:
//
//   before every 256 weights of a super-block type   the float16 factors of its scales and minimums
//   before every 1, 2 or 4 groups                    their scales, the first group's lowest
//   for each group                                   as many words as a code has bits
//
// Codes unpack to 8 words of 4 bytes. The first `n = low_bits()` words hold their low bits: those
// of word `i` are field `i / n` of the bytes of word `i % n`. Its higher bits lie side by side with
// those of the other words, in the one or two words after these.
#pragma once

#include <cstdint>

namespace ropeway {

enum class BlockType {
  kQ4_0,
  kQ4_1,
  kQ5_0,
  kQ5_1,
  kQ8_0,
  kQ2_K,
  kQ3_K,
  kQ4_K,
  kQ5_K,
  kQ6_K,
  kIQ4_NL,
  kIQ4_XS,
  kMXFP4,
};
inline constexpr int kBlockTypeCount = 13;

inline constexpr int kGroupValues = 32;
inline constexpr int kGroupWords = kGroupValues / 4;
inline constexpr int kSuperBlockValues = 256;

// What a group has of a word of scales. Integers are multiplied by the super-block's factors.
enum class Scaling {
  kExponent,        // The exponent of a float32.
  kByte,            // A signed byte.
  kHalf,            // A float16.
  kByteAndMinimum,  // A byte for the scale and a byte for minus the minimum.
  kTwoBytes,        // A signed byte for the scale of each half of the group.
  kFourNibbles,     // For each half, a nibble for the scale and a nibble for minus the minimum.
  kHalfAndMinimum,  // Two float16.
};

enum class Levels { kEven, kNonLinear, kFloat4 };

// By Levels. The last are twice the values of a float with two bits of exponent and one of
// fraction.
inline constexpr int8_t kLevelTables[3][16] = {
    {},
    {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113},
    {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12},
};

struct BlockLayout {
  const char* name;
  int bits;
  int zero;
  Scaling scaling;
  int block_values;
  int block_bytes;  // in a file
  Levels levels = Levels::kEven;

  consteval int low_bits() const { return bits < 4 ? 2 : bits < 8 ? 4 : 8; }
  consteval int groups_per_scale_word() const {
    return scaling <= Scaling::kByte ? 4 : scaling < Scaling::kHalfAndMinimum ? 2 : 1;
  }
  consteval int part_count() const {
    return scaling == Scaling::kTwoBytes || scaling == Scaling::kFourNibbles ? 2 : 1;
  }
  consteval bool has_factors() const { return block_values == kSuperBlockValues; }
  consteval bool has_minimum() const { return zero == 0 && levels == Levels::kEven; }
};

// By BlockType.
inline constexpr BlockLayout kBlockLayouts[kBlockTypeCount] = {
    {"Q4_0", 4, 8, Scaling::kHalf, kGroupValues, 18},
    {"Q4_1", 4, 0, Scaling::kHalfAndMinimum, kGroupValues, 20},
    {"Q5_0", 5, 16, Scaling::kHalf, kGroupValues, 22},
    {"Q5_1", 5, 0, Scaling::kHalfAndMinimum, kGroupValues, 24},
    {"Q8_0", 8, 128, Scaling::kHalf, kGroupValues, 34},
    {"Q2_K", 2, 0, Scaling::kFourNibbles, kSuperBlockValues, 84},
    {"Q3_K", 3, 4, Scaling::kTwoBytes, kSuperBlockValues, 110},
    {"Q4_K", 4, 0, Scaling::kByteAndMinimum, kSuperBlockValues, 144},
    {"Q5_K", 5, 0, Scaling::kByteAndMinimum, kSuperBlockValues, 176},
    {"Q6_K", 6, 32, Scaling::kTwoBytes, kSuperBlockValues, 210},
    {"IQ4_NL", 4, 0, Scaling::kHalf, kGroupValues, 18, Levels::kNonLinear},
    {"IQ4_XS", 4, 0, Scaling::kByte, kSuperBlockValues, 136, Levels::kNonLinear},
    {"MXFP4", 4, 0, Scaling::kExponent, kGroupValues, 17, Levels::kFloat4},
};

}  // namespace ropeway
