#include "weights/blocks.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "runtime/cpu.h"

namespace ropeway {
namespace {

using enum BlockType;

constexpr Word kEachByte = 0x01010101;
// A scale of 2^100 or more overflows in the kernels.
constexpr Word kMaxScaleExponent = 127 + 99;

template <BlockType Type>
constexpr BlockLayout kLayout = kBlockLayouts[static_cast<int>(Type)];

// A group of weights, with its fields as block_layout.h describes them.
struct Group {
  std::array<Word, kGroupWords> codes;  // a byte each
  Word scale_bits;
  Word factors;
};

Word half_at(const uint8_t* bytes) { return bytes[0] | bytes[1] << 8; }

Word word_at(const uint8_t* bytes) {
  Word word;
  std::memcpy(&word, bytes, sizeof word);
  return word;
}

// A field of each of four bytes.
Word fields_at(const uint8_t* bytes, int first_bit, int bit_count) {
  return word_at(bytes) >> first_bit & ((1 << bit_count) - 1) * kEachByte;
}

// 16 bytes, whose low nibbles are the first 16 codes.
std::array<Word, kGroupWords> read_nibbles(const uint8_t* bytes) {
  std::array<Word, kGroupWords> codes;
  for (int i = 0; i < kGroupWords; ++i) codes[i] = fields_at(bytes + i % 4 * 4, i / 4 * 4, 4);
  return codes;
}

// A scale, perhaps a minimum, perhaps a word of fifth bits, and the nibbles. Q8_0 has 32 signed
// bytes after its scale.
template <int Bits, bool HasMinimum>
Group read_small_block(const uint8_t* block) {
  const uint8_t* rest = block + (HasMinimum ? 4 : 2);
  Group group = {read_nibbles(rest + (Bits == 5 ? 4 : 0)),
                 HasMinimum ? word_at(block) : half_at(block), 0};
  for (int i = 0; i < kGroupWords; ++i) {
    if constexpr (Bits == 8) group.codes[i] = word_at(rest + 4 * i) ^ 0x80 * kEachByte;
    if constexpr (Bits == 5) {
      constexpr Word kBitsToBytes = 1 | 1 << 7 | 1 << 14 | 1 << 21;
      group.codes[i] |= ((word_at(rest) >> 4 * i & 15) * kBitsToBytes & kEachByte) << 4;
    }
  }
  return group;
}

// An exponent and the nibbles. The levels are doubled, so the scale is halved. One that would be
// subnormal, as in a block of zeros, becomes zero.
Group read_float4_block(const uint8_t* block) {
  return {read_nibbles(block + 1), std::max<Word>(block[0], 1) - 1, 0};
}

// A factor; the high two bits of each group's scale, then their low four; and the groups' nibbles.
Group read_non_linear_block(const uint8_t* block, int number) {
  const Word low = word_at(block + 4) >> 4 * number & 15;
  const Word high = half_at(block + 2) >> 2 * number & 3;
  return {read_nibbles(block + 8 + 16 * number), uint8_t((low | high << 4) - 32), half_at(block)};
}

// 16 bytes of scales and minimums, 32 bytes of bit pairs for each four groups, and two factors.
Group read_two_bit_block(const uint8_t* block, int number) {
  Group group = {{}, half_at(block + 2 * number), word_at(block + 80)};
  for (int i = 0; i < kGroupWords; ++i) {
    group.codes[i] = fields_at(block + 16 + number / 4 * 32 + 4 * i, number % 4 * 2, 2);
  }
  return group;
}

// 32 bytes whose bit `n` belongs to group `n`; 32 bytes of bit pairs for each four groups; the low
// nibbles of 16 scales in 8 bytes, and their high bits in 4; and a factor.
Group read_three_bit_block(const uint8_t* block, int number) {
  const auto scale = [&](int index) -> Word {
    const int low = block[96 + index % 8] >> index / 8 * 4 & 15;
    const int high = block[104 + index % 4] >> index / 4 * 2 & 3;
    return uint8_t((low | high << 4) - 32);
  };
  Group group = {{}, scale(2 * number) | scale(2 * number + 1) << 8, half_at(block + 108)};
  for (int i = 0; i < kGroupWords; ++i) {
    group.codes[i] = fields_at(block + 32 + number / 4 * 32 + 4 * i, number % 4 * 2, 2) |
                     fields_at(block + 4 * i, number, 1) << 2;
  }
  return group;
}

// Two factors; 12 bytes of 6-bit scales and minimums; in Q5_K 32 bytes whose bit `n` belongs to
// group `n`; and 32 bytes of nibbles for each two groups. The last four groups keep the low bits of
// their scales and minimums in bytes 8 to 11, and the high bits above those of the first four.
template <int Bits>
Group read_block_with_minimums(const uint8_t* block, int number) {
  const uint8_t* sixes = block + 4 + number % 4;
  const auto six_bits = [&](int which) -> Word {
    const Word shared = sixes[4 * which];
    return number < 4 ? shared & 63 : (sixes[8] >> 4 * which & 15) | shared >> 6 << 4;
  };
  Group group = {{}, six_bits(0) | six_bits(1) << 8, word_at(block)};
  const uint8_t* nibbles = block + (Bits == 5 ? 48 : 16) + number / 2 * 32;
  for (int i = 0; i < kGroupWords; ++i) {
    group.codes[i] = fields_at(nibbles + 4 * i, number % 2 * 4, 4);
    if constexpr (Bits == 5) group.codes[i] |= fields_at(block + 16 + 4 * i, number, 1) << 4;
  }
  return group;
}

// 64 bytes of nibbles for each four groups, then 32 bytes of bit pairs for each four, then 16
// scales and their factor.
Group read_six_bit_block(const uint8_t* block, int number) {
  Group group = {{}, half_at(block + 192 + 2 * number), half_at(block + 208)};
  const int four = number / 4, place = number % 4;
  for (int i = 0; i < kGroupWords; ++i) {
    group.codes[i] = fields_at(block + four * 64 + place % 2 * 32 + 4 * i, place / 2 * 4, 4) |
                     fields_at(block + 128 + four * 32 + 4 * i, 2 * place, 2) << 4;
  }
  return group;
}

template <BlockType Type>
inline __attribute__((always_inline)) Group read_group(const uint8_t* blocks, unsigned start) {
  constexpr BlockLayout L = kLayout<Type>;
  const uint8_t* block = blocks + start / L.block_values * L.block_bytes;
  const int number = start % L.block_values / kGroupValues;
  if (Type == kMXFP4) return read_float4_block(block);
  if (Type == kIQ4_XS) return read_non_linear_block(block, number);
  if (Type == kQ2_K) return read_two_bit_block(block, number);
  if (Type == kQ3_K) return read_three_bit_block(block, number);
  if (Type == kQ4_K || Type == kQ5_K) return read_block_with_minimums<L.bits>(block, number);
  if (Type == kQ6_K) return read_six_bit_block(block, number);
  return read_small_block<L.bits, L.has_minimum()>(block);
}

template <BlockType Type>
bool is_finite(const Group& group) {
  if (Type == kMXFP4) return group.scale_bits <= kMaxScaleExponent;
  const Word halves = kLayout<Type>.has_factors() ? group.factors : group.scale_bits;
  return (~halves & 0x7C00) && (~halves & 0x7C000000);
}

float from_half(Word bits) {
  return std::bit_cast<float>((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13) * 0x1p112f;
}

// Of the first or the second half of a group.
std::pair<float, float> scale_and_minimum(Scaling scaling, const Group& group, int half) {
  const Word bits = group.scale_bits, own_byte = bits >> 8 * half;
  const float factor = from_half(group.factors), minimum_factor = -from_half(group.factors >> 16);
  switch (scaling) {
    case Scaling::kExponent:
      return {std::bit_cast<float>(bits << 23), 0};
    case Scaling::kByte:
    case Scaling::kByteAndMinimum:
      return {factor * int8_t(bits), minimum_factor * (bits >> 8)};
    case Scaling::kTwoBytes:
      return {factor * int8_t(own_byte), 0};
    case Scaling::kFourNibbles:
      return {factor * (own_byte & 15), minimum_factor * (own_byte >> 4 & 15)};
    default:
      return {from_half(bits), from_half(bits >> 16)};
  }
}

template <BlockType Type>
bool dequantize(const uint8_t* blocks, int width, float* values) {
  constexpr BlockLayout L = kLayout<Type>;
  const int8_t* table = kLevelTables[static_cast<int>(L.levels)];
  bool finite = true;
  for (int start = 0; start < width; start += kGroupValues) {
    const Group group = read_group<Type>(blocks, start);
    finite &= is_finite<Type>(group);
    const auto codes = std::bit_cast<std::array<uint8_t, kGroupValues>>(group.codes);
    for (int half = 0; half < 2; ++half) {
      const auto [scale, minimum] = scale_and_minimum(L.scaling, group, half);
      for (int i = 16 * half; i < 16 * half + 16; ++i) {
        const int level = L.levels == Levels::kEven ? codes[i] - L.zero : table[codes[i]];
        values[start + i] = scale * level + minimum;
      }
    }
  }
  return finite;
}

template <int Bits, int LowBits>
inline __attribute__((always_inline)) std::array<Word, Bits> pack_codes(const Group& group) {
  constexpr int kHighBits = Bits - LowBits;
  std::array<Word, Bits> words = {};
  for (int i = 0; i < kGroupWords; ++i) {
    const Word low = group.codes[i] & ((1 << LowBits) - 1) * kEachByte;
    words[i % LowBits] |= low << i / LowBits * LowBits;
    if constexpr (kHighBits > 0) {
      words[LowBits + i * kHighBits / 8] |= (group.codes[i] ^ low) >> LowBits << i * kHighBits % 8;
    }
  }
  return words;
}

template <BlockType Type>
bool pack(const uint8_t* blocks, int width, Word* words, int word_stride) {
  constexpr BlockLayout L = kLayout<Type>;
  constexpr int kSharing = L.groups_per_scale_word();
  const auto next = [&] { return std::exchange(words, words + word_stride); };
  bool finite = true;
  Word* scales = nullptr;
  for (int start = 0, end = round_up(width, kWidthStep); start < end; start += kGroupValues) {
    const Group group = start < width ? read_group<Type>(blocks, start) : Group{};
    finite &= is_finite<Type>(group);
    if (L.has_factors() && start % kSuperBlockValues == 0) *next() = group.factors;
    const int place = start / kGroupValues % kSharing;
    if (place == 0) *(scales = next()) = 0;
    *scales |= group.scale_bits << place * 32 / kSharing;
    for (Word word : pack_codes<L.bits, L.low_bits()>(group)) *next() = word;
  }
  return finite;
}

template <int Number = 0, class Body>
auto with_type(BlockType type, const Body& body) {
  if constexpr (Number + 1 < kBlockTypeCount) {
    if (static_cast<int>(type) != Number) return with_type<Number + 1>(type, body);
  }
  return body.template operator()<BlockType(Number)>();
}

}  // namespace

size_t row_bytes(BlockType type, int width) {
  const BlockLayout& layout = kBlockLayouts[static_cast<int>(type)];
  require(width > 0 && width % layout.block_values == 0, "a row is not a whole number of blocks");
  return size_t(width) / layout.block_values * layout.block_bytes;
}

size_t packed_row_words(BlockType type, int padded_width) {
  return with_type(type, [&]<BlockType Type>() -> size_t {
    constexpr BlockLayout L = kLayout<Type>;
    const int group_count = padded_width / kGroupValues;
    return group_count * L.bits + divide_up(group_count, L.groups_per_scale_word()) +
           (L.has_factors() ? padded_width / kSuperBlockValues : 0);
  });
}

bool dequantize_row(BlockType type, const uint8_t* blocks, int width, float* values) {
  return with_type(type, [&]<BlockType Type>() { return dequantize<Type>(blocks, width, values); });
}

bool pack_row(BlockType type, const uint8_t* blocks, int width, Word* words, int word_stride) {
  return with_type(type,
                   [&]<BlockType Type>() { return pack<Type>(blocks, width, words, word_stride); });
}

}  // namespace ropeway
