// Parallel loops on XLA's thread pool.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <initializer_list>

#include "common/handler.h"

namespace ndsparse::cpu {

inline int64_t ThreadCount(ffi::ThreadPool& pool) {
  return std::max<int64_t>(1, pool.num_threads());
}

struct Phase {
  int64_t count;
  std::function<void(int64_t)> task;
};

// Like a ParallelFor for each phase in turn, except that threads are woken only once.
void RunPhases(ffi::ThreadPool& pool, std::initializer_list<Phase> phases);

// Runs task(0) .. task(count - 1) in any order and returns when all are done, rethrowing the first
// exception. Tasks must not wait for each other, but may start loops of their own.
template <typename Task>
void ParallelFor(ffi::ThreadPool& pool, int64_t count, const Task& task) {
  if (count > 1 && ThreadCount(pool) > 1) return RunPhases(pool, {{count, std::cref(task)}});
  for (int64_t i = 0; i < count; ++i) task(i);
}

}  // namespace ndsparse::cpu
