// Keeping threads and memory on a NUMA node. Where the system cannot, or may not, nothing happens.
#pragma once

#include <sched.h>

#include <cstddef>
#include <vector>

namespace ropeway {

inline constexpr size_t kHugePageBytes = 2 << 20;

// A node, and how many of a pool's threads run there.
struct Node {
  int id;
  std::vector<int> cpus;
  int thread_count;
};

// Keeps the thread that made it on a node's processors, for as long as it lives.
class NodeBinding {
 public:
  explicit NodeBinding(const Node* node);  // Null binds nothing.
  NodeBinding(const NodeBinding&) = delete;
  ~NodeBinding();

 private:
#if defined(__linux__)
  bool is_bound_ = false;
  cpu_set_t earlier_;
#endif
};

// Moves the `kHugePageBytes` from `address` on, whatever size of pages they are in.
void move_to_node(const void* address, int node_id);

}  // namespace ropeway
