// From one row of logits to a token and its logprobs.
#pragma once

#include "ops/batch.h"
#include "runtime/cpu.h"

namespace ropeway {

// Holds one thread's working memory.
class Sampler {
 public:
  Sampler(const Kernels& kernels, int vocab_size);

  // `logits` has room for the padded vocabulary. `outcome.top_logprobs` has been reserved.
  void decide(const TokenRow& token, float* logits, Outcome& outcome);

 private:
  struct Candidate {
    float logit;
    int32_t token_id;

    // Likeliest first, and a total order, so that no result depends on the sorting algorithm.
    bool operator<(const Candidate& other) const {
      return logit != other.logit ? logit > other.logit : token_id < other.token_id;
    }
  };

  int32_t sample(const TokenRow& token, const float* logits, LogitPeak peak);
  bool edit_logits(const TokenRow& token, const float* logits);
  void penalize(const TokenRow& token);
  void keep_likeliest(const float* logits, size_t count);
  void choose_candidates(const Sampling& sampling, const float* logits, double weight_sum);

  const Kernels& kernels_;
  int vocab_size_;
  int padded_size_;
  std::vector<float> edited_;
  std::vector<float> weights_;
  std::vector<int32_t> counts_;  // All zero between calls.
  std::vector<Candidate> candidates_;
};

}  // namespace ropeway
