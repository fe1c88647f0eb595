#include "runtime/thread_pool.h"

#include <algorithm>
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
constexpr int kMinTeamSize = 8, kMaxTeams = 64;
constexpr int kMaxShareTasks = UINT16_MAX;

void pause_briefly() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

int checked_thread_count(int count) {
  if (count < 1 || count > kMaxThreads) throw std::invalid_argument("threads must be 1 to 1024");
  return count;
}

std::vector<int> find_node_starts(const std::vector<Node>& nodes, int thread_count) {
  if (nodes.empty()) return {0, thread_count};
  std::vector<int> starts = {0};
  for (const Node& node : nodes)
    starts.push_back(starts.back() + checked_thread_count(node.thread_count));
  if (starts.back() != thread_count)
    throw std::invalid_argument("the nodes do not fit the threads");
  return starts;
}

}  // namespace

bool ThreadPool::PendingPrefetch::fetch_some() {
  if (address >= end) return false;
  for (int line = 0; line < kLinesPerSpin; ++line, address += kLineBytes) {
    for (int stream = 0; stream < stream_count; ++stream) {
      __builtin_prefetch(reinterpret_cast<const void*>(address + stream * stream_stride_bytes), 0,
                         2);
    }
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

ThreadPool::ThreadPool(int thread_count, std::vector<Node> nodes)
    : shares_(checked_thread_count(thread_count)),
      team_size_(std::max(kMinTeamSize, (thread_count + kMaxTeams - 1) / kMaxTeams)),
      teams_((thread_count + team_size_ - 1) / team_size_),
      nodes_(std::move(nodes)),
      node_starts_(find_node_starts(nodes_, thread_count)),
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
  post(0);
  for (auto& worker : workers_) worker.join();
}

const Node* ThreadPool::node_of(int thread) const {
  if (nodes_.empty()) return nullptr;
  return &nodes_[std::ranges::upper_bound(node_starts_, thread) - node_starts_.begin() - 1];
}

std::vector<LoggedJob> ThreadPool::end_log() {
  return std::exchange(log_, std::nullopt).value_or(JobLog{}).jobs;
}

void ThreadPool::run_logged(int task_count, const char* name) {
  LoggedJob& job = log_->jobs.emplace_back(LoggedJob{name, log_->lap(), {}});
  job.task_seconds.resize(task_count);
  log_->lap();
  for (int task = 0, thread = 0; task < task_count; ++task) {
    while (task >= first_task(task_count, thread + 1)) ++thread;
    job_.call(job_.body, task, thread);
    job.task_seconds[task] = log_->lap();
  }
}

void ThreadPool::run_shared(int task_count) {
  for (int left = task_count; left > 0;) {
    const int count = std::min(left, kMaxShareTasks * thread_count());
    job_.first_task = task_count - left;
    left -= count;
    post(count);
    const Posting posting = posting_.load(std::memory_order_relaxed);
    drain(posting, 0, false);
    job_finished_.wait([this] { return unfinished_teams_.load() == 0; },
                       [&] {
                         drain(posting, 0, true);  // A whole team may be asleep.
                         lender_.lend_to_worker();
                       },
                       prefetches_[0]);
  }
}

void ThreadPool::post(int task_count) {
  uint32_t job_number = posting_.load(std::memory_order_relaxed).job_number + 1;
  if (job_number == 0) {  // The numbers start again, and no old claim may pass for a new one.
    for (Share& share : shares_) share.claims = Claims{};
    ++job_number;
  }
  uint64_t teams = 0;
  for (int team = 0; team < std::ssize(teams_); ++team) {
    teams |= uint64_t{team_task_count(team, task_count) > 0} << team;
  }
  unfinished_teams_.store(teams, std::memory_order_relaxed);
  posting_ = Posting{job_number, task_count};
  job_posted_.notify();
}

int ThreadPool::team_task_count(int team, int task_count) const {
  return first_task(task_count, std::min((team + 1) * team_size_, thread_count())) -
         first_task(task_count, team * team_size_);
}

// Runs a share's tasks, from the front if it is the thread's own. Returns how many it ran.
int ThreadPool::drain_share(Posting posting, int owner, int thread) {
  const int begin = first_task(posting.task_count, owner);
  const int end = first_task(posting.task_count, owner + 1);
  std::atomic<Claims>& claims = shares_[owner].claims;
  int done_count = 0;
  while (begin < end) {
    Claims seen = claims.load(std::memory_order_acquire), next = seen;
    if (seen.job_number != posting.job_number) {
      if (posting_.load() != posting) break;  // This thread is late.
      next = {posting.job_number, 0, 0};
    }
    if (begin + next.from_front == end - next.from_back) break;
    const int task = owner == thread ? begin + next.from_front++ : end - ++next.from_back;
    if (!claims.compare_exchange_weak(seen, next, std::memory_order_acq_rel)) continue;
    job_.call(job_.body, job_.first_task + task, thread);
    ++done_count;
  }
  return done_count;
}

// Drains some of a team's shares, from the one that has the same place there as `thread` in its
// own.
void ThreadPool::drain_team(Posting posting, int team, int share_count, int thread) {
  const int first = team * team_size_, size = std::min(team_size_, thread_count() - first);
  int done_count = 0;
  for (int offset = 0; offset < std::min(share_count, size); ++offset) {
    done_count += drain_share(posting, first + (thread % team_size_ + offset) % size, thread);
  }
  std::atomic<int>& total = teams_[team].done_count;
  if (done_count == 0 || (total += done_count) < team_task_count(team, posting.task_count)) return;
  total.store(0, std::memory_order_relaxed);
  if ((unfinished_teams_ &= ~(uint64_t{1} << team)) == 0) job_finished_.notify();
}

void ThreadPool::drain(Posting posting, int thread, bool every_share) {
  const int own_team = thread / team_size_, team_count = teams_.size();
  lender_.begin_work(thread);
  drain_team(posting, own_team, team_size_, thread);
  for (int offset = 1; offset < team_count; ++offset) {
    const int team = (own_team + offset) % team_count;
    if (unfinished_teams_.load(std::memory_order_relaxed) >> team & 1) {
      drain_team(posting, team, every_share ? team_size_ : 1, thread);
    }
  }
  lender_.end_work(thread);
}

void ThreadPool::work(int thread) {
  const NodeBinding binding(node_of(thread));
  for (Posting seen{};;) {
    job_posted_.wait([&] { return posting_.load() != seen; },
                     [&] {
                       if (thread == 1) lender_.swap_with_caller();  // One is enough to watch it.
                     },
                     prefetches_[thread]);
    seen = posting_.load();
    if (stopping_) return;
    drain(seen, thread, false);
    lender_.end_loan(thread);
  }
}

}  // namespace ropeway
