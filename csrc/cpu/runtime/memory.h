// Large buffers. Page faults on fresh memory can cost more than the kernel that fills it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "cpu/runtime/parallel.h"

namespace ndsparse::cpu {

constexpr uintptr_t kHugePage = uintptr_t{2} << 20;

// Call before the first write. NumPy asks for huge pages on its own arrays; XLA does not.
inline void PreferHugePages([[maybe_unused]] void* start, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE

  const auto address = reinterpret_cast<uintptr_t>(start);
  const uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (address + bytes) & ~(kHugePage - 1);
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// PreferHugePages, and a phase that maps a fresh buffer of a few huge pages per thread. Otherwise
// several threads would clear each page, and one would take all the small pages at either end.
Phase MapPages(ffi::ThreadPool& pool, void* start, size_t bytes);

constexpr std::align_val_t kScratchAlignment{64};

struct FreeScratch {
  void operator()(char* data) const { ::operator delete(data, kScratchAlignment); }
};
using Scratch = std::unique_ptr<char, FreeScratch>;

// Uninitialised, and aligned to a cache line.
inline Scratch AllocateScratch(size_t bytes) {
  Scratch scratch(static_cast<char*>(::operator new(bytes, kScratchAlignment)));
  PreferHugePages(scratch.get(), bytes);
  return scratch;
}

}  // namespace ndsparse::cpu
