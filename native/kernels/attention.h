// Attention, causal or bidirectional, over paged keys and values.
//
// Keys are taken in blocks fixed by absolute position. A key that a query may not see weighs
// exactly zero, so the query gets the same bits whichever others share its tile.
#pragma once

#include "kernels/elementary.h"
#include "kernels/formats.h"

namespace ropeway {
namespace {

constexpr int kMaxPartialFloats = kMaxHeadDim + kPartialExtraFloats;
// Rows of queries and scores are a line longer than they need be, to spread over the cache's sets.
constexpr int kQueryStride = kMaxHeadDim + kChunkWords;
constexpr int kScoreStride = kBlockKeys + kChunkWords;
constexpr int kPanelPages = (kPanelColumns + kPageTokens - 1) / kPageTokens;

// A tile of decodes, which is bound by memory and leaves half the registers free.
constexpr bool is_short(int row_count) { return 2 * row_count <= kTileRows; }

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
  if (tile.text_tokens) return tile.text_tokens;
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

// The keys of a block that some query of a tile sees.
struct BlockPages {
  static constexpr int kAhead = 4;
  int first_key;
  int key_count;
  // Followed by those that come after the block. Past the end the last page repeats.
  const Word* keys[kBlockKeys / kPageTokens + kAhead];

  ROPEWAY_INLINE BlockPages(const QueryTile& tile, int block) {
    // Skipping whole pages leaves each key in its lane, and so each sum in its order.
    first_key = larger(block * kBlockKeys, expired_keys(tile, 0) / kPageTokens * kPageTokens);
    const int end_key = visible_keys(tile, tile.query_count - 1);
    key_count = smaller((block + 1) * kBlockKeys, end_key) - first_key;
    const int first_index = first_key / kPageTokens, last_index = (end_key - 1) / kPageTokens;
    for (int i = 0; i < kBlockKeys / kPageTokens + kAhead; ++i) {
      const int page_id = tile.page_ids[smaller(first_index + i, last_index) * tile.page_id_stride];
      keys[i] = tile.cache.first_page + page_id * tile.cache.page_stride_words;
    }
  }
};

// The block that a thread is likely to take after this one.
ROPEWAY_INLINE BlockPages upcoming_pages(const QueryTile& tile, int block) {
  if (block + 1 < block_count(tile, tile.query_count - 1)) return {tile, block + 1};
  return {*tile.upcoming, expired_keys(*tile.upcoming, 0) / kBlockKeys};
}

template <int Panels, int Rows>
ROPEWAY_INLINE void store_sums(const Floats (&sums)[Panels][Rows][kPanelVectors], float* to,
                               int row_stride) {
  ROPEWAY_UNROLL
  for (int row = 0; row < Rows; ++row) {
    ROPEWAY_UNROLL
    for (int v = 0; v < Panels * kPanelVectors; ++v) {
      store(to + row * row_stride + v * kLanes, sums[v / kPanelVectors][row][v % kPanelVectors]);
    }
  }
}

// Calls `body.operator()<Panels>(first)` along `count` columns. A short tile takes two panels at a
// time, or it would have too few sums to hide their latency.
template <int Rows, class Body>
ROPEWAY_INLINE void for_each_panel(int count, const Body& body) {
  int first = 0;
  if constexpr (is_short(Rows)) {
    for (; first + kPanelColumns < count; first += 2 * kPanelColumns) {
      body.template operator()<2>(first);
    }
  }
  for (; first < count; first += kPanelColumns) body.template operator()<1>(first);
}

// Pages are scattered, so the processor cannot guess the next. This fetches the values meanwhile.
template <class F, int Rows, int Panels>
ROPEWAY_INLINE void score_keys(const Word* const* pages, int page_words, const Word* queries,
                               float* scores) {
  Floats sums[Panels][Rows][kPanelVectors] = {};
  for (int word = 0; word < page_words; word += kPageTokens, queries += F::kParts) {
    ROPEWAY_UNROLL
    for (int panel = 0; panel < Panels; ++panel) {
      const Word* const* page = pages + panel * kPanelPages;
      ROPEWAY_UNROLL
      for (int i = 0; i < kPanelPages; ++i) {
        if (!is_short(Rows)) __builtin_prefetch(page[BlockPages::kAhead + i] + word, 0, 2);
        __builtin_prefetch(page[i] + page_words + word, 0, 2);
      }
      Words keys[kPanelVectors];
      ROPEWAY_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        keys[v] = load<Words>(page[v * kLanes / kPageTokens] + word + v * kLanes % kPageTokens);
      }
      multiply_step<F, kQueryStride>(sums[panel], queries, keys);
    }
  }
  store_sums(sums, scores, kScoreStride);
}

// Rules out the keys that a query may not see, and returns the top score of the others.
ROPEWAY_INLINE float mask_scores(float* scores, int expired_count, int visible_count,
                                 int key_count) {
  for (int i = 0; i < smaller(expired_count, key_count); ++i) scores[i] = -kInfinity;
  for (int i = visible_count / kLanes * kLanes; i < key_count; i += kLanes) {
    const Ints visible = kLaneNumbers + i < visible_count;
    store(scores + i, visible ? load<Floats>(scores + i) : splat(-kInfinity));
  }
  Floats peaks = splat(-1e30f);
  for (int i = 0; i < key_count; i += kLanes) peaks = larger(peaks, load<Floats>(scores + i));
  return lane_max(peaks);
}

void add_distance_biases(const QueryTile& tile, const BlockPages& pages, float* scores) {
  const float* biases =
      tile.distance_biases + pages.first_key - tile.first_position - tile.first_query;
  for (int row = 0; row < tile.query_count; ++row, --biases, scores += kScoreStride) {
    for (int i = 0; i < pages.key_count; i += kLanes) {
      store(scores + i,
            multiply_add(load<Floats>(biases + i), splat(kLog2OfE), load<Floats>(scores + i)));
    }
  }
}

// Turns each query's scores into weights, in place, and notes their peak and sum.
template <class F>
void weigh_scores(const QueryTile& tile, const BlockPages& pages, float* scores, float* partials) {
  const int key_count = pages.key_count, dim = tile.cache.padded_dim, row_count = tile.query_count;
  if (tile.distance_biases) add_distance_biases(tile, pages, scores);
  // All the peaks come first, so that no row waits for its own.
  float peaks[kTileRows];
  int visible_count = visible_keys(tile, 0) - pages.first_key;
  for (int row = 0, head = tile.first_query % tile.group_size; row < row_count; ++row) {
    peaks[row] = mask_scores(scores + row * kScoreStride, visible_count - tile.window,
                             larger(0, visible_count), key_count);
    if (++head == tile.group_size) head = 0, visible_count += !tile.text_tokens;
  }
  for (int row = 0; row < row_count; ++row, scores += kScoreStride) {
    const float peak = peaks[row];
    Floats sums = {};
    for (int i = 0; i < key_count; i += kLanes) {
      const Floats powers = load<Floats>(scores + i) - peak;
      const Floats weights =
          F::kInputsPerWord == 2 ? rough_power_of_two(powers) : power_of_two(powers);
      sums += weights;
      F::store_inputs(reinterpret_cast<Word*>(scores) + i / F::kInputsPerWord, weights);
    }
    float* peak_and_sum = partials + row * (dim + kPartialExtraFloats) + dim;
    peak_and_sum[0] = peak;
    peak_and_sum[1] = lane_sum(sums);
  }
}

// A short tile fetches the upcoming keys meanwhile, so that memory is never idle.
template <class F, int Rows, int Panels>
ROPEWAY_INLINE void sum_values(const HeadCache& cache, const BlockPages& pages,
                               const BlockPages& upcoming, int first_dim, const Word* weights,
                               float* partials) {
  const int padded_dim = cache.padded_dim, page_words = key_words<F>(cache);
  Floats sums[Panels][Rows][kPanelVectors] = {};
  for (int first_key = 0; first_key < pages.key_count; first_key += kPageTokens) {
    const Word* from = pages.keys[first_key / kPageTokens] + page_words + first_dim;
    const Word* ahead = upcoming.keys[first_key / kPageTokens] + first_dim;
    const auto step = [&](Word kept_bits) ROPEWAY_INLINE_LAMBDA {
      ROPEWAY_UNROLL
      for (int panel = 0; panel < Panels; ++panel) {
        Words values[kPanelVectors];
        ROPEWAY_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          const int offset = panel * kPanelColumns + v * kLanes;
          if (is_short(Rows) && offset % kChunkWords == 0) {
            __builtin_prefetch(ahead + offset, 0, 2);
          }
          values[v] = load<Words>(from + offset) & kept_bits;
        }
        multiply_step<F, kScoreStride>(sums[panel], weights, values);
      }
      from += padded_dim, ahead += padded_dim, weights += F::kParts;
    };
    int keys_left = smaller(kPageTokens, pages.key_count - first_key);
    for (; keys_left >= F::kWeightsPerWord; keys_left -= F::kWeightsPerWord) step(0xFFFFFFFF);
    // The other half of each word is the page's last owner's, and zero times NaN is NaN.
    if (F::kWeightsPerWord == 2 && keys_left == 1) step(0xFFFF);
  }
  store_sums(sums, partials + first_dim, padded_dim + kPartialExtraFloats);
}

