// Runs a Linear step: encodes its rows, then shares its panels among the threads.
#pragma once

#include <algorithm>

#include "ops/adapters.h"
#include "ops/products.h"
#include "ops/program.h"
#include "runtime/scratch.h"

namespace ropeway {

InputRow input_row(const Linear& step, Rows input, int row);

class LinearRunner {
 public:
  explicit LinearRunner(Cpu& cpu) : cpu_(cpu), adapters_(cpu), products_(cpu) {}

  // `next` is the matrix that will be used after this one, if any. `tokens` name the rows'
  // adapters.
  void run(const Linear& step, Rows input, Rows output, const Matrix* next,
           std::span<const TokenRow> tokens = {});

  // The rows as the matrix sees them: normalized, and zero-padded to its width.
  std::vector<float> read_inputs(const Linear& step, Rows input) const;

 private:
  EncodedRows encode(const Linear& step, Rows input);
  void encode_in_parts(const Linear& step, Rows input, const EncodedRows& encoded, int part_count);

  Cpu& cpu_;
  AdapterRunner adapters_;
  Scratch<float> thread_rows_;
  Scratch<float> part_steps_;
  EncodedInputs inputs_;
  ProductRunner products_;
};

// Calls `body(row, thread)` for each row, in tasks large enough to be worth sharing.
template <class Body>
void for_each_row(ThreadPool& pool, int row_count, const Body& body,
                  const char* name = __builtin_FUNCTION()) {
  constexpr int kMaxRowsPerTask = 4, kMaxUnsharedRows = 2;
  const int step = row_count <= kMaxUnsharedRows
                       ? kMaxUnsharedRows
                       : std::min(kMaxRowsPerTask, divide_up(row_count, pool.thread_count()));
  pool.run(
      divide_up(row_count, step),
      [&](int task, int thread) {
        const int end = std::min(row_count, (task + 1) * step);
        for (int row = task * step; row < end; ++row) body(row, thread);
      },
      name);
}

}  // namespace ropeway
