// Runs Attention steps over a pool of KV pages.
#pragma once

#include "ops/batch.h"
#include "ops/program.h"
#include "runtime/scratch.h"

namespace ropeway {

// A page holds 16 tokens of every layer in one cache group, so that the pool's memory is touched
// page by page.
class PagedAttention {
 public:
  // Zero for a program with no attention.
  static size_t page_bytes(const Program& program, Format format);

  PagedAttention(Cpu& cpu, const Program& program, Format format, std::span<uint8_t> memory);

  // Every page that the segment could read or write must be in the pool.
  void check(const Segment& segment) const;

  // Normalizes and rotates the queries and keys in `heads`, and writes keys and values to their
  // pages.
  void store(int step_index, std::span<const TokenRow> tokens, Rows heads, Rows angles);

  void attend(int step_index, std::span<const TokenRow> tokens, Rows heads, Rows output);

 private:
  struct BlockTask {
    int tile;
    int block;
    size_t partials_offset;
  };

  HeadCache head_cache(int step_index, int kv_head) const;
  void cut_tiles(int step_index, std::span<const TokenRow> tokens, Rows heads, Rows output);
  void attend_by_blocks();
  int group_count() const { return program_.cache_windows.size(); }

  Cpu& cpu_;
  const Program& program_;
  const AttentionKernels& kernels_;
  std::vector<size_t> step_offsets_words_;  // Within a page. The last is the page's stride.
  Word* pages_;
  int page_count_;
  std::vector<QueryTile> tiles_;
  std::vector<BlockTask> block_tasks_;
  std::vector<size_t> tile_partials_offsets_;
  Scratch<float> partials_;
};

}  // namespace ropeway
