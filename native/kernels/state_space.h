// Mamba-2's selective state space. As in recurrent.h, one loop serves prefill and decode.
//
// A lane is one channel, and its output is one running sum over the state's dimensions. So no bit
// depends on the width of a vector, or on how many tokens share a pass over the state.
#pragma once

#include "kernels/rows.h"
#include "kernels/scalar_math.h"

namespace ropeway {
namespace {

// The state is [strip][dimension][channel of the strip], on every instruction set.
constexpr int kStateStripChannels = kChunkWords;
// Vectors times tokens in one pass. Four sums hide the latency of a multiply-add.
constexpr int kStatePassSums = 4;
// A faster decay is total, which keeps the state clear of slow subnormal numbers.
constexpr float kMostDecayExponent = 60;

// What one token does to each channel.
struct ChannelUpdates {
  float decays[kWidthStep];
  float inputs[kWidthStep];
  float skipped[kWidthStep];
};

void find_updates(const StateSpaceTask& task, int token, ChannelUpdates& updates) {
  const float* inputs = task.inputs + token * task.input_stride;
  updates = {};
  for (int i = 0; i < task.channel_count;) {
    const int head = (task.first_channel + i) / task.head_dim;
    const float raw_step = task.steps[token * task.steps_stride + head] + task.step_biases[head];
    const float step = raw_step > 20 ? raw_step : log_one_plus(exponential(raw_step));
    const float exponent = task.decay_rates[head] * step;
    const float decay = exponent > kMostDecayExponent ? 0 : exponential(-exponent);
    const float skip_gain = task.skip_gains[head];
    const int end = smaller((head + 1) * task.head_dim - task.first_channel, task.channel_count);
    for (; i < end; ++i) {
      updates.decays[i] = decay;
      updates.inputs[i] = inputs[i] * step;
      updates.skipped[i] = inputs[i] * skip_gain;
    }
  }
}

template <int Vectors, int Tokens>
ROPEWAY_INLINE void pass_over_state(const StateSpaceTask& task, int first_channel, int first_token,
                                    const ChannelUpdates* updates) {
  Floats decays[Vectors][Tokens], inputs[Vectors][Tokens], sums[Vectors][Tokens];
  float* cells[Vectors];
  ROPEWAY_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const int channel = first_channel + v * kLanes, within = channel % kStateStripChannels;
    cells[v] = task.state + size_t(channel - within) * task.state_dim + within;
    ROPEWAY_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      decays[v][t] = load<Floats>(updates[t].decays + channel);
      inputs[v][t] = load<Floats>(updates[t].inputs + channel);
      sums[v][t] = load<Floats>(updates[t].skipped + channel);
    }
  }
  const size_t stride = task.input_stride, next_task_floats = size_t(task.state_dim) * kWidthStep;
  const float* keys = task.keys + first_token * stride;
  const float* queries = keys + task.state_dim;
  for (int i = 0, state_dim = task.state_dim; i < state_dim; ++i) {
    ROPEWAY_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* place = cells[v] + i * kStateStripChannels;
      if (Tokens == 1) __builtin_prefetch(place + next_task_floats, 1, 2);
      Floats cell = load<Floats>(place);
      ROPEWAY_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        cell = multiply_add(inputs[v][t], splat(keys[t * stride + i]), cell * decays[v][t]);
        sums[v][t] = multiply_add(cell, splat(queries[t * stride + i]), sums[v][t]);
      }
      store(place, cell);
    }
  }
  ROPEWAY_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const int channel = first_channel + v * kLanes;
    ROPEWAY_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      store(task.output + (first_token + t) * task.output_stride + channel, sums[v][t]);
    }
  }
}

template <int Tokens>
void advance_state(const StateSpaceTask& task, int first_token) {
  constexpr int kVectors = kStatePassSums / Tokens;
  ChannelUpdates updates[Tokens];
  for (int t = 0; t < Tokens; ++t) find_updates(task, first_token + t, updates[t]);
  for (int channel = 0; channel < kWidthStep; channel += kVectors * kLanes) {
    pass_over_state<kVectors, Tokens>(task, channel, first_token, updates);
  }
}

void scan_state_space(const StateSpaceTask& task) {
  int token = 0;
  for (; token + kStatePassSums <= task.token_count; token += kStatePassSums) {
    advance_state<kStatePassSums>(task, token);
  }
  for (; token < task.token_count; ++token) advance_state<1>(task, token);
}

}  // namespace
}  // namespace ropeway
