// Every task must run once, on a thread that nothing else is using, and its writes must reach the
// caller. No thread is left pinned. The counts are plain integers, so that ThreadSanitizer sees
// any race.
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <numeric>
#include <random>

#include "runtime/thread_pool.h"

int allowed_core_count() {
#if defined(__linux__)
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return 0;
}

// Within a task, a thread may be in the middle of a move.
bool gets_cores_back(int core_count) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  while (allowed_core_count() != core_count) {
    if (std::chrono::steady_clock::now() > end) return false;
    std::this_thread::yield();
  }
  return true;
}

void take_long(bool sleeps) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(3);
  if (sleeps) std::this_thread::sleep_until(end);
  while (std::chrono::steady_clock::now() < end) continue;
}

bool runs_more_tasks_than_shares_can_count() {
  std::vector<int> runs(300'000);
  ropeway::ThreadPool(2).run(runs.size(), [&](int task, int) { ++runs[task]; });
  return std::ranges::count(runs, 1) == std::ssize(runs);
}

// Two nodes of one core each, which is the one that we are on.
bool binds_threads_to_nodes([[maybe_unused]] int core_count) {
#if defined(__linux__)
  const int core = sched_getcpu();
  ropeway::ThreadPool pool(3, {{0, {core}, 1}, {1, {core}, 2}});
  std::atomic<int> bound_count = 0, arrived_count = 0;
  {
    const ropeway::NodeBinding binding(pool.node_of(0));
    pool.run(3, [&](int, int thread) {
      bound_count += allowed_core_count() == 1 && pool.node_of(thread)->id == (thread > 0);
      for (++arrived_count; arrived_count < 3;) std::this_thread::yield();
    });
  }
  return bound_count == 3 && allowed_core_count() == core_count;
#else
  return true;
#endif
}

int main() {
  const int core_count = allowed_core_count();
  std::mt19937 random(1);
  for (int thread_count : {1, 2, 3, 8, 21}) {
    ropeway::ThreadPool pool(thread_count);
    for (int job = 0; job < 2000; ++job) {
      std::vector<int> runs(random() % 40), runs_by_thread(thread_count);
      // A task that sleeps is offered a loan. One that spins is too, if threads outnumber cores.
      const int slow_task = job % 10 == 0 ? random() % 40 : -1;
      // Pauses longer than a spin send the workers, and then the caller, to sleep.
      if (job % 70 == 0) std::this_thread::sleep_for(std::chrono::microseconds(300));
      pool.run(runs.size(), [&](int task, int thread) {
        if (task == slow_task) take_long(job % 20 == 0);
        runs[task] += gets_cores_back(core_count);
        ++runs_by_thread[thread];
      });
      const int total = std::accumulate(runs_by_thread.begin(), runs_by_thread.end(), 0);
      if (total != std::ssize(runs) || std::ranges::count(runs, 1) != total ||
          allowed_core_count() != core_count) {
        std::printf("FAILED in job %d of %d threads\n", job, thread_count);
        return 1;
      }
    }
  }
  if (!runs_more_tasks_than_shares_can_count() || !binds_threads_to_nodes(core_count)) {
    std::puts("FAILED with many tasks, or with nodes");
    return 1;
  }
  std::puts("ok     thread pool");
}
