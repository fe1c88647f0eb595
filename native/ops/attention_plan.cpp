#include "ops/attention_plan.h"

#include <algorithm>
#include <climits>

#include "runtime/cpu.h"

namespace ropeway {
namespace {

constexpr int kTasksPerThread = 8;
// Reading a key from memory takes about as long as this many queries take to meet it.
constexpr int kReadCostQueries = 6;
// With fewer, a task takes as long as before, since it still reads every key.
constexpr int kLeastCutQueries = 4;
// Past this, no more contexts are split or shared.
constexpr int64_t kRoomFloats = 16 << 20;
constexpr int kNeverLone = INT_MAX;

int64_t cost(int query_count, int key_count) {
  return int64_t{query_count + kReadCostQueries} * key_count;
}

}  // namespace

void AttentionPlan::make(const AttentionShape& shape, std::span<const TokenRow> rows) {
  shape_ = shape;
  room_floats_ = kRoomFloats;
  tokens.clear();
  tasks.clear();
  sort_streams(rows);
  find_stretches(rows);
  int64_t total_cost = 0, tile_count = 0;
  for (const Stretch& stretch : stretches_) {
    const int queries = query_count(stretch);
    total_cost += shape.kv_head_count * cost(queries, stretch.end_key - stretch.first_key);
    tile_count += shape.kv_head_count * divide_up(queries, tile_rows_) * stretch.block_count();
  }
  const int64_t task_cost =
      thread_count_ == 1 ? total_cost : total_cost / (thread_count_ * kTasksPerThread);
  for (const Stretch& stretch : stretches_) {
    cut(stretch, std::max<int64_t>(1, task_cost), std::max<int64_t>(1, thread_count_ / tile_count));
  }
  place_partials();
}

QueryToken AttentionPlan::describe(std::span<const TokenRow> rows, int row) const {
  const TokenRow& token = rows[row];
  const int position = token.position();
  const int end_key =
      shape_.is_causal ? token.visible_key_count() : token.segment->token_ids.size();
  return {row, position, std::max(0, position + 1 - shape_.window), end_key, kNeverLone, 0, 0};
}

// Streams with pages in common become neighbours.
void AttentionPlan::sort_streams(std::span<const TokenRow> rows) {
  streams_.clear();
  for (const auto [segment, first, count] : runs_by_segment(rows)) {
    const QueryToken token = describe(rows, first);
    const bool may_share = 2 * int64_t{count} * shape_.group_size <= kMaxTaskQueries;
    streams_.push_back({&segment->page_ids[shape_.cache_group], first, count,
                        token.first_key / kBlockKeys, may_share ? token.end_key / kBlockKeys : 0});
  }
  const auto last_page = [&](const Stream& stream, int block) {
    const int index = (block + 1) * kBlockPages - 1;
    return block < stream.end_shareable_block ? stream.page_ids[index * shape_.cache_group_count]
                                              : INT_MIN;
  };
  std::sort(streams_.begin(), streams_.end(), [&](const Stream& a, const Stream& b) {
    if (a.first_block != b.first_block) return a.first_block < b.first_block;
    for (int block = a.first_block;; ++block) {
      const int32_t of_a = last_page(a, block), of_b = last_page(b, block);
      if (of_a != of_b) return of_a < of_b;
      if (of_a == INT_MIN) return a.first_row < b.first_row;
    }
  });
}

int AttentionPlan::count_shared_blocks(const Stream& a, const Stream& b) const {
  if (a.first_block != b.first_block) return 0;
  const int stride = shape_.cache_group_count;
  const int end = std::min(a.end_shareable_block, b.end_shareable_block) * kBlockPages;
  int page = a.first_block * kBlockPages;
  while (page < end && a.page_ids[page * stride] == b.page_ids[page * stride]) ++page;
  return page / kBlockPages - a.first_block;
}

// A stream joins those before it, if that saves more reads than their shorter common part loses.
void AttentionPlan::find_stretches(std::span<const TokenRow> rows) {
  stretches_.clear();
  for (size_t first = 0, end; first < streams_.size(); first = end) {
    int shared_count = 0, row_count = streams_[first].row_count;
    for (end = first + 1; end < streams_.size(); ++end) {
      const int joined_count = end - first;
      int common_count = count_shared_blocks(streams_[first], streams_[end]);
      if (shared_count) common_count = std::min(common_count, shared_count);
      row_count += streams_[end].row_count;
      if (joined_count * common_count <= (joined_count - 1) * shared_count ||
          row_count * shape_.group_size > kMaxTaskQueries) {
        break;
      }
      shared_count = common_count;
    }
    add_stretches(rows, std::span(streams_).subspan(first, end - first), shared_count);
  }
}

void AttentionPlan::add_stretches(std::span<const TokenRow> rows, std::span<const Stream> streams,
                                  int shared_block_count) {
  const int first_token = tokens.size(), first_stretch = stretches_.size();
  const int end_shared_block = streams[0].first_block + shared_block_count;
  int first_key = INT_MAX;
  int64_t own_partial_count = 0;
  for (const Stream& stream : streams) {
    const int first = tokens.size();
    for (int i = 0; i < stream.row_count; ++i) {
      tokens.push_back(describe(rows, stream.first_row + i));
    }
    const Stretch& whole =
        stretches_.emplace_back(Stretch{stream.page_ids, first, int(tokens.size()),
                                        tokens[first].first_key, tokens.back().end_key});
    first_key = std::min(first_key, whole.first_key);
    own_partial_count +=
        int64_t{query_count(whole)} * (1 + whole.block_count() - shared_block_count);
  }
  if (!shared_block_count || !take_room(own_partial_count)) return;
  const int end_shared_key = end_shared_block * kBlockKeys;
  for (Stretch& own : std::span(stretches_).subspan(first_stretch)) {
    own.first_key = end_shared_key;
  }
  for (QueryToken& token : std::span(tokens).subspan(first_token)) {
    token.first_lone_block = end_shared_block;
  }
  // The long task goes first, so that the short ones can even out the threads.
  stretches_.insert(
      stretches_.begin() + first_stretch,
      {streams[0].page_ids, first_token, int(tokens.size()), first_key, end_shared_key});
}

// Cuts by blocks where there are few queries, so that no key is read twice. Many are cut among
// themselves first, so that there are few partials.
void AttentionPlan::cut(const Stretch& stretch, int64_t task_cost, int threads_per_tile) {
  const int queries = query_count(stretch), keys = stretch.end_key - stretch.first_key;
  if (keys == 0) return;
  const auto count_row_cuts = [&](int key_count) {
    const int64_t affordable = task_cost / key_count - kReadCostQueries;
    const int tiles = std::clamp<int64_t>(affordable, tile_rows_, kMaxTaskQueries) / tile_rows_;
    return divide_up(queries, tiles * tile_rows_);
  };
  const int blocks = stretch.block_count(), first_block = stretch.first_block();
  const int widest =
      queries <= kMaxTaskQueries ? queries : divide_up(queries, count_row_cuts(keys));
  int block_cuts = std::min<int64_t>(blocks, (cost(widest, keys) + task_cost - 1) / task_cost);
  const int first_lone_block = first_block + divide_up(blocks, block_cuts);
  const auto members = std::span(tokens).first(stretch.end_token).subspan(stretch.first_token);
  if (block_cuts > 1 && members[0].first_lone_block > first_block) {
    if (take_room(int64_t{queries} * (1 + first_block + blocks - first_lone_block))) {
      for (QueryToken& token : members) token.first_lone_block = first_lone_block;
    } else {
      block_cuts = 1;
    }
  }
  const int row_cuts = count_row_cuts(divide_up(keys, block_cuts));
  // Whole tiles, unless threads would be left with nothing to do.
  const int unit = threads_per_tile > 1 ? 1 : tile_rows_, unit_count = divide_up(queries, unit);
  const int cuts =
      std::max(row_cuts, std::min(row_cuts * threads_per_tile, queries / kLeastCutQueries));
  const int first_query = stretch.first_token * shape_.group_size;
  const auto query_at = [&](int64_t index) {
    return first_query + std::min<int>(queries, unit_count * index / cuts * unit);
  };
  const auto block_at = [&](int64_t index) {
    return first_block + int((blocks * index + block_cuts - 1) / block_cuts);
  };
  for (int part = 0; part < block_cuts; ++part) {
    for (int index = 0; index < cuts; ++index) {
      add_task(stretch, query_at(index), query_at(index + 1), block_at(part), block_at(part + 1));
    }
  }
}

void AttentionPlan::add_task(const Stretch& stretch, int first_query, int end_query,
                             int first_block, int end_block) {
  int first_key = INT_MAX, end_key = 0;
  for (int i = first_query / shape_.group_size; i * shape_.group_size < end_query; ++i) {
    first_key = std::min(first_key, tokens[i].first_key);
    end_key = std::max(end_key, tokens[i].end_key);
  }
  first_key = std::max(first_key, first_block * kBlockKeys);
  end_key = std::min(end_key, end_block * kBlockKeys);
  if (first_key >= end_key) return;
  tasks.push_back({stretch.page_ids, shape_.cache_group_count, first_query, end_query - first_query,
                   first_key, end_key});
}

void AttentionPlan::place_partials() {
  split_queries.clear();
  partial_count = 0;
  for (int index = 0; index < std::ssize(tokens); ++index) {
    QueryToken& token = tokens[index];
    if (token.first_lone_block == kNeverLone) continue;
    token.first_lone_block = std::max(token.first_lone_block, token.first_key / kBlockKeys + 1);
    token.partial_count =
        1 + std::max(0, divide_up(token.end_key, kBlockKeys) - token.first_lone_block);
    token.first_partial = partial_count;
    partial_count += size_t(token.partial_count) * shape_.group_size;
    for (int member = 0; member < shape_.group_size; ++member) {
      split_queries.push_back(index * shape_.group_size + member);
    }
  }
}

bool AttentionPlan::take_room(int64_t count) {
  const int64_t floats = count * shape_.kv_head_count * shape_.partial_floats;
  if (floats > room_floats_) return false;
  room_floats_ -= floats;
  return true;
}

int AttentionPlan::query_count(const Stretch& stretch) const {
  return (stretch.end_token - stretch.first_token) * shape_.group_size;
}

}  // namespace ropeway
