#include "runtime/numa.h"

#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace ropeway {

#if defined(__linux__)

NodeBinding::NodeBinding(const Node* node) {
  if (!node || sched_getaffinity(0, sizeof earlier_, &earlier_) != 0) return;
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  for (int cpu : node->cpus) CPU_SET(cpu, &cpus);
  is_bound_ = sched_setaffinity(0, sizeof cpus, &cpus) == 0;
}

NodeBinding::~NodeBinding() {
  if (is_bound_) sched_setaffinity(0, sizeof earlier_, &earlier_);
}

// `mbind` would cut the mapping up, and a process may have only so many.
void move_to_node(const void* address, int node_id) {
  constexpr int kMostPages = kHugePageBytes / 4096, kMoveUnshared = 2;  // MPOL_MF_MOVE
  const size_t page_bytes = sysconf(_SC_PAGESIZE), count = kHugePageBytes / page_bytes;
  const void* pages[kMostPages];
  int nodes[kMostPages], outcomes[kMostPages];
  for (size_t page = 0; page < count; ++page) {
    pages[page] = static_cast<const char*>(address) + page * page_bytes;
    nodes[page] = node_id;
  }
  syscall(SYS_move_pages, 0, count, pages, nodes, outcomes, kMoveUnshared);
}

#else

NodeBinding::NodeBinding(const Node*) {}
NodeBinding::~NodeBinding() {}
void move_to_node(const void*, int) {}

#endif

}  // namespace ropeway
