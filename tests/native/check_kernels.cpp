// Runs small models of awkward sizes on every instruction set, in every weight format. Results
// must not change by a bit with the batch or the threads. With any weights but bfloat16 they must
// also equal the portable kernels', which tests/compute checks against a slow reference, and those
// of other machines. Arguments name the sets to run instead, and the last is the reference.
#include <termios.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <deque>
#include <random>

#include "runner.h"

namespace ropeway {
namespace {

// Of the results that are the same everywhere, on x86. It changes with the models below too.
constexpr uint32_t kRecordedDigest = 0x8286b721;

constexpr int kVocabSize = 75, kWidth = 70, kMlpWidth = 100;
constexpr int kWindow = 21, kExpertCount = 3;
constexpr int kHeads = 6, kKvHeads = 2, kHeadDim = 22;
constexpr int kWideHeadDim = 70;  // An odd number of panels, which decodes take two at a time.
constexpr int kTokenCount = kBlockKeys + 2 * kPageTokens + 3;
constexpr int kPageCount = divide_up(kTokenCount, kPageTokens);

struct FormatCase {
  const char* name;
  Format format;
  double error_from_float32;  // Root mean square, of logprobs whose own spread is about 1.
  // With a window, head norms, experts, recurrent layers and, if it is grouped, GGUF's blocks.
  bool is_hybrid = false;
};
constexpr FormatCase kFormats[] = {
    {"float32", Format::kFloat32, 0},      {"bfloat16", Format::kBFloat16, 0.015},
    {"int8", Format::kInt8, 0.05},         {"int4", Format::kInt4, 0.55},
    {"hybrid", Format::kFloat32, 0, true}, {"gguf", Format::kGrouped, 0.03, true}};

class Model {
 public:
  Model(const std::string& instruction_set, Format format, bool is_hybrid, int thread_count)
      : cpu_(instruction_set, thread_count),
        format_(format),
        kv_format_(format == Format::kFloat32 ? format : Format::kBFloat16),
        program_(is_hybrid ? record_hybrid() : record()) {}

  // Gives every product a term of an odd rank, which `run` then adds.
  Model& adapt(bool is_bfloat16) {
    constexpr int kRank = 19;
    for (int index = 0; index < std::ssize(program_.steps); ++index) {
      const auto* step = std::get_if<Linear>(&program_.steps[index]);
      if (!step) continue;
      const MatrixShape& shape = step->matrix->shape();
      const auto factor = [&](int row_count, int width) {
        const std::vector<float> values = noise(row_count * width, 0, 0.5 / std::sqrt(width));
        const size_t size = is_bfloat16 ? 2 : 4;
        uint8_t* to = allocate(values.size() * size).data();
        for (size_t i = 0; i < values.size(); ++i) {
          std::copy_n(reinterpret_cast<const uint8_t*>(&values[i]) + 4 - size, size, to + i * size);
        }
        return SourceRows{to, row_count, is_bfloat16};
      };
      const SourceRows down = factor(kRank, shape.input_width);
      const SourceRows up = factor(shape.output_width * (shape.gated ? 2 : 1), kRank);
      program_.add_low_rank(0, index, down, shape.input_width, up);
    }
    return *this;
  }

  // Every logprob of one text, fed `chunk_tokens` at a time.
  std::vector<float> run(int chunk_tokens) {
    Runner runner(cpu_, program_, kv_format_,
                  allocate(kPageCount * PagedAttention::page_bytes(program_, kv_format_)),
                  allocate(RecurrentState::slot_bytes(program_)));
    Segment segment{};
    segment.adapter = program_.adapter_count ? 0 : kNoAdapter;
    segment.state_slot = RecurrentState::slot_bytes(program_) ? 0 : -1;
    for (int page = kPageCount; page-- > 0;) segment.page_ids.push_back(page);
    segment.sampling.temperature = segment.sampling.top_p = segment.sampling.repetition_penalty = 1;
    segment.sampling.top_logprob_count = kVocabSize;
    std::vector<float> logprobs;
    sampled_ids.clear();
    for (int start = 0; start < kTokenCount; start += chunk_tokens) {
      segment.start_position = start;
      segment.token_ids.resize(std::min(chunk_tokens, kTokenCount - start));
      int position = start;
      for (int32_t& token_id : segment.token_ids) token_id = position++ * 31 % kVocabSize;
      segment.targets.assign(segment.token_ids.size(), kSample);
      segment.guess_count = std::min<int>(segment.token_ids.size() - 1, 3);  // All are right.
      for (Outcome& outcome : runner.run({&segment, 1})) {
        sampled_ids.push_back(outcome.token_id);
        std::sort(outcome.top_logprobs.begin(), outcome.top_logprobs.end());
        for (const auto& entry : outcome.top_logprobs) logprobs.push_back(entry.second);
      }
    }
    return logprobs;
  }

