// A persistent pool for jobs that last microseconds.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "runtime/core_lender.h"
#include "runtime/job_log.h"
#include "runtime/numa.h"

namespace ropeway {

// Each thread starts on its own contiguous share of a job's tasks, so that it can prefetch what it
// will do next, and then takes tasks from the far end of the others' shares. A job is over when its
// tasks are, not when every thread has shown up: one that has lost its core holds up no task but
// the one it is in, and may be lent a core to finish that.
//
// Threads are in teams of neighbours. One looks at its own team's shares and at one in each other
// team, and reports to that team's counter, so no line of memory is written by every thread.
class ThreadPool {
 public:
  // Threads are numbered node by node. Without `nodes` they may run anywhere.
  explicit ThreadPool(int thread_count, std::vector<Node> nodes = {});
  ~ThreadPool();

  int thread_count() const { return static_cast<int>(shares_.size()); }
  const std::vector<Node>& nodes() const { return nodes_; }
  // The first thread of each node, or of the one that stands for none, and then `thread_count()`.
  std::span<const int> node_starts() const { return node_starts_; }
  // The node that `thread` belongs on, or null. The caller is to bind itself to that of thread 0.
  const Node* node_of(int thread) const;

  // The first task in the share of `thread`.
  int first_task(int task_count, int thread) const {
    return static_cast<int>(int64_t{task_count} * thread / thread_count());
  }

  // Calls `body(task, thread)` for every task. The caller is thread 0. One job at a time, and
  // `body` must not throw.
  template <class Body>
  void run(int task_count, const Body& body, const char* name = __builtin_FUNCTION()) {
    if (!log_ && (task_count <= 1 || thread_count() == 1)) {
      for (int task = 0; task < task_count; ++task) body(task, 0);
      return;
    }
    job_ = {&body, [](const void* erased, int task, int thread) {
              (*static_cast<const Body*>(erased))(task, thread);
            }};
    log_ ? run_logged(task_count, name) : run_shared(task_count);
  }

  // Between these the caller runs every task itself, as the thread whose share it is in.
  void start_log() { log_.emplace(); }
  std::vector<LoggedJob> end_log();

  // For a task to name what its thread will read in a later job. Waiting for that job, the thread
  // draws it into its cache, so that memory stays busy while one thread works alone. The bytes
  // may be split among streams that start `stream_stride_bytes` apart.
  void prefetch_while_idle(int thread, const void* memory, size_t byte_count, int stream_count = 1,
                           size_t stream_stride_bytes = 0) {
    const auto address = reinterpret_cast<uintptr_t>(memory);
    prefetches_[thread] = {address, address + byte_count / stream_count, stream_count,
                           stream_stride_bytes};
  }

 private:
  struct alignas(128) PendingPrefetch {
    uintptr_t address = 0;
    uintptr_t end = 0;  // of the first stream
    int stream_count = 1;
    size_t stream_stride_bytes = 0;

    // False once it has all been fetched.
    bool fetch_some();
  };
  struct Job {
    const void* body;
    void (*call)(const void* body, int task, int thread);
    int first_task = 0;
  };
  struct alignas(8) Posting {
    uint32_t job_number;
    int32_t task_count;

    bool operator==(const Posting&) const = default;
  };
  // One word, so that a claim is one atomic step. What is left from an earlier job stands for no
  // claims, so posting a job writes to no share.
  struct alignas(8) Claims {
    uint32_t job_number;
    uint16_t from_front;
    uint16_t from_back;
  };
  struct alignas(128) Share {
    std::atomic<Claims> claims{};
  };
  struct alignas(128) Team {
    std::atomic<int> done_count{0};  // Back at 0 once all its shares are done.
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

  void run_logged(int task_count, const char* name);
  void run_shared(int task_count);
  void post(int task_count);
  int team_task_count(int team, int task_count) const;
  int drain_share(Posting posting, int owner, int thread);
  void drain_team(Posting posting, int team, int share_count, int thread);
  void drain(Posting posting, int thread, bool every_share);
  void work(int thread);
  void stop();

  std::vector<Share> shares_;
  const int team_size_;
  std::vector<Team> teams_;
  const std::vector<Node> nodes_;
  std::vector<int> node_starts_;
  std::optional<JobLog> log_;
  std::vector<PendingPrefetch> prefetches_;
  CoreLender lender_;
  alignas(128) Job job_{};  // Read only after claiming a task, which keeps the job from ending.
  std::atomic<Posting> posting_{};
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<uint64_t> unfinished_teams_{0};  // A bit for each.
  Signal job_posted_;
  Signal job_finished_;
  std::vector<std::thread> workers_;
};

}  // namespace ropeway
