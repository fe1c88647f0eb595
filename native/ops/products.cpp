#include "ops/products.h"

#include <algorithm>

namespace ropeway {
namespace {

// With fewer tasks than this for each thread, some would wait long for the last, unless all get
// about as many.
constexpr int kMinTasksPerThread = 4;

// With this many tiles for each thread, reading all the weights costs a thread less than fetching
// rows from the others' caches does, so it keeps to a band of rows.
constexpr int kMinTilesPerOwnBand = 8;

// About what memory can deliver between two products, and well within a core's own cache.
constexpr size_t kBytesFetchedWhileWaiting = 192 << 10;

// Shorter streams end before the processor has learned to fetch ahead in them.
constexpr int kMinStreamPanels = 3;

// The length of the streams in which a thread is to read this many panels, or 0 for no streams.
int count_stream_panels(int row_count, int tile_count, int panel_count) {
  const bool suits = tile_count == 1 && row_count <= kMaxStreamRows;
  return suits && panel_count >= kMinStreamPanels * kStreamCount ? panel_count / kStreamCount : 0;
}

// Each band of tiles reads all the weights again, so there are as few as will keep threads busy.
int count_bands(int panel_count, int tile_count, int thread_count) {
  int count = std::clamp(tile_count / kMinTilesPerOwnBand, 1, thread_count);
  for (; count < tile_count; ++count) {
    const int task_count = panel_count * count;
    const bool is_even = 10 * task_count >= 9 * round_up(task_count, thread_count);
    if (task_count >= (is_even ? 2 : kMinTasksPerThread) * thread_count) break;
  }
  return count;
}

// A node's threads multiply the same part of every matrix, whatever the rows.
struct NodePart {
  int first_thread;
  int thread_count;
  int first_panel;
  int panel_count;