  // Whether a few rows, which read wide matrices in streams, get what they get among many.
  bool streams_match_tiles() {
    enum { kHidden, kWide };
    constexpr int kOutputs = 430;
    constexpr Activation kNone = Activation::kNone;
    std::vector<Step> steps = {
        Embed{matrix(kSuperBlockValues, kVocabSize), kHidden, false, false},
        Linear{matrix(kSuperBlockValues, kOutputs, true), kHidden, kWide, {}, Activation::kSilu},
        Linear{matrix(kSuperBlockValues, kOutputs), kHidden, kWide, {}, kNone, true}};
    for (int type = 0; format_ == Format::kGrouped && type < kBlockTypeCount; ++type) {
      steps.push_back(Linear{blocks(BlockType(type), kOutputs), kHidden, kWide, {}, kNone, true});
    }
    steps.push_back(Linear{matrix(kOutputs, kVocabSize), kWide, -1, {}, kNone});
    const Program program(cpu_.kernels, {kSuperBlockValues, kOutputs}, steps, {});
    const auto logprobs = [&](int token_count) {
      Runner runner(cpu_, program, kv_format_, {}, {});  // Its buffers hold no earlier answer.
      Segment segment{};
      segment.sampling.temperature = segment.sampling.top_p = segment.sampling.repetition_penalty =
          1;
      segment.sampling.top_logprob_count = 0;
      for (int i = 0; i < token_count; ++i) segment.token_ids.push_back(i);
      segment.targets = segment.token_ids;
      std::vector<float> values;
      for (const Outcome& outcome : runner.run({&segment, 1})) values.push_back(outcome.logprob);
      return values;
    };
    const std::vector<float> together = logprobs(13);
    bool matches = together[0] < 0;
    for (int count = 1; count <= kMaxStreamRows; ++count) {
      matches &= logprobs(count) == std::vector(together.begin(), together.begin() + count);
    }
    return matches;
  }

  // An encoder's vectors for texts of several lengths, fed `batch_size` at a time.
  std::vector<float> encode(Pooling pooling, size_t batch_size) {
    const Program program = record_encoder(pooling);
    std::vector<Segment> texts;
    int page_count = 0;
    for (int length : {1, kTokenCount, 17, kTokenCount, 40}) {
      Segment& text = texts.emplace_back();
      for (int i = 0; i < length; ++i) {
        text.token_ids.push_back(i * 31 % kVocabSize);
        text.type_ids.push_back(i > length / 3);
        if (i % kPageTokens == 0) text.page_ids.push_back(page_count++);
      }
      text.targets.assign(length, kSample);
      text.sampling.repetition_penalty = 1;
    }
    Runner runner(cpu_, program, kv_format_,
                  allocate(page_count * PagedAttention::page_bytes(program, kv_format_)));
    std::vector<float> vectors;
    for (size_t first = 0; first < texts.size(); first += batch_size) {
      const size_t count = std::min(batch_size, texts.size() - first);
      for (float value : runner.run_pooled({&texts[first], count})) vectors.push_back(value);
    }
    return vectors;
  }

