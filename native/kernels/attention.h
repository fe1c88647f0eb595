// Attention, causal or bidirectional, over paged keys and values in the format `C`.
//
// Keys are taken in blocks fixed by absolute position. A key that a query may not see weighs
// exactly zero, so the query gets the same bits whichever others share its tile.
#pragma once

#include "kernels/kv_floats.h"
#include "kernels/kv_int8.h"

namespace ropeway {
namespace {

constexpr int kMaxPartialFloats = kMaxHeadDim + kPartialExtraFloats;

struct Query {
  const QueryToken* token;
  int member;  // Which of the heads in its group it is.

  ROPEWAY_INLINE Query() = default;
  ROPEWAY_INLINE Query(const HeadGroup& group, int index)
      : token(group.tokens + index / group.size), member(index % group.size) {}

  ROPEWAY_INLINE void advance(const HeadGroup& group) {
    if (++member == group.size) member = 0, ++token;
  }
  ROPEWAY_INLINE size_t offset(const HeadGroup& group, size_t row_stride) const {
    return token->row * row_stride + member * group.cache.head_dim;
  }
  ROPEWAY_INLINE float* partials(const HeadGroup& group) const {
    return group.partials + (token->first_partial + size_t(member) * token->partial_count) *
                                (group.cache.padded_dim + kPartialExtraFloats);
  }
};

// Rules out the keys outside `first_seen` to `end_seen`, and returns the top score of the others.
ROPEWAY_INLINE float mask_scores(const TileKeys& keys, int first_seen, int end_seen,
                                 float* scores) {
  const int first = keys.first & -kGroupKeys, end = (keys.end + kGroupKeys - 1) & -kGroupKeys;
  for (int i = first; i < smaller(first_seen, end); i += kLanes) {
    store(scores + i, kLaneNumbers + i < first_seen ? splat(-kInfinity) : load<Floats>(scores + i));
  }
  for (int i = larger(first, end_seen & -kLanes); i < end; i += kLanes) {
    store(scores + i, kLaneNumbers + i < end_seen ? load<Floats>(scores + i) : splat(-kInfinity));
  }
  Floats peaks = splat(-1e30f);
  for (int i = first; i < end; i += kGroupKeys) {
    peaks = larger(peaks, largest<kGroupVectors>(reinterpret_cast<const Floats*>(scores + i)));
  }
  return lane_max(peaks);
}

void add_biases(const TileKeys& keys, const float* biases, float* scores) {
  for (int i = keys.first; i < keys.end; i += kLanes) {
    store(scores + i,
          multiply_add(load<Floats>(biases + i), splat(kLog2OfE), load<Floats>(scores + i)));
  }
}

// Writes each query's partial for one block.
template <class C>
void attend_tile(const HeadGroup& group, const TileKeys& keys, int block_start, const Query* rows,
                 int row_count, const Word* encoded, float* partials) {
  alignas(64) float scores[kTileRows * kScoreStride];
  with_constant<kTileRows>(row_count,
                           [&]<int Rows>() { C::template score<Rows>(keys, encoded, scores); });
  // All the peaks come first, so that no row waits for its own.
  float peaks[kTileRows];
  for (int row = 0; row < row_count; ++row) {
    const QueryToken& token = *rows[row].token;
    float* row_scores = scores + row * kScoreStride;
    if (group.distance_biases) {
      add_biases(keys, group.distance_biases + (block_start - token.position), row_scores);
    }
    peaks[row] =
        mask_scores(keys, token.first_key - block_start, token.end_key - block_start, row_scores);
  }
  const int dim = group.cache.padded_dim;
  for (int row = 0; row < row_count; ++row) {
    float* peak_and_sum = partials + row * (dim + kPartialExtraFloats) + dim;
    peak_and_sum[0] = peaks[row];
    peak_and_sum[1] = C::weigh(keys, peaks[row], scores + row * kScoreStride);
  }
  with_constant<kTileRows>(row_count, [&]<int Rows>() {
    C::template sum_values<Rows>(keys, reinterpret_cast<Word*>(scores), partials);
  });
}

template <class C>
ROPEWAY_INLINE void copy_partial(const HeadCache& cache, const float* partial, float* to) {
  const int dim = cache.padded_dim, width = C::width(cache);
  for (int i = 0; i < width; i += kLanes) store(to + i, load<Floats>(partial + i));
  to[dim] = partial[dim];
  to[dim + 1] = partial[dim + 1];
}

template <class C>
ROPEWAY_INLINE void merge_partial(const HeadCache& cache, const float* partial, float* total) {
  const int dim = cache.padded_dim, width = C::width(cache);
  const float peak = larger(total[dim], partial[dim]);
  const Floats factors =
      power_of_two((kLaneNumbers == 0 ? splat(total[dim]) : splat(partial[dim])) - peak);
  const float kept = factors[0], added = factors[1];
  for (int i = 0; i < width; i += kLanes) {
    store(total + i,
          multiply_add(load<Floats>(partial + i), splat(added), load<Floats>(total + i) * kept));
  }
  total[dim] = peak;
  total[dim + 1] = total[dim + 1] * kept + partial[dim + 1] * added;
}

template <class C>
void write_output(const HeadGroup& group, Query query, float* total) {
  const float peak = total[group.cache.padded_dim], sum = total[group.cache.padded_dim + 1];
  float factor = 1 / sum;
  if (group.sinks) {
    const float sink = group.sinks[query.member] * kLog2OfE, top = larger(peak, sink);
    const float kept = power_of_two(splat(peak - top))[0];
    factor = kept / (sum * kept + power_of_two(splat(sink - top))[0]);
  }
  C::write_head(group.cache, total, factor,
                group.output + query.offset(group, group.output_stride));
}

// Heads lie too far apart for the processor to guess the next.
ROPEWAY_INLINE void prefetch_head(const HeadGroup& group, const float* head) {
  for (int i = 0; i < group.cache.head_dim; i += kChunkWords) __builtin_prefetch(head + i, 0, 2);
}

// Blocks are outermost, so that memory is read once for all the task's queries.
template <class C>
void attend(const HeadGroup& group, const AttentionTask& task, const HeadGroup& upcoming_group,
            const AttentionTask& upcoming_task, Word* scratch) {
  const HeadCache& cache = group.cache;
  const int count = task.query_count, stride = cache.padded_dim + kPartialExtraFloats;
  Query rows[kMaxTaskQueries];
  float* totals[kMaxTaskQueries];
  Query query(group, task.first_query);
  for (int row = 0; row < count; ++row, query.advance(group)) {
    rows[row] = query;
    totals[row] = query.token->partial_count
                      ? query.partials(group)
                      : reinterpret_cast<float*>(scratch) + count * kQueryWords + row * stride;
    // Scores come out as powers of two.
    C::encode_query(cache, group.queries + query.offset(group, group.query_stride),
                    group.scale * kLog2OfE, scratch + row * kQueryWords);
  }

  const int first_block = task.first_key / kBlockKeys, last_block = (task.end_key - 1) / kBlockKeys;
  const int tile_count = (count + kTileRows - 1) / kTileRows;
  Query upcoming_query(upcoming_group, upcoming_task.first_query);
  for (int block = first_block; block <= last_block; ++block) {
    const int start = block * kBlockKeys;
    const BlockPages pages(cache, task, block);
    const BlockPages upcoming =
        block < last_block
            ? BlockPages(cache, task, block + 1)
            : BlockPages(upcoming_group.cache, upcoming_task, upcoming_task.first_key / kBlockKeys);
    for (int tile = 0, first = 0, end; tile < tile_count; ++tile, first = end) {
      end = count * (tile + 1) / tile_count;
      TileKeys keys = {cache, pages, upcoming, kBlockKeys, 0};
      for (int row = first; row < end; ++row) {
        keys.first = smaller(keys.first, larger(0, rows[row].token->first_key - start));
        keys.end = larger(keys.end, smaller(kBlockKeys, rows[row].token->end_key - start));
        if (block < last_block) continue;
        prefetch_head(group, group.output + rows[row].offset(group, group.output_stride));
        if (row >= upcoming_task.query_count) continue;
        prefetch_head(group,
                      upcoming_group.queries + upcoming_query.offset(group, group.query_stride));
        upcoming_query.advance(group);
      }
      if (keys.first >= keys.end) continue;
      keys.first &= -kPageTokens;
      alignas(64) float partials[kTileRows * kMaxPartialFloats];
      attend_tile<C>(group, keys, start, rows + first, end - first, scratch + first * kQueryWords,
                     partials);
      for (int row = first; row < end; ++row) {
        const QueryToken& token = *rows[row].token;
        if (token.end_key <= start || token.first_key >= start + kBlockKeys) continue;
        const float* partial = partials + (row - first) * stride;
        if (token.first_key >= start) {
          copy_partial<C>(cache, partial, totals[row]);
        } else if (block < token.first_lone_block) {
          merge_partial<C>(cache, partial, totals[row]);
        } else {
          const size_t index = 1 + block - token.first_lone_block;
          copy_partial<C>(cache, partial, totals[row] + index * stride);
        }
      }
    }
  }
  for (int row = 0; row < count; ++row) {
    if (!rows[row].token->partial_count) write_output<C>(group, rows[row], totals[row]);
  }
}

template <class C>
void finish_query(const HeadGroup& group, int index) {
  const Query query(group, index);
  const size_t stride = group.cache.padded_dim + kPartialExtraFloats;
  float* total = query.partials(group);
  for (int i = 1; i < query.token->partial_count; ++i) {
    merge_partial<C>(group.cache, total + i * stride, total);
  }
  write_output<C>(group, query, total);
}

template <class C>
constexpr AttentionKernels kAttention = {C::Keys::kWeightsPerWord, C::kScaleWords, C::kDimStep,
                                         C::store_token,           attend<C>,      finish_query<C>};

}  // namespace
}  // namespace ropeway
