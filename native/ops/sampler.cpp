#include "ops/sampler.h"

#include <algorithm>
#include <cmath>

#include "kernels/scalar_math.h"

namespace ropeway {
namespace {

// Tokens this much less likely than the best are never drawn: all of them together would come up
// less than once in a million draws.
constexpr double kNegligibleWeight = 1e-12;

// The output function of Steele, Lea and Flood's SplitMix64, at `index` in the stream `key`.
uint64_t mix(uint64_t key, uint64_t index) {
  uint64_t bits = key + (index + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

// Strictly between 0 and 1.
double uniform(uint64_t bits) { return (static_cast<int64_t>(bits >> 12) + 0.5) * 0x1p-52; }

}  // namespace

Sampler::Sampler(const Kernels& kernels, int vocab_size)
    : kernels_(kernels),
      vocab_size_(vocab_size),
      padded_size_(round_up(vocab_size, kWidthStep)),
      edited_(padded_size_),
      weights_(padded_size_),
      counts_(vocab_size) {
  candidates_.reserve(vocab_size);
}

void Sampler::decide(const TokenRow& token, float* logits, Outcome& outcome) {
  std::fill(logits + vocab_size_, logits + padded_size_, -INFINITY);
  const LogitPeak peak = kernels_.find_peak(logits, padded_size_);
  const int32_t target = token.segment->targets[token.target_index()];
  outcome.logprob = NAN;
  outcome.token_id = !std::isfinite(peak.logit) ? kNoToken
                     : target == kSample        ? sample(token, logits, peak)
                                                : target;
  const auto top_count = token.segment->sampling.top_logprob_count;
  if (outcome.token_id == kNoToken || (!top_count && target == kSample)) return;

  const float sum = kernels_.exponentiate(logits, padded_size_, peak.logit, 1, weights_.data());
  const auto log_sum = static_cast<float>(logarithm(sum));
  outcome.logprob = logits[outcome.token_id] - peak.logit - log_sum;
  if (top_count.value_or(0) == 0) return;
  keep_likeliest(logits, *top_count);
  for (const Candidate& candidate : candidates_) {
    outcome.top_logprobs.emplace_back(candidate.token_id, candidate.logit - peak.logit - log_sum);
  }
}

// A race: each candidate arrives after an exponential time divided by its weight, and the first
// wins. Its time depends on its own id alone, so ruling out one token changes no other's.
int32_t Sampler::sample(const TokenRow& token, const float* logits, LogitPeak peak) {
  const Sampling& sampling = token.segment->sampling;
  if (edit_logits(token, logits)) {
    logits = edited_.data();
    peak = kernels_.find_peak(logits, padded_size_);
    if (!std::isfinite(peak.logit)) return kNoToken;
  }
  if (!(sampling.temperature > 0)) return peak.token_id;

  const auto scale = static_cast<float>(std::clamp(1 / sampling.temperature, 1e-30, 1e30));
  choose_candidates(
      sampling, logits,
      kernels_.exponentiate(logits, padded_size_, peak.logit, scale, weights_.data()));
  const uint64_t key = mix(mix(mix(sampling.seed, 0), sampling.choice), token.position() + 1);
  const auto draw = [&](int32_t token_id) { return uniform(mix(key, token_id)); };
  int32_t winner = peak.token_id;
  double winning_time = -log_one_plus(-draw(winner));
  for (const Candidate& candidate : candidates_) {
    const double chance = draw(candidate.token_id), weight = weights_[candidate.token_id];
    if (chance >= winning_time * weight) continue;  // -log(1 - x) >= x spares nearly every log.
    const double time = -log_one_plus(-chance) / weight;
    if (time < winning_time) winner = candidate.token_id, winning_time = time;
  }
  return winner;
}

// Leaves the result in `edited_`, unless there is nothing to change.
bool Sampler::edit_logits(const TokenRow& token, const float* logits) {
  const Segment& segment = *token.segment;
  const Sampling& sampling = segment.sampling;
  const auto mask =
      segment.masks.empty() ? std::span<const int32_t>{} : segment.masks[token.target_index()];
  const bool suppresses =
      !sampling.suppressed_ids.empty() && token.position() + 1 < sampling.suppressed_until;
  if (mask.empty() && !suppresses && sampling.logit_bias.empty() && !sampling.needs_history()) {
    return false;
  }
  std::copy_n(logits, padded_size_, edited_.begin());
  for (const auto& [token_id, bias] : sampling.logit_bias) edited_[token_id] += bias;
  if (sampling.needs_history()) penalize(token);
  if (suppresses) {
    for (int32_t token_id : sampling.suppressed_ids) edited_[token_id] = -INFINITY;
  }
  for (int first = 0; first < vocab_size_ && !mask.empty(); first += 32) {
    const uint32_t allowed = first / 32 < std::ssize(mask) ? mask[first / 32] : 0;
    if (allowed == 0) {
      std::fill_n(edited_.begin() + first, 32, -INFINITY);
      continue;
    }
    for (uint32_t barred = ~allowed; barred != 0; barred &= barred - 1) {
      edited_[first + __builtin_ctz(barred)] = -INFINITY;
    }
  }
  return true;
}

void Sampler::penalize(const TokenRow& token) {
  const Sampling& sampling = token.segment->sampling;
  const auto history = std::span(token.segment->history).first(token.position() + 1);
  // Bit 0 marks a token as seen, and the bits above count it in the output.
  for (int position = 0; position < std::ssize(history); ++position) {
    int32_t& count = counts_[history[position]];
    count = (count | 1) + (position >= sampling.prompt_length ? 2 : 0);
  }
  for (int32_t token_id : history) {
    const int32_t count = std::exchange(counts_[token_id], 0);
    if (count == 0) continue;
    float& logit = edited_[token_id];
    logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
    if (count > 1) logit -= sampling.presence_penalty + sampling.frequency_penalty * (count >> 1);
  }
}

// Leaves them in `candidates_`, in order.
void Sampler::keep_likeliest(const float* logits, size_t count) {
  candidates_.clear();
  float threshold = -INFINITY;
  for (int32_t token_id = 0; token_id < vocab_size_; ++token_id) {
    if (logits[token_id] <= threshold) continue;
    candidates_.push_back({logits[token_id], token_id});
    if (candidates_.size() < 2 * count) continue;
    std::nth_element(candidates_.begin(), candidates_.begin() + count - 1, candidates_.end());
    candidates_.resize(count);
    threshold = candidates_.back().logit;
  }
  std::sort(candidates_.begin(), candidates_.end());
  candidates_.resize(std::min(count, candidates_.size()));
}

// Top-k, then top-p of what is left, then min-p.
void Sampler::choose_candidates(const Sampling& sampling, const float* logits, double weight_sum) {
  const double min_weight = std::max(sampling.min_p, kNegligibleWeight);
  if (sampling.top_k > 0 && sampling.top_k < vocab_size_) {
    keep_likeliest(logits, sampling.top_k);
    weight_sum = 0;
    for (const Candidate& candidate : candidates_) weight_sum += weights_[candidate.token_id];
  } else {
    // Tokens under the second bound weigh less than 1 - top_p together, so none needs sorting.
    const double floor = std::max(min_weight, (1 - sampling.top_p) * weight_sum / vocab_size_);
    candidates_.clear();
    for (int32_t token_id = 0; token_id < vocab_size_; ++token_id) {
      if (weights_[token_id] >= floor) candidates_.push_back({logits[token_id], token_id});
    }
    if (sampling.top_p < 1) std::sort(candidates_.begin(), candidates_.end());
  }
  double weight_left = sampling.top_p < 1 ? sampling.top_p * weight_sum : INFINITY;
  size_t kept = 0;
  for (; kept < candidates_.size() && weight_left > 0; ++kept) {
    const float weight = weights_[candidates_[kept].token_id];
    if (weight < min_weight) break;
    weight_left -= weight;
  }
  candidates_.resize(kept);
}

}  // namespace ropeway