  // The logprobs of streams that go on from one prompt's pages, fed `batch_size` at a time.
  std::vector<float> branch(Format kv_format, std::optional<int> window, size_t batch_size) {
    constexpr int kPromptPages = 2 * kBlockPages + 1;
    const Program program = record_attention(window);
    Segment prompt{};
    prompt.sampling.temperature = prompt.sampling.top_p = prompt.sampling.repetition_penalty = 1;
    for (int i = 0; i < kPromptPages * kPageTokens; ++i) {
      prompt.token_ids.push_back(i * 31 % kVocabSize);
      if (i % kPageTokens == 0) prompt.page_ids.push_back(i / kPageTokens);
    }
    std::vector<Segment> streams;
    int page_count = kPromptPages;
    for (int length : {1, 1, 5, 1, 16, 37, 2}) {
      Segment& stream = streams.emplace_back(prompt);
      stream.start_position = prompt.token_ids.size();
      stream.token_ids.assign(length, page_count % kVocabSize);
      stream.targets = stream.token_ids;
      for (int i = 0; i < length; i += kPageTokens) stream.page_ids.push_back(page_count++);
    }
    Runner runner(cpu_, program, kv_format,
                  allocate(page_count * PagedAttention::page_bytes(program, kv_format)));
    runner.run({&prompt, 1});
    for (Segment& stream : streams) stream.sampling.top_logprob_count = 0;
    std::vector<float> logprobs;
    for (size_t first = 0; first < streams.size(); first += batch_size) {
      const size_t count = std::min(batch_size, streams.size() - first);
      for (const Outcome& outcome : runner.run({&streams[first], count})) {
        logprobs.push_back(outcome.logprob);
      }
    }
    return logprobs;
  }

  std::vector<int32_t> sampled_ids;  // by the last run

 private:
  struct alignas(64) Line {
    uint8_t bytes[64];
  };

  // Filled with NaN, so that reading what was never written shows.
  std::span<uint8_t> allocate(size_t byte_count) {
    auto& lines = memory_.emplace_back((byte_count + 63) / 64);
    const std::span bytes(reinterpret_cast<uint8_t*>(lines.data()), byte_count);
    std::fill(bytes.begin(), bytes.end(), 0xFF);
    return bytes;
  }

  // Nearly normal. The library's distributions differ from one machine to another.
  std::vector<float> noise(size_t count, float mean, float deviation) {
    std::vector<float> values(count);
    for (float& value : values) {
      int sum = -3 * (1 << 19);
      for (int i = 0; i < 3; ++i) sum += random_() >> 12;
      value = mean + deviation * 0x1p-19f * sum;
    }
    return values;
  }

  std::shared_ptr<Matrix> blank(const MatrixShape& shape) {
    return std::make_shared<Matrix>(cpu_.kernels, shape,
                                    allocate(Matrix::byte_count(cpu_.kernels, shape)));
  }

  std::shared_ptr<Matrix> packed(const MatrixShape& shape, const std::vector<float>& weights) {
    const SourceRows source{weights.data(), int(weights.size() / shape.input_width), false};
    auto result = blank(shape);
    std::optional<ErrorFeedback> feedback;
    if (shape.format == Format::kInt4 && shape.input_width == kWidth) {
      constexpr int kSampleCount = 23;
      const std::mt19937 before = random_;  // Every format must get the same weights.
      feedback.emplace(cpu_, noise(kSampleCount * kWidth, 0, 1), kWidth,
                       std::vector<float>(kSampleCount, 1), 9 * kSampleCount);
      random_ = before;
    }
    result->pack(cpu_, {&source, 1}, noise(source.row_count, 0, 0.1), {}, {},
                 feedback ? &*feedback : nullptr);
    return result;
  }

  std::shared_ptr<Matrix> matrix(int input_width, int output_width, bool gated = false) {
    const int row_count = output_width * (gated ? 2 : 1);
    const Format format = format_ == Format::kGrouped ? Format::kFloat32 : format_;
    return packed({format, input_width, output_width, gated},
                  noise(row_count * input_width, 0, 1 / std::sqrt(input_width)));
  }

