// Bfloat16 weights in 12 bits each, without loss, so that decoding reads a quarter less memory.
//
// A weight's high byte, its sign and most of its exponent, nearly always has one of 16 values. A
// panel starts with a table of those and a list of the few exceptions. Then each pair of steps has
// a vector of 4-bit table indices and two vectors of low bytes. Decompressing takes about the time
// that a product spends waiting for memory, given vectors of 512 bits.
#pragma once

#include <type_traits>

#include "kernels/formats.h"

#if ROPEWAY_VECTOR_BYTES == 64
#define ROPEWAY_CAN_COMPRESS

namespace ropeway {
namespace {

constexpr int kPairWords = 3 * kLanes;
constexpr int kPairWeights = 4 * kPanelColumns;
constexpr int kTableWords = 4;
// An exception is `pair << 16 | index among the pair's high bytes << 8 | high byte`.
constexpr Word kNoMoreExceptions = 0xFFFF0000;

// The words before a panel's weights: its table, and room for one weight in 512 to be an exception.
constexpr size_t compressed_header_words(int input_width) {
  return (input_width / 256 + 2) * kChunkWords;
}

// Reads a compressed panel, a pair of steps at a time.
class Decompressor {
 public:
  ROPEWAY_INLINE Decompressor(const MatrixView& matrix, int panel)
      : exception_(matrix.panels + panel * matrix.panel_words + kTableWords),
        words_(exception_ - kTableWords + compressed_header_words(matrix.input_width)) {
    __builtin_memcpy(table_, exception_ - kTableWords, sizeof table_);
  }

  ROPEWAY_INLINE void read(Words (&steps)[2][kPanelVectors]) {
    const Words codes = load<Words>(words_);
    __m512i first = (__m512i)look_up_low_nibbles(table_, codes);
    __m512i second = (__m512i)look_up_low_nibbles(table_, codes >> 4);
    for (; __builtin_expect(*exception_ < end_of_pair_, false); ++exception_) {
      const __mmask64 place = __mmask64{1} << (*exception_ >> 8 & 63);
      const bool in_second = *exception_ >> 14 & 1;
      first = _mm512_mask_set1_epi8(first, in_second ? 0 : place, static_cast<char>(*exception_));
      second = _mm512_mask_set1_epi8(second, in_second ? place : 0, static_cast<char>(*exception_));
    }
    ROPEWAY_UNROLL
    for (int step = 0; step < 2; ++step) {
      const auto low = load<__m512i>(words_ + (1 + step) * kLanes);
      steps[step][0] = (Words)_mm512_unpacklo_epi8(low, step == 0 ? first : second);
      steps[step][1] = (Words)_mm512_unpackhi_epi8(low, step == 0 ? first : second);
    }
    words_ += kPairWords;
    end_of_pair_ += 1 << 16;
  }
  ROPEWAY_INLINE const Word* position() const { return words_; }

 private:
  const Word* exception_;
  const Word* words_;
  int8_t table_[16];
  Word end_of_pair_ = 1 << 16;
};

// A panel's first tile, which leaves it decompressed for the others if there are any.
template <bool Keeps>
struct Compressed : BFloat16 {
  using Reader = Decompressor;
  static constexpr bool kCompressed = true, kKeeps = Keeps;
  static constexpr int kStepWords = kPairWords;
};

// What the first tile leaves where there is no bfloat16 dot product. The other tiles have little
// to fetch, and spend as few instructions as they can beside their multiplications.
struct Widened : Float32 {
  static constexpr int kStepWords = kChunkWords, kStepsAtOnce = 2;
};
using Decompressed = std::conditional_t<BFloat16::kParts == 1, BFloat16, Widened>;

// The 16 commonest high bytes in a sample. Ties go to those a little under the commonest of all.
void choose_table(const Word* plain, size_t word_count, uint8_t* table) {
  constexpr int kSampleStride = 7;  // Odd, to meet every column.
  int counts[256] = {};
  for (size_t i = 0; i < word_count; i += kSampleStride) ++counts[plain[i] >> 24];
  int mode = 1;
  for (int byte = 1; byte < 256; ++byte) mode = counts[byte] > counts[mode] ? byte : mode;
  int scores[256];
  for (int byte = 0; byte < 256; ++byte) {
    scores[byte] = counts[byte] * 256 - __builtin_abs(byte % 128 - (mode % 128 - 2));
  }
  for (int entry = 0; entry < 16; ++entry) {
    int best = -256, byte = 0;
    for (int score : scores) best = larger(best, score);
    while (scores[byte] != best) ++byte;
    table[entry] = byte;
    scores[byte] = -256;
  }
}

// False if the panel has more exceptions than there is room for.
bool compress_panel(const Word* plain, int input_width, Word* compressed) {
  const int pair_count = input_width * kPanelColumns / kPairWeights;
  auto* table = reinterpret_cast<uint8_t*>(compressed);
  choose_table(plain, size_t(input_width) * kPanelColumns / 2, table);
  Word* exception = compressed + kTableWords;
  Word* words = compressed + compressed_header_words(input_width);
  const Word* last_exception = words - 1;
  for (int pair = 0; pair < pair_count; ++pair, words += kPairWords) {
    Words codes = {};
    for (int step = 0; step < 2; ++step, plain += kPanelColumns) {
      const Words left = load<Words>(plain), right = load<Words>(plain + kLanes);
      const auto bytes_from = [&](int bit) {
        return _mm512_packus_epi16((__m512i)(left >> bit & 0x00FF00FF),
                                   (__m512i)(right >> bit & 0x00FF00FF));
      };
      store(words + (1 + step) * kLanes, bytes_from(0));
      const __m512i high = bytes_from(8),
                    entries = _mm512_maskz_broadcast_i32x4(0xFFFF, load<__m128i>(table));
      __m512i code = {};
      ROPEWAY_UNROLL
      for (int entry = 1; entry < 16; ++entry) {
        const __m512i index = _mm512_set1_epi8(entry);
        code = _mm512_mask_mov_epi8(
            code, _mm512_cmpeq_epi8_mask(high, _mm512_shuffle_epi8(entries, index)), index);
      }
      codes |= (Words)code << 4 * step;
      for (auto missed = _mm512_cmpneq_epi8_mask(high, _mm512_shuffle_epi8(entries, code));
           missed != 0; missed &= missed - 1) {
        if (exception == last_exception) return false;
        uint8_t high_bytes[sizeof high];
        store(high_bytes, high);
        const int place = __builtin_ctzll(missed);
        *exception++ = pair << 16 | step << 14 | place << 8 | high_bytes[place];
      }
    }
    store(words, codes);
  }
  *exception = kNoMoreExceptions;
  return true;
}

void read_compressed_row(const MatrixView& matrix, int row, float* output) {
  Decompressor panel(matrix, row / kPanelColumns);
  for (int i = 0; i < matrix.input_width; i += 4) {
    Words steps[2][kPanelVectors];
    panel.read(steps);
    for (int step = 0; step < 2; ++step) {
      const Word word = steps[step][row % kPanelColumns / kLanes][row % kLanes];
      store(output + i + 2 * step, word << 16);
      store(output + i + 2 * step + 1, word & 0xFFFF0000);
    }
  }
}

}  // namespace
}  // namespace ropeway

#endif
