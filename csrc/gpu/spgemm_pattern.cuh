// The pattern of a sparse product. Rows with few terms sort them in registers, on eight lanes or on
// a warp; the others mark them in a bitmap, on a block. Each kernel queues the rows that are too
// long for it, so the host never has to see a row's length.
#pragma once

#include "gpu/spgemm_lanes.cuh"

namespace ndsparse::gpu {

// Rows are numbered through the whole batch. A queue without storage stands for all of them.
struct RowQueue {
  unsigned* rows = nullptr;
  unsigned* length = nullptr;
};

// Counts into `out` (*batch, rows + 1), or lists the columns into `out` (*batch, nse).
struct PatternJob {
  Factors factors;
  Batched<const int32_t> indptr;
  Batched<int32_t> out;
  bool counts;
};

// One row of a job.
struct PatternRow {
  __device__ PatternRow(const PatternJob& job, unsigned number)
      : element(number / job.factors.a.rows()),
        row(number % job.factors.a.rows()),
        inner(job.factors.b.rows()),
        a(job.factors.a[element]),
        b(job.factors.b[element]),
        entries(RowOf(a, row + 1, row)) {}

  __device__ Span TermsOf(unsigned entry) const { return RowOf(b, inner, a.indices[entry]); }

  __device__ void SetCount(const PatternJob& job, int count) const {
    job.out[element][row + 1] = count;
    if (row == 0) job.out[element][0] = 0;
  }

  // Where the columns go.
  __device__ Span Room(const PatternJob& job) const {
    const Span room = RowOf({nullptr, job.indptr[element]}, row + 1, row);
    return room.begin <= room.end && room.end <= job.out.size() ? room : Span{};
  }

