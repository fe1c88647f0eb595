// Causal attention over paged keys and values.
//
// Keys are taken in blocks fixed by absolute position. A key that a query may not see weighs
// exactly zero, so the query gets the same bits whichever others share its tile.
#pragma once

#include "elementary.h"
#include "formats.h"

namespace ropeway {
namespace {

constexpr int kMaxPartialFloats = kMaxHeadDim + kPartialExtraFloats;
// Rows of queries and scores are a line longer than they need be, to spread over the cache's sets.
constexpr int kQueryStride = kMaxHeadDim + kChunkWords;
constexpr int kScoreStride = kBlockKeys + kChunkWords;
constexpr int kPanelPages = (kPanelColumns + kPageTokens - 1) / kPageTokens;

// The words that a page has of one head's keys, and as many of its values.
template <class F>
ROPEWAY_INLINE int key_words(const HeadCache& cache) {
  return cache.padded_dim * kPageTokens / F::kWeightsPerWord;
}

template <class F>
void store_token(const HeadCache& cache, int page_id, int slot, const float* key,
                 const float* value) {
  constexpr int kValueBytes = sizeof(Word) / F::kWeightsPerWord;
  Word* keys = cache.first_page + page_id * cache.page_stride_words;
  Word encoded[kMaxHeadDim];
  const auto encode = [&](const float* from, bool finite_only) {
    for (int i = 0; i < cache.padded_dim; i += kLanes) {
      Floats vector = kLaneNumbers + i < cache.head_dim ? load<Floats>(from + i) : Floats{};
      if (finite_only) vector = magnitude(vector) < 1e38f ? vector : Floats{};
      F::store_weights(encoded + i / F::kWeightsPerWord, vector);
    }
  };
  encode(key, false);
  const int padded_dim = cache.padded_dim;
  for (int i = 0; i < padded_dim / F::kWeightsPerWord; ++i) {
    keys[i * kPageTokens + slot] = encoded[i];
  }
  // Earlier tokens of a tile meet this value too, and zero times NaN is NaN. A broken token's key
  // still spoils those that may see it.
  encode(value, true);
  // Only this token's bytes are written: another thread may hold the rest of each word.
  char* values =
      reinterpret_cast<char*>(keys + key_words<F>(cache) + slot / F::kWeightsPerWord * padded_dim) +
      slot % F::kWeightsPerWord * kValueBytes;
  for (int i = 0; i < padded_dim; ++i) {
    __builtin_memcpy(values + i * sizeof(Word), reinterpret_cast<char*>(encoded) + i * kValueBytes,
                     kValueBytes);
  }
}

ROPEWAY_INLINE int visible_keys(const QueryTile& tile, int row) {
  return tile.first_position + (tile.first_query + row) / tile.group_size + 1;
}

ROPEWAY_INLINE int block_count(const QueryTile& tile, int row) {
  return (visible_keys(tile, row) + kBlockKeys - 1) / kBlockKeys;
}

// How many keys have left a query's window.
ROPEWAY_INLINE int expired_keys(const QueryTile& tile, int row) {
  return larger(0, visible_keys(tile, row) - tile.window);
}

BlockRange find_blocks(const QueryTile& tile) {
  return {expired_keys(tile, 0) / kBlockKeys, block_count(tile, tile.query_count - 1)};
}

ROPEWAY_INLINE size_t head_offset(const QueryTile& tile, int row, size_t token_stride) {
  const int query = tile.first_query + row;
  return query / tile.group_size * token_stride + query % tile.group_size * tile.cache.head_dim;
}

// Scales the queries so that scores come out as powers of two.
template <class F>
void encode_queries(const QueryTile& tile, Word* encoded) {
  for (int row = 0; row < tile.query_count; ++row) {
    const float* query = tile.queries + head_offset(tile, row, tile.query_stride);
    for (int i = 0; i < tile.cache.padded_dim; i += kLanes) {
      const Floats scaled = load<Floats>(query + i) * (tile.scale * kLog2OfE);
      F::store_inputs(encoded + row * kQueryStride + i / F::kInputsPerWord,
                      kLaneNumbers + i < tile.cache.head_dim ? scaled : Floats{});
    }
  }
}

// A block's pages, followed by those that come after it. Past the end the last page repeats.
struct BlockPages {
  static constexpr int kAhead = 2 * kPanelPages;
  const Word* keys[kBlockKeys / kPageTokens + kAhead];
};

template <class F, int Rows>
ROPEWAY_INLINE void score_keys(const HeadCache& cache, const BlockPages& pages, int key_count,
                               const Word* queries, float* scores) {
  const int page_words = key_words<F>(cache);
  for (int first_key = 0; first_key < key_count; first_key += kPanelColumns) {
    const Word* const* page = pages.keys + first_key / kPageTokens;
    Floats sums[Rows][kPanelVectors] = {};
    const Word* query = queries;
    for (int word = 0; word < page_words; word += kPageTokens, query += F::kParts) {
      // Pages are scattered, so the processor cannot guess the next.
      ROPEWAY_UNROLL
      for (int i = 0; i < kPanelPages; ++i) {
        __builtin_prefetch(page[BlockPages::kAhead + i] + word, 0, 2);
        __builtin_prefetch(page[i] + page_words + word, 0, 2);
      }
      Words keys[kPanelVectors];
      ROPEWAY_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        keys[v] = load<Words>(page[v * kLanes / kPageTokens] + word + v * kLanes % kPageTokens);
      }
      multiply_step<F, kQueryStride>(sums, query, keys);
    }
    ROPEWAY_UNROLL
    for (int row = 0; row < Rows; ++row) {
      ROPEWAY_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        store(scores + row * kScoreStride + first_key + v * kLanes, sums[row][v]);
      }
    }
  }
}