  NodePart(const ThreadPool& pool, const Matrix& matrix, int node)
      : first_thread(pool.node_starts()[node]),
        thread_count(pool.node_starts()[node + 1] - first_thread),
        first_panel(pool.first_task(matrix.panel_count(), first_thread)),
        panel_count(pool.first_task(matrix.panel_count(), first_thread + thread_count) -
                    first_panel) {}
};

int starting_panel(const ThreadPool& pool, const Matrix& matrix, int band_count, int thread) {
  int node = 0;
  while (thread >= pool.node_starts()[node + 1]) ++node;
  const NodePart part(pool, matrix, node);
  const int64_t place = (thread - part.first_thread) * band_count % part.thread_count;
  return part.first_panel + place * part.panel_count / part.thread_count;
}

int row_words(const Matrix& matrix) {
  return matrix.view().input_width / matrix.kernels().inputs_per_word;
}

}  // namespace

std::vector<int> place_on_nodes(ThreadPool& pool, const Matrix& matrix) {
  const auto address = [&](int panel) {
    return reinterpret_cast<uintptr_t>(panel < matrix.panel_count()
                                           ? matrix.panel(panel)
                                           : matrix.panel(panel - 1) + matrix.view().panel_words);
  };
  const uintptr_t first_page = (address(0) + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes;
  std::vector<int> node_ids;
  for (int node = 0; node < std::ssize(pool.nodes()); ++node) {
    const NodePart part(pool, matrix, node);
    const uintptr_t end = address(part.first_panel + part.panel_count);
    while (first_page + node_ids.size() * kHugePageBytes < end) {
      node_ids.push_back(pool.nodes()[node].id);
    }
  }
  pool.run(node_ids.size(), [&](int page, int) {
    move_to_node(reinterpret_cast<const void*>(first_page + page * kHugePageBytes), node_ids[page]);
  });
  return node_ids;
}

void EncodedInputs::reserve(size_t word_count, int row_count) {
  words_.reserve(word_count);
  scales_.reserve(row_count);
  winograd_terms_.reserve(row_count);
  words_taken_ = rows_taken_ = 0;
}

size_t EncodedInputs::word_count(const Matrix& matrix, int row_count, int rows_per_tile) {
  return size_t(round_up(row_count, rows_per_tile)) * row_words(matrix);
}

EncodedRows EncodedInputs::take(const Matrix& matrix, int row_count, int rows_per_tile) {
  const EncodedRows rows = {words_.data() + words_taken_,
                            scales_.data() + rows_taken_,
                            winograd_terms_.data() + rows_taken_,
                            row_count,
                            rows_per_tile,
                            row_words(matrix)};
  words_taken_ += word_count(matrix, row_count, rows_per_tile);
  rows_taken_ += row_count;
  return rows;
}

void ProductRunner::reserve(int input_width) {
  panel_words_ = size_t(input_width) * cpu_.kernels.panel_columns;
  thread_panels_.reserve(panel_words_ * cpu_.pool.thread_count());
}

void ProductRunner::multiply(const MatrixProduct& product, int panel, int first_tile, int end_tile,
                             const Matrix& upcoming, int upcoming_panel, int thread) const {
  product.matrix->kernels().multiply_panel(
      product.product,
      {panel, first_tile, end_tile, upcoming.panel(upcoming_panel), upcoming.view().panel_words,
       thread_panels_.data() + thread * panel_words_, cpu_.has_spare_adders});
}

void ProductRunner::fetch_while_idle(const Matrix& matrix, int panel, int stream_panels,
                                     int thread) const {
  const size_t stride_words = matrix.panel(panel + stream_panels) - matrix.panel(panel);
  cpu_.pool.prefetch_while_idle(thread, matrix.panel(panel), kBytesFetchedWhileWaiting,
                                stream_panels ? kStreamCount : 1, stride_words * sizeof(Word));
}

void ProductRunner::expect(const Matrix& matrix, int row_count, int thread) const {
  const int thread_count = cpu_.pool.thread_count(), panel_count = matrix.panel_count();
  const int tile_count = divide_up(row_count, cpu_.kernels.tile_rows);
  const int band_count = count_bands(panel_count, tile_count, thread_count);
  fetch_while_idle(matrix, starting_panel(cpu_.pool, matrix, band_count, thread),
                   count_stream_panels(row_count, tile_count, panel_count / thread_count), thread);
}

int ProductRunner::cut_tasks(std::span<const MatrixProduct> products, const Matrix* next) {
  const int thread_count = cpu_.pool.thread_count();
  int all_tiles = 0, input_width = 0;
  for (const MatrixProduct& product : products) {
    all_tiles += tile_count(product.product.input);
    input_width = std::max(input_width, product.matrix->view().input_width);
  }
  reserve(input_width);
  bands_.clear();
  task_count_ = 0;
  for (int node = 0; node + 1 < std::ssize(cpu_.pool.node_starts()); ++node) {
    for (const MatrixProduct& product : products) {
      const NodePart part(cpu_.pool, *product.matrix, node);
      const int tiles = tile_count(product.product.input);
      const int sharing = divide_up(part.thread_count * tiles, all_tiles);
      if (const int length = count_stream_panels(product.product.input.row_count, tiles,
                                                 part.panel_count / sharing)) {
        const auto edge = [&](int i) -> int {
          return part.first_panel + int64_t{part.panel_count} * i / sharing;
        };
        for (int i = 0; i < sharing; ++i) cut_streams(product, edge(i), edge(i + 1), length);
        continue;
      }
      const int band_count = count_bands(product.matrix->panel_count(), tiles,
                                         divide_up(thread_count * tiles, all_tiles));
      for (int band = 0; band < band_count; ++band, task_count_ += part.panel_count) {
        bands_.push_back({&product, task_count_, part.first_panel, tiles * band / band_count,
                          tiles * (band + 1) / band_count});
      }
    }
  }
  next_ = next ? next : products.front().matrix;
  next_band_count_ = count_bands(next_->panel_count(), all_tiles / products.size(), thread_count);
  const EncodedRows& rows = products.front().product.input;
  next_stream_panels_ =
      count_stream_panels(rows.row_count, tile_count(rows), next_->panel_count() / thread_count);
  return task_count_;
}

// The few panels that the streams leave come last, where they can even out the threads.
void ProductRunner::cut_streams(const MatrixProduct& product, int first_panel, int end_panel,
                                int stream_panels) {
  const int first_left = first_panel + kStreamCount * stream_panels;
  bands_.push_back({&product, task_count_, first_panel, 0, 1, stream_panels});
  bands_.push_back({&product, task_count_ + stream_panels, first_left, 0, 1});
  task_count_ += stream_panels + end_panel - first_left;
}

const ProductRunner::TileBand& ProductRunner::find_band(int task) const {
  return *(std::ranges::upper_bound(bands_, task, {}, &TileBand::first_task) - 1);
}

void ProductRunner::run_task(const TileBand& band, int task, int thread) const {
  const ThreadPool& pool = cpu_.pool;
  const Matrix* upcoming = next_;
  int upcoming_panel = starting_panel(pool, *next_, next_band_count_, thread);
  fetch_while_idle(*next_, upcoming_panel, next_stream_panels_, thread);
  if (band.stream_panels) {
    return band.product->matrix->kernels().multiply_streams(band.product->product,
                                                            {band.panel(task), band.stream_panels});
  }
  // Within its share a thread goes on to the next task, and after that to the next matrix.
  if (task >= pool.first_task(task_count_, thread) &&
      task + 1 < pool.first_task(task_count_, thread + 1)) {
    const TileBand& following = find_band(task + 1);
    upcoming = following.product->matrix;
    upcoming_panel = following.panel(task + 1);
  }
  multiply(*band.product, band.panel(task), band.first_tile, band.end_tile, *upcoming,
           upcoming_panel, thread);
}

}  // namespace ropeway
