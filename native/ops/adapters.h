// The first half of the adapters' terms in a Linear step. Its product adds the second.
#pragma once

#include "ops/batch.h"
#include "ops/program.h"
#include "runtime/scratch.h"

namespace ropeway {

class AdapterRunner {
 public:
  explicit AdapterRunner(Cpu& cpu) : cpu_(cpu) {}

  // Projects each row that has an adapter for this step. Null if none has.
  const LowRankRow* project(const Linear& step, Rows input, std::span<const TokenRow> tokens);

  // Draws into the cache what the rows last projected will need of a panel.
  void prefetch(const Matrix& matrix, int panel) const;

 private:
  // Some ranks, for some rows of one adapter.
  struct Task {
    int first;  // in `order_`
    int row_count;
    int first_rank;
  };

  Cpu& cpu_;
  std::vector<int> order_;  // The rows that have an adapter, sorted by it.
  std::vector<Task> tasks_;
  std::vector<const LowRank*> in_use_;
  std::vector<LowRankRow> rows_;
  Scratch<float> projected_;
  Scratch<float> thread_rows_;
};

}  // namespace ropeway
