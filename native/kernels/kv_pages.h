// The two products of attention over one block's pages, which every KV format shares.
//
// A format `C` has the `Keys` and `Values` that multiply, as in formats.h, and the words of scales
// that lie between the two in a page.
#pragma once

#include "kernels/elementary.h"
#include "kernels/formats.h"

namespace ropeway {
namespace {

// Rows of scores are a line longer than they need be, to spread over the cache's sets.
constexpr int kScoreStride = kBlockKeys + kChunkWords;
// Scores are masked in whole groups, so that the loops over them unroll.
constexpr int kGroupKeys = 64;
constexpr int kGroupVectors = kGroupKeys / kLanes;
constexpr int kPanelPages = (kPanelColumns + kPageTokens - 1) / kPageTokens;
static_assert(kPageTokens == kSumLanes, "Skipping pages must leave each key in its lane.");

// A tile of decodes, which is bound by memory and leaves half the registers free.
constexpr bool is_short(int row_count) { return 2 * row_count <= kTileRows; }

// The words that a page has of one head's keys, and as many of its values.
template <class C>
ROPEWAY_INLINE int key_words(const HeadCache& cache) {
  return cache.padded_dim * kPageTokens / C::Keys::kWeightsPerWord;
}

template <class C>
ROPEWAY_INLINE int first_value_word(const HeadCache& cache) {
  return key_words<C>(cache) + C::kScaleWords;
}

// By halves, so that few steps wait for one another.
template <int Count>
ROPEWAY_INLINE Floats largest(const Floats* vectors) {
  if constexpr (Count == 1) {
    return *vectors;
  } else {
    return larger(largest<Count / 2>(vectors), largest<Count / 2>(vectors + Count / 2));
  }
}

// The vector at `i` of a head, with zeros for padding.
ROPEWAY_INLINE Floats load_head(const HeadCache& cache, const float* head, int i) {
  if (i >= cache.head_dim) return Floats{};
  return kLaneNumbers + i < cache.head_dim ? load<Floats>(head + i) : Floats{};
}

// Earlier tokens of a tile meet a value too, and zero times NaN is NaN. A broken token's key still
// spoils those that may see it.
ROPEWAY_INLINE Floats finite_or_zero(Floats values) {
  return magnitude(values) < 1e36f ? values : Floats{};
}

template <class C>
ROPEWAY_INLINE void scatter_token(const HeadCache& cache, Word* page, int slot, const Word* key,
                                  const Word* value) {
  constexpr int kPerWord = C::Keys::kWeightsPerWord, kValueBytes = sizeof(Word) / kPerWord;
  const int padded_dim = cache.padded_dim;
  for (int i = 0; i < padded_dim / kPerWord; ++i) page[i * kPageTokens + slot] = key[i];
  // Only this token's bytes are written: another thread may hold the rest of each word.
  Word* words = page + first_value_word<C>(cache) + slot / kPerWord * padded_dim;
  char* to = reinterpret_cast<char*>(words) + slot % kPerWord * kValueBytes;
  const char* from = reinterpret_cast<const char*>(value);
  for (int i = 0; i < padded_dim; ++i) {
    __builtin_memcpy(to + i * sizeof(Word), from + i * kValueBytes, kValueBytes);
  }
}

// One head's part of a block's pages. The nearest that the task reads stands in for any other.
struct BlockPages {
  const Word* pages[kBlockPages + kPanelPages];

  ROPEWAY_INLINE BlockPages(const HeadCache& cache, const AttentionTask& task, int block) {
    const int first = task.first_key / kPageTokens, last = (task.end_key - 1) / kPageTokens;
    for (int i = 0; i < kBlockPages + kPanelPages; ++i) {
      const int index = larger(first, smaller(block * kBlockPages + i, last));
      pages[i] =
          cache.first_page + task.page_ids[index * task.page_id_stride] * cache.page_stride_words;
    }
  }

