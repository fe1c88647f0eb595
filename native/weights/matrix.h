// A packed weight matrix, in memory that Python owns.
#pragma once

#include <span>

#include "runtime/cpu.h"
#include "weights/blocks.h"
#include "weights/error_feedback.h"

namespace ropeway {

struct MatrixShape {
  Format format;
  int input_width;
  int output_width;
  bool gated;
  std::vector<Band> bands = {};        // The stacked rows of a grouped matrix.
  std::vector<int> group_places = {};  // Empty, or which of its groups meets each of the input's.
};

// Rows of a checkpoint's tensor, each `input_width` long.
struct SourceRows {
  const void* values;
  int row_count;
  bool is_bfloat16;
};

class Matrix {
 public:
  static size_t byte_count(const Kernels& kernels, const MatrixShape& shape);

  Matrix(const Kernels& kernels, const MatrixShape& shape, std::span<uint8_t> memory);
  Matrix(const Matrix&) = delete;

  // The sources are stacked, the gate's before the others, and `biases` follows their rows. The
  // spans may be empty, and only integer formats use the last two. Only int4 takes `feedback`.
  void pack(Cpu& cpu, std::span<const SourceRows> sources, std::span<const float> biases,
            std::span<const float> input_means, std::span<const float> input_scales,
            const ErrorFeedback* feedback = nullptr);
  // For a grouped matrix: the blocks of each band. False if a scale is infinite or NaN.
  bool pack_blocks(Cpu& cpu, std::span<const std::span<const uint8_t>> sources,
                   std::span<const float> biases);
  // In place of packing, once the memory holds a copy of what that wrote for the same shape and
  // instruction set.
  void restore();

  const MatrixShape& shape() const { return shape_; }
  const MatrixView& view() const { return view_; }
  const Kernels& instruction_set() const { return kernels_; }
  const MatrixKernels& kernels() const {
    return is_compressed_ ? kernels_.compressed : kernels_.matrix[static_cast<int>(shape_.format)];
  }
  int panel_count() const { return column_count() / kernels_.panel_columns; }
  const Word* panel(int index) const {
    if (strips_.empty()) return view_.panels + index * view_.panel_words;
    return view_.panels + strips_[index * kernels_.panel_columns / kernels_.lanes].first_word;
  }

 private:
  Matrix(const Kernels& kernels, const MatrixShape& shape);
  int column_count() const { return view_.output_width * (shape_.gated ? 2 : 1); }
  size_t plain_panel_words() const;
  size_t word_count() const;
  Word& compression_mark() const { return view_.panels[word_count() - kChunkWords]; }
  void set_compressed(bool is_compressed);
  bool fill_panels(Cpu& cpu, const SourceRow* columns, bool compress);
  void fill_panels(Cpu& cpu, const SourceRow* columns, const ErrorFeedback& feedback);
  void lay_out_strips();
  std::pair<int, int> rows_of_strip(int strip) const;
  std::pair<int, int> find_row(int row) const;

  const Kernels& kernels_;
  MatrixShape shape_;
  MatrixView view_{};
  bool is_compressed_ = false;
  size_t weight_words_;
  std::vector<Strip> strips_;
};

}  // namespace ropeway
