#include "cpu/parallel.h"

#include <atomic>
#include <exception>
#include <memory>
#include <thread>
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
// alongside the helpers instead, and waits only for tasks that a running thread has claimed.
//
// A helper may start after the caller has returned. It then claims nothing, and so never touches
// the pool or the task, which live only as long as the call.
class Loop : public std::enable_shared_from_this<Loop> {
 public:
  Loop(ffi::ThreadPool& pool, int64_t count, const std::function<void(int64_t)>& task)
      : pool_(pool),
        task_(task),
        threads_(std::min(ThreadCount(pool), count)),
        stretches_(threads_),
        unfinished_(count) {
    for (int64_t i = 0; i < threads_; ++i) {
      stretches_[i].next = count * i / threads_;
      stretches_[i].end = count * (i + 1) / threads_;
    }
  }

  void Work(int64_t thread) {
    int64_t done = 0;
    for (int64_t step = 0; step < threads_; ++step) {
      Stretch& stretch = stretches_[(thread + step) % threads_];
      for (int64_t i; stretch.next < stretch.end && (i = stretch.next++) < stretch.end; ++done) {
        try {
          if (done == 0) WakeHelpersOf(thread);
          task_(i);
        } catch (...) {
          if (!failed_.exchange(true)) error_ = std::current_exception();
        }
      }
    }
    unfinished_ -= done;
  }

  void Wait() const {
    while (unfinished_ > 0) std::this_thread::yield();
    if (failed_) std::rethrow_exception(error_);
  }

 private:
  void WakeHelpersOf(int64_t thread) {
    const int64_t first = thread * kWakesPerThread + 1;
    for (int64_t helper = first; helper < std::min(first + kWakesPerThread, threads_); ++helper) {
      pool_.Schedule([loop = shared_from_this(), helper] { loop->Work(helper); });
    }
  }

  ffi::ThreadPool& pool_;
  const std::function<void(int64_t)>& task_;
  const int64_t threads_;
  std::vector<Stretch> stretches_;
  std::atomic<int64_t> unfinished_;
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
};

}  // namespace

void RunOnPool(ffi::ThreadPool& pool, int64_t count, const std::function<void(int64_t)>& task) {
  const auto loop = std::make_shared<Loop>(pool, count, task);
  loop->Work(0);
  loop->Wait();
}

}  // namespace ndsparse::cpu
