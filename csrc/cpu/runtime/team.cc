#include "cpu/runtime/team.h"

#include <algorithm>

#include "cpu/runtime/parallel.h"

namespace ndsparse::cpu {
namespace {

// Less work than this is done before another thread has woken up.
constexpr int64_t kWorkPerTask = 16384;
// Spare tasks even out elements of unequal cost, and threads that start late.
constexpr int64_t kTasksPerThread = 4;

}  // namespace

void Team::SplitOverThreads(int64_t count, const std::function<void(Share)>& body) const {
  ParallelFor(pool_, parts_, [&](int64_t part) {
    body({part, Boundary(count, part), Boundary(count, part + 1)});
  });
}

void ForElements(ffi::ThreadPool& pool, int64_t elements, int64_t work,
                 const std::function<void(const Team&, int64_t, int64_t)>& body) {
  const int64_t threads = ThreadCount(pool);
  const int64_t most_runs = std::min(elements, threads == 1 ? 1 : threads * kTasksPerThread);
  const int64_t runs = std::clamp<int64_t>(elements * work / kWorkPerTask, 1, most_runs);
  const int64_t parts = elements % threads == 0 || elements >= threads * kTasksPerThread
                            ? 1
                            : std::clamp<int64_t>(work / kWorkPerTask, 1, threads);
  const Team team(pool, parts);
  ParallelFor(pool, runs,
              [&](int64_t run) { body(team, elements * run / runs, elements * (run + 1) / runs); });
}

}  // namespace ndsparse::cpu
