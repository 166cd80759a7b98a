#include "cpu/runtime/memory.h"

#include <vector>

namespace ndsparse::cpu {

Phase MapPages([[maybe_unused]] ffi::ThreadPool& pool, void* start, size_t bytes) {
  PreferHugePages(start, bytes);
#ifdef MADV_POPULATE_WRITE
  // A multiple of every size of small page.
  constexpr uintptr_t kSmallPages = 256 << 10;
  // With more pages than this, threads rarely meet, and a page is best cleared just before its use.
  constexpr int64_t kMostPagesPerThread = 4;
  const int64_t pages = bytes / kHugePage;
  if (pages < 2 || pages > kMostPagesPerThread * ThreadCount(pool)) return {};
  const uintptr_t begin =
      (reinterpret_cast<uintptr_t>(start) + kSmallPages - 1) & ~(kSmallPages - 1);
  const uintptr_t end = (reinterpret_cast<uintptr_t>(start) + bytes) & ~(kSmallPages - 1);
  unsigned char is_mapped;
  if (mincore(reinterpret_cast<void*>(end - kHugePage), 1, &is_mapped) != 0 || is_mapped & 1)
    return {};

  std::vector<uintptr_t> edges{begin};
  for (uintptr_t at = begin; at < end; edges.push_back(at)) {
    at += at % kHugePage == 0 && at + kHugePage <= end ? kHugePage : kSmallPages;
  }
  return {static_cast<int64_t>(edges.size()) - 1, [edges](int64_t i) {
            madvise(reinterpret_cast<void*>(edges[i]), edges[i + 1] - edges[i],
                    MADV_POPULATE_WRITE);
          }};
#else
  return {};
#endif
}

}  // namespace ndsparse::cpu
