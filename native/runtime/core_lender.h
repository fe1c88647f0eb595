// Which core each thread of a pool is working on, and the loan of a core to one that lost its own.
//
// A thread that is descheduled in the middle of a task holds up the whole job, and Linux leaves a
// thread that ran so recently where it is, even with another core idle. So a thread that is waiting
// moves it. This does nothing on other systems, or where the pool leaves cores to spare.
#pragma once

#include <pthread.h>

#include <atomic>
#include <ctime>
#include <vector>

namespace ropeway {

class CoreLender {
 public:
  explicit CoreLender(int thread_count);

  // Between these a thread may hold a task. Only then can another move it.
  void begin_work(int thread);
  void end_work(int thread);

  // For thread 0: lets a worker that has lost its core finish its task on this one.
  void lend_to_worker();
  // For a worker that has ended its work: gives such a core back.
  void end_loan(int thread);
  // For an idle worker: changes places with thread 0 if that has lost its core.
  void swap_with_caller();

 private:
  static constexpr int kNoCore = -1, kBeingMoved = -2;

  struct alignas(128) ThreadState {
    std::atomic<int> core{kNoCore};
    std::atomic<int> core_to_return_to{kNoCore};
    std::atomic<clockid_t> cpu_clock{};
    pthread_t thread{};
  };

  // Brings a working thread that is not running to `here`. Returns the core it left, or kNoCore.
  static int fetch_if_stalled(ThreadState& state, int here, bool must_return);

  std::vector<ThreadState> threads_;
  bool lends_ = false;
};

}  // namespace ropeway
