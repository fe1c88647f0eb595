#include "runtime/core_lender.h"

#include <sched.h>

#include <chrono>

namespace ropeway {

#if defined(__linux__)

namespace {

// Longer than most tasks. A worker that needs more may be waiting for a disk, and not for a core.
constexpr std::chrono::milliseconds kLoanTime{2};

// A running thread's clock counts nanoseconds, so two readings never agree.
bool is_stalled(clockid_t cpu_clock) {
  timespec first, second;
  return clock_gettime(cpu_clock, &first) == 0 && clock_gettime(cpu_clock, &second) == 0 &&
         first.tv_nsec == second.tv_nsec;
}

bool move_thread(pthread_t thread, int core) {
  cpu_set_t allowed, only;
  if (pthread_getaffinity_np(thread, sizeof allowed, &allowed) != 0) return false;
  CPU_ZERO(&only);
  CPU_SET(core, &only);
  return CPU_ISSET(core, &allowed) && pthread_setaffinity_np(thread, sizeof only, &only) == 0 &&
         pthread_setaffinity_np(thread, sizeof allowed, &allowed) == 0;
}

}  // namespace

// Realtime threads do not yield to others, and a sandbox's clocks may be too coarse to show a
// stall.
CoreLender::CoreLender(int thread_count) : threads_(thread_count) {
  cpu_set_t allowed;
  lends_ = sched_getaffinity(0, sizeof allowed, &allowed) == 0 &&
           CPU_COUNT(&allowed) <= thread_count && sched_getscheduler(0) == SCHED_OTHER &&
           !is_stalled(CLOCK_THREAD_CPUTIME_ID);
}

void CoreLender::begin_work(int thread) {
  if (!lends_) return;
  ThreadState& state = threads_[thread];
  clockid_t cpu_clock;
  state.thread = pthread_self();  // Thread 0 is whoever calls the pool.
  if (pthread_getcpuclockid(state.thread, &cpu_clock) != 0) return;
  state.cpu_clock.store(cpu_clock, std::memory_order_relaxed);
  state.core.store(sched_getcpu(), std::memory_order_release);
}

// Waits out a move, or the thread could exit in the middle of it, or start a child while pinned.
void CoreLender::end_work(int thread) {
  std::atomic<int>& core = threads_[thread].core;
  for (int seen = core; seen == kBeingMoved || !core.compare_exchange_strong(seen, kNoCore);) {
    sched_yield();
    seen = core;
  }
}

int CoreLender::fetch_if_stalled(ThreadState& state, int here, bool must_return) {
  int core = state.core;
  if (here < 0 || core < 0 || !is_stalled(state.cpu_clock)) return kNoCore;
  if (!state.core.compare_exchange_strong(core, kBeingMoved)) return kNoCore;
  const bool is_here = move_thread(state.thread, here);
  if (is_here && must_return) state.core_to_return_to = core;
  state.core = is_here ? here : core;
  return is_here ? core : kNoCore;
}

void CoreLender::lend_to_worker() {
  const int here = sched_getcpu();
  for (ThreadState& state : threads_) {
    if (fetch_if_stalled(state, here, true) == kNoCore) continue;
    // Not a sleep: on waking, this thread could displace the worker before it has left.
    const auto deadline = std::chrono::steady_clock::now() + kLoanTime;
    while (state.core != kNoCore && sched_getcpu() == here &&
           std::chrono::steady_clock::now() < deadline) {
      sched_yield();
    }
    if (sched_getcpu() != here) state.core_to_return_to = kNoCore;
    return;
  }
}

void CoreLender::end_loan(int thread) {
  std::atomic<int>& core = threads_[thread].core_to_return_to;
  if (core == kNoCore) return;
  if (const int lost = core.exchange(kNoCore); lost != kNoCore) move_thread(pthread_self(), lost);
}

void CoreLender::swap_with_caller() {
  const int lost = fetch_if_stalled(threads_[0], sched_getcpu(), false);
  if (lost != kNoCore) move_thread(pthread_self(), lost);
}

#else

CoreLender::CoreLender(int) {}
void CoreLender::begin_work(int) {}
void CoreLender::end_work(int) {}
void CoreLender::lend_to_worker() {}
void CoreLender::end_loan(int) {}
void CoreLender::swap_with_caller() {}

#endif

}  // namespace ropeway
