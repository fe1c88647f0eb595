// How each weight format multiplies, and the one step that every product is made of.
//
// A word of weights meets kParts words of inputs, one after another.
#pragma once

#include "kernels/table.h"
#include "simd/vector.h"

namespace ropeway {
namespace {

// Formats that are read in a way of their own say so by overriding these.
struct PlainSteps {
  static constexpr bool kHasWinograd = false, kWinograd = false, kCompressed = false,
                        kFixedPoint = false, kRoundsInputs = false;
  static constexpr int kStepWords = kPanelColumns, kStepsAtOnce = 1;
};

struct Float32 : PlainSteps {
  using Sums = Floats;
  static constexpr bool kQuantized = false;
  static constexpr int kWeightsPerWord = 1, kInputsPerWord = 1, kParts = 1;

  static ROPEWAY_INLINE Words unpack(Words weights, int) { return weights; }
  static ROPEWAY_INLINE Floats dot(Floats sums, Words inputs, Words weights) {
    return multiply_add((Floats)inputs, (Floats)weights, sums);
  }
  static ROPEWAY_INLINE void store_inputs(Word* to, Floats values) { store(to, values); }
  static ROPEWAY_INLINE void store_weights(Word* to, Floats values) { store(to, values); }
};

struct BFloat16 : Float32 {
  static constexpr int kWeightsPerWord = 2;

  static ROPEWAY_INLINE void store_weights(Word* to, Floats values) {
    store(to, to_bfloat16(values));
  }
#if defined(ROPEWAY_HAS_BFLOAT16_DOT)
  static constexpr int kInputsPerWord = 2;

  static ROPEWAY_INLINE Floats dot(Floats sums, Words inputs, Words weights) {
    return dot_bfloat16(sums, inputs, weights);
  }
  static ROPEWAY_INLINE void store_inputs(Word* to, Floats values) { store_weights(to, values); }
#else
  static constexpr int kParts = 2;  // Widened to float32, which the inputs stay in.

  static ROPEWAY_INLINE Words unpack(Words weights, int part) {
    return part == 0 ? weights << 16 : weights & 0xFFFF0000;
  }
  // The product is not exact, but this format's bits depend on the instruction set anyway.
  static ROPEWAY_INLINE Floats dot(Floats sums, Words inputs, Words weights) {
    return add_exact_product((Floats)inputs, (Floats)weights, sums);
  }
#endif
};

// Bfloat16 on both sides, with the bits of x86's dot product on every set: each product is exact,
// and a word's high half is added first.
struct BFloat16Pairs : BFloat16 {
  static constexpr bool kRoundsInputs = true;

#if !defined(ROPEWAY_HAS_BFLOAT16_DOT)
  static ROPEWAY_INLINE Words unpack(Words weights, int part) {
    return BFloat16::unpack(weights, 1 - part);
  }
  static ROPEWAY_INLINE void store_inputs(Word* to, Floats values) {
    store(to, swap_lanes<1>(round_to_bfloat16(values)));
  }
#endif
};

// On x86 one side of a dot product is unsigned, so the inputs are held with a bias. No two
// neighbouring weights add up to more than 128 in size, so that no pair sum saturates.
struct Int8 : PlainSteps {
  using Sums = Ints;
  static constexpr bool kQuantized = true;
  static constexpr int kMaxInput = 127, kInputBias = kInt8InputBias;
  static constexpr int kWeightsPerWord = 4, kInputsPerWord = 4, kParts = 1;

  static ROPEWAY_INLINE Words unpack(Words weights, int) { return weights; }
  static ROPEWAY_INLINE Ints dot(Ints sums, Words inputs, Words weights) {
    return dot_int8(sums, inputs, weights);
  }
};

// Rotated weights are close to normal, so a 4-bit code names one of the 16 levels that suit a
// normal distribution best (Lloyd and Max's quantizer), stretched to 7 bits.
constexpr int8_t kInt4Levels[16] = {-63, -48, -38, -29, -22, -15, -9, -3,
                                    3,   9,   15,  22,  29,  38,  48, 63};
constexpr float kInt4LevelsPerDeviation = 23.2f;

struct Int4 : Int8 {
  static constexpr bool kHasWinograd = kInt8InputBias == 128 && !kHasPairSums;
  // Seven bits suit winograd.h and quads.h. Next to the weights' error the loss is nothing.
  static constexpr int kMaxInput = 63, kInputBias = kHasPairSums ? 64 : kInt8InputBias;
  static constexpr int kWeightsPerWord = 8, kParts = 2;

  static ROPEWAY_INLINE Words unpack(Words weights, int part) {
    return look_up_low_nibbles(kInt4Levels, weights >> (4 * part));
  }
};

// Adds one word of weights per column, times the inputs that it meets in each row, to a tile.
template <class F, int RowStrideWords, int Rows>
ROPEWAY_INLINE void multiply_step(typename F::Sums (&sums)[Rows][kPanelVectors], const Word* inputs,
                                  const Words (&weights)[kPanelVectors]) {
  ROPEWAY_UNROLL
  for (int part = 0; part < F::kParts; ++part) {
    Words unpacked[kPanelVectors];
    ROPEWAY_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) unpacked[v] = F::unpack(weights[v], part);
    ROPEWAY_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Word& input = inputs[row * RowStrideWords + part];
      ROPEWAY_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
#if defined(ROPEWAY_HAS_FLOAT32_DOT)
        if constexpr (F::kInputsPerWord == 1) {
          sums[row][v] = dot_float32(sums[row][v], input, unpacked[v], row % 3 == 2);
          continue;
        }
#endif
        sums[row][v] = F::dot(sums[row][v], Words{} + input, unpacked[v]);
      }
    }
  }
}

// The same where int4 goes by pair sums, of which two fit in 16 bits.
template <int Rows>
ROPEWAY_INLINE void multiply_int4_step(Ints (&sums)[Rows][kPanelVectors], const Word* inputs,
                                       const Words (&weights)[kPanelVectors]) {
  Words unpacked[kPanelVectors][2];
  ROPEWAY_UNROLL
  for (int i = 0; i < 2 * kPanelVectors; ++i) {
    unpacked[i / 2][i % 2] = Int4::unpack(weights[i / 2], i % 2);
  }
  ROPEWAY_UNROLL
  for (int row = 0; row < Rows; ++row, inputs += kChunkWords) {
    ROPEWAY_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      sums[row][v] = dot_small<2, 2 * (Int4::kInputBias + Int4::kMaxInput) * kInt4Levels[15]>(
          sums[row][v], [&](int part) ROPEWAY_INLINE_LAMBDA { return Words{} + inputs[part]; },
          [&](int part) ROPEWAY_INLINE_LAMBDA { return unpacked[v][part]; });
    }
  }
}

ROPEWAY_INLINE void load_panel_row(Words (&weights)[kPanelVectors], const Word* from) {
  ROPEWAY_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) weights[v] = load<Words>(from + v * kLanes);
}

// The index, in a matrix's per-column arrays, of the first column of a panel's vector.
ROPEWAY_INLINE int column_index(const MatrixView& matrix, int panel, int vector) {
  const int number = panel * kPanelVectors + vector;
  return matrix.gated ? number % 2 * matrix.output_width + number / 2 * kLanes : number * kLanes;
}

}  // namespace
}  // namespace ropeway
