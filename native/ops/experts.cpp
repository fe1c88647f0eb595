#include "ops/experts.h"

#include <algorithm>
#include <cmath>

namespace ropeway {
namespace {

// Keeps shares finite where all the chosen weights are 0.
constexpr float kWeightSumEpsilon = 1e-6f;

// A task of the contraction reads every choice's input, so with many it takes a few panels at once.
constexpr int kMaxPanelsPerTask = 4, kMinTasksPerThread = 8, kChoicesPerPanel = 16;

EncodedRows only_row(const EncodedRows& rows, int row) {
  return {rows.words + size_t(row) * rows.row_words,
          rows.scales + row,
          rows.winograd_terms + row,
          1,
          1,
          rows.row_words};
}

void copy_row(const EncodedRows& from, const EncodedRows& to, int row) {
  const int place = row % to.rows_per_tile;
  Word* chunk = to.words + size_t(row - place) * to.row_words + place * kChunkWords;
  for (int word = 0; word < to.row_words; word += kChunkWords) {
    __builtin_memcpy(chunk + word * to.rows_per_tile, from.words + word,
                     kChunkWords * sizeof(Word));
  }
  to.scales[row] = *from.scales;
  to.winograd_terms[row] = *from.winograd_terms;
}

}  // namespace

// `scratch` holds two padded rows of scores.
void ExpertRunner::choose(const Experts& step, int row, const float* scores, float* scratch) {
  const int expert_count = step.expansions.size();
  const int padded_count = round_up(expert_count, kWidthStep);
  float *weights = scratch, *ranks = scratch + padded_count;
  std::fill(std::copy_n(scores, expert_count, weights), ranks, -INFINITY);
  float total = 1;
  if (step.softmax) {
    const float peak = cpu_.kernels.find_peak(weights, padded_count).logit;
    total = cpu_.kernels.exponentiate(weights, padded_count, peak, 1, weights);
  }
  std::fill(std::copy_n(weights, expert_count, ranks), ranks + padded_count, -INFINITY);
  for (size_t expert = 0; expert < step.selection_biases.size(); ++expert) {
    ranks[expert] = weights[expert] / total + step.selection_biases[expert];
  }
  const std::span chosen(row_choices_.data() + size_t(row) * step.active_count, step.active_count);
  float chosen_total = 0;
  for (Choice& choice : chosen) {
    const LogitPeak best = cpu_.kernels.find_peak(ranks, padded_count);
    choice = {best.token_id, row, std::isnan(best.logit) ? NAN : weights[best.token_id]};
    chosen_total += choice.share;
    ranks[choice.expert] = -INFINITY;
  }
  if (step.renormalize) total = chosen_total + (step.softmax ? 0 : kWeightSumEpsilon);
  for (Choice& choice : chosen) {
    choice.share /= total;
    if (!step.scales.empty()) choice.share *= step.scales[choice.expert];
  }
}

// Chooses each row's experts, and encodes the row once for all of them.
void ExpertRunner::route(const Experts& step, Rows input, Rows scores) {
  const Linear& first = step.expansions[0];
  const Matrix& matrix = *first.matrix;
  row_choices_.resize(size_t(input.count) * step.active_count);
  shared_inputs_.reserve(EncodedInputs::word_count(matrix, input.count, 1), input.count);
  shared_rows_ = shared_inputs_.take(matrix, input.count, 1);
  const size_t width =
      std::max(matrix.view().input_width, 2 * round_up(step.expansions.size(), kWidthStep));
  float* thread_rows = thread_rows_.reserve(width * cpu_.pool.thread_count());
  for_each_row(cpu_.pool, input.count, [&](int row, int thread) {
    float* scratch = thread_rows + thread * width;
    choose(step, row, scores[row], scratch);
    matrix.kernels().encode_row(matrix.view(), input_row(first, input, row), shared_rows_, row,
                                scratch);
  });
}

void ExpertRunner::group_choices(int expert_count) {
  places_.assign(expert_count, 0);
  for (const Choice& choice : row_choices_) ++places_[choice.expert];
  groups_.clear();
  for (int expert = 0, first = 0; expert < expert_count; ++expert) {
    const int count = std::exchange(places_[expert], groups_.size());
    if (count > 0) groups_.push_back({expert, first, 0});
    first += count;
  }
  choices_.resize(row_choices_.size());
  for (Choice choice : row_choices_) {
    Group& group = groups_[choice.group = places_[choice.expert]];
    choices_[group.first_choice + group.count++] = choice;
  }
}

// Starts a stage: a product for each group, with room for its input.
void ExpertRunner::reserve_inputs(const std::vector<Linear>& matrices) {
  size_t word_count = 0;
  for (const Group& group : groups_) {
    word_count += EncodedInputs::word_count(*matrices[group.expert].matrix, group.count,
                                            rows_per_tile(cpu_.kernels, group.count));
  }
  group_inputs_.reserve(word_count, choices_.size());
  stage_.clear();
  for (const Group& group : groups_) {
    const Linear& linear = matrices[group.expert];
    const Matrix& matrix = *linear.matrix;
    const EncodedRows rows =
        group_inputs_.take(matrix, group.count, rows_per_tile(cpu_.kernels, group.count));
    stage_.push_back({&matrix, {matrix.view(), rows, nullptr, 0, linear.activation, false}});
  }
}

// Returns a row for each choice.
Rows ExpertRunner::expand(const Experts& step) {
  const size_t stride = row_stride(step.expansions[0].matrix->shape().output_width);
  const Rows expanded = {expanded_.reserve(choices_.size() * stride), stride,
                         static_cast<int>(choices_.size())};
  reserve_inputs(step.expansions);
  for (size_t index = 0; index < groups_.size(); ++index) {
    const Group& group = groups_[index];
    Product& product = stage_[index].product;
    if (group.count == 1) product.input = only_row(shared_rows_, choices_[group.first_choice].row);
    product.output = expanded[group.first_choice];
    product.output_stride = stride;
    product.clamped_gate = step.clamped_gate ? &*step.clamped_gate : nullptr;
  }
  if (groups_.size() < choices_.size()) {
    for_each_row(cpu_.pool, expanded.count, [&](int index, int) {
      const Choice& choice = choices_[index];
      const Group& group = groups_[choice.group];
      if (group.count == 1) return;
      copy_row(only_row(shared_rows_, choice.row), stage_[choice.group].product.input,
               index - group.first_choice);
    });
  }
  products_.run(stage_, step.contractions[groups_[0].expert].matrix.get(), [](int) {}, "expand");
  return expanded;
}

void ExpertRunner::encode_expanded(const Experts& step, Rows expanded) {
  reserve_inputs(step.contractions);
  const size_t width = stage_[0].matrix->view().input_width;
  float* thread_rows = thread_rows_.reserve(width * cpu_.pool.thread_count());
  for_each_row(cpu_.pool, expanded.count, [&](int index, int thread) {
    const Choice& choice = choices_[index];
    const auto& [matrix, product] = stage_[choice.group];
    matrix->kernels().encode_row(
        product.matrix, input_row(step.contractions[choice.expert], expanded, index), product.input,
        index - groups_[choice.group].first_choice, thread_rows + thread * width);
  });
}

// A task takes some columns of the output through every expert in turn. So tasks are equal however
// the rows chose, and each adds up its own results while they are in its cache.
void ExpertRunner::contract(const Experts& step, Rows output, const Matrix* next) {
  ThreadPool& pool = cpu_.pool;
  const Matrix& first = *stage_[0].matrix;
  const int width = first.shape().output_width, panel_count = first.panel_count();
  const int panel_columns = cpu_.kernels.panel_columns;
  const int panels_per_task =
      std::clamp(std::min<int>(panel_count / (kMinTasksPerThread * pool.thread_count()),
                               choices_.size() / kChoicesPerPanel),
                 1, kMaxPanelsPerTask);
  const int task_count = divide_up(panel_count, panels_per_task);
  // A thread's results lie at their own columns, in rows only as far apart as a task is wide.
  const size_t stride = panels_per_task * panel_columns;
  const size_t thread_floats =
      first.view().output_width + stride * std::ranges::max(groups_, {}, &Group::count).count;
  float* results = thread_rows_.reserve(thread_floats * pool.thread_count());
  products_.reserve(first.view().input_width);

  pool.run(task_count, [&](int task, int thread) {
    const int first_panel = task * panels_per_task;
    const int end_panel = std::min(panel_count, first_panel + panels_per_task);
    const int column = std::min(width, first_panel * panel_columns);
    const int column_count = std::min(width, end_panel * panel_columns) - column;
    const Rows result = {results + thread * thread_floats, stride, 0};
    if (next) products_.expect(*next, output.count, thread);
    for (int row = 0; !step.accumulate && row < output.count; ++row) {
      std::fill_n(output[row] + column, column_count, 0.0f);
    }
    for (size_t index = 0; index < groups_.size(); ++index) {
      MatrixProduct product = stage_[index];
      product.product.output = result.data;
      product.product.output_stride = stride;
      const auto choices =
          std::span(choices_).subspan(groups_[index].first_choice, groups_[index].count);
      const bool is_last = index + 1 == groups_.size();
      for (int panel = first_panel; panel < end_panel; ++panel) {
        const bool stays = panel + 1 < end_panel;
        products_.multiply(product, panel, 0, tile_count(product.product.input),
                           *stage_[stays     ? index
                                   : is_last ? 0
                                             : index + 1]
                                .matrix,
                           stays || is_last ? (panel + 1) % panel_count : first_panel, thread);
      }
      for (int row = 0; row < std::ssize(choices); ++row) {
        cpu_.kernels.add_scaled(output[choices[row].row] + column, result[row] + column,
                                choices[row].share, column_count);
      }
    }
  });
}

void ExpertRunner::run(const Experts& step, Rows input, Rows scores, Rows output,
                       const Matrix* next) {
  route(step, input, scores);
  group_choices(step.expansions.size());
  encode_expanded(step, expand(step));
  contract(step, output, next);
}

}  // namespace ropeway
