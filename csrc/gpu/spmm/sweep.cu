// Sparse times dense, for scattered columns and a dense operand several times the size of L2.
//
// Row by row, nearly every entry would fetch its dense row from memory. Here each multiprocessor
// instead keeps 128 bytes of as many result rows as fit in its shared memory, and visits their
// entries by rising column. All of them cross the dense operand together, so a row that one has
// fetched is still in L2 when the others need it.
#include <cub/warp/warp_scan.cuh>

#include "gpu/runtime/api.h"
#include "gpu/spmm/tile.cuh"

namespace ndsparse::gpu::products {
namespace {

constexpr int kThreads = 512, kLanes = 8, kGroups = kThreads / kLanes;
constexpr int kRowsPerStrip = 24;
constexpr int kSharedBytes = kThreads * kRowsPerStrip * 16;
constexpr int kRowBits = 5;
constexpr unsigned kNoEntry = ~0u;

struct Sweep {
  int n_strips, longest_strip;
  unsigned to_band;  // A column times this has its band above the 32nd bit.
  unsigned* keys;    // (nse): the column, above the row within its strip
  int* starts;       // (n_strips + 1)
  int* is_swept;
  void* values;
};

// Looks for repeats among the columns of nearby entries: with many, the caches serve them anyway.
constexpr int kProbeThreads = 1024, kSamplesPerThread = 4, kMostRepeats = 64;
constexpr unsigned kWindow = 1 << 17;

// A permutation of the numbers below kWindow.
__device__ unsigned Scramble(unsigned number) {
  for (int round = 0; round < 3; ++round) {
    number = number * 2654435761u % kWindow;
    number ^= number >> 9;
  }
  return number;
}

__global__ void ProbeKernel(const __grid_constant__ Pattern pattern, int* is_swept) {
  constexpr int kSlots = 2 * kSamplesPerThread * kProbeThreads;
  __shared__ int seen[kSlots], n_repeats;
  int columns[kSamplesPerThread];
  WithReader(pattern, 0, [&](const auto& reader) {
#pragma unroll
    for (int i = 0; i < kSamplesPerThread; ++i) {
      const int entry = Scramble(i * kProbeThreads + threadIdx.x);
      columns[i] = entry < pattern.nse ? reader.Column(entry) : -1;
    }
  });
  for (int slot = threadIdx.x; slot < kSlots; slot += kProbeThreads) seen[slot] = -1;
  if (threadIdx.x == 0) n_repeats = 0;
  __syncthreads();
#pragma unroll
  for (const int column : columns) {
    if (column < 0) continue;
    int found, slot = Scramble(column);
    do found = atomicCAS(seen + slot++ % kSlots, -1, column);
    while (found != -1 && found != column);
    if (found == column) atomicAdd(&n_repeats, 1);
  }
  __syncthreads();
  if (threadIdx.x == 0) *is_swept = n_repeats <= kMostRepeats;
}

// A warp lists the entries of one strip of rows by band of columns, and otherwise in their order.
// A strip with far more than its share would hold up its block, and calls the sweep off.
constexpr int kBands = 16, kMostOrderWords = 12000;

// The lanes whose band is the caller's. Quicker than __match_any_sync when the bands are many.
__device__ unsigned LanesInBand(int band) {
  unsigned peers = kWholeWarp;
#pragma unroll
  for (int bit = 1; bit < kBands; bit *= 2) {
    const unsigned have_bit = __ballot_sync(kWholeWarp, band & bit);
    peers &= band & bit ? have_bit : ~have_bit;
  }
  return peers;
}

template <typename T, typename Index>
__device__ void OrderStrip(const Pattern& pattern, const Reader<Index>& reader,
                           const Values& values, const Sweep& sweep, int strip, int* next_slot) {
  // By new position: the old one, above the row within the strip.
  unsigned* sources = reinterpret_cast<unsigned*>(next_slot + 32);
  const int lane = Lane(), first_row = strip * kRowsPerStrip;
  const int row_start =
      reader.FirstEntry(first_row + min(min(lane, kRowsPerStrip), pattern.n_rows - first_row));
  const int begin = Shuffle(row_start, 0, 32), end = Shuffle(row_start, kRowsPerStrip, 32);
  if (end < begin || end - begin > sweep.longest_strip) {
    *sweep.is_swept = false;
    return;
  }
  if (lane < 2) sweep.starts[strip + lane] = lane ? end : begin;

  const auto band_of = [&](int entry) {
    return __umulhi(max(reader.Column(entry), 0), sweep.to_band);
  };
  next_slot[lane] = 0;
  __syncwarp();
#pragma unroll 8
  for (int entry = begin + lane; entry < end; entry += 32) atomicAdd(next_slot + band_of(entry), 1);
  __syncwarp();
  cub::WarpScan<int>::TempStorage unused;  // Empty, since a whole warp scans by shuffling.
  int band_start;
  cub::WarpScan<int>(unused).ExclusiveSum(next_slot[lane], band_start);
  next_slot[lane] = band_start;
  __syncwarp();

#pragma unroll 2
  for (int first = begin; first < end; first += 32) {
    const int entry = first + lane, band = band_of(min(entry, end - 1));
    int row = 0;
#pragma unroll
    for (int bit = 16; bit; bit /= 2) row += Shuffle(row_start, row + bit, 32) <= entry ? bit : 0;
    const unsigned peers = LanesInBand(band);
    const int rank = CountEarlierLanes(peers), slot = next_slot[band] + rank;
    __syncwarp();
    if (rank == 0) next_slot[band] += __popc(peers);
    if (entry < end) sources[slot] = (entry - begin) << kRowBits | row;
    __syncwarp();
  }

  const T* all_values = Element<T>(values, 0);
#pragma unroll 4
  for (int slot = lane; slot < end - begin; slot += 32) {
    const int64_t entry = begin + (sources[slot] >> kRowBits);
    const int column = reader.Column(entry);
    sweep.keys[begin + slot] =
        column < 0 ? kNoEntry : unsigned(column) << kRowBits | sources[slot] % (1 << kRowBits);
    static_cast<T*>(sweep.values)[begin + slot] =
        BitCast<T>(LoadBits<1>(all_values + entry * values.stride));
  }
}

template <typename T>
__global__ void OrderKernel(const __grid_constant__ Pattern pattern,
                            const __grid_constant__ Values values, Sweep sweep) {
  const int warp = threadIdx.x / 32, strip = blockIdx.x * (blockDim.x / 32) + warp;
  if (strip >= sweep.n_strips || !__all_sync(kWholeWarp, *sweep.is_swept)) return;
  int* scratch = SharedArray<int>{0} + warp * (32 + sweep.longest_strip);
  WithReader(pattern, 0, [&](const auto& reader) {
    OrderStrip<T>(pattern, reader, values, sweep, strip, scratch);
  });
}

template <typename T>
void Order(const Launch& launch, const Pattern& pattern, const Values& values, const Sweep& sweep) {
  const int words_per_warp = 32 + sweep.longest_strip;
  const int warps = std::min(8, kMostOrderWords / words_per_warp);
  OrderKernel<T><<<CeilDiv(sweep.n_strips, warps), 32 * warps, warps * words_per_warp * sizeof(int),
                   launch.stream>>>(pattern, values, sweep);
}

__device__ int MaxOverWarp(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kWholeWarp, value);
#else
  for (int mask = 1; mask < kWarpSize; mask *= 2) value = max(value, ShuffleXor(value, mask));
  return value;
#endif
}

// A group of lanes owns one strip. The grid goes through one slice of the width before the next.
template <typename T, int kRounds>
__global__ void __launch_bounds__(kThreads, 1)
    SweepKernel(Sweep sweep, const T* x, Writer<T> writer, int n_rows, int width) {
  constexpr int kSize = kPerVector<T>;
  using Sums = Pack<T, kSize>;
  if (!*sweep.is_swept) return;
  const int lane = threadIdx.x % kLanes, group = threadIdx.x / kLanes;
  const int strip = min(blockIdx.x * kGroups + group, sweep.n_strips);
  const int offset = (blockIdx.y * kLanes + lane) * kSize;
  const int begin = sweep.starts[strip],
            count = sweep.starts[min(strip + 1, sweep.n_strips)] - begin;
  Sums* sums = SharedArray<Sums>{0} + group * kRowsPerStrip * kLanes + lane;

  // Each lane holds one entry of every round.
  struct Entry {
    unsigned key;
    T value;
  };
  const auto load = [&](int first) {
    if (first + lane >= count) return Entry{kNoEntry};
    const int at = begin + first + lane;
    return Entry{LoadOnce(sweep.keys + at), LoadOnce(static_cast<const T*>(sweep.values) + at)};
  };
  Entry ahead[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) ahead[round] = load(round * kLanes);
  for (int row = 0; row < kRowsPerStrip; ++row) sums[row * kLanes] = {};

  const int longest = MaxOverWarp(count);
#pragma unroll 1
  for (int first = 0; first < longest; first += kRounds * kLanes) {
    Entry own[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      own[round] = ahead[round];
      ahead[round] = load(first + (kRounds + round) * kLanes);
    }
    unsigned keys[kRounds * kLanes];
    Bits<Sums> fetched[kRounds * kLanes];
#pragma unroll
    for (int i = 0; i < kRounds * kLanes; ++i) {
      keys[i] = Shuffle(own[i / kLanes].key, i, kLanes);
      if (keys[i] == kNoEntry) continue;
      fetched[i] = LoadBits<kSize>(RowAt(x + offset, keys[i] >> kRowBits, width * sizeof(T)));
    }
#pragma unroll
    for (int i = 0; i < kRounds * kLanes; ++i) {
      const T value = Shuffle(own[i / kLanes].value, i, kLanes);
      if (keys[i] == kNoEntry) continue;
      Sums* target = sums + keys[i] % (1 << kRowBits) * kLanes;
      Sums updated = *target;
      const Sums factors = Widen<T, kSize>(fetched[i]);
#pragma unroll
      for (int j = 0; j < kSize; ++j) updated.at[j] += value * factors.at[j];
      *target = updated;
    }
  }

  const int64_t first_row = int64_t{strip} * kRowsPerStrip;
  for (int row = 0; row < kRowsPerStrip && first_row + row < n_rows; ++row) {
    writer.Write(writer.data() + (first_row + row) * width + offset, sums[row * kLanes]);
  }
}

template <typename T>
void Run(const Launch& launch, const Pattern& pattern, const Values& values, const Operand& x,
         const Output& output, const Sweep& sweep) {
  ProbeKernel<<<1, kProbeThreads, 0, launch.stream>>>(pattern, sweep.is_swept);
  Order<T>(launch, pattern, values, sweep);
  constexpr int kRounds = sizeof(T) == 4 ? 2 : 1;
  const auto kernel = SweepKernel<T, kRounds>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  const dim3 grid(CeilDiv(sweep.n_strips, kGroups), launch.width / (kLanes * kPerVector<T>));
  kernel<<<grid, kThreads, kSharedBytes, launch.stream>>>(
      sweep, reinterpret_cast<const T*>(x.data), Writer<T>(output), pattern.n_rows, launch.width);
}

}  // namespace