  // Random blocks, drawn until their weights are small. In float32, the same weights unpacked.
  std::shared_ptr<Matrix> blocks(BlockType type, int output_width) {
    const BlockLayout& layout = kBlockLayouts[static_cast<int>(type)];
    std::vector<float> weights(output_width * kSuperBlockValues);
    std::vector<uint8_t> bytes(output_width * row_bytes(type, kSuperBlockValues));
    for (size_t index = 0; index * layout.block_values < weights.size(); ++index) {
      const std::span block(&bytes[index * layout.block_bytes], layout.block_bytes);
      const std::span values(&weights[index * layout.block_values], layout.block_values);
      do {
        for (uint8_t& byte : block) byte = random_();
      } while (!dequantize_row(type, block.data(), values.size(), values.data()) ||
               std::ranges::any_of(values, [](float value) { return std::abs(value) > 0.1f; }));
    }
    MatrixShape shape{format_, kSuperBlockValues, output_width, false};
    if (format_ != Format::kGrouped) return packed(shape, weights);
    shape.bands = {{type, output_width}};
    const std::span<const uint8_t> source = bytes;
    auto result = blank(shape);
    result->pack_blocks(cpu_, {&source, 1}, noise(output_width, 0, 0.1));
    return result;
  }

  Norm norm(bool subtract_mean) {
    return {noise(kWidth, 1, 0.1), noise(subtract_mean ? kWidth : 0, 0, 0.1), 1e-5, subtract_mean};
  }

  Program record() {
    enum { kHidden, kAngles, kQkv, kAttended, kExpanded };
    constexpr int kQueryWidth = kHeads * kHeadDim;
    constexpr int kQkvWidth = kQueryWidth + 2 * kKvHeads * kHeadDim;
    constexpr Activation kNone = Activation::kNone;
    std::vector<Step> steps = {
        Embed{matrix(kWidth, kVocabSize), kHidden, false, false},
        Embed{matrix(kWidth, kTokenCount), kHidden, true, true},
        Angles{noise(kHeadDim / 2, 0, 0.3), 1, kAngles},
        Linear{matrix(kWidth, kQkvWidth), kHidden, kQkv, norm(false), kNone},
        Attention{kQkv, kAttended, kAngles, kHeads, kKvHeads, kHeadDim, 0.3},
        Linear{matrix(kQueryWidth, kWidth), kAttended, kHidden, {}, kNone, true}};
    for (Activation activation :
         {Activation::kSilu, Activation::kGelu, Activation::kGeluTanh, Activation::kRelu}) {
      const bool gated = activation == Activation::kSilu;
      steps.push_back(
          Linear{matrix(kWidth, kMlpWidth, gated), kHidden, kExpanded, norm(!gated), activation});
      steps.push_back(Linear{matrix(kMlpWidth, kWidth), kExpanded, kHidden, {}, kNone, true});
    }
    steps.push_back(Linear{matrix(kWidth, kVocabSize), kHidden, -1, norm(false), kNone});
    return {cpu_.kernels, {kWidth, kHeadDim, kQkvWidth, kQueryWidth, kMlpWidth}, steps};
  }

  // A layer with every option, and one that reads its keys and values.
  Program record_attention(std::optional<int> window) {
    enum { kQkv, kAttended, kQueries };
    constexpr int kQueryWidth = kHeads * kWideHeadDim;
    constexpr int kQkvWidth = kQueryWidth + 2 * kKvHeads * kWideHeadDim;
    Attention first{kQkv, kQueries, {}, kHeads, kKvHeads, kWideHeadDim, 9};
    first.value_norm = Norm{noise(kWideHeadDim, 1, 0.1), {}, 1e-5, false};
    first.sinks = noise(kHeads, 4, 2);
    first.query_growth = QueryGrowth{0.1, 100};
    Attention second{kQueries, kAttended, {}, kHeads, kKvHeads, kWideHeadDim, 3};
    second.source = 1;
    const std::vector<Step> steps = {
        Embed{matrix(kQkvWidth, kVocabSize), kQkv, false, false}, first, second,
        Linear{matrix(kQueryWidth, kVocabSize), kAttended, -1, {}, Activation::kNone, false}};
    return {cpu_.kernels, {kQkvWidth, kQueryWidth, kQueryWidth}, steps, {window}};
  }

