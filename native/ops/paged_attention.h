// Runs Attention steps over a pool of KV pages.
#pragma once

#include "ops/attention_plan.h"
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
  HeadCache head_cache(int step_index, int kv_head) const;
  void store_heads(int step_index, const TokenRow& token, float* row, const float* angles,
                   int first_kv_head, int kv_head_count) const;
  void group_heads(int step_index, Rows heads, Rows output);
  void finish_split_queries();
  int group_count() const { return program_.cache_windows.size(); }

  Cpu& cpu_;
  const Program& program_;
  const AttentionKernels& kernels_;
  std::vector<size_t> step_offsets_words_;  // Within a page. The last is the page's stride.
  Word* pages_;
  int page_count_;
  AttentionPlan plan_;
  std::vector<HeadGroup> groups_;  // by KV head
  Scratch<float> partials_;
  Scratch<Word> thread_words_;
};

}  // namespace ropeway