// Turns one query's scores into weights, in place, and notes their peak and sum.
template <class F>
void weigh_scores(float* scores, int expired_count, int visible_count, int key_count,
                  float* peak_and_sum) {
  constexpr int kDegree = F::kInputsPerWord == 2 ? 3 : 6;
  for (int i = 0; i < smaller(expired_count, key_count); ++i) scores[i] = -kInfinity;
  for (int i = visible_count / kLanes * kLanes; i < key_count; i += kLanes) {
    const Ints visible = kLaneNumbers + i < visible_count;
    store(scores + i, visible ? load<Floats>(scores + i) : splat(-kInfinity));
  }
  Floats peaks = splat(-1e30f), sums = {};
  for (int i = 0; i < key_count; i += kLanes) peaks = larger(peaks, load<Floats>(scores + i));
  const float peak = lane_max(peaks);
  for (int i = 0; i < key_count; i += kLanes) {
    const Floats weights = power_of_two<kDegree>(load<Floats>(scores + i) - peak);
    sums += weights;
    F::store_inputs(reinterpret_cast<Word*>(scores) + i / F::kInputsPerWord, weights);
  }
  peak_and_sum[0] = peak;
  peak_and_sum[1] = lane_sum(sums);
}

template <class F, int Rows>
ROPEWAY_INLINE void sum_values(const HeadCache& cache, const BlockPages& pages, int key_count,
                               const Word* weights, float* partials) {
  const int padded_dim = cache.padded_dim, page_words = key_words<F>(cache);
  for (int first_dim = 0; first_dim < padded_dim; first_dim += kPanelColumns) {
    Floats sums[Rows][kPanelVectors] = {};
    Words values[kPanelVectors];
    const Word* weight = weights;
    for (int first_key = 0; first_key < key_count; first_key += kPageTokens) {
      const Word* from = pages.keys[first_key / kPageTokens] + page_words + first_dim;
      int keys_left = smaller(kPageTokens, key_count - first_key);
      for (; keys_left >= F::kWeightsPerWord; keys_left -= F::kWeightsPerWord) {
        load_panel_row(values, from);
        multiply_step<F, kScoreStride>(sums, weight, values);
        from += padded_dim;
        weight += F::kParts;
      }
      if (F::kWeightsPerWord == 2 && keys_left == 1) {
        // The other half of each word is the page's last owner's, and zero times NaN is NaN.
        load_panel_row(values, from);
        ROPEWAY_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) values[v] &= 0xFFFF;
        multiply_step<F, kScoreStride>(sums, weight, values);
      }
    }
    ROPEWAY_UNROLL
    for (int row = 0; row < Rows; ++row) {
      ROPEWAY_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        store(partials + row * (padded_dim + kPartialExtraFloats) + first_dim + v * kLanes,
              sums[row][v]);
      }
    }
  }
}