  Program record_encoder(Pooling pooling) {
    enum { kHidden, kNormed, kQkv, kAttended };
    constexpr int kQueryWidth = kHeads * kHeadDim, kReach = kTokenCount - 1;
    constexpr Activation kNone = Activation::kNone;
    std::vector<Step> steps = {Embed{matrix(kWidth, kVocabSize), kHidden, false, false},
                               Embed{matrix(kWidth, 2), kHidden, false, true, 1, true}};
    for (int layer = 0; layer < 2; ++layer) {
      Attention attention{kQkv, kAttended, {}, kHeads, kHeads, kHeadDim, 0.3};
      attention.is_causal = false;
      attention.reach = kReach;
      attention.distance_biases = noise(kHeads * (2 * kReach + 1), 0, 1);
      steps.push_back(Normalize{kHidden, kNormed, norm(true), false});
      steps.push_back(Linear{matrix(kWidth, 3 * kQueryWidth), kNormed, kQkv, {}, kNone, false});
      steps.push_back(attention);
      steps.push_back(Linear{matrix(kQueryWidth, kWidth), kAttended, kHidden, {}, kNone, true});
    }
    steps.push_back(Pool{kHidden, kNormed, pooling});
    steps.push_back(Linear{matrix(kWidth, kWidth), kNormed, kHidden, {}, Activation::kTanh, false});
    return {cpu_.kernels, {kWidth, kWidth, 3 * kQueryWidth, kQueryWidth}, steps};
  }

  Program record_hybrid() {
    enum { kHidden, kQkv, kMixed, kConvolved, kControls, kScores, kWide, kNormed };
    constexpr int kMixedWidth = kHeads * kWideHeadDim;
    constexpr int kQkvWidth = kMixedWidth + 2 * kKvHeads * kWideHeadDim;
    constexpr Activation kNone = Activation::kNone, kSilu = Activation::kSilu;
    const auto head_norm = [&] { return Norm{noise(kWideHeadDim, 1, 0.1), {}, 1e-5, false}; };
    Experts experts{kNormed, kScores, kHidden, {}, {}, 2, true};
    for (int expert = 0; expert < kExpertCount; ++expert) {
      experts.expansions.push_back({matrix(kWidth, kMlpWidth, true), -1, -1, {}, kSilu, false});
      experts.contractions.push_back({matrix(kMlpWidth, kWidth), -1, -1, {}, kNone, false});
    }
    std::vector<Step> steps = {
        Embed{matrix(kWidth, kVocabSize), kHidden, false, false},
        Linear{matrix(kWidth, kExpertCount), kHidden, kScores, norm(false), kNone},
        Normalize{kHidden, kNormed, norm(false), false},
        experts,
        Linear{matrix(kWidth, kQkvWidth), kHidden, kQkv, norm(false), kNone},
        Attention{
            kQkv, kMixed, {}, kHeads, kKvHeads, kWideHeadDim, 0.3, 0, head_norm(), head_norm()},
        Linear{matrix(kMixedWidth, kWidth), kMixed, kHidden, {}, kNone, true},
        Linear{matrix(kWidth, kQkvWidth), kHidden, kQkv, norm(false), kNone},
        Convolution{kQkv, kConvolved, 4, noise(4 * kQkvWidth, 0, 0.5), noise(kQkvWidth, 0, 0.1),
                    kSilu},
        Multiply{kQkv, kConvolved},
        Linear{matrix(kWidth, 2 * kHeads), kHidden, kControls, norm(false), kNone},
        DeltaRule{kConvolved, kControls, kMixed, kKvHeads, kWideHeadDim, kWideHeadDim,
                  noise(kHeads, 1, 0.1), noise(kHeads, 0, 1)},
        Normalize{kMixed, kMixed, head_norm(), false},
        Linear{matrix(kMixedWidth, kWidth), kMixed, kHidden, {}, kNone, true},
        StateSpace{kConvolved, kControls, kMixed, kKvHeads * kWideHeadDim,
                   noise(2 * kHeads, 1, 0.1), noise(2 * kHeads, 0, 1), noise(2 * kHeads, 1, 0.1)},
        Normalize{kMixed, kMixed, head_norm(), false},
        Multiply{kConvolved, kMixed, 3},
        Linear{matrix(kMixedWidth, kWidth), kMixed, kHidden, {}, kNone, true},
        Scale{kHidden, 0.7},
        Linear{matrix(kWidth, kSuperBlockValues), kHidden, kWide, norm(false), kNone}};
    for (int type = 0; type < kBlockTypeCount; ++type) {
      steps.push_back(Linear{blocks(BlockType(type), kWidth), kWide, kHidden, {}, kNone, true});
    }
    steps.push_back(Linear{matrix(kWidth, kVocabSize), kHidden, -1, norm(false), kNone});
    return {cpu_.kernels,
            {kWidth, kQkvWidth, kMixedWidth, kQkvWidth, 2 * kHeads, kExpertCount, kSuperBlockValues,
             kWidth},
            steps,
            {kWindow}};
  }

