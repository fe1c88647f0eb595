// The part of Matrix that holds GGUF's block types.
#include <algorithm>
#include <ranges>

#include "weights/matrix.h"

namespace ropeway {

// The index, among the stacked rows, of a strip's first, and how many of its lanes have a row.
std::pair<int, int> Matrix::rows_of_strip(int strip) const {
  const int halves = shape_.gated ? 2 : 1, first = strip / halves * kernels_.lanes;
  const int count = std::clamp(shape_.output_width - first, 0, kernels_.lanes);
  return {strip % halves * shape_.output_width + std::min(first, shape_.output_width - 1), count};
}

// The band that holds a row, and the row's place in it.
std::pair<int, int> Matrix::find_row(int row) const {
  int band = 0;
  while (row >= shape_.bands[band].row_count) row -= shape_.bands[band++].row_count;
  return {band, row};
}

void Matrix::lay_out_strips() {
  int64_t row_count = 0;
  for (const Band& band : shape_.bands) {
    require(band.row_count > 0, "a band is empty");
    row_bytes(band.type, shape_.input_width);
    row_count += band.row_count;
  }
  require(row_count == shape_.output_width * (shape_.gated ? 2 : 1),
          "the bands do not add up to the matrix");
  if (std::vector<int>& places = shape_.group_places; !places.empty()) {
    // Padding stays where it is.
    if (shape_.input_width < view_.input_width &&
        std::ssize(places) * kGroupValues == shape_.input_width) {
      places.push_back(places.size());
    }
    std::vector<int> sorted = places;
    std::ranges::sort(sorted);
    require(std::ranges::equal(sorted, std::views::iota(0, view_.input_width / kGroupValues)),
            "each group needs a place of its own");
    view_.group_places = places.data();
  }
  weight_words_ = 0;
  for (int strip = 0; strip < column_count() / kernels_.lanes; ++strip) {
    const auto [first, count] = rows_of_strip(strip);
    const BlockType type = shape_.bands[find_row(first).first].type;
    for (int row = first; row < first + count; ++row) {
      require(shape_.bands[find_row(row).first].type == type, "a strip would mix two types");
    }
    strips_.push_back({weight_words_, type});
    weight_words_ += packed_row_words(type, view_.input_width) * kernels_.lanes;
  }
  weight_words_ += -weight_words_ % kChunkWords;  // The next matrix starts on a cache line.
  view_.strips = strips_.data();
  view_.panel_words = weight_words_ / panel_count();
}

bool Matrix::pack_blocks(Cpu& cpu, std::span<const std::span<const uint8_t>> sources,
                         std::span<const float> biases) {
  require(!strips_.empty() && sources.size() == shape_.bands.size(), "each band needs a source");
  for (size_t i = 0; i < sources.size(); ++i) {
    const Band& band = shape_.bands[i];
    require(sources[i].size() == band.row_count * row_bytes(band.type, shape_.input_width),
            "a tensor does not fit the matrix");
  }
  const int width = shape_.output_width;
  require(biases.empty() || std::ssize(biases) == width * (shape_.gated ? 2 : 1),
          "a vector does not fit the matrix");
  std::fill_n(view_.biases, column_count(), 0.0f);
  for (int row = 0; row < std::ssize(biases); ++row) {
    view_.biases[row / width * view_.output_width + row % width] = biases[row];
  }

  std::atomic<bool> finite = true;
  cpu.pool.run(strips_.size(), [&](int index, int) {
    const auto [first_word, type] = strips_[index];
    const auto [first, count] = rows_of_strip(index);
    Word* words = view_.panels + first_word;
    if (count < kernels_.lanes) {
      std::fill_n(words, packed_row_words(type, view_.input_width) * kernels_.lanes, 0);
    }
    for (int lane = 0; lane < count; ++lane) {
      const auto [band, row] = find_row(first + lane);
      const uint8_t* blocks = sources[band].data() + row * row_bytes(type, shape_.input_width);
      if (!pack_row(type, blocks, shape_.input_width, words + lane, kernels_.lanes)) finite = false;
    }
  });
  return finite;
}

}  // namespace ropeway
