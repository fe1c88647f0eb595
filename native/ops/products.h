// Shares the panels of one product, or of many, among the threads as a single job.
#pragma once

#include <span>
#include <vector>

#include "runtime/scratch.h"
#include "weights/matrix.h"

namespace ropeway {

// Tiles of equal height: 16 rows run faster as 8 and 8 than as 12 and 4.
inline int rows_per_tile(const Kernels& kernels, int row_count) {
  return divide_up(row_count, divide_up(row_count, kernels.tile_rows));
}

inline int tile_count(const EncodedRows& rows) {
  return divide_up(rows.row_count, rows.rows_per_tile);
}

// Room for the encoded rows of some products.
class EncodedInputs {
 public:
  // Discards those that were handed out, and makes room for this much in all.
  void reserve(size_t word_count, int row_count);
  // The words that `take` uses.
  static size_t word_count(const Matrix& matrix, int row_count, int rows_per_tile);
  EncodedRows take(const Matrix& matrix, int row_count, int rows_per_tile);

 private:
  Scratch<Word> words_;
  Scratch<float> scales_;
  Scratch<int32_t> winograd_terms_;
  size_t words_taken_ = 0;
  int rows_taken_ = 0;
};

// Moves each huge page that starts among a matrix's weights to the node whose threads multiply
// those. Returns each one's node.
std::vector<int> place_on_nodes(ThreadPool& pool, const Matrix& matrix);

struct MatrixProduct {
  const Matrix* matrix;
  Product product;
};

class ProductRunner {
 public:
  explicit ProductRunner(Cpu& cpu) : cpu_(cpu) {}

  // `next` is the matrix that will be used after these, if any. Each task starts by calling
  // `before_panel(panel)` for each of its panels. The job is logged under `name`.
  template <class BeforePanel>
  void run(std::span<const MatrixProduct> products, const Matrix* next,
           const BeforePanel& before_panel, const char* name) {
    const int task_count = cut_tasks(products, next);
    cpu_.pool.run(
        task_count,
        [&](int task, int thread) {
          const TileBand& band = find_band(task);
          for (int i = 0; i < (band.stream_panels ? kStreamCount : 1); ++i) {
            before_panel(band.panel(task) + i * band.stream_panels);
          }
          run_task(band, task, thread);
        },
        name);
  }

  // For callers that cut their own tasks: before the job, and then within it.
  void reserve(int input_width);
  void multiply(const MatrixProduct& product, int panel, int first_tile, int end_tile,
                const Matrix& upcoming, int upcoming_panel, int thread) const;
  // Has `thread` fetch, while it waits, what it will read first when `matrix` alone multiplies this
  // many rows.
  void expect(const Matrix& matrix, int row_count, int thread) const;

 private:
  // Some tiles of a product, with a task for each of some panels.
  struct TileBand {
    const MatrixProduct* product;
    int first_task;
    int first_panel;
    int first_tile;
    int end_tile;
    // If not 0, a task takes a panel from each of the streams of this length.
    int stream_panels = 0;

    int panel(int task) const { return first_panel + task - first_task; }
  };

  void fetch_while_idle(const Matrix& matrix, int panel, int stream_panels, int thread) const;
  int cut_tasks(std::span<const MatrixProduct> products, const Matrix* next);
  void cut_streams(const MatrixProduct& product, int first_panel, int end_panel, int stream_panels);
  const TileBand& find_band(int task) const;
  void run_task(const TileBand& band, int task, int thread) const;

  Cpu& cpu_;
  Scratch<Word> thread_panels_;
  size_t panel_words_ = 0;
  // Of the job under way:
  std::vector<TileBand> bands_;
  int task_count_ = 0;
  const Matrix* next_ = nullptr;
  int next_band_count_ = 0;
  int next_stream_panels_ = 0;
};

}  // namespace ropeway
