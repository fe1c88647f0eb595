#include "ops/experts.h"

#include <algorithm>
#include <cmath>

namespace ropeway {

void ExpertRunner::choose(const Experts& step, Rows scores) {
  const int expert_count = step.expansions.size();
  const int padded_count = round_up(expert_count, kWidthStep);
  choices_.resize(size_t(scores.count) * step.active_count);
  float* thread_rows = gathered_.reserve(size_t(padded_count) * cpu_.pool.thread_count());
  for_each_row(cpu_.pool, scores.count, [&](int row, int thread) {
    float* weights = thread_rows + thread * padded_count;
    std::copy_n(scores[row], expert_count, weights);
    std::fill(weights + expert_count, weights + padded_count, -INFINITY);
    const float peak = cpu_.kernels.find_peak(weights, padded_count).logit;
    const float total = cpu_.kernels.exponentiate(weights, padded_count, peak, 1, weights);
    const std::span chosen(choices_.data() + size_t(row) * step.active_count, step.active_count);
    float chosen_total = 0;
    for (Choice& choice : chosen) {
      float* best = std::max_element(weights, weights + expert_count);
      choice = {static_cast<int>(best - weights), row, *best};
      chosen_total += std::exchange(*best, -1.0f);
    }
    for (Choice& choice : chosen) choice.share /= step.renormalize ? chosen_total : total;
  });
  std::ranges::stable_sort(choices_, {}, &Choice::expert);
}

void ExpertRunner::run_expert(const Experts& step, std::span<const Choice> choices, Rows input,
                              Rows output, const Matrix* next) {
  const Linear& expansion = step.expansions[choices[0].expert];
  const Linear& contraction = step.contractions[choices[0].expert];
  const int width = expansion.matrix->shape().input_width, count = choices.size();
  const size_t expanded_stride = row_stride(expansion.matrix->shape().output_width);
  const Rows rows = {gathered_.reserve(count * input.stride), input.stride, count};
  const Rows expanded = {expanded_.reserve(count * expanded_stride), expanded_stride, count};
  for_each_row(cpu_.pool, count,
               [&](int row, int) { std::copy_n(input[choices[row].row], width, rows[row]); });
  linear_.run(expansion, rows, expanded, contraction.matrix.get());
  linear_.run(contraction, expanded, rows, next);
  for_each_row(cpu_.pool, count, [&](int row, int) {
    cpu_.kernels.add_scaled(output[choices[row].row], rows[row], choices[row].share, width);
  });
}

void ExpertRunner::run(const Experts& step, Rows input, Rows scores, Rows output) {
  choose(step, scores);
  for (auto first = choices_.begin(), end = first; first != choices_.end(); first = end) {
    while (end != choices_.end() && end->expert == first->expert) ++end;
    run_expert(step, {first, end}, input, output,
               end == choices_.end() ? nullptr : step.expansions[end->expert].matrix.get());
  }
}

}  // namespace ropeway
