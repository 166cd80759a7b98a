// The columns of rows with many terms. A block marks them in a bitmap, or sorts them if they lie
// so far apart that the bitmap would be almost empty.
#pragma once

#include "gpu/spgemm/pattern_job.cuh"

namespace ndsparse::gpu {

constexpr unsigned kNoColumn = ~0u;
constexpr int kFewWarps = 8, kManyWarps = 32;

// The words of a block's bitmap, which are also the most terms that it can sort.
template <int kWarps>
constexpr unsigned kWindowWords = kWarps == 1 ? 1024 : 8192;

// Bounds on the columns of a row, and on the number of its terms.
struct Reach {
  __device__ unsigned words() const { return first > last ? 0 : (last - first) / 32 + 1; }

  unsigned first, last, terms;
};

// Rows by the size of the block that they get, and the reach of each by its number.
struct LongRows {
  RowQueue for_one_warp, for_few_warps, for_many_warps;
  Reach* reaches;
};

template <int kLanes>
__device__ void PassOn(const LongRows& rows, const PatternJob& job, const PatternRow& row,
                       unsigned number) {
  using Group = Lanes<kLanes>;
  constexpr unsigned kMostSurveyed = 1024, kTermsPerWarp = 4096;
  constexpr unsigned kManyTerms = kFewWarps * kTermsPerWarp;
  const unsigned last_column = job.factors.columns - 1;
  Reach reach{0, last_column, kManyTerms};
  if (row.entries.size() <= kMostSurveyed) {
    Reach own{kNoColumn, 0, 0};
    for (unsigned entry = row.entries.begin + Group::lane(); entry < row.entries.end;
         entry += kLanes) {
      const Span span = row.TermsOf(entry);
      if (span.size() == 0) continue;
      own.first = min(own.first, static_cast<unsigned>(row.b.indices[span.begin]));
      own.last = max(own.last, static_cast<unsigned>(row.b.indices[span.end - 1]));
      own.terms += min(span.size(), kManyTerms);
    }
    reach = Group::Reduce(own, [](Reach x, Reach y) {
      return Reach{min(x.first, y.first), max(x.last, y.last), x.terms + y.terms};
    });
    reach.last = min(reach.last, last_column);
  }
  if (Group::lane() != 0) return;
  rows.reaches[number] = reach;
  if (reach.terms <= kTermsPerWarp && reach.words() <= kWindowWords<1>) {
    rows.for_one_warp.Push(number);
  } else if (reach.terms < kManyTerms) {
    rows.for_few_warps.Push(number);
  } else {
    rows.for_many_warps.Push(number);
  }
}

// A block's work on one row. All its threads make the same calls.
template <int kWarps>
class LongRow {
 public:
  static constexpr unsigned kThreads = kWarps * kWarpSize, kWords = kWindowWords<kWarps>;

  struct Shared {
    unsigned words[kWords], next_column;
    // For each entry in hand: the number of its first term, and from there to its position in `b`.
    int32_t starts[kThreads];
    unsigned shifts[kThreads];
  };

  __device__ LongRow(const PatternJob& job, unsigned number, Shared& shared)
      : job_(job), row_(job, number), shared_(shared) {}

  __device__ void Find(Reach reach) {
    constexpr unsigned kWordsPerSortedTerm = 8;
    if (reach.terms <= kWords && reach.words() > kWordsPerSortedTerm * reach.terms) {
      Sort(reach.terms);
    } else {
      // The window jumps from one occupied stretch of columns to the next.
      for (unsigned low = reach.first; low <= reach.last;) low = MarkWindow(reach, low);
    }
    if (job_.counts && threadIdx.x == 0) row_.SetCount(job_, count_);
  }

