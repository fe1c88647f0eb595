// Loops that do nothing but read, or nothing but multiply: the limits that kernels are set against.
#pragma once

#include "kernels/formats.h"

namespace ropeway {
namespace {

Word read_memory(const Word* words, size_t count, int stream_count) {
  constexpr size_t kAheadWords = 1024;
  // An odd number of lines, so that the streams do not share cache sets.
  const size_t stream_words = ((count / stream_count / kChunkWords - 1) | 1) * kChunkWords;
  Words seen = {};
  for (size_t offset = 0; offset < stream_words; offset += kChunkWords) {
    for (int stream = 0; stream < stream_count; ++stream) {
      const Word* line = words + stream * stream_words + offset;
      __builtin_prefetch(words + smaller(stream * stream_words + offset + kAheadWords, count), 0,
                         2);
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

}  // namespace
}  // namespace ropeway
