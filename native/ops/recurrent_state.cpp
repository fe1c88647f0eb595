#include "ops/recurrent_state.h"

#include <algorithm>

namespace ropeway {
namespace {

constexpr size_t kHeaderFloats = kChunkWords;
constexpr int32_t kUnusable = -1;

}  // namespace

std::vector<RecurrentState::Layout> RecurrentState::lay_out(const Program& program) {
  const std::vector<int>& widths = program.buffer_widths;
  std::vector<Layout> layouts;
  for (const Step& step : program.steps) {
    Layout layout{.offset_floats = layouts.empty() ? kHeaderFloats : layouts.back().end_floats()};
    if (const auto* convolution = std::get_if<Convolution>(&step)) {
      const size_t past_count = convolution->tap_count - 1;
      layout.input_width = widths[convolution->input];
      layout.part_count = divide_up(layout.input_width, Convolution::kPartChannels);
      layout.part_floats = past_count * Convolution::kPartChannels;
      layout.state_floats = past_count * convolution->biases.size();
    } else if (const auto* rule = std::get_if<DeltaRule>(&step)) {
      layout.input_width = widths[rule->input];
      layout.controls_width = widths[rule->controls];
      layout.part_count = rule->decay_rates.size();
      layout.part_floats = size_t(rule->key_dim) * round_up(rule->value_dim, kWidthStep);
      layout.state_floats = layout.part_count * layout.part_floats;
    } else if (const auto* space = std::get_if<StateSpace>(&step)) {
      layout.input_width = widths[space->input];
      layout.controls_width = widths[space->steps];
      layout.part_count = divide_up(widths[space->output], kWidthStep);
      layout.part_floats = size_t(space->state_dim) * kWidthStep;
      layout.state_floats = layout.part_count * layout.part_floats;
    }
    layouts.push_back(layout);
  }
  return layouts;
}

size_t RecurrentState::slot_bytes(const Program& program) {
  if (std::ranges::none_of(program.steps, is_recurrent)) return 0;
  return lay_out(program).back().end_floats() * sizeof(float);
}

RecurrentState::RecurrentState(Cpu& cpu, const Program& program, std::span<uint8_t> memory)
    : cpu_(cpu),
      program_(program),
      layouts_(lay_out(program)),
      slot_floats_(slot_bytes(program) / sizeof(float)),
      slots_(reinterpret_cast<float*>(memory.data())),
      slot_count_(slot_floats_ ? memory.size() / sizeof(float) / slot_floats_ : 0) {
  require(!slot_count_ || reinterpret_cast<uintptr_t>(slots_) % 64 == 0,
          "the state memory is not aligned");
}

float* RecurrentState::slot(const Segment& segment) const {
  return slots_ + segment.state_slot * slot_floats_;
}

RecurrentState::Header& RecurrentState::header(const Segment& segment) const {
  return *reinterpret_cast<Header*>(slot(segment));
}

void RecurrentState::check(std::span<const Segment> segments) const {
  if (slot_floats_ == 0) return;
  std::vector<int> taken;
  for (const Segment& segment : segments) {
    require(segment.state_slot >= 0 && size_t(segment.state_slot) < slot_count_,
            "state slot out of range");
    require(segment.guess_count <= kMaxGuesses, "too many guesses for a state slot");
    const Header& held = header(segment);
    const int64_t right_count = int64_t{segment.start_position} - held.token_count;
    require(segment.start_position == 0 || (held.token_count >= 0 && right_count >= 0 &&
                                            right_count <= std::min(held.guess_count, kMaxGuesses)),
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
    if (segment.start_position == 0) std::fill_n(slot(segment), slot_floats_, 0.0f);
    Header& held = header(segment);
    held = {kUnusable, std::clamp(held.guess_count, 0, kMaxGuesses),
            segment.start_position - held.token_count};
  });
}

void RecurrentState::finish(std::span<const Segment> segments) {
  if (slot_count_ == 0) return;
  for (const Segment& segment : segments) {
    const int end = segment.start_position + segment.token_ids.size();
    header(segment) = {end - segment.guess_count, segment.guess_count, 0};
  }
}

RecurrentState::Stretch RecurrentState::Stretch::slice(int first, int count) const {
  return {{input[first], input.stride, count},
          {controls[first], controls.stride, count},
          {output[first], output.stride, count}};
}

// Every row's output goes to the same place, as none is wanted.
RecurrentState::Stretch RecurrentState::kept_guesses(const Segment& segment, const Layout& layout,
                                                     float* output) const {
  float* rows = slot(segment) + layout.offset_floats + layout.state_floats;
  const int count = header(segment).right_guess_count;
  return {{rows, layout.guess_floats(), count},
          {rows + layout.input_width, layout.guess_floats(), count},
          {output, 0, count}};
}

// Earlier guesses are wiped, so that a snapshot holds nothing of another text.
void RecurrentState::keep_guesses(const Segment& segment, const Layout& layout, Stretch guesses) {
  const Stretch kept = kept_guesses(segment, layout, nullptr);
  std::fill_n(kept.input.data, header(segment).guess_count * layout.guess_floats(), 0.0f);
  for (int row = 0; row < guesses.input.count; ++row) {
    std::copy_n(guesses.input[row], layout.input_width, kept.input[row]);
    std::copy_n(guesses.controls[row], layout.controls_width, kept.controls[row]);
  }
}

template <class Advance>
void RecurrentState::run(int step_index, std::span<const TokenRow> tokens, Stretch all,
                         const Advance& advance) {
  const Layout& layout = layouts_[step_index];
  const size_t thread_floats = layout.part_floats + all.output.stride;
  float* scratch = thread_scratch_.reserve(thread_floats * cpu_.pool.thread_count());
  const std::vector<RowRun> runs = runs_by_segment(tokens);
  const auto guesses_of = [&](const RowRun& run) {
    const int end = run.first + run.count;
    const int count = tokens[end - 1].is_guess() ? run.segment->guess_count : 0;
    return all.slice(end - count, count);
  };
  // Parts outermost, so that each thread's share has some of every request, long or short.
  cpu_.pool.run(layout.part_count * runs.size(), [&](int task, int thread) {
    const RowRun run = runs[task % runs.size()];
    const int part = task / runs.size();
    const size_t start = part * layout.part_floats;
    float* state = slot(*run.segment) + layout.offset_floats + start;
    float* copy = scratch + thread * thread_floats;
    if (tokens[run.first].index == 0 && header(*run.segment).right_guess_count) {
      advance(part, kept_guesses(*run.segment, layout, copy + layout.part_floats), state);
    }
    const Stretch guesses = guesses_of(run);
    advance(part, all.slice(run.first, run.count - guesses.input.count), state);
    if (guesses.input.count == 0) return;
    std::copy_n(state, std::min(layout.part_floats, layout.state_floats - start), copy);
    advance(part, guesses, copy);
  });
  for (const RowRun& run : runs) keep_guesses(*run.segment, layout, guesses_of(run));
}

void RecurrentState::convolve(int step_index, std::span<const TokenRow> tokens, Rows input,
                              Rows output) {
  const auto& step = std::get<Convolution>(program_.steps[step_index]);
  const int width = program_.buffer_widths[step.input];
  run(step_index, tokens, {input, input, output}, [&](int part, Stretch rows, float* state) {
    const int channel = part * Convolution::kPartChannels;
    const int channel_count = std::min(Convolution::kPartChannels, width - channel);
    cpu_.kernels.convolve({
        .input = rows.input.data + channel,
        .input_stride = rows.input.stride,
        .output = rows.output.data + channel,
        .output_stride = rows.output.stride,
        .token_count = rows.input.count,
        .channel_count = channel_count,
        .channel_stride = size_t(round_up(channel_count, kWidthStep)),
        .tap_count = step.tap_count,
        .taps = step.taps.data() + size_t(channel) * step.tap_count,
        .biases = step.biases.data() + channel,
        .past_inputs = state,
        .activation = step.activation,
    });
  });
}

void RecurrentState::apply_delta_rule(int step_index, std::span<const TokenRow> tokens, Rows heads,
                                      Rows controls, Rows output) {
  const auto& step = std::get<DeltaRule>(program_.steps[step_index]);
  const int head_count = step.decay_rates.size(), key_width = step.key_head_count * step.key_dim;
  run(step_index, tokens, {heads, controls, output}, [&](int head, Stretch rows, float* state) {
    const float* queries =
        rows.input.data + head / (head_count / step.key_head_count) * step.key_dim;
    cpu_.kernels.apply_delta_rule({
        .queries = queries,
        .keys = queries + key_width,
        .values = rows.input.data + 2 * key_width + head * step.value_dim,
        .heads_stride = rows.input.stride,
        .strengths = rows.controls.data + head,
        .steps = rows.controls.data + head_count + head,
        .controls_stride = rows.controls.stride,
        .output = rows.output.data + head * step.value_dim,
        .output_stride = rows.output.stride,
        .token_count = rows.input.count,
        .key_dim = step.key_dim,
        .value_dim = step.value_dim,
        .decay_rate = step.decay_rates[head],
        .step_bias = step.step_biases[head],
        .state = state,
    });
  });
}

void RecurrentState::scan_state_space(int step_index, std::span<const TokenRow> tokens, Rows input,
                                      Rows steps, Rows output) {
  const auto& step = std::get<StateSpace>(program_.steps[step_index]);
  const int width = program_.buffer_widths[step.output];
  run(step_index, tokens, {input, steps, output}, [&](int part, Stretch rows, float* state) {
    const int channel = part * kWidthStep;
    cpu_.kernels.scan_state_space({
        .inputs = rows.input.data + channel,
        .keys = rows.input.data + width,
        .input_stride = rows.input.stride,
        .steps = rows.controls.data,
        .steps_stride = rows.controls.stride,
        .output = rows.output.data + channel,
        .output_stride = rows.output.stride,
        .token_count = rows.input.count,
        .first_channel = channel,
        .channel_count = std::min(kWidthStep, width - channel),
        .head_dim = width / static_cast<int>(step.decay_rates.size()),
        .state_dim = step.state_dim,
        .decay_rates = step.decay_rates.data(),
        .step_biases = step.step_biases.data(),
        .skip_gains = step.skip_gains.data(),
        .state = state,
    });
  });
}

}  // namespace ropeway
