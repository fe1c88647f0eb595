// Keys and values in int8, with a scale for each head of each token. Both products are integer
// ones.
//
// Heads are rotated first, which spreads their outlier channels. Queries are rotated alike, which
// leaves the scores as they were, and outputs are rotated back.
#pragma once

#include "kernels/kv_pages.h"
#include "kernels/quantize.h"

namespace ropeway {
namespace {

// Keys are held with a bias, as the unsigned side of x86's dot product. That puts the limit on
// neighbours, and the sum that undoes the bias, on the query.
struct BiasedKeys : Int8 {
  static constexpr int kBias = 128;

  static ROPEWAY_INLINE Words unpack(Words keys, int) {
    return kInt8InputBias ? keys : keys ^ kByteSigns;
  }
  static ROPEWAY_INLINE Ints dot(Ints sums, Words queries, Words keys) {
    return dot_int8(sums, keys, queries);
  }
};

struct Int8Cache {
  using Keys = BiasedKeys;
  using Values = Int8;  // Softmax's weights run from 0 to 127, so they need no bias.
  static constexpr int kScaleWords = 2 * kPageTokens;  // The keys' steps, then the values'.
  static constexpr int kDimStep = kWidthStep;
  // Where the spare line of a row of queries or of weights has these.
  static constexpr int kQueryStep = kMaxHeadDim, kQueryOffset = kMaxHeadDim + 1;
  static constexpr int kWeightSteps = kBlockKeys;

  static ROPEWAY_INLINE int width(const HeadCache& cache) { return cache.padded_dim; }

  static void store_token(const HeadCache& cache, Word* page, int slot, const float* key,
                          const float* value) {
    const auto quantize = [&](const auto& read, int bias, Word* words) ROPEWAY_INLINE_LAMBDA {
      float rotated[kMaxHeadDim];
      const float step = step_for(rotate(cache.padded_dim, read, rotated), 127);
      for (int i = 0; i < cache.padded_dim; i += kLanes) {
        store(words + i / 4, round_to_bytes(load<Floats>(rotated + i), 1 / step, bias));
      }
      return step;
    };
    Word key_bytes[kMaxHeadDim / 4], value_bytes[kMaxHeadDim / 4];
    Word* steps = page + key_words<Int8Cache>(cache) + slot;
    store(steps, quantize([&](int i) { return load_head(cache, key, i); }, Keys::kBias, key_bytes));
    store(steps + kPageTokens,
          quantize([&](int i) { return finite_or_zero(load_head(cache, value, i)); }, 0,
                   value_bytes));
    scatter_token<Int8Cache>(cache, page, slot, key_bytes, value_bytes);
  }

  static ROPEWAY_INLINE void encode_query(const HeadCache& cache, const float* query, float scale,
                                          Word* encoded) {
    float rotated[kMaxHeadDim];
    const int dim = cache.padded_dim;
    const float peak = rotate(dim, [&](int i) { return load_head(cache, query, i); }, rotated);
    const QuantizedRow row = quantize_int8(rotated, dim, peak, encoded);
    store(encoded + kQueryStep, row.step * (scale / kWidthStep));
    store(encoded + kQueryOffset, -kInt8InputBias * row.level_sum);
  }

  template <int Rows>
  static __attribute__((noinline)) void score(const TileKeys& keys, const Word* queries,
                                              float* scores) {
    for_each_panel<Rows>(keys.first, keys.end, [&]<int Panels>(int key) ROPEWAY_INLINE_LAMBDA {
      Ints sums[Panels][Rows][kPanelVectors];
      for_each_sum(sums, [&](int row, int, Ints& sum) ROPEWAY_INLINE_LAMBDA {
        sum = Ints{} + load<int32_t>(queries + row * kQueryWords + kQueryOffset);
      });
      multiply_keys<Int8Cache>(sums, keys, key, queries);
      Floats key_steps[Panels * kPanelVectors];
      ROPEWAY_UNROLL
      for (int column = 0; column < Panels * kPanelColumns; column += kLanes) {
        const Word* steps = keys.block.of_key(key + column) + key_words<Int8Cache>(keys.cache);
        key_steps[column / kLanes] = load<Floats>(steps + column % kPageTokens);
      }
      for_each_sum(sums, [&](int row, int column, Ints sum) ROPEWAY_INLINE_LAMBDA {
        store(scores + row * kScoreStride + key + column,
              __builtin_convertvector(sum, Floats) * key_steps[column / kLanes] *
                  load<float>(queries + row * kQueryWords + kQueryStep));
      });
    });
  }