  ROPEWAY_INLINE const Word* of_key(int key) const { return pages[key / kPageTokens]; }
};

// The keys that some query of a tile sees, counted from the start of their block.
struct TileKeys {
  const HeadCache& cache;
  const BlockPages& block;
  const BlockPages& upcoming;
  int first;  // The first of a page.
  int end;
};

// Calls `body.operator()<Panels>(column)` along the columns. A short tile takes two panels at a
// time, or it would have too few sums to hide their latency.
template <int Rows, class Body>
ROPEWAY_INLINE void for_each_panel(int column, int end, const Body& body) {
  if constexpr (is_short(Rows)) {
    for (; column + kPanelColumns < end; column += 2 * kPanelColumns) {
      body.template operator()<2>(column);
    }
  }
  for (; column < end; column += kPanelColumns) body.template operator()<1>(column);
}

// Calls `body(row, column, sums)` for each vector.
template <class Sums, int Panels, int Rows, class Body>
ROPEWAY_INLINE void for_each_sum(Sums (&sums)[Panels][Rows][kPanelVectors], const Body& body) {
  ROPEWAY_UNROLL
  for (int row = 0; row < Rows; ++row) {
    ROPEWAY_UNROLL
    for (int v = 0; v < Panels * kPanelVectors; ++v) {
      body(row, v * kLanes, sums[v / kPanelVectors][row][v % kPanelVectors]);
    }
  }
}

// Pages are scattered, so the processor cannot guess the next. This fetches the values meanwhile.
template <class C, class Sums, int Panels, int Rows>
ROPEWAY_INLINE void multiply_keys(Sums (&sums)[Panels][Rows][kPanelVectors], const TileKeys& keys,
                                  int first_key, const Word* queries) {
  using F = typename C::Keys;
  const int value_word = first_value_word<C>(keys.cache);
  const int end_word = (C::width(keys.cache) + F::kWeightsPerWord - 1) / F::kWeightsPerWord;
  const Word* const* pages = keys.block.pages + first_key / kPageTokens;
  for (int word = 0; word < end_word * kPageTokens; word += kPageTokens, queries += F::kParts) {
    ROPEWAY_UNROLL
    for (int panel = 0; panel < Panels; ++panel) {
      const Word* const* page = pages + panel * kPanelPages;
      ROPEWAY_UNROLL
      for (int i = 0; i < kPanelPages; ++i) __builtin_prefetch(page[i] + value_word + word, 0, 2);
      Words step[kPanelVectors];
      ROPEWAY_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        step[v] = load<Words>(page[v * kLanes / kPageTokens] + word + v * kLanes % kPageTokens);
      }
      multiply_step<F, kQueryWords>(sums[panel], queries, step);
    }
  }
}

// This fetches the upcoming keys meanwhile, so that memory is never idle.
template <class C, class Sums, int Panels, int Rows>
ROPEWAY_INLINE void multiply_values(Sums (&sums)[Panels][Rows][kPanelVectors], const TileKeys& keys,
                                    int first_key, int end_key, int first_dim,
                                    const Word* weights) {
  using F = typename C::Values;
  const int padded_dim = keys.cache.padded_dim, value_word = first_value_word<C>(keys.cache);
  weights += first_key / F::kInputsPerWord;
  for (int key = first_key; key < end_key; key += kPageTokens) {
    const Word* from = keys.block.of_key(key) + value_word + first_dim;
    const Word* ahead = keys.upcoming.of_key(key) + first_dim;
    for (int i = kChunkWords; i <= C::kScaleWords && first_dim == 0; i += kChunkWords) {
      __builtin_prefetch(ahead + value_word - i, 0, 2);
    }
    const auto step = [&](Word kept_bits) ROPEWAY_INLINE_LAMBDA {
      ROPEWAY_UNROLL
      for (int panel = 0; panel < Panels; ++panel) {
        Words values[kPanelVectors];
        ROPEWAY_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          const int offset = panel * kPanelColumns + v * kLanes;
          if (offset % kChunkWords == 0) __builtin_prefetch(ahead + offset, 0, 2);
          values[v] = load<Words>(from + offset) & kept_bits;
        }
        multiply_step<F, kScoreStride>(sums[panel], weights, values);
      }
      from += padded_dim, ahead += padded_dim, weights += F::kParts;
    };
    // The rest of the last word is the page's last owner's. In bfloat16 it might be NaN.
    constexpr bool kMasksLastWord = F::kWeightsPerWord == 2;
    int keys_left = smaller(kPageTokens, end_key - key);
#pragma GCC unroll 1
    for (; keys_left > kMasksLastWord; keys_left -= F::kWeightsPerWord) step(0xFFFFFFFF);
    if (kMasksLastWord && keys_left == 1) step(0xFFFF);
  }
}

}  // namespace
}  // namespace ropeway
