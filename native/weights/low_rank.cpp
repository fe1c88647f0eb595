#include "weights/low_rank.h"

#include <algorithm>

namespace ropeway {
namespace {

constexpr int kMaxRank = 1 << 16;

template <class Element>
int place_in_block(int rank, int lane) {
  constexpr int kPerWord = sizeof(Word) / sizeof(Element);
  return (rank % kRankStep / kPerWord * kChunkWords + lane) * kPerWord + rank % kPerWord;
}

}  // namespace

LowRank::LowRank(const Matrix& matrix, SourceRows down, SourceRows up) {
  const MatrixShape& shape = matrix.shape();
  const int rank = down.row_count;
  require(rank > 0 && rank <= kMaxRank && down.is_bfloat16 == up.is_bfloat16 &&
              up.row_count == shape.output_width * (shape.gated ? 2 : 1),
          "an adapter does not fit its matrix");
  view_.input_width = matrix.view().input_width;
  view_.rank = round_up(rank, kRankStep);
  view_.is_bfloat16 = down.is_bfloat16;
  if (down.is_bfloat16) {
    pack(matrix, static_cast<const uint16_t*>(down.values), static_cast<const uint16_t*>(up.values),
         rank);
  } else {
    pack(matrix, static_cast<const float*>(down.values), static_cast<const float*>(up.values),
         rank);
  }
}

template <class Element>
void LowRank::pack(const Matrix& matrix, const Element* down, const Element* up, int rank) {
  const MatrixShape& shape = matrix.shape();
  const int row_count = shape.output_width * (shape.gated ? 2 : 1);
  const int padded_width = matrix.view().output_width;
  const auto for_each_up_weight = [&](const auto& visit) {
    for (int row = 0; row < row_count; ++row) {
      const int column = row / shape.output_width * padded_width + row % shape.output_width;
      for (int r = 0; r < rank; ++r) {
        const Element weight = up[size_t(row) * rank + r];
        if (weight != 0) visit(up_chunks_[column / kChunkWords], column % kChunkWords, r, weight);
      }
    }
  };

  up_chunks_.assign(padded_width * (shape.gated ? 2 : 1) / kChunkWords + 1, {0, view_.rank, 0});
  for_each_up_weight([](UpChunk& chunk, int, int r, Element) {
    chunk.first_rank = std::min(chunk.first_rank, r / kRankStep * kRankStep);
    chunk.end_rank = std::max(chunk.end_rank, (r / kRankStep + 1) * kRankStep);
  });
  size_t up_count = 0;
  for (UpChunk& chunk : up_chunks_) {
    chunk.first_weight = up_count;
    up_count += std::max(0, chunk.end_rank - chunk.first_rank) * kChunkWords;
  }

  const size_t down_count = size_t(view_.rank) * view_.input_width;
  lines_.resize((down_count + up_count) * sizeof(Element) / sizeof(Line));
  Element* const packed_down = reinterpret_cast<Element*>(lines_.data());
  Element* const packed_up = packed_down + down_count;
  for (int r = 0; r < rank; ++r) {
    Element* group = packed_down + size_t(r / kRankStep * kRankStep) * view_.input_width;
    for (int i = 0; i < shape.input_width; ++i) {
      group[i / kChunkWords * kRankStep * kChunkWords +
            place_in_block<Element>(r, i % kChunkWords)] = down[size_t(r) * shape.input_width + i];
    }
  }
  for_each_up_weight([&](const UpChunk& chunk, int lane, int r, Element weight) {
    const size_t block =
        chunk.first_weight + (r / kRankStep * kRankStep - chunk.first_rank) * kChunkWords;
    packed_up[block + place_in_block<Element>(r, lane)] = weight;
  });
  view_.down = packed_down;
  view_.up = packed_up;
  view_.up_chunks = up_chunks_.data();
}

void LowRank::prefetch(int first_column, int column_count) const {
  const size_t weight_bytes = view_.is_bfloat16 ? 2 : 4;
  const size_t first = up_chunks_[first_column / kChunkWords].first_weight;
  const size_t end = up_chunks_[divide_up(first_column + column_count, kChunkWords)].first_weight;
  for (size_t byte = first * weight_bytes; byte < end * weight_bytes; byte += sizeof(Line)) {
    __builtin_prefetch(static_cast<const char*>(view_.up) + byte, 0, 2);
  }
}

}  // namespace ropeway
