// The processor as the rest of the code sees it: one instruction set's kernels, and threads.
#pragma once

#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/table.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"

namespace ropeway {

// Differs between any two builds that may give different bits.
const char* kernel_version();

// Those that this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();

struct Cpu {
  Cpu(const std::string& instruction_set, int thread_count, std::vector<Node> nodes = {});

  const Kernels& kernels;
  const bool has_spare_adders;  // Vector additions run beside dot products, not in their place.
  ThreadPool pool;
  Scratch<Word> packing_scratch;
  // Held for a whole call from Python. Recursive, as calibration packs matrices during a pass.
  std::recursive_mutex in_use;
};

// Guards every size and index that comes from Python.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

constexpr int divide_up(int count, int step) { return (count + step - 1) / step; }
constexpr int round_up(int count, int step) { return divide_up(count, step) * step; }

}  // namespace ropeway
