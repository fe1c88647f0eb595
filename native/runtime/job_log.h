// The times of a pool's jobs, for working out how they would run on more cores than there are.
#pragma once

#include <chrono>
#include <utility>
#include <vector>

namespace ropeway {

struct LoggedJob {
  const char* name;
  double serial_seconds;  // Since the job before.
  std::vector<double> task_seconds;
};

struct JobLog {
  // Returns the seconds since the last call.
  double lap() {
    const auto now = std::chrono::steady_clock::now();
    return std::chrono::duration<double>(now - std::exchange(last_lap, now)).count();
  }

  std::vector<LoggedJob> jobs;
  std::chrono::steady_clock::time_point last_lap = std::chrono::steady_clock::now();
};

}  // namespace ropeway
