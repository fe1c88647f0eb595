#include "ops/paged_attention.h"

#include <algorithm>
#include <climits>

#include "kernels/scalar_math.h"
#include "ops/linear.h"

namespace ropeway {
namespace {

constexpr size_t kWordsPer4KiB = 1024;

const AttentionKernels& attention_kernels(const Kernels& kernels, Format format) {
  require(format <= Format::kInt8, "no such KV format");
  return kernels.attention[static_cast<int>(format)];
}

int padded_dim(const AttentionKernels& format, const Attention& step) {
  return round_up(step.head_dim, format.dim_step);
}

size_t head_words(const AttentionKernels& format, const Attention& step) {
  return 2 * kPageTokens * padded_dim(format, step) / format.values_per_word + format.scale_words;
}

std::vector<size_t> lay_out_page(const Program& program, Format format) {
  const AttentionKernels& kernels = attention_kernels(program.kernels, format);
  std::vector<size_t> offsets;
  std::vector<size_t> group_words(program.cache_windows.size());
  size_t words = 0;
  for (const Step& step : program.steps) {
    const auto* attention = std::get_if<Attention>(&step);
    if (attention && attention->source) {
      offsets.push_back(offsets[*attention->source]);
      continue;
    }
    offsets.push_back(attention ? group_words[attention->cache_group] : 0);
    if (!attention) continue;
    size_t& used = group_words[attention->cache_group];
    used += attention->kv_head_count * head_words(kernels, *attention);
    words = std::max(words, used);
    if (program.takes_whole_texts) used = 0;  // Layers take turns in one place, which stays cached.
  }
  // An odd multiple of 4 KiB, or one head's pages would all fall in the same few cache sets.
  offsets.push_back(words ? ((words + kWordsPer4KiB - 1) / kWordsPer4KiB | 1) * kWordsPer4KiB : 0);
  return offsets;
}

void prepare_heads(const Kernels& kernels, const std::optional<Norm>& norm, float* heads,
                   int head_count, const float* angles, int rotated_dim, int head_dim) {
  if (norm) {
    kernels.normalize_heads(heads, head_count, head_dim, norm->gains.data(), norm->epsilon, false,
                            heads);
  }
  if (rotated_dim) kernels.rotate_heads(heads, head_count, head_dim, rotated_dim, angles);
}

void grow_queries(const QueryGrowth& growth, int position, std::span<float> queries) {
  if (position < growth.period_tokens) return;
  const float factor = 1 + growth.rate * logarithm(1.0 + position / growth.period_tokens);
  for (float& value : queries) value *= factor;
}

}  // namespace

size_t PagedAttention::page_bytes(const Program& program, Format format) {
  return lay_out_page(program, format).back() * sizeof(Word);
}

PagedAttention::PagedAttention(Cpu& cpu, const Program& program, Format format,
                               std::span<uint8_t> memory)
    : cpu_(cpu),
      program_(program),
      kernels_(attention_kernels(cpu.kernels, format)),
      step_offsets_words_(lay_out_page(program, format)),
      pages_(reinterpret_cast<Word*>(memory.data())),
      plan_(cpu.pool.thread_count(), cpu.kernels.tile_rows) {
  const size_t bytes = page_bytes(program, format);
  page_count_ = bytes ? std::min<size_t>(INT_MAX, memory.size() / bytes) : 0;
  require(!page_count_ || reinterpret_cast<uintptr_t>(pages_) % 64 == 0,
          "the KV memory is not aligned");
}

void PagedAttention::check(const Segment& segment) const {
  const std::vector<int32_t>& page_ids = segment.page_ids;
  const int64_t end_index =
      divide_up(segment.start_position + segment.token_ids.size(), kPageTokens);
  require(std::ssize(page_ids) >= end_index * group_count() && page_ids.size() <= INT_MAX,
          "too few pages for the tokens");
  for (int group = 0; group < group_count(); ++group) {
    const int expired_count = segment.start_position + 1 - program_.cache_windows[group];
    const int first_index = std::max(0, expired_count) / kPageTokens;
    for (int64_t index = 0; index * group_count() + group < std::ssize(page_ids); ++index) {
      const int32_t page_id = page_ids[index * group_count() + group];
      const bool is_needed = index >= first_index && index < end_index;
      require(page_id >= (is_needed ? 0 : kNoPage) && page_id < page_count_,
              "page id out of range");
    }
  }
}

HeadCache PagedAttention::head_cache(int step_index, int kv_head) const {
  const auto& step = std::get<Attention>(program_.steps[step_index]);
  const size_t offset = step_offsets_words_[step_index] + kv_head * head_words(kernels_, step);
  return {pages_ + offset, step_offsets_words_.back(), step.head_dim, padded_dim(kernels_, step)};
}

void PagedAttention::store(int step_index, std::span<const TokenRow> tokens, Rows heads,
                           Rows angles) {
  const int kv_head_count = std::get<Attention>(program_.steps[step_index]).kv_head_count;
  if (heads.count < cpu_.pool.thread_count()) {
    return cpu_.pool.run(kv_head_count * heads.count, [&](int task, int) {
      const int row = task % heads.count;
      store_heads(step_index, tokens[row], heads[row], angles[row], task / heads.count, 1);
    });
  }
  for_each_row(cpu_.pool, heads.count, [&](int row, int) {
    // A long prompt's rows have left the cache since the product wrote them.
    for (size_t i = 0; row + 1 < heads.count && i < heads.stride; i += kChunkWords) {
      __builtin_prefetch(heads[row + 1] + i, 1);
    }
    store_heads(step_index, tokens[row], heads[row], angles[row], 0, kv_head_count);
  });
}

void PagedAttention::store_heads(int step_index, const TokenRow& token, float* row,
                                 const float* angles, int first_kv_head, int kv_head_count) const {
  const auto& step = std::get<Attention>(program_.steps[step_index]);
  const int dim = step.head_dim, group_size = step.head_count / step.kv_head_count;
  const int rotated_dim = step.angles ? program_.buffer_widths[*step.angles] : 0;
  const int position = token.position(), query_count = kv_head_count * group_size;
  float* queries = row + first_kv_head * group_size * dim;
  prepare_heads(cpu_.kernels, step.query_norm, queries, query_count, angles, rotated_dim, dim);
  if (step.query_growth) {
    grow_queries(*step.query_growth, position, {queries, queries + query_count * dim});
  }
  if (step.source) return;
  float* keys = row + (step.head_count + first_kv_head) * dim;
  float* values = keys + step.kv_head_count * dim;
  prepare_heads(cpu_.kernels, step.key_norm, keys, kv_head_count, angles, rotated_dim, dim);
  prepare_heads(cpu_.kernels, step.value_norm, values, kv_head_count, nullptr, 0, dim);
  const int page_id =
      token.segment->page_ids[position / kPageTokens * group_count() + step.cache_group];
  for (int i = 0; i < kv_head_count; ++i) {
    const HeadCache cache = head_cache(step_index, first_kv_head + i);
    kernels_.store(cache, cache.first_page + page_id * cache.page_stride_words,
                   position % kPageTokens, keys + i * dim, values + i * dim);
  }
}

void PagedAttention::attend(int step_index, std::span<const TokenRow> tokens, Rows heads,
                            Rows output) {
  const auto& step = std::get<Attention>(program_.steps[step_index]);
  plan_.make(
      {step.kv_head_count, step.head_count / step.kv_head_count,
       padded_dim(kernels_, step) + kPartialExtraFloats, program_.cache_windows[step.cache_group],
       step.is_causal, step.cache_group, group_count()},
      tokens);
  group_heads(step_index, heads, output);
  constexpr size_t kThreadWords = 2 * kMaxTaskQueries * kQueryWords;
  Word* thread_words = thread_words_.reserve(kThreadWords * cpu_.pool.thread_count());
  const std::vector<AttentionTask>& tasks = plan_.tasks;
  const int head_task_count = tasks.size(), task_count = groups_.size() * head_task_count;
  // Heads outermost, so that each thread's share has some of every request, long or short.
  cpu_.pool.run(task_count, [&](int index, int thread) {
    const int next = std::min(index + 1, task_count - 1);
    kernels_.attend(groups_[index / head_task_count], tasks[index % head_task_count],
                    groups_[next / head_task_count], tasks[next % head_task_count],
                    thread_words + thread * kThreadWords);
  });
  if (!plan_.split_queries.empty()) finish_split_queries();
}

void PagedAttention::group_heads(int step_index, Rows heads, Rows output) {
  const auto& step = std::get<Attention>(program_.steps[step_index]);
  const int group_size = step.head_count / step.kv_head_count;
  const size_t head_floats =
      plan_.partial_count * (padded_dim(kernels_, step) + kPartialExtraFloats);
  float* partials = partials_.reserve(step.kv_head_count * head_floats);
  groups_.clear();
  for (int head = 0; head < step.kv_head_count; ++head) {
    const int offset = head * group_size * step.head_dim;
    const float* biases =
        step.distance_biases.empty()
            ? nullptr
            : &step.distance_biases[head * (2 * size_t(step.reach) + 1) + step.reach];
    groups_.push_back({head_cache(step_index, head), group_size, plan_.tokens.data(),
                       heads.data + offset, heads.stride, output.data + offset, output.stride,
                       partials + head * head_floats, step.scale, biases,
                       step.sinks.empty() ? nullptr : &step.sinks[head * group_size]});
  }
}

void PagedAttention::finish_split_queries() {
  const std::vector<int>& queries = plan_.split_queries;
  const int64_t count = groups_.size() * queries.size();
  const int task_count = std::min<int64_t>(count, 4 * cpu_.pool.thread_count());
  cpu_.pool.run(task_count, [&](int task, int) {
    for (int64_t i = count * task / task_count; i < count * (task + 1) / task_count; ++i) {
      kernels_.finish_query(groups_[i / queries.size()], queries[i % queries.size()]);
    }
  });
}

}  // namespace ropeway