const int* TrySweep(const Launch& launch, const Pattern& pattern, const Values& values,
                    const Operand& x, const Output& output, const SweepWorkspace& workspace) {
  const int n_strips = CeilDiv(pattern.n_rows, kRowsPerStrip);
  Require(launch.batch == 1 && launch.tiling.count > 1 && launch.tiling.search_ahead &&
              pattern.nse < 1 << 30 && pattern.n_columns < 1 << (32 - kRowBits) &&
              workspace.n_integers == pattern.nse + n_strips + 2,
          "a bad launch shape for the sweep");
  Sweep sweep;
  sweep.n_strips = n_strips;
  sweep.longest_strip =
      std::min<int64_t>(pattern.nse / n_strips * 3 / 2 + 32, kMostOrderWords - 32);
  sweep.to_band = (uint64_t{kBands} << 32) / std::max(pattern.n_columns, kBands + 1);
  sweep.keys = reinterpret_cast<unsigned*>(workspace.integers);
  sweep.starts = workspace.integers + pattern.nse;
  sweep.is_swept = sweep.starts + n_strips + 1;
  sweep.values = workspace.values;
  const int* is_swept = nullptr;
  WithValueType(launch.type, [&](auto value) {
    using T = decltype(value);
    if constexpr (sizeof(T) == 4 || sizeof(T) == 8) {
      Require(launch.width % (kLanes * kPerVector<T>) == 0, "a bad width for the sweep");
      if (MostSharedBytes() < kSharedBytes || !RowsAreAligned<T>(launch.width, x.data, output.data))
        return;
      Run<T>(launch, pattern, values, x, output, sweep);
      is_swept = sweep.is_swept;
    }
  });
  return is_swept;
}

}  // namespace ndsparse::gpu::products
