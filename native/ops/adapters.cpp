#include "ops/adapters.h"

#include <algorithm>

#include "ops/linear.h"

namespace ropeway {
namespace {

constexpr int kRanksPerTask = 16;

}  // namespace

const LowRankRow* AdapterRunner::project(const Linear& step, Rows input,
                                         std::span<const TokenRow> tokens) {
  if (step.low_ranks.empty()) return nullptr;
  const auto adapter_of = [&](int row) { return tokens[row].segment->adapter; };
  order_.clear();
  int most_ranks = 0;
  for (int row = 0; row < std::ssize(tokens); ++row) {
    const int adapter = adapter_of(row);
    if (adapter < 0 || adapter >= std::ssize(step.low_ranks) || !step.low_ranks[adapter]) continue;
    order_.push_back(row);
    most_ranks = std::max(most_ranks, step.low_ranks[adapter]->view().rank);
  }
  if (order_.empty()) return nullptr;
  std::ranges::sort(order_, {}, [&](int row) { return std::pair(adapter_of(row), row); });

  const size_t stride = round_up(most_ranks, kRanksPerTask);
  float* projected = projected_.reserve(stride * input.count);
  rows_.assign(input.count, {});
  tasks_.clear();
  in_use_.clear();
  for (int first = 0, end = 0; first < std::ssize(order_); first = end) {
    const int adapter = adapter_of(order_[first]);
    const LowRankView& view = in_use_.emplace_back(step.low_ranks[adapter].get())->view();
    for (; end < std::ssize(order_) && adapter_of(order_[end]) == adapter; ++end) {
      rows_[order_[end]] = {&view, projected + order_[end] * stride};
    }
    for (int tile = first; tile < end; tile += kDownRows) {
      for (int rank = 0; rank < view.rank; rank += kRanksPerTask) {
        tasks_.push_back({tile, std::min(kDownRows, end - tile), rank});
      }
    }
  }

  const size_t width = step.matrix->view().input_width;
  float* thread_rows = thread_rows_.reserve(kDownRows * width * cpu_.pool.thread_count());
  cpu_.pool.run(tasks_.size(), [&](int index, int thread) {
    const auto [first, row_count, first_rank] = tasks_[index];
    const LowRankView* view = rows_[order_[first]].low_rank;
    float* inputs = thread_rows + thread * kDownRows * width;
    DownTask task = {
        view, inputs, row_count, first_rank, std::min(view->rank, first_rank + kRanksPerTask), {}};
    for (int i = 0; i < row_count; ++i) {
      const int row = order_[first + i];
      const InputRow source = input_row(step, input, row);
      std::fill(inputs + i * width + source.width, inputs + (i + 1) * width, 0.0f);
      cpu_.kernels.normalize_row(source, inputs + i * width);
      task.outputs[i] = rows_[row].projected;
    }
    cpu_.kernels.project_down(task);
  });
  return rows_.data();
}

void AdapterRunner::prefetch(const Matrix& matrix, int panel) const {
  const MatrixView& view = matrix.view();
  const int count = cpu_.kernels.panel_columns / (view.gated ? 2 : 1);
  for (const LowRank* low_rank : in_use_) {
    low_rank->prefetch(panel * count, count);
    if (view.gated) low_rank->prefetch(view.output_width + panel * count, count);
  }
}

}  // namespace ropeway