template <class F, int Rows>
__attribute__((noinline)) void attend_rows(const QueryTile& tile, const Word* queries, int block,
                                           float* partials) {
  const HeadCache& cache = tile.cache;
  const BlockPages pages(tile, block);
  const BlockPages upcoming = is_short(Rows) ? upcoming_pages(tile, block) : pages;
  alignas(64) float scores[Rows * kScoreStride];
  for_each_panel<Rows>(pages.key_count, [&]<int Panels>(int first_key) ROPEWAY_INLINE_LAMBDA {
    score_keys<F, Rows, Panels>(pages.keys + first_key / kPageTokens, key_words<F>(cache), queries,
                                scores + first_key);
  });
  weigh_scores<F>(tile, pages, scores, partials);
  for_each_panel<Rows>(cache.padded_dim, [&]<int Panels>(int first_dim) ROPEWAY_INLINE_LAMBDA {
    sum_values<F, Rows, Panels>(cache, pages, upcoming, first_dim, reinterpret_cast<Word*>(scores),
                                partials);
  });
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
    float inverse_sum = 1 / total[dim + 1];
    if (tile.sinks) {
      const float sink = tile.sinks[(tile.first_query + row) % tile.group_size] * kLog2OfE;
      const float peak = larger(total[dim], sink);
      const float kept = power_of_two(splat(total[dim] - peak))[0];
      inverse_sum = kept / (total[dim + 1] * kept + power_of_two(splat(sink - peak))[0]);
    }
    for (int i = 0; i < head_dim; ++i) output[i] = total[i] * inverse_sum;
  }
}

// Heads lie too far apart for the processor to guess the next.
ROPEWAY_INLINE void prefetch_heads(const QueryTile& tile, const float* heads, size_t token_stride) {
  for (int row = 0; row < tile.query_count; ++row) {
    const float* head = heads + head_offset(tile, row, token_stride);
    for (int i = 0; i < tile.cache.head_dim; i += kChunkWords) __builtin_prefetch(head + i, 0, 2);
  }
}

template <class F>
void attend(const QueryTile& tile) {
  alignas(64) Word queries[kTileRows * kQueryStride];
  alignas(64) float totals[kTileRows * kMaxPartialFloats], partials[kTileRows * kMaxPartialFloats];
  encode_queries<F>(tile, queries);
  prefetch_heads(*tile.upcoming, tile.upcoming->queries, tile.query_stride);
  prefetch_heads(tile, tile.output, tile.output_stride);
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
