#include "ops/paged_attention.h"

#include <algorithm>
#include <climits>

#include "kernels/scalar_math.h"
#include "ops/linear.h"

namespace ropeway {
namespace {

// With fewer tiles than this for each thread, long contexts are shared out block by block.
constexpr int kMinTilesPerThread = 8;
constexpr size_t kWordsPer4KiB = 1024;

const AttentionKernels& attention_kernels(const Kernels& kernels, Format format) {
  require(format == Format::kFloat32 || format == Format::kBFloat16, "no such KV format");
  return kernels.attention[static_cast<int>(format)];
}

int padded_dim(const Kernels& kernels, const Attention& step) {
  return round_up(step.head_dim, kernels.panel_columns);
}

size_t head_words(const Kernels& kernels, const AttentionKernels& format, const Attention& step) {
  return 2 * kPageTokens * padded_dim(kernels, step) / format.values_per_word;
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
    used += attention->kv_head_count * head_words(program.kernels, kernels, *attention);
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
      pages_(reinterpret_cast<Word*>(memory.data())) {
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
  const size_t offset =
      step_offsets_words_[step_index] + kv_head * head_words(cpu_.kernels, kernels_, step);
  return {pages_ + offset, step_offsets_words_.back(), step.head_dim,
          padded_dim(cpu_.kernels, step)};
}

void PagedAttention::store(int step_index, std::span<const TokenRow> tokens, Rows heads,
                           Rows angles) {
  const auto& step = std::get<Attention>(program_.steps[step_index]);
  const int rotated_dim = step.angles ? program_.buffer_widths[*step.angles] : 0;
  for_each_row(cpu_.pool, heads.count, [&](int row, int) {
    // A long prompt's rows have left the cache since the product wrote them.
    for (size_t i = 0; row + 1 < heads.count && i < heads.stride; i += kChunkWords) {
      __builtin_prefetch(heads[row + 1] + i, 1);
    }
    float* keys = heads[row] + step.head_count * step.head_dim;
    prepare_heads(cpu_.kernels, step.query_norm, heads[row], step.head_count, angles[row],
                  rotated_dim, step.head_dim);
    const int position = tokens[row].position();
    if (step.query_growth) grow_queries(*step.query_growth, position, {heads[row], keys});
    if (step.source) return;
    prepare_heads(cpu_.kernels, step.key_norm, keys, step.kv_head_count, angles[row], rotated_dim,
                  step.head_dim);
    prepare_heads(cpu_.kernels, step.value_norm, keys + step.kv_head_count * step.head_dim,
                  step.kv_head_count, nullptr, 0, step.head_dim);
    const int page_id =
        tokens[row].segment->page_ids[position / kPageTokens * group_count() + step.cache_group];
    for (int head = 0; head < step.kv_head_count; ++head) {
      const float* key = keys + head * step.head_dim;
      kernels_.store(head_cache(step_index, head), page_id, position % kPageTokens, key,
                     key + step.kv_head_count * step.head_dim);
    }
  });
}

void PagedAttention::cut_tiles(int step_index, std::span<const TokenRow> tokens, Rows heads,
                               Rows output) {
  const auto& step = std::get<Attention>(program_.steps[step_index]);
  const int group_size = step.head_count / step.kv_head_count;
  const std::vector<RowRun> runs = runs_by_segment(tokens);
  tiles_.clear();
  // Heads outermost, so that each thread's share has some of every request, long or short.
  for (int head = 0; head < step.kv_head_count; ++head) {
    const HeadCache cache = head_cache(step_index, head);
    const int offset = head * group_size * step.head_dim;
    const float* biases =
        step.distance_biases.empty()
            ? nullptr
            : &step.distance_biases[head * (2 * size_t(step.reach) + 1) + step.reach];
    for (const auto [segment, first, count] : runs) {
      const int text_tokens = step.is_causal ? 0 : segment->token_ids.size();
      const int query_count = count * group_size;
      for (int query = 0; query < query_count; query += cpu_.kernels.tile_rows) {
        tiles_.push_back(
            {cache, &segment->page_ids[step.cache_group], group_count(),
             program_.cache_windows[step.cache_group], heads[first] + offset, heads.stride,
             output[first] + offset, output.stride, group_size, tokens[first].position(), query,
             std::min(cpu_.kernels.tile_rows, query_count - query), step.scale, nullptr,
             text_tokens, biases, step.sinks.empty() ? nullptr : &step.sinks[head * group_size]});
      }
    }
  }
  for (QueryTile& tile : tiles_) tile.upcoming = std::min(&tile + 1, &tiles_.back());
}

void PagedAttention::attend(int step_index, std::span<const TokenRow> tokens, Rows heads,
                            Rows output) {
  cut_tiles(step_index, tokens, heads, output);
  const int thread_count = cpu_.pool.thread_count();
  const auto is_long = [&](const QueryTile& tile) {
    const BlockRange blocks = kernels_.find_blocks(tile);
    return blocks.end - blocks.first > 1;
  };
  if (thread_count > 1 && std::ssize(tiles_) < kMinTilesPerThread * thread_count &&
      std::any_of(tiles_.begin(), tiles_.end(), is_long)) {
    return attend_by_blocks();
  }
  cpu_.pool.run(tiles_.size(), [&](int tile, int) { kernels_.attend(tiles_[tile]); });
}

void PagedAttention::attend_by_blocks() {
  block_tasks_.clear();
  tile_partials_offsets_.clear();
  size_t float_count = 0;
  for (int index = 0; index < std::ssize(tiles_); ++index) {
    const QueryTile& tile = tiles_[index];
    tile_partials_offsets_.push_back(float_count);
    const BlockRange blocks = kernels_.find_blocks(tile);
    for (int block = blocks.first; block < blocks.end; ++block) {
      block_tasks_.push_back({index, block, float_count});
      float_count += tile.query_count * (tile.cache.padded_dim + kPartialExtraFloats);
    }
  }
  float* partials = partials_.reserve(float_count);
  cpu_.pool.run(block_tasks_.size(), [&](int index, int) {
    const BlockTask& task = block_tasks_[index];
    kernels_.attend_block(tiles_[task.tile], task.block, partials + task.partials_offset);
  });
  cpu_.pool.run(tiles_.size(), [&](int tile, int) {
    kernels_.merge_blocks(tiles_[tile], partials + tile_partials_offsets_[tile]);
  });
}

}  // namespace ropeway
