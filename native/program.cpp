#include "program.h"

#include <algorithm>

namespace ropeway {
namespace {

constexpr int kMaxPositions = 1 << 24;  // Exact in a float.

struct Checker {
  Program& program;

  int width(int buffer) const {
    require(buffer >= 0 && buffer < std::ssize(program.buffer_widths), "no such buffer");
    return program.buffer_widths[buffer];
  }

  const MatrixShape& shape(const std::shared_ptr<Matrix>& matrix) const {
    require(matrix && &matrix->instruction_set() == &program.kernels,
            "a matrix is packed for another instruction set");
    return matrix->shape();
  }

  void operator()(const Embed& step) const {
    const MatrixShape& table = shape(step.table);
    require(!table.gated && table.input_width == width(step.output), "a table does not fit");
    int& limit = step.by_position ? program.max_positions : program.vocab_size;
    limit = std::min(limit, table.output_width);
  }

  void operator()(const Angles& step) const {
    require(2 * std::ssize(step.frequencies) == width(step.output), "frequencies do not fit");
  }

  void operator()(const Linear& step) const {
    const MatrixShape& matrix = shape(step.matrix);
    require(matrix.input_width == width(step.input), "a matrix does not fit its input");
    require(&step == &program.head() ? !step.accumulate : matrix.output_width == width(step.output),
            "a matrix does not fit its output");
    if (!step.norm) return;
    require(std::ssize(step.norm->gains) == matrix.input_width &&
                (step.norm->biases.empty() || step.norm->biases.size() == step.norm->gains.size()),
            "a norm does not fit its input");
  }

  void operator()(const Attention& step) const {
    require(step.head_dim > 0 && step.head_dim <= kMaxHeadDim, "heads may have up to 256 dims");
    require(step.kv_head_count > 0 && step.head_count > 0 && step.head_count <= 1 << 16 &&
                step.head_count % step.kv_head_count == 0,
            "query heads must be a multiple of KV heads");
    require(width(step.input) == (step.head_count + 2 * step.kv_head_count) * step.head_dim &&
                width(step.output) == step.head_count * step.head_dim &&
                (!step.angles || width(*step.angles) == step.head_dim),
            "attention does not fit its buffers");
  }
};

}  // namespace

Program::Program(const Kernels& kernels, std::vector<int> widths, std::vector<Step> all_steps)
    : kernels(kernels),
      buffer_widths(std::move(widths)),
      steps(std::move(all_steps)),
      max_positions(kMaxPositions) {
  for (int width : buffer_widths) require(width > 0 && width <= 1 << 24, "bad buffer width");
  require(!steps.empty() && std::holds_alternative<Linear>(steps.back()),
          "a program must end in its logits");
  const Checker checker{*this};
  const int logit_count = vocab_size = checker.shape(head().matrix).output_width;
  for (const Step& step : steps) std::visit(checker, step);
  require(vocab_size == logit_count, "the logits outnumber the embeddings");
  for (Step& step : steps) {
    if (auto* linear = std::get_if<Linear>(&step); linear && linear->norm) {
      linear->norm->gains.resize(linear->matrix->view().input_width);
      linear->norm->biases.resize(linear->matrix->view().input_width);
    }
  }
}

}  // namespace ropeway
