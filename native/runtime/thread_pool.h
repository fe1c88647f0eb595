// A persistent pool for jobs that last microseconds.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/core_lender.h"

namespace ropeway {

// Each thread starts on its own contiguous share of a job's tasks, so that it can prefetch what it
// will do next, and then takes tasks from the far end of the others' shares. A job is over when its
// tasks are, not when every thread has shown up: one that has lost its core holds up no task but
// the one it is in, and may be lent a core to finish that.
class ThreadPool {
 public:
  explicit ThreadPool(int thread_count);
  ~ThreadPool();

  int thread_count() const { return static_cast<int>(shares_.size()); }

  // The first task in the share of `thread`.
  int first_task(int task_count, int thread) const {
    return static_cast<int>(int64_t{task_count} * thread / thread_count());
  }

  // Calls `body(task, thread)` for every task. The caller is thread 0. One job at a time, and
  // `body` must not throw.
  template <class Body>
  void run(int task_count, const Body& body) {
    if (task_count <= 1 || thread_count() == 1) {
      for (int task = 0; task < task_count; ++task) body(task, 0);
      return;
    }
    job_ = {&body, [](const void* erased, int task, int thread) {
              (*static_cast<const Body*>(erased))(task, thread);
            }};
    run_job(task_count);
  }

  // For a task to name what its thread will read in a later job. Waiting for that job, the thread
  // draws it into its cache, so that memory stays busy while one thread works alone.
  void prefetch_while_idle(int thread, const void* memory, size_t byte_count) {
    const auto address = reinterpret_cast<uintptr_t>(memory);
    prefetches_[thread] = {address, address + byte_count};
  }

 private:
  struct alignas(128) PendingPrefetch {
    uintptr_t address = 0;
    uintptr_t end = 0;

    // False once it has all been fetched.
    bool fetch_some();
  };
  struct Job {
    const void* body;
    void (*call)(const void* body, int task, int thread);
  };
  // Unclaimed tasks as `end << 32 | begin`: one word, so that a claim is one atomic step.
  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};
  };
  // Where threads sleep once they have spun for long enough.
  struct alignas(128) Signal {
    std::atomic<int> sleeper_count{0};
    std::mutex mutex;
    std::condition_variable changed;

    // Calls `look_around` now and then while it spins.
    template <class Ready, class LookAround>
    void wait(const Ready& ready, const LookAround& look_around, PendingPrefetch& prefetch);
    void notify();
  };

  void run_job(int task_count);
  void drain(int thread);
  void work(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<PendingPrefetch> prefetches_;
  CoreLender lender_;
  Job job_{};  // Read only after claiming a task, which keeps the job from ending.
  alignas(128) std::atomic<uint64_t> job_number_{0};
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> unfinished_count_{0};
  Signal job_posted_;
  Signal job_finished_;
  std::vector<std::thread> workers_;
};

}  // namespace ropeway
