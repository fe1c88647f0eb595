#include "ops/program.h"

#include <algorithm>
#include <climits>

#include "ops/inserts.h"

namespace ropeway {
namespace {

constexpr int kMaxPositions = 1 << 24;  // Exact in a float.
constexpr size_t kMaxCacheGroups = 1024;

struct Checker {
  Program& program;

  int width(int buffer) const {
    require(buffer >= 0 && buffer < std::ssize(program.buffer_widths), "no such buffer");
    return program.buffer_widths[buffer];
  }

  const MatrixShape& shape(const std::shared_ptr<Matrix>& matrix) const {
    require(matrix && &matrix->instruction_set() == &program.kernels,
            "a matrix is packed for another instruction set");
    return matrix->shape();
  }

  void operator()(const Embed& step) const {
    const MatrixShape& table = shape(step.table);
    require(!table.gated && table.input_width == width(step.output), "a table does not fit");
    int& limit = step.by_position ? program.max_positions
                 : step.by_type   ? program.type_count
                                  : program.vocab_size;
    limit = std::min(limit, table.output_width);
  }

  void operator()(const Given& step) const { width(step.output); }

  void operator()(const Angles& step) const {
    require((step.axes.empty() || step.axes.size() == step.frequencies.size()) &&
                std::ranges::all_of(step.axes, [](int a) { return a >= 0 && a < kRotaryAxes; }),
            "rotary axes do not fit");
    require(2 * std::ssize(step.frequencies) == width(step.output), "frequencies do not fit");
    require(!step.long_frequencies || step.long_frequencies->size() == step.frequencies.size(),
            "long frequencies do not fit");
  }

  void operator()(const Linear& step) const {
    const MatrixShape& matrix = shape(step.matrix);
    require(matrix.input_width == width(step.input), "a matrix does not fit its input");
    const bool is_head = program.gives_logits() && &step == &program.head();
    require(is_head ? !step.accumulate : matrix.output_width == width(step.output),
            "a matrix does not fit its output");
    if (!step.norm) return;
    require(std::ssize(step.norm->gains) == matrix.input_width &&
                (step.norm->biases.empty() || step.norm->biases.size() == step.norm->gains.size()),
            "a norm does not fit its input");
  }

  void operator()(const Attention& step) const {
    require(step.head_dim > 0 && step.head_dim <= kMaxHeadDim, "heads may have up to 512 dims");
    require(step.kv_head_count > 0 && step.head_count > 0 && step.head_count <= 1 << 16 &&
                step.head_count % step.kv_head_count == 0,
            "query heads must be a multiple of KV heads");
    const int stored_count = step.source ? 0 : 2 * step.kv_head_count;
    require(width(step.input) == (step.head_count + stored_count) * step.head_dim &&
                width(step.output) == step.head_count * step.head_dim &&
                (!step.angles || width(*step.angles) <= step.head_dim),
            "attention does not fit its buffers");
    require(step.cache_group >= 0 && step.cache_group < std::ssize(program.cache_windows),
            "no such cache group");
    for (const auto& norm : {step.query_norm, step.key_norm, step.value_norm}) {
      require(!norm || head_dim(*norm) == step.head_dim, "a norm does not fit its heads");
    }
    require(step.sinks.empty() || std::ssize(step.sinks) == step.head_count, "sinks do not fit");
    require(!step.query_growth || step.query_growth->period_tokens > 0, "bad period of growth");
    if (step.source) check_source(step);
    require(step.is_causal || (!program.gives_logits() &&
                               program.cache_windows[step.cache_group] == kMaxPositions),
            "bidirectional attention needs pooling, and has no window");
    program.takes_whole_texts |= !step.is_causal;
    if (step.distance_biases.empty()) return;
    require(step.head_count == step.kv_head_count && step.reach >= 0 &&
                step.reach < kMaxPositions &&
                std::ssize(step.distance_biases) == step.head_count * (2 * int64_t{step.reach} + 1),
            "distance biases do not fit");
    program.max_positions = std::min(program.max_positions, step.reach + 1);
  }