  const unsigned element, row, inner;
  const CsrPattern a, b;
  const Span entries;
};

__device__ inline void Order(unsigned& low, unsigned& high) {
  const unsigned least = min(low, high);
  high = max(low, high), low = least;
}

template <int kKeys>
__device__ void MergeWithinLane(unsigned (&keys)[kKeys], int first_stride) {
#pragma unroll
  for (int stride = kKeys / 2; stride > 0; stride /= 2) {
#pragma unroll
    for (int k = 0; k < kKeys; ++k) {
      if (stride <= first_stride && !(k & stride)) Order(keys[k], keys[k | stride]);
    }
  }
}

// A bitonic sort, after which each lane holds neighbouring keys.
template <int kLanes, int kKeys>
__device__ void SortKeys(unsigned (&keys)[kKeys]) {
  using Group = Lanes<kLanes>;
#pragma unroll
  for (int size = 2; size <= kKeys; size *= 2) {
#pragma unroll
    for (int k = 0; k < kKeys; ++k) {
      if (!(k & size / 2)) Order(keys[k], keys[k ^ (size - 1)]);
    }
    MergeWithinLane(keys, size / 4);
  }
  const auto keep = [](int bit, unsigned own, unsigned other) {
    return Group::lane() & bit ? max(own, other) : min(own, other);
  };
#pragma unroll 1
  for (int size = 2; size <= kLanes; size *= 2) {
    const int mirror = Group::lane() ^ (size - 1);
#pragma unroll
    for (int k = 0; k < kKeys / 2; ++k) {
      const unsigned front = Group::From(mirror, keys[kKeys - 1 - k]);
      const unsigned back = Group::From(mirror, keys[k]);
      keys[k] = keep(size / 2, keys[k], front);
      keys[kKeys - 1 - k] = keep(size / 2, keys[kKeys - 1 - k], back);
    }
#pragma unroll 1
    for (int stride = size / 4; stride > 0; stride /= 2) {
#pragma unroll
      for (unsigned& key : keys) key = keep(stride, key, Group::From(Group::lane() ^ stride, key));
    }
    MergeWithinLane(keys, kKeys / 2);
  }
}

// Spreads positions over the banks of shared memory.
__host__ __device__ constexpr int Staggered(int position) {
  return position + position / kWarpSize;
}

// `staged` holds the position in `b` of each term.
template <int kLanes, int kKeys>
__device__ void FinishShortRow(const PatternJob& job, const PatternRow& row, unsigned* staged,
                               int terms) {
  using Group = Lanes<kLanes>;
  const unsigned columns = job.factors.columns;
  unsigned keys[kKeys];
#pragma unroll
  for (int k = 0; k < kKeys; ++k) {
    const int term = k * kLanes + Group::lane();
    keys[k] = term < terms ? row.b.indices[staged[Staggered(term)]] : columns;
  }
  SortKeys<kLanes>(keys);

  unsigned before = Group::From((Group::lane() + kLanes - 1) % kLanes, keys[kKeys - 1]), is_new = 0;
  if (Group::lane() == 0) before = columns;
#pragma unroll
  for (int k = 0; k < kKeys; before = keys[k++]) {
    is_new |= unsigned{keys[k] != before && keys[k] < columns} << k;
  }
  const int through = Group::SumThrough(__popc(is_new)), count = Group::From(kLanes - 1, through);
  if (job.counts) {
    if (Group::lane() == 0) row.SetCount(job, count);
    return;
  }
  Group::Sync();
  int at = through - __popc(is_new);
#pragma unroll
  for (int k = 0; k < kKeys; ++k) {
    if (is_new >> k & 1) staged[Staggered(at++)] = keys[k];
  }
  Group::Sync();
  const Span room = row.Room(job);
  int32_t* const out = job.out[row.element] + room.begin;
  for (unsigned i = Group::lane(); i < min(room.size(), static_cast<unsigned>(count));
       i += kLanes) {
    out[i] = staged[Staggered(i)];
  }
}

template <int kLanes>
__global__ void __launch_bounds__(kProductThreads)
    ShortRowsKernel(const __grid_constant__ PatternJob job, RowQueue queue, RowQueue longer) {
  using Group = Lanes<kLanes>;
  constexpr int kKeys = 16, kMostTerms = kKeys * kLanes;
  __shared__ unsigned all_staged[Group::kPerBlock][Staggered(kMostTerms) + kFewLanes / 2];
  unsigned* const staged = all_staged[Group::group()];
  const int64_t length = queue.rows ? *queue.length : job.factors.elements * job.factors.a.rows();

  for (int64_t item = int64_t{blockIdx.x} * Group::kPerBlock + Group::group(); item < length;
       item += int64_t{gridDim.x} * Group::kPerBlock) {
    const unsigned number = queue.rows ? queue.rows[item] : item;
    const PatternRow row(job, number);
    if (!job.counts && row.Room(job).size() == 0) continue;
    int terms = 0;
    Group::Sync();
    for (unsigned first = row.entries.begin; first < row.entries.end; first += kLanes) {
      const unsigned entry = first + Group::lane();
      const Span span = entry < row.entries.end ? row.TermsOf(entry) : Span{};
      const int own = min(span.size(), kMostTerms + 1u), through = terms + Group::SumThrough(own);
      terms = Group::From(kLanes - 1, through);
      if (terms > kMostTerms) break;
      for (int i = 0; i < own; ++i) staged[Staggered(through - own + i)] = span.begin + i;
    }
    Group::Sync();
    if (terms <= kMostTerms / 2) {
      FinishShortRow<kLanes, kKeys / 2>(job, row, staged, terms);
    } else if (terms <= kMostTerms) {
      FinishShortRow<kLanes, kKeys>(job, row, staged, terms);
    } else if (Group::lane() == 0) {
      longer.rows[atomicAdd(longer.length, 1)] = number;
    }
  }
}

constexpr int kLongRowWarps = 8, kLongRowThreads = kLongRowWarps * kWarpSize;
constexpr unsigned kWindowWords = 8192, kNoColumn = ~0u;

// Sets the bits of the columns in [low, high), and lowers `next` to the first column after them.
__device__ inline void MarkWindow(const PatternRow& row, unsigned low, unsigned high, bool is_first,
                                  unsigned* words, unsigned* next) {
  unsigned after = kNoColumn;
  for (unsigned entry = row.entries.begin + threadIdx.x / kWarpSize; entry < row.entries.end;
       entry += kLongRowWarps) {
    Span span = row.TermsOf(entry);
    if (!is_first && span.size() > 4 * kWarpSize) span.begin = FirstFrom(row.b.indices, span, low);
    for (unsigned at = span.begin + Lane(); at < span.end; at += kWarpSize) {
      const unsigned column = row.b.indices[at];
      if (column >= high) {
        after = min(after, column);
        break;
      }
      if (column >= low) atomicOr(&words[(column - low) / 32], 1u << (column - low) % 32);
    }
  }
  if (after != kNoColumn) atomicMin(next, after);
}

// Lists the set bits of one warp's words, as columns from `low`, at positions from `at`.
__device__ inline void ListWords(const unsigned* words, Span own, unsigned low, int32_t* out,
                                 unsigned at, unsigned end) {
  using Warp = Lanes<kWarpSize>;
  for (unsigned first = own.begin; first < own.end; first += kWarpSize) {
    const unsigned word = first + Lane();
    unsigned bits = word < own.end ? words[word] : 0;
    const int through = Warp::SumThrough(__popc(bits));
    for (unsigned to = at + through - __popc(bits); bits && to < end; bits &= bits - 1) {
      out[to++] = low + word * 32 + __ffs(bits) - 1;
    }
    at += Warp::From(kWarpSize - 1, through);
  }
}

// The bitmap covers a window of columns, which jumps from one occupied stretch to the next.
__global__ void __launch_bounds__(kLongRowThreads)
    LongRowsKernel(const __grid_constant__ PatternJob job, RowQueue queue) {
  __shared__ unsigned words[kWindowWords], warp_counts[kLongRowWarps], next, last;
  const unsigned warp = threadIdx.x / kWarpSize, last_column = job.factors.columns - 1;

  for (int64_t item = blockIdx.x; item < *queue.length; item += gridDim.x) {
    const PatternRow row(job, queue.rows[item]);
    __syncthreads();
    if (threadIdx.x == 0) next = kNoColumn, last = 0;
    __syncthreads();
    for (unsigned entry = row.entries.begin + threadIdx.x; entry < row.entries.end;
         entry += kLongRowThreads) {
      if (const Span span = row.TermsOf(entry); span.size() > 0) {
        atomicMin(&next, static_cast<unsigned>(row.b.indices[span.begin]));
        atomicMax(&last, min(static_cast<unsigned>(row.b.indices[span.end - 1]), last_column));
      }
    }
    __syncthreads();

    const Span room = job.counts ? Span{} : row.Room(job);
    unsigned count = 0;
    for (unsigned low = next; low <= last;) {
      const unsigned high = min(low + kWindowWords * 32, last + 1), used = (high - low + 31) / 32;
      __syncthreads();
      for (unsigned word = threadIdx.x; word < used; word += kLongRowThreads) words[word] = 0;
      if (threadIdx.x == 0) next = kNoColumn;
      __syncthreads();
      MarkWindow(row, low, high, count == 0, words, &next);
      __syncthreads();

      const Span own{used * warp / kLongRowWarps, used * (warp + 1) / kLongRowWarps};
      unsigned found = 0;
      for (unsigned word = own.begin + Lane(); word < own.end; word += kWarpSize) {
        found += __popc(words[word]);
      }
      warp_counts[warp] = Lanes<kWarpSize>::Sum(found);
      __syncthreads();
      unsigned at = room.begin + count;
      for (unsigned other = 0; other < kLongRowWarps; ++other) {
        at += other < warp ? warp_counts[other] : 0;
        count += warp_counts[other];
      }
      if (!job.counts) ListWords(words, own, low, job.out[row.element], at, room.end);
      low = next;
    }
    if (job.counts && threadIdx.x == 0) row.SetCount(job, count);
  }
}

__global__ void PadColumnsKernel(const __grid_constant__ PatternJob job, BlockGrid grid) {
  const unsigned used = job.indptr[grid.element()][job.factors.a.rows()];
  int32_t* const out = job.out[grid.element()];
  for (int64_t at = used + grid.block() * blockDim.x + threadIdx.x; at < job.out.size();
       at += int64_t{grid.per_element} * blockDim.x) {
    out[at] = job.factors.columns;
  }
}

inline void RunPatternJob(Stream stream, ffi::ScratchAllocator& scratch, const PatternJob& job) {
  // Enough to fill a device several times over, and few enough to cost little if a queue is empty.
  constexpr int64_t kQueueBlocks = 4096;
  const int64_t rows = job.factors.elements * job.factors.a.rows();
  Require(rows <= std::numeric_limits<unsigned>::max(), "too many rows for the GPU kernels");
  unsigned* const memory = Workspace<unsigned>(scratch, 2 + 2 * rows);
  const RowQueue medium{memory + 2, memory}, longest{memory + 2 + rows, memory + 1};
  ThrowIfFailed(cudaMemsetAsync(memory, 0, 2 * sizeof(unsigned), stream));

  const unsigned short_blocks = DivideUp(rows, Lanes<kFewLanes>::kPerBlock);
  const unsigned medium_blocks =
      std::min(DivideUp(rows, Lanes<kWarpSize>::kPerBlock), kQueueBlocks);
  const unsigned long_blocks = std::min(rows, kQueueBlocks);
  ShortRowsKernel<kFewLanes><<<short_blocks, kProductThreads, 0, stream>>>(job, {}, medium);
  ShortRowsKernel<kWarpSize><<<medium_blocks, kProductThreads, 0, stream>>>(job, medium, longest);
  LongRowsKernel<<<long_blocks, kLongRowThreads, 0, stream>>>(job, longest);
  if (!job.counts) {
    const BlockGrid grid(job.factors.elements,
                         std::min(DivideUp(job.out.size(), 4096), kQueueBlocks));
    PadColumnsKernel<<<grid.count, kProductThreads, 0, stream>>>(job, grid);
  }
  ThrowIfLaunchFailed();
}

}  // namespace ndsparse::gpu