  // Turns one query's scores into weights, in place, and returns their sum. The bytes take in each
  // value's step. Each group has a step of its own: one for a block would double their error.
  static ROPEWAY_INLINE float weigh(const TileKeys& keys, float peak, float* scores) {
    const int steps_word = key_words<Int8Cache>(keys.cache) + kPageTokens;
    Floats sums[kSumVectors] = {};
    for (size_t group = keys.first / kGroupKeys, end = keys.end; group * kGroupKeys < end;
         ++group) {
      const Word* const* pages = keys.block.pages + group * (kGroupKeys / kPageTokens);
      Floats scaled[kGroupVectors];
      ROPEWAY_UNROLL
      for (int v = 0; v < kGroupVectors; ++v) {
        const int i = v * kLanes;
        const Floats weights =
            rough_power_of_two(load<Floats>(scores + group * kGroupKeys + i) - peak);
        sums[v % kSumVectors] += weights;
        const Floats steps = load<Floats>(pages[i / kPageTokens] + steps_word + i % kPageTokens);
        // A slot that holds no token yet may have NaN for its step. This makes it finite.
        scaled[v] = weights * (Floats)smaller((Words)steps, (Words)splat(0x1p127f));
      }
      const float top = larger(lane_max(largest<kGroupVectors>(scaled)), 1e-30f);
      scores[kWeightSteps + group] = top * (1.0f / 127);
      ROPEWAY_UNROLL
      for (int v = 0; v < kGroupVectors; ++v) {
        store(scores + (group * kGroupKeys + v * kLanes) / 4,
              round_to_bytes(scaled[v], 127 / top, 0));
      }
    }
    return sum_parts(sums);
  }

  template <int Rows>
  static __attribute__((noinline)) void sum_values(const TileKeys& keys, const Word* weights,
                                                   float* partials) {
    const int width = keys.cache.padded_dim, stride = width + kPartialExtraFloats;
    for (int row = 0; row < Rows; ++row) {
      for (int i = 0; i < width; i += kLanes) store(partials + row * stride + i, Floats{});
    }
    for (int group = keys.first / kGroupKeys; group * kGroupKeys < keys.end; ++group) {
      const int first = larger(keys.first, group * kGroupKeys);
      const int end = smaller(keys.end, (group + 1) * kGroupKeys);
      for_each_panel<Rows>(0, width, [&]<int Panels>(int dim) ROPEWAY_INLINE_LAMBDA {
        Ints sums[Panels][Rows][kPanelVectors] = {};
        multiply_values<Int8Cache>(sums, keys, first, end, dim, weights);
        for_each_sum(sums, [&](int row, int column, Ints sum) ROPEWAY_INLINE_LAMBDA {
          const float step = load<float>(weights + row * kScoreStride + kWeightSteps + group);
          float* to = partials + row * stride + dim + column;
          store(to,
                multiply_add(__builtin_convertvector(sum, Floats), splat(step), load<Floats>(to)));
        });
      });
    }
  }

  static ROPEWAY_INLINE void write_head(const HeadCache& cache, float* total, float factor,
                                        float* output) {
    rotate(cache.padded_dim, [&](int i) { return load<Floats>(total + i); }, total);
    for (int i = 0, dim = cache.head_dim; i < dim; ++i)
      output[i] = total[i] * (factor / kWidthStep);
  }
};

}  // namespace
}  // namespace ropeway