  void check_source(const Attention& step) const {
    require(*step.source >= 0 && *step.source < std::ssize(program.steps), "no such step");
    const auto* source = std::get_if<Attention>(&program.steps[*step.source]);
    require(source && source < &step && !source->source,
            "keys can be shared only with an earlier layer that stores them");
    require(!program.pooling, "a program that pools cannot share keys");  // It may overwrite them.
    require(source->kv_head_count == step.kv_head_count && source->head_dim == step.head_dim &&
                source->cache_group == step.cache_group,
            "attention does not fit its source");
  }

  void operator()(const Normalize& step) const {
    if (step.norm.subtract_mean) {
      return require(!step.accumulate && width(step.input) == width(step.output) &&
                         std::ssize(step.norm.gains) == width(step.input) &&
                         std::ssize(step.norm.biases) == width(step.input),
                     "a LayerNorm does not fit its buffers");
    }
    require(width(step.input) == width(step.output) && width(step.input) % head_dim(step.norm) == 0,
            "a norm does not fit its buffers");
  }

  void operator()(const Multiply& step) const {
    const int spare_count = width(step.input) - width(step.output);
    require(width(step.input) == 1 || (step.first_column >= 0 && step.first_column <= spare_count),
            "factors do not fit");
  }

  void operator()(const Scale& step) const { width(step.output); }

  void operator()(const Experts& step) const {
    const int count = width(step.scores), row_width = width(step.input);
    require(std::ssize(step.expansions) == count && std::ssize(step.contractions) == count &&
                step.active_count > 0 && step.active_count <= count,
            "experts do not fit their scores");
    for (const std::vector<float>* values : {&step.selection_biases, &step.scales}) {
      require(values->empty() || std::ssize(*values) == count, "experts do not fit their scores");
    }
    require(step.input != step.output && width(step.output) == row_width,
            "experts do not fit their buffers");
    for (int expert = 0; expert < count; ++expert) {
      const Linear &expansion = step.expansions[expert], &contraction = step.contractions[expert];
      const MatrixShape &up = shape(expansion.matrix), &down = shape(contraction.matrix);
      require(up.input_width == row_width && up.output_width == down.input_width &&
                  down.output_width == row_width,
              "an expert's matrices do not fit");
      const MatrixShape& first = step.expansions[0].matrix->shape();
      require(up.format == first.format && up.output_width == first.output_width,
              "experts differ in size or format");
      require(!down.gated && (up.gated || !step.clamped_gate), "an expert's gate does not fit");
      require(
          !expansion.norm && !contraction.norm && !expansion.accumulate && !contraction.accumulate,
          "an expert has no norm or residual of its own");
    }
  }

  void operator()(const Convolution& step) const {
    const int64_t channels = width(step.input);
    require(width(step.output) == channels && std::ssize(step.biases) == channels &&
                step.tap_count > 0 && std::ssize(step.taps) == step.tap_count * channels,
            "a convolution does not fit its buffers");
  }

  void operator()(const DeltaRule& step) const {
    const int64_t head_count = std::ssize(step.decay_rates);
    require(step.key_head_count > 0 && step.key_dim > 0 && step.value_dim > 0 &&
                head_count % step.key_head_count == 0,
            "value heads must be a multiple of key heads");
    require(std::ssize(step.step_biases) == head_count && width(step.controls) == 2 * head_count &&
                width(step.output) == head_count * step.value_dim &&
                width(step.input) - width(step.output) ==
                    int64_t{2} * step.key_head_count * step.key_dim,
            "a delta rule does not fit its buffers");
  }

  void operator()(const StateSpace& step) const {
    const int head_count = width(step.steps);
    require(std::ssize(step.decay_rates) == head_count &&
                std::ssize(step.step_biases) == head_count &&
                std::ssize(step.skip_gains) == head_count && width(step.output) % head_count == 0,
            "a state space does not fit its heads");
    require(step.state_dim > 0 && step.output != step.steps &&
                width(step.input) - width(step.output) == int64_t{2} * step.state_dim,
            "a state space does not fit its buffers");
  }

  void operator()(const Pool& step) const {
    require(step.input != step.output && width(step.input) == width(step.output),
            "pooling does not fit its buffers");
    program.takes_whole_texts |= step.mode != Pooling::kFirst;
  }

