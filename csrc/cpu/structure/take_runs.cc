// Copying runs of consecutive rows end to end. ndsparse/_kernels/structure/take_runs.py describes
// the operands.
#include <cstring>

#include "cpu/runtime/binding.h"
#include "cpu/runtime/team.h"

namespace ndsparse::cpu {
namespace {

using Buffer = ffi::AnyBuffer;

// Covers the slots of `share` with calls of copy(run, slot, position, count), whose positions lie
// in [0, n), and of fill(slot, count), whatever `starts` and `offsets` hold.
template <typename Index, typename Copy, typename Fill>
void WalkRuns(const Index* starts, const Index* offsets, int64_t runs, int64_t n, Share share,
              Copy copy, Fill fill) {
  int64_t slot = share.begin;
  int64_t run = PartitionPoint<int64_t>(0, runs, [&](int64_t i) { return offsets[i + 1] <= slot; });
  for (; run < runs && slot < share.end; ++run) {
    const int64_t end = std::clamp<int64_t>(offsets[run + 1], slot, share.end);
    int64_t copied = 0;
    if (IsBelow(starts[run], n) && IsBelow(offsets[run], slot + 1)) {
      const int64_t position = starts[run] + (slot - offsets[run]);
      copied = std::clamp<int64_t>(n - position, 0, end - slot);
      if (copied > 0) copy(run, slot, position, copied);
    }
    fill(slot + copied, end - slot - copied);
    slot = end;
  }
  fill(slot, share.end - slot);
}

// Calls body(Index{}, element, walk) for shares of each batch element, where walk(copy, fill) is
// WalkRuns on that share.
template <typename Body>
void ForShares(ffi::ThreadPool& pool, const Buffer& values, const Buffer& starts,
               const Buffer& offsets, const Buffer& result, int64_t n_batch, int64_t row_bytes,
               Body body) {
  const int64_t n = values.dimensions()[n_batch], length = result.dimensions()[n_batch];
  const int64_t runs = TrailingDim(starts, 1);
  Require(TrailingDim(offsets, 1) == runs + 1 && offsets.element_type() == starts.element_type(),
          "offsets do not match the starts of the runs");
  const BatchMap map_starts(starts, result, n_batch), map_offsets(offsets, result, n_batch);
  WithIndexType(starts, [&](auto zero) {
    using Index = decltype(zero);
    ForElements(pool, BatchSize(result, n_batch), CeilDiv(length * row_bytes, 64),
                [&](const Team& team, int64_t first, int64_t last) {
                  for (int64_t element = first; element < last; ++element) {
                    team.Split(length, [&](Share share) {
                      body(zero, element, [&](auto copy, auto fill) {
                        WalkRuns(DataOf<Index>(starts) + map_starts(element) * runs,
                                 DataOf<Index>(offsets) + map_offsets(element) * (runs + 1), runs,
                                 n, share, copy, fill);
                      });
                    });
                  }
                });
  });
}

// values: (*batch, n, width). starts: (*batch, runs). offsets: (*batch, runs + 1).
// taken: (*batch, length, width).
void TakeRuns(ffi::ThreadPool pool, Buffer values, Buffer starts, Buffer offsets,
              ffi::Result<Buffer> taken, int64_t n_batch, int64_t /*length*/) {
  const int64_t n = TrailingDim(values, 2), length = TrailingDim(*taken, 2);
  const int64_t row_bytes = TrailingDim(values, 1) * ffi::ByteWidth(values.element_type());
  const BatchMap map_values(values, *taken, n_batch);
  char* const result = OutputOf<char>(taken);
  ForShares(pool, values, starts, offsets, *taken, n_batch, row_bytes,
            [&](auto, int64_t element, auto walk) {
              const char* from = DataOf<char>(values) + map_values(element) * n * row_bytes;
              char* to = result + element * length * row_bytes;
              walk(
                  [&](int64_t, int64_t slot, int64_t position, int64_t count) {
                    std::memcpy(to + slot * row_bytes, from + position * row_bytes,
                                count * row_bytes);
                  },
                  [&](int64_t slot, int64_t count) {
                    std::memset(to + slot * row_bytes, 0, count * row_bytes);
                  });
            });
}

// numbers: (*batch, n). shifts: (*batch, runs). spare: (*batch). taken: (*batch, length).
void RenumberRuns(ffi::ThreadPool pool, Buffer numbers, Buffer starts, Buffer offsets,
                  Buffer shifts, Buffer spare, ffi::Result<Buffer> taken, int64_t n_batch,
                  int64_t /*length*/) {
  const int64_t n = TrailingDim(numbers, 1), length = TrailingDim(*taken, 1);
  const int64_t runs = TrailingDim(starts, 1);
  for (const Buffer& operand : {numbers, shifts, spare, *taken}) {
    Require(operand.element_type() == starts.element_type(), "operands differ in dtype");
  }
  Require(TrailingDim(shifts, 1) == runs, "each run needs a shift");
  const BatchMap map_numbers(numbers, *taken, n_batch), map_shifts(shifts, *taken, n_batch),
      map_spare(spare, *taken, n_batch);
  ForShares(pool, numbers, starts, offsets, *taken, n_batch, ffi::ByteWidth(taken->element_type()),
            [&](auto zero, int64_t element, auto walk) {
              // Unsigned, since corrupt numbers may overflow.
              using Word = std::make_unsigned_t<decltype(zero)>;
              const Word* from = DataOf<Word>(numbers) + map_numbers(element) * n;
              Word* to = DataOf<Word>(*taken) + element * length;
              walk(
                  [&](int64_t run, int64_t slot, int64_t position, int64_t count) {
                    const Word shift = DataOf<Word>(shifts)[map_shifts(element) * runs + run];
                    for (int64_t i = 0; i < count; ++i) to[slot + i] = from[position + i] + shift;
                  },
                  [&](int64_t slot, int64_t count) {
                    std::fill_n(to + slot, count, DataOf<Word>(spare)[map_spare(element)]);
                  });
            });
}

NDSPARSE_HANDLER(take_runs, TakeRuns, (BindOnPool<3, 1>().Attr<int64_t>("length")));
NDSPARSE_HANDLER(renumber_runs, RenumberRuns, (BindOnPool<5, 1>().Attr<int64_t>("length")));

}  // namespace
}  // namespace ndsparse::cpu
