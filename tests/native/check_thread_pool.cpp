// Every task must run once, on a thread that nothing else is using, and its writes must reach the
// caller. The counts are plain integers, so that ThreadSanitizer sees any race.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <numeric>
#include <random>

#include "thread_pool.h"

int main() {
  std::mt19937 random(1);
  for (int thread_count : {1, 2, 3, 8}) {
    ropeway::ThreadPool pool(thread_count);
    for (int job = 0; job < 2000; ++job) {
      std::vector<int> runs(random() % 40), runs_by_thread(thread_count);
      const int slow_task = job % 50 == 0 ? random() % 40 : -1;
      // Pauses longer than a spin send the workers, and then the caller, to sleep.
      if (job % 70 == 0) std::this_thread::sleep_for(std::chrono::microseconds(300));
      pool.run(runs.size(), [&](int task, int thread) {
        if (task == slow_task) std::this_thread::sleep_for(std::chrono::microseconds(300));
        ++runs[task];
        ++runs_by_thread[thread];
      });
      const int total = std::accumulate(runs_by_thread.begin(), runs_by_thread.end(), 0);
      if (total != std::ssize(runs) || std::ranges::count(runs, 1) != total) {
        std::printf("FAILED in job %d of %d threads\n", job, thread_count);
        return 1;
      }
    }
  }
  std::puts("ok     thread pool");
}
