#include "weights/error_feedback.h"

#include <algorithm>

namespace ropeway {
namespace {

// Errors are passed on only within a block of inputs, which bounds the work for each weight.
constexpr int kMaxBlockWidth = 1024;

}  // namespace

ErrorFeedback::ErrorFeedback(Cpu& cpu, std::span<const float> samples, int input_width,
                             std::span<const float> weights, float damping) {
  require(input_width > 0 && !weights.empty() && samples.size() == weights.size() * input_width,
          "the samples do not fit their weights");
  require(damping > 0, "the damping must be positive");
  const int width = round_up(input_width, kWidthStep);
  view_.input_width = width;
  view_.block_width = round_up(divide_up(width, divide_up(width, kMaxBlockWidth)), kWidthStep);
  view_.row_stride = view_.block_width + kChunkWords;  // To spread over the cache's sets.
  view_.shares = shares_.reserve(width * view_.row_stride);
  view_.sample_count = weights.size();

  Scratch<float> rotated, thread_rows;
  view_.samples = rotated.reserve(weights.size() * width);
  float* rows = thread_rows.reserve(size_t(width) * cpu.pool.thread_count());
  const FeedbackKernels& kernels = cpu.kernels.feedback;
  cpu.pool.run(view_.sample_count, [&](int sample, int thread) {
    float* row = rows + size_t(thread) * width;
    std::copy_n(&samples[size_t(sample) * input_width], input_width, row);
    std::fill(row + input_width, row + width, 0.0f);
    kernels.store_sample(view_, sample, row, weights[sample]);
  });
  cpu.pool.run(width / cpu.kernels.panel_columns,
               [&](int panel, int) { kernels.sum_moments(view_, panel); });
  view_.samples = nullptr;
  cpu.pool.run(divide_up(width, view_.block_width),
               [&](int block, int) { kernels.factor_moments(view_, block, damping); });
}

}  // namespace ropeway
