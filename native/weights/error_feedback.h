// What a sample of a matrix's inputs says about rounding its weights: see kernels/error_feedback.h.
#pragma once

#include <span>

#include "runtime/cpu.h"

namespace ropeway {

class ErrorFeedback {
 public:
  // `samples` are rows that are already evened out. Only their directions count: each is scaled to
  // a mean square of its `weight`. `damping` is added to each input's sum of squares.
  ErrorFeedback(Cpu& cpu, std::span<const float> samples, int input_width,
                std::span<const float> weights, float damping);
  ErrorFeedback(const ErrorFeedback&) = delete;

  const FeedbackView& view() const { return view_; }

 private:
  Scratch<float> shares_;
  FeedbackView view_{};
};

}  // namespace ropeway