  std::mt19937 random_{1};
  std::deque<std::vector<Line>> memory_;
  Cpu cpu_;
  Format format_;
  Format kv_format_;
  Program program_;
};

double error(const std::vector<float>& actual, const std::vector<float>& expected) {
  if (actual.empty() || actual.size() != expected.size()) return NAN;
  double sum = 0;
  for (size_t i = 0; i < actual.size(); ++i) sum += std::pow(actual[i] - expected[i], 2);
  return std::sqrt(sum / actual.size());
}

uint32_t digest = 0x811C9DC5;

std::vector<const Kernels*> sets;

const char* reference_set() { return sets.back()->name; }

// Adds results that every machine must give to the digest.
std::vector<float> recorded(std::vector<float> results) {
  for (float result : results) {
    digest = std::rotl((digest ^ std::bit_cast<uint32_t>(result)) * 0x01000193, 13);
  }
  return results;
}

bool check(const FormatCase& format) {
  const auto exact = Model(reference_set(), Format::kFloat32, format.is_hybrid, 1).run(kTokenCount);
  const auto reference =
      Model(reference_set(), format.format, format.is_hybrid, 1).run(kTokenCount);
  const bool depends_on_set = format.format == Format::kBFloat16;
  if (!depends_on_set) recorded(reference);
  bool all_passed = true;
  for (const Kernels* kernels : sets) {
    Model alone(kernels->name, format.format, format.is_hybrid, 1);
    Model threaded(kernels->name, format.format, format.is_hybrid, 3);
    const auto logprobs = alone.run(kTokenCount);
    bool same_bits = depends_on_set || logprobs == reference;
    for (int chunk_tokens : {1, 5, 29}) {
      same_bits &= threaded.run(chunk_tokens) == logprobs;
      same_bits &= threaded.sampled_ids == alone.sampled_ids;
    }
    same_bits &= logprobs.size() == kTokenCount * kVocabSize;
    const double from_float32 = error(logprobs, exact), from_reference = error(logprobs, reference);
    const bool passed = same_bits && from_float32 <= format.error_from_float32 &&
                        from_reference <= format.error_from_float32;
    std::printf("%-6s %-12s %-9s from float32 %.1e, from reference %.1e, %s bits\n",
                passed ? "ok" : "FAILED", kernels->name, format.name, from_float32, from_reference,
                same_bits ? "same" : "different");
    all_passed &= passed;
  }
  return all_passed;
}

bool check_streams(const FormatCase& format) {
  bool all_passed = true;
  for (const Kernels* kernels : sets) {
    const bool passed = Model(kernels->name, format.format, false, 1).streams_match_tiles();
    std::printf("%-6s %-12s %-9s in streams\n", passed ? "ok" : "FAILED", kernels->name,
                format.name);
    all_passed &= passed;
  }
  return all_passed;
}

bool check_encoder(Pooling pooling, const char* name) {
  const auto reference =
      recorded(Model(reference_set(), Format::kFloat32, false, 1).encode(pooling, 1));
  bool all_passed = true;
  for (const Kernels* kernels : sets) {
    const auto alone = Model(kernels->name, Format::kFloat32, false, 1).encode(pooling, 1);
    const auto packed = Model(kernels->name, Format::kFloat32, false, 3).encode(pooling, 5);
    const bool passed = !reference.empty() && alone == reference && packed == reference;
    std::printf("%-6s %-12s %-9s from reference %.1e, %s bits\n", passed ? "ok" : "FAILED",
                kernels->name, name, error(alone, reference), passed ? "same" : "different");
    all_passed &= passed;
  }
  return all_passed;
}

bool check_cache(Format kv_format, const char* name, std::optional<int> window, double max_error) {
  const auto run = [&](const char* set, Format format, int thread_count, size_t batch_size) {
    return Model(set, Format::kFloat32, false, thread_count).branch(format, window, batch_size);
  };
  const auto reference = recorded(run(reference_set(), kv_format, 1, 1));
  const double from_float32 = error(reference, run(sets[0]->name, Format::kFloat32, 1, 1));
  bool all_passed = true;
  for (const Kernels* kernels : sets) {
    const bool same_bits = run(kernels->name, kv_format, 5, 7) == reference;
    const bool passed = same_bits && from_float32 <= max_error;
    std::printf("%-6s %-12s %-9s from float32 %.1e, %s bits\n", passed ? "ok" : "FAILED",
                kernels->name, name, from_float32, same_bits ? "same" : "different");
    all_passed &= passed;
  }
  return all_passed;
}

bool check_adapter(bool is_bfloat16) {
  const auto run = [&](const char* name, int thread_count, int chunk_tokens) {
    return Model(name, Format::kFloat32, false, thread_count).adapt(is_bfloat16).run(chunk_tokens);
  };
  const auto reference = recorded(run(reference_set(), 1, kTokenCount));
  bool all_passed = true;
  for (const Kernels* kernels : sets) {
    const auto whole = run(kernels->name, 1, kTokenCount);
    const bool same_bits = whole == reference && run(kernels->name, 3, 7) == whole;
    const bool passed = same_bits && !whole.empty();
    std::printf("%-6s %-12s adapter%d from reference %.1e, %s bits\n", passed ? "ok" : "FAILED",
                kernels->name, is_bfloat16 ? 16 : 32, error(whole, reference),
                same_bits ? "same" : "different");
    all_passed &= passed;
  }
  return all_passed;
}

}  // namespace
}  // namespace ropeway

