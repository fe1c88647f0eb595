// What the machine does: how fast it reads and multiplies, which kernels are set against, and how
// it rounds.
#pragma once

#include "kernels/formats.h"
#include "kernels/quads.h"

namespace ropeway {
namespace {

Word read_memory(const Word* words, size_t count, int stream_count, size_t ahead_words) {
  // An odd number of lines, so that the streams do not share cache sets.
  const size_t stream_words = ((count / stream_count / kChunkWords - 1) | 1) * kChunkWords;
  Words seen = {};
  for (size_t offset = 0; offset < stream_words; offset += kChunkWords) {
    for (int stream = 0; stream < stream_count; ++stream) {
      const Word* line = words + stream * stream_words + offset;
      const size_t ahead = smaller(stream * stream_words + offset + ahead_words, count);
      if (ahead_words) __builtin_prefetch(words + ahead, 0, 2);
      ROPEWAY_UNROLL
      for (int i = 0; i < kChunkWords; i += kLanes) seen += load<Words>(line + i);
    }
  }
  return lane_sum(seen);
}

template <class F>
double repeat_dots(long rounds) {
  constexpr int kChains = 12;  // Enough to hide the latency of two pipes.
  volatile Word opaque = 0;
  typename F::Sums sums[kChains];
  Words operands[kChains];
  ROPEWAY_UNROLL
  for (int i = 0; i < kChains; ++i) {
    operands[i] = Words{} + opaque;
    sums[i] = (typename F::Sums)operands[i];
  }
  for (long round = 0; round < rounds; ++round) {
    // Feeding each sum back in keeps the compiler from hoisting the product.
    ROPEWAY_UNROLL
    for (int i = 0; i < kChains; ++i) sums[i] = F::dot(sums[i], (Words)sums[i], operands[0]);
  }
  ROPEWAY_UNROLL
  for (int i = 0; i < kChains; ++i) opaque = lane_sum((Words)sums[i]);
  return 2.0 * rounds * kChains * kLanes * F::kInputsPerWord;
}

#if defined(ROPEWAY_HAS_PAIR_SUMS)
// The fewest instructions that int8 or int4 takes: see quads.h.
struct QuadDots : Int8 {
  static constexpr int kInputsPerWord = 4 * kQuadWords;

  static ROPEWAY_INLINE Ints dot(Ints sums, Words inputs, Words weights) {
    Words pairs = sum_pairs(inputs, weights);
    ROPEWAY_UNROLL
    for (int i = 1; i < kQuadWords; ++i) {
      asm volatile("" : "+v"(weights));  // Or the compiler would multiply only once.
      pairs = add_pair_sums(pairs, sum_pairs(inputs, weights));
    }
    return add_widened(sums, pairs);
  }
};
using ByteDots = QuadDots;
#else
using ByteDots = Int8;
#endif

bool adds_pairs_in_order() {
  Words random = (Words)kLaneNumbers;
  const auto next_pairs = [&] {  // Of either sign, and from 1/128 to 512.
    random = (random ^ random >> 15) * 0x2C1B3C6D + 0x9E3779B9;
    return (random & 0x87FF87FF) + 0x3C003C00;
  };
  const auto high = [](Words pairs) { return (Floats)(pairs & 0xFFFF0000); };
  Ints differs = {};
  for (int round = 0; round < 64; ++round) {
    const Words weights = next_pairs(), pairs = next_pairs();
    const Floats start = high(next_pairs()) / 3.0f;
    Floats sums = start;
    for (int part = 0; part < BFloat16Pairs::kParts; ++part) {
      const Words inputs = BFloat16Pairs::unpack(pairs, part);
      sums = BFloat16Pairs::dot(sums, inputs, BFloat16Pairs::unpack(weights, part));
    }
    differs |=
        sums != start + high(pairs) * high(weights) + high(pairs << 16) * high(weights << 16);
  }
  return lane_sum(differs) == 0;
}

}  // namespace
}  // namespace ropeway
