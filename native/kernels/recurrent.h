// Layers that carry a fixed state from token to token.
//
// Prefill and decode are the same loop over tokens in order, on float32 state, so where a text is
// cut into chunks changes no bit.
#pragma once

#include "kernels/rows.h"
#include "kernels/scalar_math.h"

namespace ropeway {
namespace {

void convolve(const ConvolutionTask& task) {
  const int past_count = task.tap_count - 1;
  const size_t stride = task.channel_stride;
  for (int token = 0; token < task.token_count; ++token) {
    const float* input = task.input + token * task.input_stride;
    float* output = task.output + token * task.output_stride;
    for (int i = 0; i < task.channel_count; i += kLanes) {
      Floats sum = load<Floats>(task.biases + i);
      Floats value = load_first(input + i, task.channel_count - i);
      for (int tap = past_count; tap > 0; --tap) {
        sum = multiply_add(value, load<Floats>(task.taps + tap * stride + i), sum);
        float* past = task.past_inputs + (tap - 1) * stride + i;
        const Floats older = load<Floats>(past);
        store(past, value);
        value = older;
      }
      sum = multiply_add(value, load<Floats>(task.taps + i), sum);
      store(output + i, activate(task.activation, sum));
    }
  }
}

// A state's columns never meet, so it is kept in strips that stay in the first-level cache while
// tokens go by. Four vectors, with two sums each, hide the latency of a multiply-add.
constexpr int kStripVectors = 4;
constexpr int kStripColumns = kStripVectors * kLanes;
// In memory it is cut every 64 columns on every set, so that a saved state suits any of them.
constexpr int kStateStride = kWidthStep;
constexpr int kTokensPerSweep = 64;
constexpr float kLengthEpsilon = 1e-6f;

// What scales one token's update of one head.
struct DeltaScales {
  float decay;
  float strength;
  float key;
  float query;
};

DeltaScales delta_scales(const DeltaTask& task, int token) {
  const size_t row = token * task.heads_stride;
  const auto inverse_length = [&](const float* head) {
    return 1 / __builtin_sqrtf(sum_squares(head + row, task.key_dim) + kLengthEpsilon);
  };
  const float step = task.steps[token * task.controls_stride] + task.step_bias;
  const float softplus = step > 20 ? step : log_one_plus(exponential(step));
  return {static_cast<float>(exponential(-task.decay_rate * softplus)),
          static_cast<float>(1 / (1 + exponential(-task.strengths[token * task.controls_stride]))),
          inverse_length(task.keys), inverse_length(task.queries) / __builtin_sqrtf(task.key_dim)};
}

// What a strip of the state holds under `key`.
ROPEWAY_INLINE void recall(const float* strip, const float* key, int key_dim, Floats* recalled) {
  ROPEWAY_UNROLL
  for (int v = 0; v < kStripVectors; ++v) recalled[v] = Floats{};
  for (int i = 0; i < key_dim; ++i, strip += kStateStride) {
    ROPEWAY_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      recalled[v] = multiply_add(load<Floats>(strip + v * kLanes), splat(key[i]), recalled[v]);
    }
  }
}

void sweep_strip(const DeltaTask& task, int first_column, int first_token, int token_count,
                 const DeltaScales* scales) {
  const int key_dim = task.key_dim;
  const int offset = first_column % kStateStride;
  float* const strip = task.state + size_t(first_column - offset) * key_dim + offset;
  Floats recalled[kStripVectors];
  recall(strip, task.keys + first_token * task.heads_stride, key_dim, recalled);
  for (int index = 0; index < token_count; ++index) {
    const DeltaScales scale = scales[index];
    const size_t row = (first_token + index) * task.heads_stride;
    const float *key = task.keys + row, *query = task.queries + row;
    const float* next_key = index + 1 < token_count ? key + task.heads_stride : key;
    Floats corrections[kStripVectors], sums[kStripVectors];
    ROPEWAY_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      const int column = first_column + v * kLanes;
      const Floats value = load_first(task.values + row + column, task.value_dim - column);
      corrections[v] =
          (value - recalled[v] * (scale.decay * scale.key)) * (scale.strength * scale.key);
      recalled[v] = sums[v] = Floats{};
    }
    // One pass updates the state, answers the query, and does the next token's `recall`.
    float* cells = strip;
    for (int i = 0; i < key_dim; ++i, cells += kStateStride) {
      ROPEWAY_UNROLL
      for (int v = 0; v < kStripVectors; ++v) {
        if (index == 0) __builtin_prefetch(cells + key_dim * kStateStride + v * kLanes, 1, 2);
        const Floats cell = multiply_add(corrections[v], splat(key[i]),
                                         load<Floats>(cells + v * kLanes) * scale.decay);
        store(cells + v * kLanes, cell);
        sums[v] = multiply_add(cell, splat(query[i]), sums[v]);
        recalled[v] = multiply_add(cell, splat(next_key[i]), recalled[v]);
      }
    }
    float* output = task.output + (first_token + index) * task.output_stride;
    ROPEWAY_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      const int column = first_column + v * kLanes;
      store_first(output + column, sums[v] * scale.query, task.value_dim - column);
    }
  }
}

void apply_delta_rule(const DeltaTask& task) {
  DeltaScales scales[kTokensPerSweep];
  for (int first = 0; first < task.token_count; first += kTokensPerSweep) {
    const int count = smaller(kTokensPerSweep, task.token_count - first);
    for (int index = 0; index < count; ++index) scales[index] = delta_scales(task, first + index);
    for (int column = 0; column < task.value_dim; column += kStripColumns) {
      sweep_strip(task, column, first, count, scales);
    }
  }
}

}  // namespace
}  // namespace ropeway
