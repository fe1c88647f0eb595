// A forward pass as a list of steps over numbered buffers, each with a row per token.
#pragma once

#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "matrix.h"

namespace ropeway {

// Looks up each token's id, or its position, in a table.
struct Embed {
  std::shared_ptr<Matrix> table;
  int output;
  bool by_position;
  bool accumulate;
};

// The cosines, and then the sines, of each token's position times the frequencies.
struct Angles {
  std::vector<float> frequencies;
  float scale;
  int output;
};

struct Norm {
  std::vector<float> gains;
  std::vector<float> biases;  // May be empty.
  float epsilon;
  bool subtract_mean;
};

struct Linear {
  std::shared_ptr<Matrix> matrix;
  int input;
  int output;  // Unused in the last step of a program, which gives the logits.
  std::optional<Norm> norm;
  Activation activation;
  bool accumulate;
};

// Its input holds the query, key and value heads, in that order.
struct Attention {
  int input;
  int output;
  std::optional<int> angles;
  int head_count;
  int kv_head_count;
  int head_dim;
  float scale;
};

using Step = std::variant<Embed, Angles, Linear, Attention>;

// Checked on construction, so that running it stays within its buffers.
struct Program {
  Program(const Kernels& kernels, std::vector<int> buffer_widths, std::vector<Step> steps);

  const Linear& head() const { return std::get<Linear>(steps.back()); }

  const Kernels& kernels;
  std::vector<int> buffer_widths;
  std::vector<Step> steps;
  int vocab_size;     // Token ids and
  int max_positions;  // positions are below these.
};

// A buffer's rows, some of them.
struct Rows {
  float* data;
  size_t stride;
  int count;

  float* operator[](int row) const { return data + row * stride; }
};

}  // namespace ropeway
