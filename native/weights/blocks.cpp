#include "weights/blocks.h"

#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "runtime/cpu.h"

namespace ropeway {
namespace {

constexpr Word kEachByte = 0x01010101;

// A group of weights, with its fields as block_layout.h describes them.
struct Group {
  std::array<Word, kGroupWords> codes;  // a byte each
  Word scale_bits;
  Word minimum_bits;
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

// A scale, perhaps a minimum, perhaps a word of fifth bits, and 16 bytes whose low nibbles are the
// first 16 codes. Q8_0 has 32 signed bytes after its scale.
template <BlockLayout L>
Group read_small_block(const uint8_t* block) {
  constexpr bool kHasMinimum = L.scaling == Scaling::kHalfAndMinimum;
  Group group = {{}, half_at(block), kHasMinimum ? half_at(block + 2) : 0, 0};
  const uint8_t* rest = block + (kHasMinimum ? 4 : 2);
  for (int i = 0; i < kGroupWords; ++i) {
    if constexpr (L.bits == 8) {
      group.codes[i] = word_at(rest + 4 * i) ^ 0x80 * kEachByte;
    } else {
      group.codes[i] = fields_at(rest + (L.bits == 5 ? 4 : 0) + i % 4 * 4, i / 4 * 4, 4);
    }
    if constexpr (L.bits == 5) {
      constexpr Word kBitsToBytes = 1 | 1 << 7 | 1 << 14 | 1 << 21;
      group.codes[i] |= ((word_at(rest) >> 4 * i & 15) * kBitsToBytes & kEachByte) << 4;
    }
  }
  return group;
}

// Two factors; 12 bytes of 6-bit scales and minimums; in Q5_K 32 bytes whose bit `n` belongs to
// group `n`; and 32 bytes of nibbles for each two groups. The last four groups keep the low bits of
// their scales and minimums in bytes 8 to 11, and the high bits above those of the first four.
template <BlockLayout L>
Group read_block_with_minimums(const uint8_t* block, int number) {
  const uint8_t* sixes = block + 4 + number % 4;
  const auto six_bits = [&](int which) -> Word {
    const Word shared = sixes[4 * which];
    return number < 4 ? shared & 63 : (sixes[8] >> 4 * which & 15) | shared >> 6 << 4;
  };
  Group group = {{}, six_bits(0) | six_bits(1) << 8, 0, word_at(block)};
  const uint8_t* nibbles = block + (L.bits == 5 ? 48 : 16) + number / 2 * 32;
  for (int i = 0; i < kGroupWords; ++i) {
    group.codes[i] = fields_at(nibbles + 4 * i, number % 2 * 4, 4);
    if constexpr (L.bits == 5) group.codes[i] |= fields_at(block + 16 + 4 * i, number, 1) << 4;
  }
  return group;
}

// 64 bytes of nibbles for each four groups, then 32 bytes of bit pairs for each four, then 16
// scales and their factor.
Group read_six_bit_block(const uint8_t* block, int number) {
  Group group = {{}, half_at(block + 192 + 2 * number), 0, half_at(block + 208)};
  const int four = number / 4, place = number % 4;
  for (int i = 0; i < kGroupWords; ++i) {
    group.codes[i] = fields_at(block + four * 64 + place % 2 * 32 + 4 * i, place / 2 * 4, 4) |
                     fields_at(block + 128 + four * 32 + 4 * i, 2 * place, 2) << 4;
  }
  return group;
}

template <BlockLayout L>
inline __attribute__((always_inline)) Group read_group(const uint8_t* blocks, unsigned start) {
  const uint8_t* block = blocks + start / L.block_values * L.block_bytes;
  const int number = start % L.block_values / kGroupValues;
  if constexpr (L.scaling == Scaling::kTwoBytes) return read_six_bit_block(block, number);
  if constexpr (L.scaling == Scaling::kByteAndMinimum) {
    return read_block_with_minimums<L>(block, number);
  }
  return read_small_block<L>(block);
}

template <BlockLayout L>
bool is_finite(const Group& group) {
  const Word halves =
      L.block_values == kGroupValues ? group.scale_bits | group.minimum_bits << 16 : group.factors;
  return (~halves & 0x7C00) && (~halves & 0x7C000000);
}

float from_half(Word bits) {
  return std::bit_cast<float>((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13) * 0x1p112f;
}

template <BlockLayout L>
bool dequantize(const uint8_t* blocks, int width, float* values) {
  bool finite = true;
  for (int start = 0; start < width; start += kGroupValues) {
    const Group group = read_group<L>(blocks, start);
    finite &= is_finite<L>(group);
    float scales[2] = {from_half(group.scale_bits), from_half(group.scale_bits)};
    float minimum = from_half(group.minimum_bits);
    if constexpr (L.block_values == kSuperBlockValues) {
      const auto low = int8_t(group.scale_bits), high = int8_t(group.scale_bits >> 8);
      scales[0] = from_half(group.factors) * low;
      scales[1] = from_half(group.factors) * (L.scaling == Scaling::kTwoBytes ? high : low);
      minimum = -from_half(group.factors >> 16) * high;
    }
    const auto codes = std::bit_cast<std::array<uint8_t, kGroupValues>>(group.codes);
    for (int i = 0; i < kGroupValues; ++i) {
      values[start + i] = scales[i / 16] * (codes[i] - L.zero) + minimum;
    }
  }
  return finite;
}

template <int Bits>
inline __attribute__((always_inline)) std::array<Word, Bits> pack_codes(const Group& group) {
  if constexpr (Bits == 8) {
    return group.codes;
  } else {
    std::array<Word, Bits> words = {};
    for (int i = 0; i < kGroupWords; ++i) {
      words[i % 4] |= (group.codes[i] & 15 * kEachByte) << i / 4 * 4;
      const int place = i * (Bits - 4);
      if (Bits > 4) words[4 + place / 8] |= (group.codes[i] >> 4 & 3 * kEachByte) << place % 8;
    }
    return words;
  }
}

template <BlockLayout L>
bool pack(const uint8_t* blocks, int width, Word* words, int word_stride) {
  const auto put = [&](Word word) { *std::exchange(words, words + word_stride) = word; };
  bool finite = true;
  for (int start = 0; start < width; start += 2 * kGroupValues) {
    const int next = start + kGroupValues;
    const Group first = read_group<L>(blocks, start);
    const Group second = next < width ? read_group<L>(blocks, next) : Group{};
    finite &= is_finite<L>(first) && is_finite<L>(second);
    if (L.block_values == kSuperBlockValues && start % kSuperBlockValues == 0) put(first.factors);
    put(first.scale_bits | second.scale_bits << 16);
    if (L.scaling == Scaling::kHalfAndMinimum) put(first.minimum_bits | second.minimum_bits << 16);
    for (Word word : pack_codes<L.bits>(first)) put(word);
    for (Word word : pack_codes<L.bits>(second)) put(word);
  }
  return finite;
}

template <int Type = 0, class Body>
bool with_layout(BlockType type, const Body& body) {
  if constexpr (Type + 1 < kBlockTypeCount) {
    if (static_cast<int>(type) != Type) return with_layout<Type + 1>(type, body);
  }
  return body.template operator()<kBlockLayouts[Type]>();
}

}  // namespace

size_t row_bytes(BlockType type, int width) {
  const BlockLayout& layout = kBlockLayouts[static_cast<int>(type)];
  require(width > 0 && width % layout.block_values == 0, "a row is not a whole number of blocks");
  return size_t(width) / layout.block_values * layout.block_bytes;
}

size_t packed_row_words(BlockType type, int padded_width) {
  const BlockLayout& layout = kBlockLayouts[static_cast<int>(type)];
  const int pair_words = 2 * layout.bits + (layout.scaling == Scaling::kHalfAndMinimum ? 2 : 1);
  const int factor_words =
      layout.block_values == kSuperBlockValues ? padded_width / kSuperBlockValues : 0;
  return padded_width / (2 * kGroupValues) * pair_words + factor_words;
}

bool dequantize_row(BlockType type, const uint8_t* blocks, int width, float* values) {
  return with_layout(type, [&]<BlockLayout L>() { return dequantize<L>(blocks, width, values); });
}

bool pack_row(BlockType type, const uint8_t* blocks, int width, Word* words, int word_stride) {
  return with_layout(type,
                     [&]<BlockLayout L>() { return pack<L>(blocks, width, words, word_stride); });
}

}  // namespace ropeway
