// What the packer and the kernels both know of a block type.
//
// A weight is `scale * (code - zero) + minimum`, with a scale and a minimum for each group of 32.
// Packing moves bits and changes no value. A packed row is a run of words:
//
//   before every 256 weights of a K type   the two float16 factors of their scales and minimums
//   before every two groups                16 bits for each group's scale; in the _1 types, then
//                                          a word like it for their minimums
//   for each group                         as many words as a code has bits
//
// Codes unpack to 8 words of 4 bytes. Those of 8 bits are stored so. Otherwise word `i` has its low
// nibbles in nibble `i / 4` of the bytes of word `i % 4`, and its higher bits side by side with
// those of the other words, in the one or two words after these.
#pragma once

namespace ropeway {

enum class BlockType { kQ4_0, kQ4_1, kQ5_0, kQ5_1, kQ8_0, kQ4_K, kQ5_K, kQ6_K };
inline constexpr int kBlockTypeCount = 8;

inline constexpr int kGroupValues = 32;
inline constexpr int kGroupWords = kGroupValues / 4;
inline constexpr int kSuperBlockValues = 256;

// What a group's 16 bits hold.
enum class Scaling {
  kHalf,            // A float16.
  kHalfAndMinimum,  // The same, and the minimum has 16 bits of its own.
  kByteAndMinimum,  // A byte for the scale and a byte for minus the minimum.
  kTwoBytes,        // A signed byte for the scale of each half of the group.
};

struct BlockLayout {
  int bits;
  int zero;
  Scaling scaling;
  int block_values;
  int block_bytes;  // in a file
};

// By BlockType.
inline constexpr BlockLayout kBlockLayouts[kBlockTypeCount] = {
    {4, 8, Scaling::kHalf, kGroupValues, 18},
    {4, 0, Scaling::kHalfAndMinimum, kGroupValues, 20},
    {5, 16, Scaling::kHalf, kGroupValues, 22},
    {5, 0, Scaling::kHalfAndMinimum, kGroupValues, 24},
    {8, 128, Scaling::kHalf, kGroupValues, 34},
    {4, 0, Scaling::kByteAndMinimum, kSuperBlockValues, 144},
    {5, 0, Scaling::kByteAndMinimum, kSuperBlockValues, 176},
    {6, 32, Scaling::kTwoBytes, kSuperBlockValues, 210},
};

}  // namespace ropeway
