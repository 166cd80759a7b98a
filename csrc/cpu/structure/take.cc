// Gathering rows of values. Only their size in bytes matters.
#include <cstring>

#include "cpu/runtime/binding.h"
#include "cpu/runtime/team.h"

namespace ndsparse::cpu {
namespace {

// All ones if 0 <= position < count, else zero. Negating a comparison would compile to `sbb`, which
// on Intel's processors waits for the register's last value, and so puts the loads in single file.
int64_t MaskIfBelow(uint64_t position, uint64_t count) {
  return static_cast<int64_t>((position - count) & ~position) >> 63;
}

// Absent positions are common and unpredictable after a merge, so they are masked, not branched on.
template <typename Word, typename Index>
void TakeWords(const char* values, int64_t count, const Index* source, Share share, char* taken) {
  for (int64_t i = share.begin; i < share.end; ++i) {
    const int64_t mask = MaskIfBelow(source[i], count);
    Word word;
    std::memcpy(&word, values + (source[i] & mask) * sizeof(Word), sizeof(Word));
    word &= mask;
    std::memcpy(taken + i * sizeof(Word), &word, sizeof(Word));
  }
}

template <typename Index>
void TakeShare(const char* values, int64_t count, int64_t row_bytes, const Index* source,
               Share share, char* taken) {
  if (row_bytes == 1) return TakeWords<uint8_t>(values, count, source, share, taken);
  if (row_bytes == 2) return TakeWords<uint16_t>(values, count, source, share, taken);
  if (row_bytes == 4) return TakeWords<uint32_t>(values, count, source, share, taken);
  if (row_bytes == 8) return TakeWords<uint64_t>(values, count, source, share, taken);
  for (int64_t i = share.begin; i < share.end; ++i) {
    if (IsBelow(source[i], count)) {
      std::memcpy(taken + i * row_bytes, values + source[i] * row_bytes, row_bytes);
    } else {
      std::memset(taken + i * row_bytes, 0, row_bytes);
    }
  }
}

// values: (*batch, n, width). source: (*batch, m). taken: (*batch, m, width).
void Take(ffi::ThreadPool pool, ffi::AnyBuffer values, ffi::AnyBuffer source,
          ffi::Result<ffi::AnyBuffer> taken, int64_t n_batch) {
  const int64_t n = TrailingDim(values, 2), m = TrailingDim(source, 1);
  const int64_t row_bytes = TrailingDim(values, 1) * ffi::ByteWidth(values.element_type());
  const BatchMap map_values(values, *taken, n_batch), map_source(source, *taken, n_batch);
  char* out = OutputOf<char>(taken);
  WithIndexType(source, [&](auto zero) {
    using Index = decltype(zero);
    ForElements(pool, BatchSize(*taken, n_batch), m * CeilDiv(row_bytes, 16),
                [&](const Team& team, int64_t first, int64_t last) {
                  for (int64_t element = first; element < last; ++element) {
                    team.Split(m, [&](Share share) {
                      TakeShare(DataOf<char>(values) + map_values(element) * n * row_bytes, n,
                                row_bytes, DataOf<Index>(source) + map_source(element) * m, share,
                                out + element * m * row_bytes);
                    });
                  }
                });
  });
}

NDSPARSE_HANDLER(take, Take, (BindOnPool<2, 1>()));

}  // namespace
}  // namespace ndsparse::cpu
