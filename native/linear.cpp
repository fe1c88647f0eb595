#include "linear.h"

#include <algorithm>

namespace ropeway {
namespace {

// With fewer tasks than this for each thread, some would wait long for the last.
constexpr int kMinTasksPerThread = 4;

// How a product is cut into tasks: every panel, for each band of tiles.
struct Split {
  int panel_count;
  int tiles_per_band;
  int band_count;

  Split(const Matrix& matrix, int tile_count, int thread_count)
      : panel_count(matrix.panel_count()),
        tiles_per_band(
            divide_up(tile_count, divide_up(kMinTasksPerThread * thread_count, panel_count))),
        band_count(divide_up(tile_count, tiles_per_band)) {}

  int task_count() const { return panel_count * band_count; }
};

}  // namespace

void LinearRunner::read_input(const Linear& step, const float* row, float* values) const {
  const int width = step.matrix->shape().input_width;
  std::copy_n(row, width, values);
  std::fill(values + width, values + step.matrix->view().input_width, 0.0f);
  if (const auto& norm = step.norm) {
    const float* biases = norm->biases.empty() ? nullptr : norm->biases.data();
    cpu_.kernels.normalize(values, width,
                           {norm->gains.data(), biases, norm->epsilon, norm->subtract_mean});
  }
}

EncodedRows LinearRunner::encode(const Linear& step, Rows input) {
  const Matrix& matrix = *step.matrix;
  const size_t width = matrix.view().input_width;
  // Tiles of equal height: 16 rows run faster as 8 and 8 than as 12 and 4.
  const int tile_count = divide_up(input.count, cpu_.kernels.tile_rows);
  const int rows_per_tile = divide_up(input.count, tile_count);
  const int row_words = width / matrix.kernels().inputs_per_word;
  const EncodedRows encoded = {words_.reserve(size_t(tile_count) * rows_per_tile * row_words),
                               scales_.reserve(input.count), input.count, rows_per_tile, row_words};
  float* thread_rows = thread_rows_.reserve(width * cpu_.pool.thread_count());
  for_each_row(cpu_.pool, input.count, [&](int row, int thread) {
    float* values = thread_rows + thread * width;
    read_input(step, input[row], values);
    matrix.kernels().encode_row(matrix.view(), values, encoded, row);
  });
  return encoded;
}

void LinearRunner::run(const Linear& step, Rows input, Rows output, const Matrix* next) {
  const Matrix& matrix = *step.matrix;
  ThreadPool& pool = cpu_.pool;
  const Product product = {matrix.view(), encode(step, input), output.data,
                           output.stride, step.activation,     step.accumulate};
  const int tile_count = divide_up(input.count, product.input.rows_per_tile);
  const Split split(matrix, tile_count, pool.thread_count());
  const Matrix& following = next ? *next : matrix;
  const Split following_split(following, tile_count, pool.thread_count());

  pool.run(split.task_count(), [&](int task, int thread) {
    // Within its share a thread goes on to the next task, and after that to the next matrix.
    const bool goes_on = task >= pool.first_task(split.task_count(), thread) &&
                         task + 1 < pool.first_task(split.task_count(), thread + 1);
    const Matrix& upcoming = goes_on ? matrix : following;
    const int upcoming_panel = goes_on ? (task + 1) / split.band_count
                                       : pool.first_task(following_split.task_count(), thread) /
                                             following_split.band_count;
    const int first_tile = task % split.band_count * split.tiles_per_band;
    matrix.kernels().multiply_panel(product, task / split.band_count, first_tile,
                                    std::min(tile_count, first_tile + split.tiles_per_band),
                                    upcoming.panel(upcoming_panel), upcoming.view().panel_words);
  });
}

}  // namespace ropeway
