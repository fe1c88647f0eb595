// A packed weight matrix, in memory that Python owns.
#pragma once

#include <span>

#include "cpu.h"

namespace ropeway {

struct MatrixShape {
  Format format;
  int input_width;
  int output_width;
  bool gated;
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

  // In an integer format, `memory` may already hold what `pack` wrote there for the same shape and
  // instruction set.
  Matrix(const Kernels& kernels, const MatrixShape& shape, std::span<uint8_t> memory);

  // The sources are stacked, the gate's before the others, and `biases` follows their rows. The
  // spans may be empty, and only integer formats use the last two.
  void pack(Cpu& cpu, std::span<const SourceRows> sources, std::span<const float> biases,
            std::span<const float> input_means, std::span<const float> input_scales);

  const MatrixShape& shape() const { return shape_; }
  const MatrixView& view() const { return view_; }
  const Kernels& instruction_set() const { return kernels_; }
  const MatrixKernels& kernels() const {
    return is_squeezed_ ? kernels_.squeezed : kernels_.matrix[static_cast<int>(shape_.format)];
  }
  int panel_count() const { return column_count() / kernels_.panel_columns; }
  const Word* panel(int index) const { return view_.panels + index * view_.panel_words; }

 private:
  Matrix(const Kernels& kernels, const MatrixShape& shape);
  int column_count() const { return view_.output_width * (shape_.gated ? 2 : 1); }
  size_t plain_panel_words() const;
  size_t word_count() const;
  bool fill_panels(Cpu& cpu, const SourceRow* columns, bool squeeze);

  const Kernels& kernels_;
  MatrixShape shape_;
  MatrixView view_{};
  bool is_squeezed_ = false;
};

}  // namespace ropeway
