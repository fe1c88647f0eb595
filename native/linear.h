// Runs a Linear step: encodes its rows, then shares its panels among the threads.
#pragma once

#include "program.h"
#include "scratch.h"

namespace ropeway {

class LinearRunner {
 public:
  explicit LinearRunner(Cpu& cpu) : cpu_(cpu) {}

  // `next` is the matrix that will be used after this one, if any.
  void run(const Linear& step, Rows input, Rows output, const Matrix* next);

  // The row as the matrix sees it: normalized, and zero-padded to the matrix's width.
  void read_input(const Linear& step, const float* row, float* values) const;

 private:
  EncodedRows encode(const Linear& step, Rows input);

  Cpu& cpu_;
  Scratch<float> thread_rows_;
  Scratch<Word> words_;
  Scratch<float> scales_;
};

// Calls `body(row, thread)` for each row, in tasks large enough to be worth sharing.
template <class Body>
void for_each_row(ThreadPool& pool, int row_count, const Body& body) {
  constexpr int kRowsPerTask = 4;
  pool.run(divide_up(row_count, kRowsPerTask), [&](int task, int thread) {
    const int end = std::min(row_count, (task + 1) * kRowsPerTask);
    for (int row = task * kRowsPerTask; row < end; ++row) body(row, thread);
  });
}

}  // namespace ropeway
