#include "ops/linear.h"

#include <algorithm>

namespace ropeway {
namespace {

// With fewer tasks than this for each thread, some would wait long for the last.
constexpr int kMinTasksPerThread = 4;

// With this many tiles for each thread, reading all the weights costs a thread less than fetching
// rows from the others' caches does, so it keeps to a band of rows.
constexpr int kMinTilesPerOwnBand = 8;

// About what memory can deliver between two products, and well within a core's own cache.
constexpr size_t kBytesFetchedWhileWaiting = 192 << 10;

// How a product is cut into tasks: every panel, for each band of tiles.
struct Split {
  int panel_count;
  int tile_count;
  int band_count;

  Split(const Matrix& matrix, int tile_count, int thread_count)
      : panel_count(matrix.panel_count()), tile_count(tile_count) {
    const int needed = divide_up(kMinTasksPerThread * thread_count, panel_count);
    const int worthwhile = std::min(thread_count, tile_count / kMinTilesPerOwnBand);
    band_count = std::min(tile_count, std::max(needed, worthwhile));
  }

  int task_count() const { return panel_count * band_count; }
  int first_tile(int band) const { return tile_count * band / band_count; }
};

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
  // Tiles of equal height: 16 rows run faster as 8 and 8 than as 12 and 4.
  const int tile_count = divide_up(input.count, cpu_.kernels.tile_rows);
  const int rows_per_tile = divide_up(input.count, tile_count);
  const int row_words = width / matrix.kernels().inputs_per_word;
  const EncodedRows encoded = {words_.reserve(size_t(tile_count) * rows_per_tile * row_words),
                               scales_.reserve(input.count),
                               winograd_terms_.reserve(input.count),
                               input.count,
                               rows_per_tile,
                               row_words};
  float* thread_rows = thread_rows_.reserve(width * cpu_.pool.thread_count());
  for_each_row(cpu_.pool, input.count, [&](int row, int thread) {
    matrix.kernels().encode_row(matrix.view(), input_row(step, input, row), encoded, row,
                                thread_rows + thread * width);
  });
  return encoded;
}

void LinearRunner::run(const Linear& step, Rows input, Rows output, const Matrix* next,
                       std::span<const TokenRow> tokens) {
  const Matrix& matrix = *step.matrix;
  ThreadPool& pool = cpu_.pool;
  const LowRankRow* low_rank_rows = adapters_.project(step, input, tokens);
  const Product product = {matrix.view(),   encode(step, input), output.data,  output.stride,
                           step.activation, step.accumulate,     low_rank_rows};
  const int tile_count = divide_up(input.count, product.input.rows_per_tile);
  const Split split(matrix, tile_count, pool.thread_count());
  const Matrix& following = next ? *next : matrix;
  const Split following_split(following, tile_count, pool.thread_count());

  const size_t unpacked_words = size_t(matrix.view().input_width) * cpu_.kernels.panel_columns;
  Word* thread_panels = thread_panels_.reserve(unpacked_words * pool.thread_count());

  pool.run(split.task_count(), [&](int task, int thread) {
    // Within its share a thread goes on to the next task, and after that to the next matrix.
    const bool goes_on = task >= pool.first_task(split.task_count(), thread) &&
                         task + 1 < pool.first_task(split.task_count(), thread + 1);
    const Matrix& upcoming = goes_on ? matrix : following;
    const int following_task = pool.first_task(following_split.task_count(), thread);
    const int upcoming_task = goes_on ? task + 1 : following_task;
    pool.prefetch_while_idle(thread, following.panel(following_task % following.panel_count()),
                             kBytesFetchedWhileWaiting);
    if (low_rank_rows) adapters_.prefetch(matrix, task % split.panel_count);
    const int band = task / split.panel_count;
    matrix.kernels().multiply_panel(
        product,
        {task % split.panel_count, split.first_tile(band), split.first_tile(band + 1),
         upcoming.panel(upcoming_task % upcoming.panel_count()), upcoming.view().panel_words,
         thread_panels + thread * unpacked_words, cpu_.has_spare_adders});
  });
}

}  // namespace ropeway
