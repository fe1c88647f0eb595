#include "ops/linear.h"

#include <algorithm>
#include <cmath>

namespace ropeway {
namespace {

// A row is shared among threads if that is worth a barrier.
constexpr int kMinPartsPerRow = 4, kMinPartWidth = 256;

}  // namespace

InputRow input_row(const Linear& step, Rows input, int row) {
  NormView view = {};
  if (const auto& norm = step.norm) {
    view = {norm->gains.data(), norm->biases.data(), norm->epsilon, norm->subtract_mean};
  }
  return {input[row], input[std::min(row + 1, input.count - 1)], step.matrix->shape().input_width,
          view};
}

std::vector<float> LinearRunner::read_inputs(const Linear& step, Rows input) const {
  const MatrixView& matrix = step.matrix->view();
  std::vector<float> values(size_t(input.count) * matrix.input_width);
  // In tiles of one row, float32 is encoded as it is.
  const EncodedRows rows = {
      reinterpret_cast<Word*>(values.data()), nullptr, nullptr, input.count, 1, matrix.input_width};
  for (int row = 0; row < input.count; ++row) {
    cpu_.kernels.matrix[static_cast<int>(Format::kFloat32)].encode_row(
        matrix, input_row(step, input, row), rows, row, nullptr);
  }
  return values;
}

EncodedRows LinearRunner::encode(const Linear& step, Rows input) {
  const Matrix& matrix = *step.matrix;
  const size_t width = matrix.view().input_width;
  const int tile_height = rows_per_tile(cpu_.kernels, input.count);
  inputs_.reserve(EncodedInputs::word_count(matrix, input.count, tile_height), input.count);
  const EncodedRows encoded = inputs_.take(matrix, input.count, tile_height);
  const int part_count =
      std::min<int>(cpu_.pool.thread_count() / input.count, width / kMinPartWidth);
  if (part_count >= kMinPartsPerRow && matrix.kernels().rotate_columns) {
    encode_in_parts(step, input, encoded, part_count);
    return encoded;
  }
  float* thread_rows = thread_rows_.reserve(width * cpu_.pool.thread_count());
  for_each_row(cpu_.pool, input.count, [&](int row, int thread) {
    matrix.kernels().encode_row(matrix.view(), input_row(step, input, row), encoded, row,
                                thread_rows + thread * width);
  });
  return encoded;
}

// Most of encoding a lone row is waiting for the gains, means and scales, which no cache holds.
void LinearRunner::encode_in_parts(const Linear& step, Rows input, const EncodedRows& encoded,
                                   int part_count) {
  const MatrixView& matrix = step.matrix->view();
  const MatrixKernels& kernels = step.matrix->kernels();
  const size_t width = matrix.input_width;
  const Rows rotated = {thread_rows_.reserve(input.count * width), width, input.count};
  float* steps = part_steps_.reserve(input.count * part_count);
  const auto edge = [&](int part) { return width / kWidthStep * part / part_count * kWidthStep; };
  cpu_.pool.run(input.count * part_count, [&](int task, int) {
    const int row = task / part_count, part = task % part_count;
    steps[task] = kernels.rotate_columns(matrix, input_row(step, input, row), edge(part),
                                         edge(part + 1), rotated[row]);
  });
  for_each_row(cpu_.pool, input.count, [&](int row, int) {
    float largest = 0;
    for (float part_step : std::span(steps + row * part_count, part_count)) {
      if (part_step > largest || std::isnan(part_step)) largest = part_step;
    }
    kernels.round_rotated(matrix, rotated[row], largest, encoded, row);
  });
}

void LinearRunner::run(const Linear& step, Rows input, Rows output, const Matrix* next,
                       std::span<const TokenRow> tokens) {
  const Matrix& matrix = *step.matrix;
  const LowRankRow* low_rank_rows = adapters_.project(step, input, tokens);
  const MatrixProduct product = {&matrix,
                                 {matrix.view(), encode(step, input), output.data, output.stride,
                                  step.activation, step.accumulate, low_rank_rows}};
  products_.run(
      {&product, 1}, next,
      [&](int panel) {
        if (low_rank_rows) adapters_.prefetch(matrix, panel);
      },
      "multiply");
}

}  // namespace ropeway