template <class F, int Rows>
__attribute__((noinline)) void attend_rows(const QueryTile& tile, const Word* queries, int block,
                                           float* partials) {
  const HeadCache& cache = tile.cache;
  // Skipping whole pages leaves each key in its lane, and so each sum in its order.
  const int first_key =
      larger(block * kBlockKeys, expired_keys(tile, 0) / kPageTokens * kPageTokens);
  const int end_key = visible_keys(tile, Rows - 1);
  const int key_count = smaller((block + 1) * kBlockKeys, end_key) - first_key;
  BlockPages pages;
  for (int i = 0; i < kBlockKeys / kPageTokens + BlockPages::kAhead; ++i) {
    const int index = smaller(first_key / kPageTokens + i, (end_key - 1) / kPageTokens);
    pages.keys[i] =
        cache.first_page + tile.page_ids[index * tile.page_id_stride] * cache.page_stride_words;
  }
  alignas(64) float scores[Rows * kScoreStride];
  score_keys<F, Rows>(cache, pages, key_count, queries, scores);
  for (int row = 0; row < Rows; ++row) {
    weigh_scores<F>(scores + row * kScoreStride, expired_keys(tile, row) - first_key,
                    larger(0, visible_keys(tile, row) - first_key), key_count,
                    partials + row * (cache.padded_dim + kPartialExtraFloats) + cache.padded_dim);
  }
  sum_values<F, Rows>(cache, pages, key_count, reinterpret_cast<Word*>(scores), partials);
}

template <class F>
void attend_encoded(const QueryTile& tile, const Word* queries, int block, float* partials) {
  with_constant<kTileRows>(
      tile.query_count, [&]<int Rows>() { attend_rows<F, Rows>(tile, queries, block, partials); });
}

// Folds a block's partials into `totals`, for the queries that reach that block. Totals from blocks
// that have left a query's window are zeros, under a peak so low that they count for nothing.
void merge_block(const QueryTile& tile, int block, const float* partials, float* totals) {
  const int dim = tile.cache.padded_dim;
  for (int row = 0; row < tile.query_count; ++row) {
    if (block >= block_count(tile, row)) continue;
    const float* partial = partials + row * (dim + kPartialExtraFloats);
    float* total = totals + row * (dim + kPartialExtraFloats);
    const float peak = larger(total[dim], partial[dim]);
    const Floats kept = power_of_two(splat(total[dim] - peak));
    const Floats added = power_of_two(splat(partial[dim] - peak));
    for (int i = 0; i < dim; i += kLanes) {
      store(total + i,
            multiply_add(load<Floats>(partial + i), added, load<Floats>(total + i) * kept));
    }
    total[dim] = peak;
    total[dim + 1] = total[dim + 1] * kept[0] + partial[dim + 1] * added[0];
  }
}

void write_output(const QueryTile& tile, const float* totals) {
  const int dim = tile.cache.padded_dim, head_dim = tile.cache.head_dim;
  for (int row = 0; row < tile.query_count; ++row) {
    const float* total = totals + row * (dim + kPartialExtraFloats);
    float* output = tile.output + head_offset(tile, row, tile.output_stride);
    const float inverse_sum = 1 / total[dim + 1];
    for (int i = 0; i < head_dim; ++i) output[i] = total[i] * inverse_sum;
  }
}

template <class F>
void attend(const QueryTile& tile) {
  alignas(64) Word queries[kTileRows * kQueryStride];
  alignas(64) float totals[kTileRows * kMaxPartialFloats], partials[kTileRows * kMaxPartialFloats];
  encode_queries<F>(tile, queries);
  const BlockRange blocks = find_blocks(tile);
  attend_encoded<F>(tile, queries, blocks.first, totals);
  for (int block = blocks.first + 1; block < blocks.end; ++block) {
    attend_encoded<F>(tile, queries, block, partials);
    merge_block(tile, block, partials, totals);
  }
  write_output(tile, totals);
}

template <class F>
void attend_block(const QueryTile& tile, int block, float* partials) {
  alignas(64) Word queries[kTileRows * kQueryStride];
  encode_queries<F>(tile, queries);
  attend_encoded<F>(tile, queries, block, partials);
}

void merge_blocks(const QueryTile& tile, const float* partials) {
  const size_t block_floats = tile.query_count * (tile.cache.padded_dim + kPartialExtraFloats);
  alignas(64) float totals[kTileRows * kMaxPartialFloats];
  __builtin_memcpy(totals, partials, block_floats * sizeof(float));
  const BlockRange blocks = find_blocks(tile);
  for (int block = blocks.first + 1; block < blocks.end; ++block) {
    merge_block(tile, block, partials + (block - blocks.first) * block_floats, totals);
  }
  write_output(tile, totals);
}

}  // namespace
}  // namespace ropeway
