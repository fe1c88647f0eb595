#include "runner.h"

#include <algorithm>
#include <cmath>

#include "kernels/scalar_math.h"

namespace ropeway {
namespace {

// These bound the working memory. By now weights are read too seldom for more rows to be faster.
constexpr int kMaxPassRows = 576;
constexpr int kMaxLogitRows = 72;

bool all_within(std::span<const int32_t> values, int low, int end) {
  return std::all_of(values.begin(), values.end(),
                     [&](int32_t value) { return value >= low && value < end; });
}

}  // namespace

Runner::Runner(Cpu& cpu, const Program& program, Format kv_format, std::span<uint8_t> kv_memory,
               std::span<uint8_t> state_memory)
    : cpu_(cpu),
      program_(program),
      linear_(cpu),
      attention_(cpu, program, kv_format, kv_memory),
      recurrent_(cpu, program, state_memory),
      experts_(cpu),
      buffers_(program.buffer_widths.size()),
      buffer_rows_(buffers_.size()) {
  require(&cpu.kernels == &program.kernels, "the program is for another instruction set");
  for (int index = 0; index < std::ssize(program.steps); ++index) {
    const Step& step = program.steps[index];
    const auto* attention = std::get_if<Attention>(&step);
    if ((attention && !attention->source) || is_recurrent(step)) last_keeping_index_ = index;
  }
  for (int thread = 0; program.gives_logits() && thread < cpu.pool.thread_count(); ++thread) {
    samplers_.emplace_back(cpu.kernels, program.vocab_size);
  }
}

void Runner::check(const Segment& segment) const {
  const Sampling& sampling = segment.sampling;
  const int vocab_size = program_.vocab_size;
  const int64_t end = int64_t{segment.start_position} + std::ssize(segment.token_ids);
  require(segment.start_position >= 0 && end <= program_.max_positions, "position out of range");
  attention_.check(segment);
  check_inserts(segment);
  require(!program_.takes_whole_texts || segment.start_position == 0, "a text must run whole");
  require(segment.type_ids.empty() || (segment.type_ids.size() == segment.token_ids.size() &&
                                       all_within(segment.type_ids, 0, program_.type_count)),
          "type ids do not fit");
  require(segment.adapter >= kNoAdapter && segment.adapter < program_.adapter_count,
          "no such adapter");
  require(segment.targets.size() <= segment.token_ids.size(), "more targets than tokens");
  require(segment.guess_count == 0 ||
              (segment.guess_count > 0 && segment.guess_count < std::ssize(segment.token_ids)),
          "guesses must follow a known token");
  require(segment.masks.empty() || segment.masks.size() == segment.targets.size(),
          "masks do not match the targets");
  require(all_within(segment.token_ids, 0, vocab_size) &&
              all_within(segment.targets, kSample, vocab_size) &&
              all_within(segment.history, 0, vocab_size) &&
              all_within(sampling.suppressed_ids, 0, vocab_size),
          "token id out of range");
  for (const auto& [token_id, bias] : sampling.logit_bias) {
    require(token_id >= 0 && token_id < vocab_size, "biased token id out of range");
  }
  const bool samples = std::count(segment.targets.begin(), segment.targets.end(), kSample) > 0;
  require(!samples || !sampling.needs_history() || std::ssize(segment.history) >= end,
          "penalties need the history");
  require(sampling.top_logprob_count.value_or(0) >= 0, "negative count of top logprobs");
}

void Runner::check_inserts(const Segment& segment) const {
  require(segment.rotary_lag >= 0 && segment.rotary_lag <= segment.start_position,
          "the rotary lag is out of range");
  int64_t end = 0;
  for (const Insert& insert : segment.inserts) {
    require(insert.start_position >= end && insert.token_count > 0 && insert.grid_width >= 0 &&
                insert.grid_width <= insert.token_count,
            "inserts are out of order, or misshapen");
    end = int64_t{insert.start_position} + insert.token_count;
    const auto* embed = std::get_if<Embed>(&program_.steps.front());
    const int64_t width = embed ? program_.buffer_widths[embed->output] : 0;
    require(end <= program_.max_positions &&
                std::ssize(insert.embeddings) == insert.token_count * width,
            "an insert does not fit the program");
    require(
        !insert.is_bidirectional || end <= segment.start_position + std::ssize(segment.token_ids),
        "a segment may not end within a bidirectional insert");
  }
}

std::vector<Outcome> Runner::run(std::span<const Segment> segments, const Observer& observer) {
  require(program_.gives_logits(), "the program gives vectors, not logits");
  std::vector<Outcome> outcomes;
  for (const Segment& segment : segments) {
    check(segment);
    const int top_count = segment.sampling.top_logprob_count.value_or(0);
    for (size_t i = 0; i < segment.targets.size(); ++i) {
      outcomes.emplace_back().top_logprobs.reserve(std::min(top_count, program_.vocab_size));
    }
  }
  Outcome* next_outcome = outcomes.data();
  run_passes(segments, observer, [&] {
    keep_target_rows();
    decide_targets(next_outcome);
    next_outcome += tokens_.size();
  });
  return outcomes;
}

std::vector<float> Runner::run_pooled(std::span<const Segment> segments, const Observer& observer) {
  require(program_.pooling.has_value(), "the program gives logits, not vectors");
  for (const Segment& segment : segments) check(segment);
  // An observer is shown every row.
  keeps_first_target_only_ = program_.pooling == Pooling::kFirst && !observer;
  const int output = program_.output_buffer(), width = program_.buffer_widths[output];
  std::vector<float> vectors;
  run_passes(segments, observer, [&] {
    const Rows rows = buffer(output);
    for (int row = 0; row < rows.count; ++row) {
      vectors.insert(vectors.end(), rows[row], rows[row] + width);
    }
  });
  return vectors;
}

void Runner::run_piece(const Segment& segment, const Piece& piece) {
  const size_t row_count = segment.token_ids.size();
  const int step_count = program_.steps.size() - program_.gives_logits();
  require(!program_.pooling && std::ranges::none_of(program_.steps, is_recurrent),
          "the program does not run in pieces");
  require(
      piece.first_row >= 0 && piece.first_row < piece.end_row && size_t(piece.end_row) <= row_count,
      "rows out of range");
  require(piece.first_step >= 0 && piece.end_step <= step_count, "no such step");
  require(piece.lasting_buffers.size() == buffers_.size(), "buffers do not match the program");
  check(segment);
  tokens_.clear();
  for (int row = piece.first_row; row < piece.end_row; ++row) tokens_.push_back({&segment, row});
  for (size_t index = 0; index < buffers_.size(); ++index) {
    const std::span<float> lasting = piece.lasting_buffers[index];
    const size_t stride = row_stride(program_.buffer_widths[index]);
    require(lasting.empty() || lasting.size() >= row_count * stride, "a buffer is too small");
    buffer_rows_[index] = lasting.empty() ? buffers_[index].reserve(tokens_.size() * stride)
                                          : lasting.data() + piece.first_row * stride;
  }
  const auto attention_at = [&](int index) {
    return index < step_count ? std::get_if<Attention>(&program_.steps[index]) : nullptr;
  };
  for (int index = piece.first_step; index < piece.end_step; ++index) {
    if (const Attention* step = attention_at(index)) {
      require(index == piece.first_step, "attention must start a piece");
      attention_.attend(index, tokens_, buffer(step->input), buffer(step->output));
      continue;
    }
    std::visit([&](const auto& step) { run_step(index, step); }, program_.steps[index]);
    if (const Attention* next = attention_at(index + 1)) {
      const Rows angles = next->angles ? buffer(*next->angles) : Rows{};
      attention_.store(index + 1, tokens_, buffer(next->input), angles);
    }
  }
}

void Runner::run_passes(std::span<const Segment> segments, const Observer& observer,
                        const std::function<void()>& finish_pass) {
  std::vector<TokenRow> tokens;
  for (const Segment& segment : segments) {
    for (int index = 0; index < std::ssize(segment.token_ids); ++index) {
      tokens.push_back({&segment, index});
    }
  }
  recurrent_.check(segments);
  recurrent_.begin(segments);
  const size_t pass_count = observer ? 1 : (tokens.size() + kMaxPassRows - 1) / kMaxPassRows;
  for (size_t pass = 1, start = 0; pass <= pass_count; ++pass) {
    size_t end = tokens.size() * pass / pass_count;
    while (program_.takes_whole_texts && end < tokens.size() && tokens[end].index > 0) ++end;
    // A token's pass must store every key that it sees.
    if (end > 0) end += tokens[end - 1].visible_key_count() - tokens[end - 1].position() - 1;
    while (end < tokens.size() && tokens[end].is_guess()) ++end;
    tokens_.assign(tokens.begin() + std::exchange(start, end), tokens.begin() + end);
    run_pass(observer);
    finish_pass();
  }
  recurrent_.finish(segments);
}

Rows Runner::buffer(int index) const {
  return {buffer_rows_[index], row_stride(program_.buffer_widths[index]),
          static_cast<int>(tokens_.size())};
}

// Runs every step but the one that gives the logits.
void Runner::run_pass(const Observer& observer) {
  for (size_t index = 0; index < buffers_.size(); ++index) {
    buffer_rows_[index] =
        buffers_[index].reserve(tokens_.size() * row_stride(program_.buffer_widths[index]));
  }
  const int last_index = program_.steps.size() - 1;
  for (int index = 0; index <= last_index && !tokens_.empty(); ++index) {
    if (observer) observe(index, observer);
    if (index == last_index && !program_.pooling) break;
    std::visit([&](const auto& step) { run_step(index, step); }, program_.steps[index]);
    if (index == last_keeping_index_) keep_target_rows();
  }
}

void Runner::run_step(int index, const Embed& step) {
  const Matrix& table = *step.table;
  const size_t width = table.view().input_width;
  float* thread_rows = thread_rows_.reserve(width * cpu_.pool.thread_count());
  const Rows output = buffer(step.output);
  for_each_row(cpu_.pool, output.count, [&](int row, int thread) {
    const TokenRow& token = tokens_[row];
    if (const Insert* insert = index == 0 ? token.insert() : nullptr) {
      const size_t count = program_.buffer_widths[step.output];
      const size_t first = (token.position() - insert->start_position) * count;
      std::copy_n(&insert->embeddings[first], count, output[row]);
      return;
    }
    float* values = step.accumulate ? thread_rows + thread * width : output[row];
    const int key = step.by_position ? token.position()
                    : step.by_type   ? token.type_id()
                                     : token.segment->token_ids[token.index];
    table.kernels().read_row(table.view(), key, values);
    for (size_t i = 0; step.scale != 1 && i < width; ++i) values[i] *= step.scale;
    for (size_t i = 0; step.accumulate && i < width; ++i) output[row][i] += values[i];
  });
}

void Runner::run_step(int, const Angles& step) {
  const Rows output = buffer(step.output);
  const size_t count = step.frequencies.size();
  for_each_row(cpu_.pool, output.count, [&](int row, int) {
    const bool is_long = step.long_frequencies && tokens_[row].segment->is_long;
    const std::vector<float>& frequencies = is_long ? *step.long_frequencies : step.frequencies;
    const Segment& segment = *tokens_[row].segment;
    const auto positions =
        rotary_positions(segment.inserts, segment.rotary_lag, tokens_[row].position());
    for (size_t i = 0; i < count; ++i) {
      const int position = positions[step.axes.empty() ? 0 : step.axes[i]];
      // The product is rounded to float32, as it was when the model was trained.
      const double angle = static_cast<float>(position) * frequencies[i];
      const auto [cosine, sine] = cosine_and_sine(angle);
      output[row][i] = static_cast<float>(cosine) * step.scale;
      output[row][count + i] = static_cast<float>(sine) * step.scale;
    }
  });
}

// The matrix of the next Linear step, if there is one.
const Matrix* Runner::matrix_after(int index) const {
  while (++index < std::ssize(program_.steps)) {
    if (const auto* next = std::get_if<Linear>(&program_.steps[index])) return next->matrix.get();
  }
  return nullptr;
}

void Runner::run_step(int index, const Linear& step) {
  linear_.run(step, buffer(step.input), buffer(step.output), matrix_after(index), tokens_);
}

void Runner::run_step(int index, const Attention& step) {
  attention_.store(index, tokens_, buffer(step.input), step.angles ? buffer(*step.angles) : Rows{});
  if (index == last_keeping_index_) keep_target_rows();  // Its keys are all that it keeps.
  attention_.attend(index, tokens_, buffer(step.input), buffer(step.output));
}

void Runner::run_step(int, const Normalize& step) {
  const Rows input = buffer(step.input), output = buffer(step.output);
  if (const Norm& norm = step.norm; norm.subtract_mean) {
    const NormView view = {norm.gains.data(), norm.biases.data(), norm.epsilon, true};
    const int width = program_.buffer_widths[step.input];
    return for_each_row(cpu_.pool, input.count, [&](int row, int) {
      const float* upcoming = input[std::min(row + 1, input.count - 1)];
      cpu_.kernels.normalize_row({input[row], upcoming, width, view}, output[row]);
    });
  }
  const int head_dim = step.norm.gains.size();
  const int head_count = program_.buffer_widths[step.input] / head_dim;
  for_each_row(cpu_.pool, input.count, [&](int row, int) {
    cpu_.kernels.normalize_heads(input[row], head_count, head_dim, step.norm.gains.data(),
                                 step.norm.epsilon, step.accumulate, output[row]);
  });
}

void Runner::run_step(int, const Multiply& step) {
  const Rows input = buffer(step.input), output = buffer(step.output);
  const int width = program_.buffer_widths[step.output];
  const bool broadcasts = program_.buffer_widths[step.input] == 1;
  for_each_row(cpu_.pool, input.count, [&](int row, int) {
    if (broadcasts) return cpu_.kernels.scale(output[row], *input[row], width);
    cpu_.kernels.multiply(output[row], input[row] + step.first_column, width);
  });
}

void Runner::run_step(int, const Scale& step) {
  const Rows output = buffer(step.output);
  const int width = program_.buffer_widths[step.output];
  for_each_row(cpu_.pool, output.count,
               [&](int row, int) { cpu_.kernels.scale(output[row], step.factor, width); });
}

void Runner::run_step(int index, const Experts& step) {
  experts_.run(step, buffer(step.input), buffer(step.scores), buffer(step.output),
               matrix_after(index));
}

void Runner::run_step(int index, const Convolution& step) {
  recurrent_.convolve(index, tokens_, buffer(step.input), buffer(step.output));
}

void Runner::run_step(int index, const DeltaRule& step) {
  recurrent_.apply_delta_rule(index, tokens_, buffer(step.input), buffer(step.controls),
                              buffer(step.output));
}

void Runner::run_step(int index, const StateSpace& step) {
  recurrent_.scan_state_space(index, tokens_, buffer(step.input), buffer(step.steps),
                              buffer(step.output));
}

void Runner::run_step(int, const Pool& step) {
  keep_target_rows();
  const Rows input = buffer(step.input), output = buffer(step.output);
  const int width = program_.buffer_widths[step.input];
  const std::vector<RowRun> runs = runs_by_segment(tokens_);
  cpu_.pool.run(runs.size(), [&](int index, int) {
    const int first = runs[index].first, count = runs[index].count;
    float* pooled = output[index];
    std::copy_n(input[first], width, pooled);
    if (step.mode == Pooling::kMean) {
      for (int row = 1; row < count; ++row) {
        cpu_.kernels.add_scaled(pooled, input[first + row], 1, width);
      }
      for (int i = 0; i < width; ++i) pooled[i] /= count;
    } else if (step.mode == Pooling::kMax) {
      for (int row = 1; row < count; ++row) {
        for (int i = 0; i < width; ++i) pooled[i] = std::max(pooled[i], input[first + row][i]);
      }
    }
  });
  tokens_.resize(runs.size());  // From here on only their number matters.
}

void Runner::observe(int index, const Observer& observer) {
  const auto show = [&](const Linear& linear, int input) {
    observer(index, linear_.read_inputs(linear, buffer(input)), linear.matrix->view().input_width);
  };
  const Step& step = program_.steps[index];
  if (const auto* linear = std::get_if<Linear>(&step)) show(*linear, linear->input);
  if (const auto* experts = std::get_if<Experts>(&step))
    show(experts->expansions[0], experts->input);
}

void Runner::keep_target_rows() {
  int kept = 0;
  for (int row = 0; row < std::ssize(tokens_); ++row) {
    const int target_index = tokens_[row].target_index();
    if (target_index < 0 || (target_index > 0 && keeps_first_target_only_)) continue;
    for (size_t index = 0; kept != row && index < buffers_.size(); ++index) {
      const Rows rows = buffer(index);
      std::copy_n(rows[row], rows.stride, rows[kept]);
    }
    tokens_[kept++] = tokens_[row];
  }
  tokens_.resize(kept);
}

void Runner::decide_targets(Outcome* outcomes) {
  const Rows hidden = buffer(program_.head().input);
  const size_t stride = row_stride(program_.vocab_size);
  for (int first = 0; first < hidden.count; first += kMaxLogitRows) {
    const int count = std::min(kMaxLogitRows, hidden.count - first);
    const Rows logits = {logits_.reserve(count * stride), stride, count};
    linear_.run(program_.head(), {hidden[first], hidden.stride, count}, logits, nullptr,
                std::span(tokens_).subspan(first, count));
    cpu_.pool.run(count, [&](int row, int thread) {
      if (const auto cap = program_.logit_cap) {
        cpu_.kernels.cap_logits(logits[row], program_.vocab_size, *cap);
      }
      samplers_[thread].decide(tokens_[first + row], logits[row], outcomes[first + row]);
    });
  }
}

}  // namespace ropeway
