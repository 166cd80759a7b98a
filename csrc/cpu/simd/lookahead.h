// When, and how far ahead, to prefetch.
#pragma once

#include "cpu/simd/kernels.h"
#include "cpu/simd/vector.h"

namespace ndsparse::cpu::NDSPARSE_ISA {

// Readers take a block in one burst, which would leave arithmetic waiting for memory and memory
// waiting for arithmetic. So each loop over a block fetches the indices of a later one.
NDSPARSE_INLINE void PrefetchStream(Stream stream, int64_t entry) {
  __builtin_prefetch(stream.data + (entry + 2 * kBlockEntries) * stream.item_bytes, 0, 2);
}

// Below the size of a typical L2 cache, prefetches only take up load slots.
NDSPARSE_INLINE bool OutgrowsCache(Range rows, int64_t row_bytes) {
  return (rows.end - rows.begin) * row_bytes > kTypicalL2Bytes;
}

// Whether a row can end on a line that whole steps from its start would miss.
NDSPARSE_INLINE bool StraddlesLines(int64_t row_bytes) {
  return row_bytes % kCacheLine != 0 && (row_bytes & (row_bytes - 1)) != 0;
}

// Keeps a few dozen lines in flight.
constexpr int EntriesAhead(int64_t row_bytes) {
  return row_bytes <= 64 ? 32 : row_bytes <= 128 ? 16 : row_bytes <= 512 ? 8 : 4;
}

}  // namespace ndsparse::cpu::NDSPARSE_ISA