 private:
  // Calls visit(number, column) on the terms that narrow(span) leaves of each entry. The threads
  // take equally many, whatever the lengths of the rows of `b`.
  template <typename Narrow, typename Visit>
  __device__ void ForTerms(Narrow narrow, Visit visit) const {
    constexpr int kInFlight = 4;
    const unsigned nse = job_.factors.b.nse();
    for (unsigned first = row_.entries.begin, done = 0; first < row_.entries.end;
         first += kThreads) {
      const unsigned entries = min(row_.entries.end - first, kThreads);
      const Span span = threadIdx.x < entries ? narrow(row_.TermsOf(first + threadIdx.x)) : Span{};
      const auto [start, all] = SumOverBlock<kWarps>(span.size());
      shared_.starts[threadIdx.x] = start;
      shared_.shifts[threadIdx.x] = span.begin - start;
      __syncthreads();
      // Only repeated columns in `a` give more terms than `b` has entries, and sums that wrap.
      const unsigned terms = min(all, nse);
      for (unsigned term = threadIdx.x; term < terms; term += kInFlight * kThreads) {
        unsigned columns[kInFlight];
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          const unsigned own = min(term + k * kThreads, terms - 1);
          const unsigned at = own + shared_.shifts[LastUpTo(shared_.starts, entries, own)];
          columns[k] = row_.b.indices[min(at, nse - 1)];
        }
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          if (term + k * kThreads < terms) visit(done + term + k * kThreads, columns[k]);
        }
      }
      done += terms;
      __syncthreads();
    }
  }

  __device__ void FillWords(unsigned count, unsigned value) const {
    __syncthreads();
    for (unsigned word = threadIdx.x; word < count; word += kThreads) shared_.words[word] = value;
    if (threadIdx.x == 0) shared_.next_column = kNoColumn;
    __syncthreads();
  }

  // Returns the first column after the window.
  __device__ unsigned MarkWindow(Reach reach, unsigned low) {
    const unsigned high = min(low + kWords * 32, reach.last + 1), used = (high - low + 31) / 32;
    const int32_t* const indices = row_.b.indices;
    unsigned* const words = shared_.words;
    FillWords(used, 0);
    const auto narrow = [&](Span span) {
      if (low > reach.first) span.begin = FirstFrom(indices, span, low);
      if (high > reach.last) return span;
      const unsigned end = FirstFrom(indices, span, high);
      if (end < span.end) {
        atomicMin(&shared_.next_column, max(static_cast<unsigned>(indices[end]), high));
      }
      return Span{span.begin, end};
    };
    ForTerms(narrow, [&](unsigned, unsigned column) {
      const unsigned offset = column - low, bit = 1u << offset % 32;
      // Atomic operations on one word take turns, and in a band nearly all would change nothing.
      if (offset < high - low && !(words[offset / 32] & bit)) atomicOr(&words[offset / 32], bit);
    });
    Append(
        used, [&](unsigned word) { return words[word]; },
        [&](unsigned word) { return low + word * 32; });
    return shared_.next_column;
  }

  // A bitonic sort.
  __device__ void Sort(unsigned terms) {
    unsigned* const keys = shared_.words;
    unsigned size = 2;
    while (size < terms) size *= 2;
    FillWords(size, kNoColumn);
    ForTerms([](Span span) { return span; },
             [&](unsigned term, unsigned column) { keys[term] = column; });
    for (unsigned run = 2; run <= size; run *= 2) {
      for (unsigned stride = run / 2; stride > 0; stride /= 2) {
        for (unsigned pair = threadIdx.x; pair < size / 2; pair += kThreads) {
          const unsigned at = 2 * pair - (pair & (stride - 1)), x = keys[at], y = keys[at + stride];
          if ((x > y) == !(at & run)) keys[at] = y, keys[at + stride] = x;
        }
        __syncthreads();
      }
    }
    const unsigned columns = job_.factors.columns;
    const auto is_new = [&](unsigned at) {
      return unsigned{keys[at] < columns && (at == 0 || keys[at] != keys[at - 1])};
    };
    Append(terms, is_new, [&](unsigned at) { return keys[at]; });
  }

  // Adds the columns that `words` words stand for: bit i of one is column first_of(word) + i.
  template <typename Bits, typename First>
  __device__ void Append(unsigned words, Bits bits_of, First first_of) {
    using Warp = Lanes<kWarpSize>;
    const unsigned warp = threadIdx.x / kWarpSize;
    const Span own{words * warp / kWarps, words * (warp + 1) / kWarps};
    unsigned found = 0;
    for (unsigned word = own.begin + Lane(); word < own.end; word += kWarpSize) {
      found += __popc(bits_of(word));
    }
    const auto [before, all] = SumOverBlock<kWarps>(found);
    const unsigned earlier = count_ + Warp::From(0, before);
    count_ += all;
    if (job_.counts) return;

    const Span room = row_.Room(job_);
    int32_t* const out = job_.out[row_.element];
    for (unsigned first = own.begin, at = room.begin + earlier; first < own.end;
         first += kWarpSize) {
      const unsigned word = first + Lane();
      unsigned bits = word < own.end ? bits_of(word) : 0;
      if (!Warp::Ballot(bits)) continue;
      const int through = Warp::SumThrough(__popc(bits));
      for (unsigned to = at + through - __popc(bits); bits && to < room.end; bits &= bits - 1) {
        out[to++] = first_of(word) + __ffs(bits) - 1;
      }
      at += Warp::From(kWarpSize - 1, through);
    }
  }

  const PatternJob& job_;
  const PatternRow row_;
  Shared& shared_;
  unsigned count_ = 0;
};

template <int kWarps>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    LongRowsKernel(const __grid_constant__ PatternJob job, RowQueue queue, const Reach* reaches) {
  __shared__ typename LongRow<kWarps>::Shared shared;
  for (int64_t item = blockIdx.x; item < *queue.length; item += gridDim.x) {
    const unsigned number = queue.rows[item];
    LongRow<kWarps>(job, number, shared).Find(reaches[number]);
  }
}

}  // namespace ndsparse::gpu
