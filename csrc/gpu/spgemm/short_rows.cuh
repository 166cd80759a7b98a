// The columns of rows with few terms, which a group of lanes sorts in its registers.
#pragma once

#include "gpu/spgemm/pattern_job.cuh"

namespace ndsparse::gpu {

constexpr int kKeysPerLane = 16;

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
__device__ void PassOn(const RowQueue& queue, const PatternJob&, const PatternRow&,
                       unsigned number) {
  if (Lanes<kLanes>::lane() == 0) queue.Push(number);
}

// Rows that are too long for it go to `longer`.
template <int kLanes, typename Longer>
__global__ void __launch_bounds__(kProductThreads)
    ShortRowsKernel(const __grid_constant__ PatternJob job, RowQueue queue, Longer longer) {
  using Group = Lanes<kLanes>;
  constexpr int kKeys = kKeysPerLane, kMostTerms = kKeys * kLanes;
  // Entries that meet empty rows have no terms, but take their time.
  constexpr unsigned kMostEntries = 4 * kMostTerms;
  __shared__ unsigned all_staged[Group::kPerBlock][Staggered(kMostTerms) + (Group::kSkew + 1) / 2];
  unsigned* const staged = all_staged[Group::group()];
  const int64_t length = queue.rows ? *queue.length : job.factors.elements * job.factors.a.rows();

  for (int64_t item = int64_t{blockIdx.x} * Group::kPerBlock + Group::group(); item < length;
       item += int64_t{gridDim.x} * Group::kPerBlock) {
    const unsigned number = queue.rows ? queue.rows[item] : item;
    const PatternRow row(job, number);
    if (job.corrupt.In(row.element) || (!job.counts && row.Room(job).size() == 0)) continue;
    int terms = row.entries.size() > kMostEntries ? kMostTerms + 1 : 0;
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
    } else {
      PassOn<kLanes>(longer, job, row, number);
    }
  }
}

}  // namespace ndsparse::gpu
