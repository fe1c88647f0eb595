// Runs a small model of awkward sizes on every instruction set, in every weight format. Results
// must be near the portable kernels', which tests/compute checks against a slow reference, and
// must not change by a bit with the batch or the threads.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <deque>
#include <random>

#include "runner.h"

namespace ropeway {
namespace {

constexpr int kVocabSize = 75, kWidth = 70, kMlpWidth = 100;
constexpr int kHeads = 6, kKvHeads = 2, kHeadDim = 22;
constexpr int kTokenCount = kBlockKeys + 2 * kPageTokens + 3;
constexpr int kPageCount = divide_up(kTokenCount, kPageTokens);

struct FormatCase {
  const char* name;
  Format format;
  // Bounds on the root mean square error of logprobs whose own spread is about 1. Two instruction
  // sets share the error of the weights, but may round activations differently.
  double error_from_float32;
  double error_from_portable;
};
constexpr FormatCase kFormats[] = {{"float32", Format::kFloat32, 1e-5, 1e-5},
                                   {"bfloat16", Format::kBFloat16, 0.015, 0.015},
                                   {"int8", Format::kInt8, 0.05, 0.03},
                                   {"int4", Format::kInt4, 0.55, 0.03}};

class Model {
 public:
  Model(const std::string& instruction_set, Format format, int thread_count)
      : cpu_(instruction_set, thread_count),
        format_(format),
        kv_format_(format == Format::kFloat32 ? format : Format::kBFloat16),
        program_(record()) {}

  // Every logprob of one text, fed `chunk_tokens` at a time.
  std::vector<float> run(int chunk_tokens) {
    Runner runner(cpu_, program_, kv_format_,
                  allocate(kPageCount * PagedAttention::page_bytes(program_, kv_format_)));
    Segment segment{};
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
      for (Outcome& outcome : runner.run({&segment, 1})) {
        sampled_ids.push_back(outcome.token_id);
        std::sort(outcome.top_logprobs.begin(), outcome.top_logprobs.end());
        for (const auto& entry : outcome.top_logprobs) logprobs.push_back(entry.second);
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

  std::vector<float> noise(size_t count, float mean, float deviation) {
    std::normal_distribution<float> normal(mean, deviation);
    std::vector<float> values(count);
    for (float& value : values) value = normal(random_);
    return values;
  }

  std::shared_ptr<Matrix> matrix(int input_width, int output_width, bool gated = false) {
    const MatrixShape shape{format_, input_width, output_width, gated};
    const int row_count = output_width * (gated ? 2 : 1);
    const auto weights = noise(row_count * input_width, 0, 1 / std::sqrt(input_width));
    const SourceRows source{weights.data(), row_count, false};
    auto packed = std::make_shared<Matrix>(cpu_.kernels, shape,
                                           allocate(Matrix::byte_count(cpu_.kernels, shape)));
    packed->pack(cpu_, {&source, 1}, noise(row_count, 0, 0.1), {}, {});
    return packed;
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

  std::mt19937 random_{1};
  std::deque<std::vector<Line>> memory_;
  Cpu cpu_;
  Format format_;
  Format kv_format_;
  Program program_;
};

double error(const std::vector<float>& actual, const std::vector<float>& expected) {
  if (actual.size() != kTokenCount * kVocabSize || actual.size() != expected.size()) return NAN;
  double sum = 0;
  for (size_t i = 0; i < actual.size(); ++i) sum += std::pow(actual[i] - expected[i], 2);
  return std::sqrt(sum / actual.size());
}

bool check(const FormatCase& format, const std::vector<float>& exact) {
  const auto portable = Model("portable", format.format, 1).run(kTokenCount);
  bool all_passed = true;
  for (const Kernels* kernels : supported_kernels()) {
    Model alone(kernels->name, format.format, 1), threaded(kernels->name, format.format, 3);
    const auto logprobs = alone.run(kTokenCount);
    bool same_bits = true;
    for (int chunk_tokens : {1, 5, 29}) {
      same_bits &= threaded.run(chunk_tokens) == logprobs;
      same_bits &= threaded.sampled_ids == alone.sampled_ids;
    }
    const double from_float32 = error(logprobs, exact), from_portable = error(logprobs, portable);
    const bool passed = same_bits && from_float32 <= format.error_from_float32 &&
                        from_portable <= format.error_from_portable;
    std::printf("%-6s %-12s %-9s from float32 %.1e, from portable %.1e, %s bits\n",
                passed ? "ok" : "FAILED", kernels->name, format.name, from_float32, from_portable,
                same_bits ? "same" : "different");
    all_passed &= passed;
  }
  return all_passed;
}

}  // namespace
}  // namespace ropeway

// The argument names an instruction set that must be among those checked.
int main(int argument_count, char** arguments) {
  using namespace ropeway;
  const Cpu required(argument_count > 1 ? arguments[1] : "portable", 1);
  const auto exact = Model("portable", Format::kFloat32, 1).run(kTokenCount);
  bool passed = true;
  for (const FormatCase& format : kFormats) passed &= check(format, exact);
  return passed ? 0 : 1;
}
