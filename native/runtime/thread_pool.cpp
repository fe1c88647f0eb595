#include "runtime/thread_pool.h"

#include <chrono>
#include <stdexcept>

namespace ropeway {
namespace {

// Longer than the gaps within a forward pass, and shorter than the gap between two of them, when
// the core is better spent on HTTP.
constexpr std::chrono::microseconds kSpinTime{100};
// About what moving a thread costs.
constexpr std::chrono::microseconds kLookAroundTime{25};
constexpr int kSpinsPerClockRead = 32;
constexpr int kLineBytes = 64, kLinesPerSpin = 2;
constexpr int kMaxThreads = 1024;

void pause_briefly() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Takes the first or the last task of a range. Returns -1 if there is none.
int claim(std::atomic<uint64_t>& range, bool from_front) {
  uint64_t seen = range.load(std::memory_order_relaxed);
  while (true) {
    const auto begin = static_cast<uint32_t>(seen), end = static_cast<uint32_t>(seen >> 32);
    if (begin == end) return -1;
    const uint64_t rest = from_front ? seen + 1 : seen - (uint64_t{1} << 32);
    if (range.compare_exchange_weak(seen, rest, std::memory_order_acquire)) {
      return static_cast<int>(from_front ? begin : end - 1);
    }
  }
}

int checked_thread_count(int count) {
  if (count < 1 || count > kMaxThreads) throw std::invalid_argument("threads must be 1 to 1024");
  return count;
}

}  // namespace

bool ThreadPool::PendingPrefetch::fetch_some() {
  if (address >= end) return false;
  for (int line = 0; line < kLinesPerSpin; ++line, address += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  }
  return true;
}

template <class Ready, class LookAround>
void ThreadPool::Signal::wait(const Ready& ready, const LookAround& look_around,
                              PendingPrefetch& prefetch) {
  for (int looks_left = kSpinTime / kLookAroundTime; looks_left > 0; --looks_left) {
    if (ready()) return;
    const auto deadline = std::chrono::steady_clock::now() + kLookAroundTime;
    do {
      for (int spin = 0; spin < kSpinsPerClockRead; ++spin) {
        if (ready()) return;
        if (!prefetch.fetch_some()) pause_briefly();
      }
    } while (std::chrono::steady_clock::now() < deadline);
    look_around();
  }
  std::unique_lock lock(mutex);
  ++sleeper_count;
  changed.wait(lock, ready);
  --sleeper_count;
}

void ThreadPool::Signal::notify() {
  if (sleeper_count.load() == 0) return;
  {
    std::lock_guard lock(mutex);
  }  // A sleeper that has counted itself is now really waiting.
  changed.notify_all();
}

ThreadPool::ThreadPool(int thread_count)
    : shares_(checked_thread_count(thread_count)),
      prefetches_(thread_count),
      lender_(thread_count) {
  try {
    for (int thread = 1; thread < thread_count; ++thread) {
      workers_.emplace_back([this, thread] { work(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++job_number_;
  job_posted_.notify();
  for (auto& worker : workers_) worker.join();
}

void ThreadPool::run_job(int task_count) {
  unfinished_count_.store(task_count, std::memory_order_relaxed);
  for (int thread = 0; thread < thread_count(); ++thread) {
    const uint64_t begin = first_task(task_count, thread), end = first_task(task_count, thread + 1);
    shares_[thread].range.store(end << 32 | begin, std::memory_order_release);
  }
  ++job_number_;
  job_posted_.notify();
  drain(0);
  job_finished_.wait([this] { return unfinished_count_.load() == 0; },
                     [this] { lender_.lend_to_worker(); }, prefetches_[0]);
}

void ThreadPool::drain(int thread) {
  int done_count = 0;
  lender_.begin_work(thread);
  for (int offset = 0; offset < thread_count(); ++offset) {
    auto& range = shares_[(thread + offset) % thread_count()].range;
    for (int task; (task = claim(range, offset == 0)) >= 0; ++done_count) {
      job_.call(job_.body, task, thread);
    }
  }
  lender_.end_work(thread);
  if (done_count > 0 && unfinished_count_.fetch_sub(done_count) == done_count) {
    job_finished_.notify();
  }
}

void ThreadPool::work(int thread) {
  for (uint64_t seen = 0;;) {
    job_posted_.wait([&] { return job_number_.load() != seen; },
                     [&] {
                       if (thread == 1) lender_.swap_with_caller();  // One is enough to watch it.
                     },
                     prefetches_[thread]);
    seen = job_number_.load();
    if (stopping_) return;
    drain(thread);
    lender_.end_loan(thread);
  }
}

}  // namespace ropeway