  static int64_t head_dim(const Norm& norm) {
    require(!norm.gains.empty() && norm.biases.empty() && !norm.subtract_mean,
            "a head's norm may have no mean or biases");
    return norm.gains.size();
  }
};

std::optional<Pooling> find_pooling(const std::vector<Step>& steps) {
  std::optional<Pooling> pooling;
  for (const Step& step : steps) {
    require(
        !pooling || std::holds_alternative<Linear>(step) || std::holds_alternative<Normalize>(step),
        "only products and norms may follow pooling");
    if (const auto* pool = std::get_if<Pool>(&step)) pooling = pool->mode;
  }
  return pooling;
}

void pad(Norm& norm, size_t width) {
  norm.gains.resize(width);
  norm.biases.resize(width);
}

void pad_channels(Convolution& step) {
  const size_t width = step.biases.size(), padded_width = round_up(width, kWidthStep);
  std::vector<float> taps(step.tap_count * padded_width);
  for (size_t first = 0; first < width; first += Convolution::kPartChannels) {
    const size_t count = std::min<size_t>(Convolution::kPartChannels, width - first);
    for (int tap = 0; tap < step.tap_count; ++tap) {
      std::copy_n(&step.taps[tap * width + first], count,
                  &taps[first * step.tap_count + tap * round_up(count, kWidthStep)]);
    }
  }
  step.taps = std::move(taps);
  step.biases.resize(padded_width);
}

}  // namespace

Program::Program(const Kernels& kernels, std::vector<int> widths, std::vector<Step> all_steps,
                 std::vector<std::optional<int>> windows)
    : kernels(kernels),
      buffer_widths(std::move(widths)),
      steps(std::move(all_steps)),
      vocab_size(INT_MAX),
      max_positions(kMaxPositions),
      type_count(INT_MAX),
      pooling(find_pooling(steps)),
      is_given_rows(!steps.empty() && std::holds_alternative<Given>(steps.front())) {
  for (int width : buffer_widths) require(width > 0 && width <= 1 << 24, "bad buffer width");
  require(windows.size() <= kMaxCacheGroups, "too many cache groups");
  for (const std::optional<int>& window : windows) {
    cache_windows.push_back(window.value_or(kMaxPositions));
    require(cache_windows.back() > 0, "a window must hold a key");
  }
  require(!gives_logits() || (!steps.empty() && std::holds_alternative<Linear>(steps.back())),
          "a program must end in its logits, or pool");
  const Checker checker{*this};
  if (gives_logits()) vocab_size = checker.shape(head().matrix).output_width;
  const int logit_count = vocab_size;
  for (const Step& step : steps) std::visit(checker, step);
  require(!gives_logits() || vocab_size == logit_count, "the logits outnumber the embeddings");
  for (Step& step : steps) {
    if (auto* convolution = std::get_if<Convolution>(&step)) pad_channels(*convolution);
    if (auto* linear = std::get_if<Linear>(&step); linear && linear->norm) {
      pad(*linear->norm, linear->matrix->view().input_width);
    }
    if (auto* layer = std::get_if<Normalize>(&step); layer && layer->norm.subtract_mean) {
      pad(layer->norm, round_up(layer->norm.gains.size(), kWidthStep));
    }
    if (auto* layer = std::get_if<Attention>(&step); layer && !layer->distance_biases.empty()) {
      layer->distance_biases.resize(layer->distance_biases.size() + kChunkWords);
    }
  }
}

void Program::add_low_rank(int adapter, int step_index, SourceRows down, int input_width,
                           SourceRows up) {
  require(adapter >= 0 && adapter <= adapter_count, "adapters are numbered in order");
  require(step_index >= 0 && step_index < std::ssize(steps), "no such step");
  Linear* step = std::get_if<Linear>(&steps[step_index]);
  require(step && step->matrix->shape().input_width == input_width,
          "an adapter does not fit its step");
  auto low_rank = std::make_shared<LowRank>(*step->matrix, down, up);
  adapter_count = std::max(adapter_count, adapter + 1);
  step->low_ranks.resize(adapter_count);
  step->low_ranks[adapter] = std::move(low_rank);
}

int Program::output_buffer() const {
  return std::visit([](const auto& step) { return step.output; }, steps.back());
}

}  // namespace ropeway
