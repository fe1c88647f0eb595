// Cuts one layer's attention into even tasks, in which streams that share pages read them together.
#pragma once

#include "kernels/table.h"
#include "ops/batch.h"

namespace ropeway {

struct AttentionShape {
  int kv_head_count;
  int group_size;  // Query heads to a KV head.
  int partial_floats;
  int window;
  bool is_causal;
  int cache_group;
  int cache_group_count;
};

// Every KV head has the same tasks. No choice made here changes a bit of the result.
class AttentionPlan {
 public:
  AttentionPlan(int thread_count, int tile_rows)
      : thread_count_(thread_count), tile_rows_(tile_rows) {}

  void make(const AttentionShape& shape, std::span<const TokenRow> rows);

  std::vector<QueryToken> tokens;
  std::vector<AttentionTask> tasks;
  std::vector<int> split_queries;  // Those that have partials, and are finished after the tasks.
  size_t partial_count = 0;

 private:
  // One segment's rows.
  struct Stream {
    const int32_t* page_ids;
    int first_row;
    int row_count;
    int first_block;
    int end_shareable_block;  // No later than `first_block`, if it is to share nothing.
  };

  // Some tokens over some keys, yet to be cut into tasks.
  struct Stretch {
    const int32_t* page_ids;
    int first_token;
    int end_token;
    int first_key;
    int end_key;

    int first_block() const { return first_key / kBlockKeys; }
    int block_count() const { return (end_key - 1) / kBlockKeys + 1 - first_block(); }
  };

  QueryToken describe(std::span<const TokenRow> rows, int row) const;
  void sort_streams(std::span<const TokenRow> rows);
  int count_shared_blocks(const Stream& a, const Stream& b) const;
  void find_stretches(std::span<const TokenRow> rows);
  void add_stretches(std::span<const TokenRow> rows, std::span<const Stream> streams,
                     int shared_block_count);
  void cut(const Stretch& stretch, int64_t task_cost, int threads_per_tile);
  void add_task(const Stretch& stretch, int first_query, int end_query, int first_block,
                int end_block);
  void place_partials();
  bool take_room(int64_t partial_count);
  int query_count(const Stretch& stretch) const;

  const int thread_count_;
  const int tile_rows_;
  AttentionShape shape_{};
  std::vector<Stream> streams_;
  std::vector<Stretch> stretches_;
  int64_t room_floats_ = 0;
};

}  // namespace ropeway
