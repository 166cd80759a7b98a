// Parallel loops on XLA's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <thread>

#include "common/handler.h"

namespace ndsparse::cpu {

inline int64_t ThreadCount(ffi::ThreadPool& pool) {
  return std::max<int64_t>(1, pool.num_threads());
}

// Runs task(0) .. task(count - 1) and returns when all are done, rethrowing the first exception.
//
// The caller may itself be a pool thread, so waiting for queued work could deadlock. It takes tasks
// alongside the helpers instead, and waits only for tasks that a running thread has claimed.
template <typename Task>
void ParallelFor(ffi::ThreadPool& pool, int64_t count, const Task& task) {
  const int64_t helpers = std::min(ThreadCount(pool), count) - 1;
  if (helpers <= 0) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  struct Progress {
    std::atomic<int64_t> claimed{0}, finished{0};
    std::atomic<bool> failed{false};
    std::exception_ptr error;
  };
  // A helper may start after this function returns: it then claims nothing and never sees `task`.
  const auto progress = std::make_shared<Progress>();
  const auto work = [progress, count, task = &task] {
    for (int64_t i; (i = progress->claimed.fetch_add(1)) < count; progress->finished.fetch_add(1)) {
      try {
        (*task)(i);
      } catch (...) {
        if (!progress->failed.exchange(true)) progress->error = std::current_exception();
      }
    }
  };
  for (int64_t i = 0; i < helpers; ++i) pool.Schedule([work] { work(); });
  work();
  while (progress->finished.load() < count) std::this_thread::yield();
  if (progress->failed.load()) std::rethrow_exception(progress->error);
}

}  // namespace ndsparse::cpu
