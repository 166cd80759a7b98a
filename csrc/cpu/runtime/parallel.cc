#include "cpu/runtime/parallel.h"

#include <atomic>
#include <exception>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

namespace ndsparse::cpu {
namespace {

// Waking a thread takes microseconds, so helpers wake each other as a tree.
constexpr int64_t kWakesPerThread = 4;

// Each thread starts on its own stretch of the tasks before it helps with the others'. Neighbouring
// tasks write neighbouring memory, and threads that fault on one fresh huge page all clear it.
struct alignas(64) Stretch {
  std::atomic<int64_t> next;
  int64_t end;
};

// The caller may itself be a pool thread, so waiting for queued work could deadlock. It takes tasks
// alongside the helpers instead, and any thread waits only for tasks that a running one has
// claimed.
//
// A helper may start after the caller has returned. It then claims nothing, and so never touches
// the pool or the phases, which live only as long as the call.
class Loop : public std::enable_shared_from_this<Loop> {
 public:
  Loop(ffi::ThreadPool& pool, const std::vector<const Phase*>& phases, int64_t threads)
      : pool_(pool),
        phases_(phases),
        threads_(threads),
        stretches_(phases.size() * threads),
        unfinished_(phases.size()) {
    for (size_t phase = 0; phase < phases.size(); ++phase) {
      const int64_t count = unfinished_[phase] = phases_[phase]->count;
      for (int64_t i = 0; i < threads; ++i) {
        stretches_[phase * threads + i].next = count * i / threads;
        stretches_[phase * threads + i].end = count * (i + 1) / threads;
      }
    }
  }

  void Work(int64_t thread) {
    bool has_woken_helpers = false;
    for (size_t phase = 0; phase < unfinished_.size(); ++phase) {
      if (phase > 0) WaitFor(phase - 1);
      int64_t done = 0;
      for (int64_t step = 0; step < threads_; ++step) {
        Stretch& stretch = stretches_[phase * threads_ + (thread + step) % threads_];
        for (int64_t i; stretch.next < stretch.end && (i = stretch.next++) < stretch.end; ++done) {
          try {
            if (!std::exchange(has_woken_helpers, true)) WakeHelpersOf(thread);
            if (!failed_) phases_[phase]->task(i);
          } catch (...) {
            if (!failed_.exchange(true)) error_ = std::current_exception();
          }
        }
      }
      unfinished_[phase] -= done;
    }
  }

  void Finish() const {
    WaitFor(unfinished_.size() - 1);
    if (failed_) std::rethrow_exception(error_);
  }

 private:
  void WaitFor(size_t phase) const {
    while (unfinished_[phase] > 0) std::this_thread::yield();
  }

  void WakeHelpersOf(int64_t thread) {
    const int64_t first = thread * kWakesPerThread + 1;
    for (int64_t helper = first; helper < std::min(first + kWakesPerThread, threads_); ++helper) {
      pool_.Schedule([loop = shared_from_this(), helper] { loop->Work(helper); });
    }
  }

  ffi::ThreadPool& pool_;
  std::vector<const Phase*> phases_;
  const int64_t threads_;
  std::vector<Stretch> stretches_;
  std::vector<std::atomic<int64_t>> unfinished_;
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
};

}  // namespace

void RunPhases(ffi::ThreadPool& pool, std::initializer_list<Phase> phases) {
  std::vector<const Phase*> with_tasks;
  int64_t most = 0;
  for (const Phase& phase : phases) {
    if (phase.count > 0) with_tasks.push_back(&phase);
    most = std::max(most, phase.count);
  }
  if (most == 0) return;
  const auto loop = std::make_shared<Loop>(pool, with_tasks, std::min(ThreadCount(pool), most));
  loop->Work(0);
  loop->Finish();
}

}  // namespace ndsparse::cpu
