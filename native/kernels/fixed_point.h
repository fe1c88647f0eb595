// Bfloat16 weights as int16.h's integers, for AVX2, which multiplies those 1.6 times as fast as
// floats. The roundings err several times less than rounding the inputs to bfloat16 would.
//
// In memory such an integer is compressed into 12 bits: a byte, and a 4-bit code for the signed
// power of two that multiplies it. Each pair of steps has a vector of codes and two vectors of
// bytes.
#pragma once

#include "kernels/int16.h"

#if ROPEWAY_VECTOR_BYTES == 32
#define ROPEWAY_HAS_FIXED_POINT
#define ROPEWAY_CAN_COMPRESS

namespace ropeway {
namespace {

constexpr int kPairWords = 3 * kLanes;

struct FixedPoint : Int16 {
  static float to_fixed_point(float* values, int width, Word* words) {
    for (int i = 0; i < width; i += kLanes) {
      store(values + i, round_to_bfloat16(load<Floats>(values + i)));
    }
    return Int16::to_fixed_point(values, width, words);
  }
};

constexpr size_t compressed_header_words(int) { return 0; }

// The factor that each code stands for. A code's top bit is the sign, and code 0 gives nothing.
ROPEWAY_INLINE Words factors_of(Words codes) {
  static constexpr int8_t kFactors[16] = {0, 1,  2,  4,  8,  16,  32,  64,
                                          0, -1, -2, -4, -8, -16, -32, -64};
  return look_up_nibbles(kFactors, codes);
}

// Reads a compressed panel, a pair of steps at a time. A step's first vector has the even bytes,
// and the first step has the low nibbles.
class Decompressor {
 public:
  ROPEWAY_INLINE Decompressor(const MatrixView& matrix, int panel)
      : words_(matrix.panels + panel * matrix.panel_words) {}

  ROPEWAY_INLINE void read(Words (&steps)[2][kPanelVectors]) {
    ROPEWAY_UNROLL
    for (int step = 0; step < 2; ++step) {
      const Words codes = load<Words>(words_) >> 4 * step;
      const Words bytes = load<Words>(words_ + (1 + step) * kLanes);
      steps[step][0] = sum_pairs(bytes, factors_of(codes & 0x000F000F));
      steps[step][1] = sum_pairs(bytes, factors_of(codes & 0x0F000F00));
    }
    words_ += kPairWords;
  }
  ROPEWAY_INLINE const Word* position() const { return words_; }

 private:
  const Word* words_;
};

// A panel's first tile, which leaves it decompressed for the others if there are any.
template <bool Keeps>
struct Compressed : FixedPoint {
  using Reader = Decompressor;
  static constexpr bool kCompressed = true, kKeeps = Keeps;
  static constexpr int kStepWords = kPairWords;
};
using Decompressed = Int16;

bool compress_panel(const Word* plain, int input_width, Word* compressed) {
  typedef int16_t Halves __attribute__((vector_size(ROPEWAY_VECTOR_BYTES)));
  // How far to shift a magnitude down into a byte: by its third nibble, and by its fourth.
  static constexpr int8_t kSmallShifts[16] = {0, 1, 2, 2, 3, 3, 3, 3, 4, 4, 4, 4, 4, 4, 4, 4};
  static constexpr int8_t kLargeShifts[16] = {0, 5, 6, 6};
  static constexpr int8_t kInverseFactors[16] = {64, 32, 16, 8, 4, 2, 1};
  for (int pair = 0; pair < input_width / 4; ++pair, compressed += kPairWords) {
    Words codes = {};
    ROPEWAY_UNROLL
    for (int step = 0; step < 2; ++step) {
      Words bytes = {};
      ROPEWAY_UNROLL
      for (int v = 0; v < kPanelVectors; ++v, plain += kLanes) {
        const Halves values = load<Halves>(plain), sizes = values < 0 ? -values : values;
        const Halves shifts = larger((Halves)look_up_nibbles(kSmallShifts, (Words)(sizes >> 8)),
                                     (Halves)look_up_nibbles(kLargeShifts, (Words)(sizes >> 12)));
        const Halves inverses = (Halves)look_up_nibbles(kInverseFactors, (Words)shifts) & 0xFF;
        bytes |= (Words)(sizes * inverses >> 6) << 8 * v;
        codes |= (Words)(shifts + 1 + ((values < 0) & 8)) << (8 * v + 4 * step);
      }
      store(compressed + (1 + step) * kLanes, bytes);
    }
    store(compressed, codes);
  }
  return true;
}

void read_compressed_row(const MatrixView& matrix, int row, float* output) {
  Decompressor panel(matrix, row / kPanelColumns);
  for (int i = 0; i < matrix.input_width; i += 4) {
    Words steps[2][kPanelVectors];
    panel.read(steps);
    for (int j = 0; j < 4; ++j) {
      const Word word = steps[j / 2][row % kPanelColumns / kLanes][row % kLanes];
      output[i + j] = static_cast<int16_t>(word >> 16 * (j % 2)) * matrix.column_scales[row];
    }
  }
}

}  // namespace
}  // namespace ropeway

#endif
