// Runs an Experts step. Each expert that some row chose is read once, for all of its rows, and each
// stage is one job for all the experts.
#pragma once

#include "ops/linear.h"

namespace ropeway {

class ExpertRunner {
 public:
  explicit ExpertRunner(Cpu& cpu) : cpu_(cpu), products_(cpu) {}

  // A row's experts are added in the order of their numbers, whichever rows share the batch.
  // `next` is the matrix that will be used after these, if any.
  void run(const Experts& step, Rows input, Rows scores, Rows output, const Matrix* next);

 private:
  struct Choice {
    int expert;
    int row;
    float share;
    int group = 0;
  };
  // The choices of one expert.
  struct Group {
    int expert;
    int first_choice;
    int count;
  };

  void choose(const Experts& step, int row, const float* scores, float* scratch);
  void route(const Experts& step, Rows input, Rows scores);
  void group_choices(int expert_count);
  void reserve_inputs(const std::vector<Linear>& matrices);
  Rows expand(const Experts& step);
  void encode_expanded(const Experts& step, Rows expanded);
  void contract(const Experts& step, Rows output, const Matrix* next);

  Cpu& cpu_;
  ProductRunner products_;
  std::vector<Choice> row_choices_;  // by row
  std::vector<Choice> choices_;      // by expert, then by row
  std::vector<int> places_;          // by expert
  std::vector<Group> groups_;
  std::vector<MatrixProduct> stage_;  // by group
  EncodedInputs shared_inputs_;
  EncodedRows shared_rows_{};  // The step's input, in tiles of one row.
  EncodedInputs group_inputs_;
  Scratch<float> thread_rows_;
  Scratch<float> expanded_;
};

}  // namespace ropeway