int main(int argument_count, char** arguments) {
  using namespace ropeway;
  for (int i = 1; i < argument_count; ++i) sets.push_back(&Cpu(arguments[i], 1).kernels);
  if (sets.empty()) sets = supported_kernels();
  bool passed = true;
  for (const FormatCase& format : kFormats) passed &= format.is_hybrid || check_streams(format);
  passed &= check_streams({"int16", Format::kInt16, 0});
  passed &= check_streams({"gguf", Format::kGrouped, 0});
  for (const FormatCase& format : kFormats) passed &= check(format);
  passed &= check_encoder(Pooling::kFirst, "first");
  passed &= check_encoder(Pooling::kMean, "mean");
  passed &= check_cache(Format::kBFloat16, "cache16", {}, 0.0005);
  passed &= check_cache(Format::kInt8, "cache8", {}, 0.0015);
  passed &= check_cache(Format::kInt8, "window8", 2 * kBlockKeys - 40, 0.0015);
  passed &= check_adapter(false);
  passed &= check_adapter(true);
  for (const Kernels* kernels : sets) {
    if (kernels->adds_pairs_in_order()) continue;
    std::printf("%s rounds bfloat16 pairs in another way\n", kernels->name);
    passed &= kernels->name == std::string("avx512_bf16");  // Only that set can do without.
  }
  std::printf("%-6s digest %#x, where %#x is recorded\n",
              digest == kRecordedDigest ? "ok" : "FAILED", digest, kRecordedDigest);
  tcdrain(fileno(stdout));  // As an emulated machine's init, it takes the console with it.
  return passed && digest == kRecordedDigest ? 0 : 1;
}
