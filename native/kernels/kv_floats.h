// Keys and values in float32 or bfloat16. Queries and weights are rounded to the same format.
#pragma once

#include "kernels/kv_pages.h"

namespace ropeway {
namespace {

template <class F>
struct FloatCache {
  using Keys = F;
  using Values = F;
  static constexpr int kScaleWords = 0;
  static constexpr int kDimStep = 32;  // The widest panel of any instruction set.

  static ROPEWAY_INLINE int width(const HeadCache& cache) { return cache.head_dim; }

  static void store_token(const HeadCache& cache, Word* page, int slot, const float* key,
                          const float* value) {
    Word key_words[kMaxHeadDim], value_words[kMaxHeadDim];
    for (int i = 0; i < cache.padded_dim; i += kLanes) {
      const int word = i / F::kWeightsPerWord;
      F::store_weights(key_words + word, load_head(cache, key, i));
      F::store_weights(value_words + word, finite_or_zero(load_head(cache, value, i)));
    }
    scatter_token<FloatCache>(cache, page, slot, key_words, value_words);
  }

  static ROPEWAY_INLINE void encode_query(const HeadCache& cache, const float* query, float scale,
                                          Word* encoded) {
    for (int i = 0; i < cache.head_dim; i += kLanes) {
      F::store_inputs(encoded + i / F::kInputsPerWord, load_head(cache, query, i) * scale);
    }
  }

  template <int Rows>
  static __attribute__((noinline)) void score(const TileKeys& keys, const Word* queries,
                                              float* scores) {
    for_each_panel<Rows>(keys.first, keys.end, [&]<int Panels>(int key) ROPEWAY_INLINE_LAMBDA {
      Floats sums[Panels][Rows][kPanelVectors] = {};
      multiply_keys<FloatCache>(sums, keys, key, queries);
      for_each_sum(sums, [&](int row, int column, Floats sum) ROPEWAY_INLINE_LAMBDA {
        store(scores + row * kScoreStride + key + column, sum);
      });
    });
  }

  // Turns one query's scores into weights, in place, and returns their sum.
  static ROPEWAY_INLINE float weigh(const TileKeys& keys, float peak, float* scores) {
    Floats sums[kSumVectors] = {};
    for (int key = keys.first, end = keys.end; key < end; key += kSumLanes) {
      ROPEWAY_UNROLL
      for (int v = 0; v < kSumVectors; ++v) {
        const int i = key + v * kLanes;
        const Floats powers = load<Floats>(scores + i) - peak;
        const Floats weights = F::kRoundsInputs ? rough_power_of_two(powers) : power_of_two(powers);
        sums[v] += weights;
        F::store_inputs(reinterpret_cast<Word*>(scores) + i / F::kInputsPerWord, weights);
      }
    }
    return sum_parts(sums);
  }

  template <int Rows>
  static __attribute__((noinline)) void sum_values(const TileKeys& keys, const Word* weights,
                                                   float* partials) {
    const int stride = keys.cache.padded_dim + kPartialExtraFloats;
    for_each_panel<Rows>(0, keys.cache.head_dim, [&]<int Panels>(int dim) ROPEWAY_INLINE_LAMBDA {
      Floats sums[Panels][Rows][kPanelVectors] = {};
      multiply_values<FloatCache>(sums, keys, keys.first, keys.end, dim, weights);
      for_each_sum(sums, [&](int row, int column, Floats sum) ROPEWAY_INLINE_LAMBDA {
        store(partials + row * stride + dim + column, sum);
      });
    });
  }

  static ROPEWAY_INLINE void write_head(const HeadCache& cache, float* total, float factor,
                                        float* output) {
    for (int i = 0, dim = cache.head_dim; i < dim; ++i) output[i] = total[i] * factor;
  }
};

}  // namespace
}  // namespace ropeway
