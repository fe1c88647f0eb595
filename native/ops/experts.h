// Runs an Experts step: each expert that some row chose is read once, for all of its rows.
#pragma once

#include "ops/linear.h"

namespace ropeway {

class ExpertRunner {
 public:
  ExpertRunner(Cpu& cpu, LinearRunner& linear) : cpu_(cpu), linear_(linear) {}

  // A row's experts are added in the order of their numbers, whichever rows share the batch.
  void run(const Experts& step, Rows input, Rows scores, Rows output);

 private:
  struct Choice {
    int expert;
    int row;
    float share;
  };

  void choose(const Experts& step, Rows scores);
  void run_expert(const Experts& step, std::span<const Choice> choices, Rows input, Rows output,
                  const Matrix* next);

  Cpu& cpu_;
  LinearRunner& linear_;
  std::vector<Choice> choices_;  // by expert, then by row
  Scratch<float> gathered_;
  Scratch<float> expanded_;
};

}  // namespace ropeway
