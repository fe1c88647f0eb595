#include "weights/matrix.h"

#include <algorithm>

namespace ropeway {
namespace {

constexpr int kMaxInputWidth = 1 << 17;  // Keeps sums of int8 products within 32 bits.
constexpr int kMaxOutputWidth = 1 << 24;

}  // namespace

Matrix::Matrix(const Kernels& kernels, const MatrixShape& shape)
    : kernels_(kernels), shape_(shape) {
  require(shape.input_width > 0 && shape.input_width <= kMaxInputWidth, "bad input width");
  require(shape.output_width > 0 && shape.output_width <= kMaxOutputWidth, "bad output width");
  view_.input_width = round_up(shape.input_width, kWidthStep);
  view_.output_width = round_up(shape.output_width, kWidthStep);
  view_.gated = shape.gated;
  view_.panel_words = plain_panel_words();
  weight_words_ = panel_count() * view_.panel_words;
  if (shape.format == Format::kGrouped) lay_out_strips();
}

size_t Matrix::plain_panel_words() const {
  return view_.input_width / kernels().weights_per_word * kernels_.panel_columns;
}

size_t Matrix::word_count() const {
  return weight_words_ + 4 * column_count() + 2 * view_.input_width + kChunkWords;
}

size_t Matrix::byte_count(const Kernels& kernels, const MatrixShape& shape) {
  return Matrix(kernels, shape).word_count() * sizeof(Word);
}

Matrix::Matrix(const Kernels& kernels, const MatrixShape& shape, std::span<uint8_t> memory)
    : Matrix(kernels, shape) {
  require(memory.size() == word_count() * sizeof(Word), "the memory does not fit the matrix");
  require(reinterpret_cast<uintptr_t>(memory.data()) % 64 == 0, "the memory is not aligned");
  view_.panels = reinterpret_cast<Word*>(memory.data());
  view_.biases = reinterpret_cast<float*>(view_.panels + weight_words_);
  view_.column_scales = view_.biases + column_count();
  view_.column_offsets = reinterpret_cast<int32_t*>(view_.column_scales + column_count());
  view_.column_winograd_terms = view_.column_offsets + column_count();
  view_.input_means = reinterpret_cast<float*>(view_.column_winograd_terms + column_count());
  view_.input_scales = view_.input_means + view_.input_width;
}

void Matrix::pack(Cpu& cpu, std::span<const SourceRows> sources, std::span<const float> biases,
                  std::span<const float> input_means, std::span<const float> input_scales,
                  const ErrorFeedback* feedback) {
  require(strips_.empty(), "a grouped matrix is packed from blocks");
  const size_t row_count = shape_.output_width * (shape_.gated ? 2 : 1);
  const auto fits = [](std::span<const float> values, size_t size) {
    return values.empty() || values.size() == size;
  };
  size_t source_row_count = 0;
  for (const SourceRows& source : sources) source_row_count += source.row_count;
  require(source_row_count == row_count, "the sources do not add up to the matrix");
  require(fits(biases, row_count) && fits(input_means, shape_.input_width) &&
              fits(input_scales, shape_.input_width),
          "a vector does not fit the matrix");
  require(!feedback ||
              (shape_.format == Format::kInt4 && feedback->view().input_width == view_.input_width),
          "the feedback does not fit the matrix");

  std::fill_n(view_.biases, column_count(), 0.0f);
  std::fill_n(view_.input_means, view_.input_width, 0.0f);
  std::fill_n(view_.input_scales, view_.input_width, 1.0f);
  std::copy(input_means.begin(), input_means.end(), view_.input_means);
  std::copy(input_scales.begin(), input_scales.end(), view_.input_scales);

  std::vector<SourceRow> columns(column_count());
  int row = 0;
  for (const SourceRows& source : sources) {
    const size_t row_bytes = shape_.input_width * (source.is_bfloat16 ? 2 : 4);
    for (int i = 0; i < source.row_count; ++i, ++row) {
      const int column = row / shape_.output_width * view_.output_width + row % shape_.output_width;
      columns[column] = {static_cast<const char*>(source.values) + i * row_bytes,
                         source.is_bfloat16};
      if (!biases.empty()) view_.biases[column] = biases[row];
    }
  }

  const bool can_compress = shape_.format == Format::kBFloat16 && kernels_.compress_panel;
  if (feedback) {
    fill_panels(cpu, columns.data(), *feedback);
  } else if (!(can_compress && fill_panels(cpu, columns.data(), true))) {
    fill_panels(cpu, columns.data(), false);
  }
  compression_mark() = is_compressed_;
}

void Matrix::restore() {
  if (shape_.format == Format::kBFloat16 && kernels_.compress_panel) {
    set_compressed(compression_mark());
  }
}

void Matrix::set_compressed(bool is_compressed) {
  const size_t plain_words = plain_panel_words();
  is_compressed_ = is_compressed;
  view_.panel_words =
      is_compressed ? kernels_.compressed_header_words(view_.input_width) + plain_words * 3 / 4
                    : plain_words;
}

void Matrix::fill_panels(Cpu& cpu, const SourceRow* columns, const ErrorFeedback& feedback) {
  const size_t thread_words = size_t(kernels_.panel_columns * 5 / 4 + 1) * view_.input_width;
  Word* scratch = cpu.packing_scratch.reserve(thread_words * cpu.pool.thread_count());
  cpu.pool.run(panel_count(), [&](int panel, int thread) {
    kernels_.feedback.pack_panel(view_, feedback.view(), panel, columns, shape_.input_width,
                                 reinterpret_cast<float*>(scratch + thread * thread_words));
  });
}

// False if the weights are too varied to compress.
bool Matrix::fill_panels(Cpu& cpu, const SourceRow* columns, bool compress) {
  set_compressed(compress);
  const size_t plain_words = plain_panel_words();
  const size_t row_words = size_t(kernels_.panel_columns + 1) * view_.input_width;
  const size_t thread_words = row_words + (compress ? plain_words : 0);
  Word* scratch = cpu.packing_scratch.reserve(thread_words * cpu.pool.thread_count());
  const MatrixKernels& plain = kernels_.matrix[static_cast<int>(shape_.format)];
  std::atomic<bool> fits = true;
  cpu.pool.run(panel_count(), [&](int panel, int thread) {
    if (!fits) return;
    Word* rows = scratch + thread * thread_words;
    Word* place = view_.panels + panel * view_.panel_words;
    plain.pack_panel(view_, panel, columns, shape_.input_width, reinterpret_cast<float*>(rows),
                     compress ? rows + row_words : place);
    if (compress && !kernels_.compress_panel(rows + row_words, view_.input_width, place))
      fits = false;
  });
  return fits;
}

}  // namespace ropeway
