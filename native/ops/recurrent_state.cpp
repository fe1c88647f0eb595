#include "ops/recurrent_state.h"

#include <algorithm>

namespace ropeway {
namespace {

constexpr size_t kHeaderFloats = kChunkWords;
constexpr int32_t kUnusable = -1;
// A task's taps and state stay in the first-level cache, and each row is read 2 KiB at a time.
constexpr int kChannelsPerTask = 512;

size_t head_floats(const DeltaRule& step) {
  return size_t(step.key_dim) * round_up(step.value_dim, kWidthStep);
}

std::vector<size_t> lay_out_slot(const Program& program) {
  std::vector<size_t> offsets;
  size_t floats = kHeaderFloats;
  for (const Step& step : program.steps) {
    offsets.push_back(floats);
    if (const auto* convolution = std::get_if<Convolution>(&step)) {
      floats += (convolution->tap_count - 1) * convolution->biases.size();
    } else if (const auto* rule = std::get_if<DeltaRule>(&step)) {
      floats += rule->decay_rates.size() * head_floats(*rule);
    }
  }
  offsets.push_back(std::ranges::any_of(program.steps, is_recurrent) ? floats : 0);
  return offsets;
}

}  // namespace

size_t RecurrentState::slot_bytes(const Program& program) {
  return lay_out_slot(program).back() * sizeof(float);
}

RecurrentState::RecurrentState(Cpu& cpu, const Program& program, std::span<uint8_t> memory)
    : cpu_(cpu),
      program_(program),
      step_offsets_floats_(lay_out_slot(program)),
      slots_(reinterpret_cast<float*>(memory.data())),
      slot_count_(slot_bytes(program) ? memory.size() / slot_bytes(program) : 0) {
  require(!slot_count_ || reinterpret_cast<uintptr_t>(slots_) % 64 == 0,
          "the state memory is not aligned");
}

float* RecurrentState::slot(const Segment& segment) const {
  return slots_ + segment.state_slot * step_offsets_floats_.back();
}

int32_t& RecurrentState::token_count(const Segment& segment) const {
  return *reinterpret_cast<int32_t*>(slot(segment));
}

void RecurrentState::check(std::span<const Segment> segments) const {
  if (step_offsets_floats_.back() == 0) return;
  std::vector<int> taken;
  for (const Segment& segment : segments) {
    require(segment.state_slot >= 0 && size_t(segment.state_slot) < slot_count_,
            "state slot out of range");
    require(segment.start_position == 0 || segment.start_position == token_count(segment),
            "a segment does not start where its state slot stopped");
    taken.push_back(segment.state_slot);
  }
  std::ranges::sort(taken);
  require(std::ranges::adjacent_find(taken) == taken.end(), "two segments share a state slot");
}

void RecurrentState::begin(std::span<const Segment> segments) {
  if (slot_count_ == 0) return;
  cpu_.pool.run(segments.size(), [&](int index, int) {
    const Segment& segment = segments[index];
    if (segment.start_position == 0) std::fill_n(slot(segment), step_offsets_floats_.back(), 0.0f);
    token_count(segment) = kUnusable;
  });
}

void RecurrentState::finish(std::span<const Segment> segments) {
  if (slot_count_ == 0) return;
  for (const Segment& segment : segments) {
    token_count(segment) = segment.start_position + segment.token_ids.size();
  }
}

void RecurrentState::convolve(int step_index, std::span<const TokenRow> tokens, Rows input,
                              Rows output) {
  const auto& step = std::get<Convolution>(program_.steps[step_index]);
  const int width = program_.buffer_widths[step.input];
  const std::vector<RowRun> runs = runs_by_segment(tokens);
  // Channels outermost, so that each thread's share has some of every request, long or short.
  cpu_.pool.run(divide_up(width, kChannelsPerTask) * runs.size(), [&](int task, int) {
    const RowRun run = runs[task % runs.size()];
    const int channel = task / runs.size() * kChannelsPerTask;
    cpu_.kernels.convolve({
        .input = input[run.first] + channel,
        .input_stride = input.stride,
        .output = output[run.first] + channel,
        .output_stride = output.stride,
        .token_count = run.count,
        .channel_count = std::min(kChannelsPerTask, width - channel),
        .channel_stride = step.biases.size(),
        .tap_count = step.tap_count,
        .taps = step.taps.data() + channel,
        .biases = step.biases.data() + channel,
        .past_inputs = slot(*run.segment) + step_offsets_floats_[step_index] + channel,
        .activation = step.activation,
    });
  });
}

void RecurrentState::apply_delta_rule(int step_index, std::span<const TokenRow> tokens, Rows heads,
                                      Rows controls, Rows output) {
  const auto& step = std::get<DeltaRule>(program_.steps[step_index]);
  const int head_count = step.decay_rates.size(), key_width = step.key_head_count * step.key_dim;
  const std::vector<RowRun> runs = runs_by_segment(tokens);
  cpu_.pool.run(head_count * runs.size(), [&](int task, int) {
    const RowRun run = runs[task % runs.size()];
    const int head = task / runs.size();
    const float* queries =
        heads[run.first] + head / (head_count / step.key_head_count) * step.key_dim;
    cpu_.kernels.apply_delta_rule({
        .queries = queries,
        .keys = queries + key_width,
        .values = heads[run.first] + 2 * key_width + head * step.value_dim,
        .heads_stride = heads.stride,
        .strengths = controls[run.first] + head,
        .steps = controls[run.first] + head_count + head,
        .controls_stride = controls.stride,
        .output = output[run.first] + head * step.value_dim,
        .output_stride = output.stride,
        .token_count = run.count,
        .key_dim = step.key_dim,
        .value_dim = step.value_dim,
        .decay_rate = step.decay_rates[head],
        .step_bias = step.step_biases[head],
        .state = slot(*run.segment) + step_offsets_floats_[step_index] + head * head_floats(step),
    });
  });
}

}  // namespace ropeway
