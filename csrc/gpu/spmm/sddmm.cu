// Dot products of dense rows, at the entries of a pattern. A group of lanes works on several
// neighbouring entries at once, which mostly share their row of `x`.
#include "gpu/spmm/coordinates.cuh"

namespace ndsparse::gpu::products {
namespace {

constexpr int kInFlight = 4;

struct Problem {
  Pattern pattern;
  Operand x, y;
  void* samples;
  PathTiling tiling;
  int width, lanes;
};

template <typename T>
struct Staged : StagedCoordinates {
  explicit Staged(int tile_size) : StagedCoordinates(tile_size), dots(Take<Sum<T>>(tile_size)) {}

  SharedArray<Sum<T>> dots;
};

// Sums each of kCount values over a group of at least kCount lanes; lane i gets the i-th sum.
// Halving the values at each step takes far fewer shuffles than summing them one by one.
template <typename T, int kCount>
__device__ T SumEachOverLanes(T (&parts)[kCount], int lane, int lanes) {
#pragma unroll
  for (int half = kCount / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const T lower = parts[i], upper = parts[i + half];
      parts[i] = lane & half ? upper : lower;
      parts[i] += ShuffleXor(lane & half ? lower : upper, half);
    }
  }
  for (int mask = kCount; mask < lanes; mask *= 2) parts[0] += ShuffleXor(parts[0], mask);
  return parts[0];
}

template <typename T, int kSize>
__global__ void __maxnreg__(sizeof(T) * kSize < 16 ? 56
                            : sizeof(T) <= 4       ? 64
                                                   : 72)
    SampleKernel(const __grid_constant__ Problem problem, Staged<T> staged, GridOrigin origin) {
  // For wider types it is quicker to load a repeated row of `x` again, from L1.
  constexpr bool kReuse = sizeof(T) <= 4;
  const Pattern& pattern = problem.pattern;
  const int element = origin.element();
  PrefetchIfSmall<T>(pattern, problem.tiling, problem.y, origin, pattern.n_columns, problem.width,
                     problem.width * sizeof(T));
  PrefetchIfSmall<T>(pattern, problem.tiling, problem.x, origin, pattern.n_rows, problem.width,
                     problem.width * sizeof(T));
  const PathTile tile = staged.Fill(pattern, problem.tiling, element);

  const int width = problem.width, lanes = problem.lanes, lane_bits = __ffs(lanes) - 1;
  const int lane = threadIdx.x & (lanes - 1), in_warp = threadIdx.x % 32;
  const unsigned row_bytes = width * sizeof(T);
  const char* x = Element<char>(problem.x, element);
  const char* y = Element<char>(problem.y, element);
  const auto fetch = [&](const char* base, unsigned row) {
    return LoadBits<kSize>(reinterpret_cast<const T*>(base + uint64_t{row} * row_bytes));
  };

#pragma unroll 1
  for (int first = threadIdx.x - in_warp; (first >> lane_bits) * kInFlight < tile.n_entries;
       first += blockDim.x) {
    const int entry = ((first + in_warp) >> lane_bits) * kInFlight;
    const bool exists = entry < tile.n_entries;
    Sum<T> dots[kInFlight] = {};
    if (exists) {
      const auto rows = *reinterpret_cast<Pack<int, kInFlight>*>(staged.rows + entry);
      const auto columns = *reinterpret_cast<Pack<int, kInFlight>*>(staged.columns + entry);
#pragma unroll 1
      for (unsigned at = lane * sizeof(T) * kSize; at < row_bytes;
           at += lanes * sizeof(T) * kSize) {
        Bits<Pack<T, kSize>> left[kInFlight], right[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) right[i] = fetch(y + at, max(columns.at[i], 0));
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (!kReuse || i == 0 || rows.at[i] != rows.at[i - 1])
            left[i] = fetch(x + at, rows.at[i]);
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (kReuse && i > 0 && rows.at[i] == rows.at[i - 1]) left[i] = left[i - 1];
          const auto a = Widen<T, kSize>(left[i]), b = Widen<T, kSize>(right[i]);
#pragma unroll
          for (int j = 0; j < kSize; ++j) dots[i] += a.at[j] * b.at[j];
        }
      }
    }
    if (lanes >= kInFlight) {
      const Sum<T> dot = SumEachOverLanes(dots, lane, lanes);
      if (exists && lane < kInFlight) staged.dots[entry + lane] = dot;
    } else {
      Pack<Sum<T>, kInFlight> sums;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) sums.at[i] = SumOverLanes(dots[i], lanes);
      if (exists && lane == 0) *reinterpret_cast<decltype(sums)*>(staged.dots + entry) = sums;
    }
  }
  __syncthreads();

  T* samples = static_cast<T*>(problem.samples) + element * pattern.nse + tile.first_entry;
  for (int entry = threadIdx.x; entry < tile.n_entries; entry += blockDim.x) {
    StoreOnce(samples + entry,
              staged.columns[entry] < 0 ? T{} : static_cast<T>(staged.dots[entry]));
  }
}

template <typename T, int kSize>
void Run(const Launch& launch, const Problem& problem) {
  const Staged<T> staged(launch.tiling.size);
  ForEachGrid(launch, launch.tiling.count, 1, [&](dim3 grid, GridOrigin origin) {
    SampleKernel<T, kSize>
        <<<grid, launch.threads, staged.bytes(), launch.stream>>>(problem, staged, origin);
  });
}

}  // namespace

void Sample(const Launch& launch, const Pattern& pattern, const Operand& x, const Operand& y,
            void* samples) {
  Require(launch.lanes <= 32 && (launch.lanes & (launch.lanes - 1)) == 0,
          "groups of lanes must divide a warp");
  const Problem problem = {pattern, x, y, samples, launch.tiling, launch.width, launch.lanes};
  WithValueType(launch.type, [&](auto value) {
    using T = decltype(value);
    RowsAreAligned<T>(launch.width, x.data, y.data) ? Run<T, kPerVector<T>>(launch, problem)
                                                    : Run<T, 1>(launch, problem);
  });
}

}  // namespace ndsparse::gpu::products
