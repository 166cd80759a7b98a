// The best term in each row. A thread takes one feature of a tile of entries, and tiles meet
// in an atomic maximum of keys that hold the value above the entry, which is repeatable.
#pragma once

#include "gpu/layers/launch.cuh"

namespace ndsparse::gpu {
namespace {

using Key = unsigned long long;

constexpr int kExtremumTile = 32;
constexpr unsigned kSignBit = 1u << 31;

// Orders as the floats do, with NaN on top and the earlier entry above its ties. Never zero.
__device__ Key KeyOf(float value, int64_t entry) {
  const unsigned bits = __float_as_uint(value == 0 ? 0.0f : value);
  const unsigned rank = value != value ? ~0u : bits & kSignBit ? ~bits : bits | kSignBit;
  return Key{rank} << 32 | ~unsigned(entry);
}

__device__ float ValueOf(Key key) {
  const unsigned rank = key >> 32;
  return __uint_as_float(rank & kSignBit ? rank ^ kSignBit : ~rank);
}

template <typename T>
__global__ void RaiseKeys(const __grid_constant__ Extremum<T> job, float sign, bool adds,
                          Key* all_keys) {
  constexpr int kInFlight = 8;
  int64_t element = ThreadNumber();
  const int64_t feature = TakeDigit(element, job.width);
  const int64_t begin =
      TakeDigit(element, CeilDiv(job.matrix.nse(), kExtremumTile)) * kExtremumTile;
  if (element >= job.elements) return;
  const Entries matrix = job.matrix[element];
  const T *data = job.data[element], *x = job.x[element] + feature;
  Key* keys = all_keys + element * job.rows * job.width + feature;
  Key best = 0;
  int row = -1;
  for (int64_t first = begin; first < begin + kExtremumTile; first += kInFlight) {
    Cell cells[kInFlight];
    T values[kInFlight], features[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) cells[i] = matrix[first + i];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      values[i] = cells[i].row < 0 ? T{} : data[first + i];
      features[i] = cells[i].row < 0 ? T{} : x[cells[i].column * job.width];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (cells[i].row < 0) continue;
      if (cells[i].row != row && row >= 0) atomicMax(keys + row * job.width, best), best = 0;
      row = cells[i].row;
      const float a = values[i], b = features[i];
      best = max(best, KeyOf(sign * (adds ? a + b : a * b), first + i));
    }
  }
  if (row >= 0) atomicMax(keys + row * job.width, best);
}

template <typename T>
__global__ void ReadKeys(const Key* keys, int64_t count, float sign, int32_t nobody,
                         float of_nobody, T* best, int32_t* winner) {
  const int64_t at = ThreadNumber();
  if (at >= count) return;
  const Key key = keys[at];
  best[at] = key ? sign * ValueOf(key) + 0.0f : of_nobody;
  winner[at] = key ? ~unsigned(key) : nobody;
}

void RowExtremum(Stream stream, Buffer data, Buffer x, Buffer rows, Buffer columns, AnyResult best,
                 AnyResult winner, AnyResult workspace, int64_t n_batch, bool is_max, bool adds) {
  WithFloatType(x, [&](auto zero) {
    using T = decltype(zero);
    const Extremum<T> job(data, x, rows, columns, *best, *winner, n_batch);
    const int64_t count = best->element_count(), nse = job.matrix.nse();
    Require(workspace->size_bytes() == count * sizeof(Key), "each result needs room for a key");
    const float sign = is_max ? 1 : -1;
    Key* keys = DataOf<Key>(*workspace);
    ThrowIfFailed(cudaMemsetAsync(keys, 0, count * sizeof(Key), stream));
    Launch(stream, job.elements * CeilDiv(nse, kExtremumTile) * job.width, RaiseKeys<T>, job, sign,
           adds, keys);
    Launch(stream, count, ReadKeys<T>, keys, count, sign, int32_t(nse),
           ExtremumKind{is_max, adds}.OfEmptyRow(), DataOf<T>(*best), DataOf<int32_t>(*winner));
  });
}

}  // namespace
}  // namespace ndsparse::gpu
