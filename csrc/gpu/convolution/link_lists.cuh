// A tile of a convolution's outputs in shared memory, and the lists of its links: the neighbours
// that exist. convolve_wide.cuh explains their use.
#pragma once

#include "gpu/convolution/packed_weights.cuh"

namespace ndsparse::gpu::convolution {

constexpr int kSlabLinks = 16, kMostTileRows = 256;
constexpr int kTeamWarps = 4, kTeamThreads = kTeamWarps * kWarpSize;

// The shape of a block, and the byte offsets of what follows the sums in its shared memory.
struct Tile {
  static constexpr int kStages = 3;
  // The padding spreads the links over the banks.
  NDSPARSE_HOST_DEVICE static constexpr int LinkBytes(int steps) { return steps * kStepBytes + 16; }

  NDSPARSE_HOST_DEVICE int width() const { return kWarpColumns << column_bits; }
  NDSPARSE_HOST_DEVICE int stages_at() const { return rows * width() * sizeof(float); }
  NDSPARSE_HOST_DEVICE int counts_at() const {
    return stages_at() + kStages * stage_links * LinkBytes(steps);
  }
  NDSPARSE_HOST_DEVICE int sources_at() const { return counts_at() + kWarpSize * sizeof(int); }
  NDSPARSE_HOST_DEVICE int rows_at() const { return sources_at() + taps * rows * sizeof(int); }
  NDSPARSE_HOST_DEVICE int bytes() const { return rows_at() + taps * rows; }

  // Where a quad of a row's sums lies. Odd rows swap quads, so that two rows share no bank.
  __device__ int QuadAt(int row, int quad) const {
    return row * (8 << column_bits) + (quad ^ (row & 1) * 4);
  }

  int rows, stage_links;
  int column_bits;  // 1, 2 or 4 warps span the columns, and the rest of the team share the links
  int steps;        // of the input channels that one pass over the links takes
  int taps;         // listed at once: a lane for each
};

// For each listed tap, the input and the row within the tile of every link.
struct LinkLists {
  __device__ LinkLists(char* shared, const Tile& tile)
      : counts(reinterpret_cast<int*>(shared + tile.counts_at())),
        sources(reinterpret_cast<int*>(shared + tile.sources_at())),
        rows(reinterpret_cast<uint8_t*>(shared + tile.rows_at())),
        stride(tile.rows) {}

  // The block lists `length` places of each of `taps` tables, which lie `outputs` apart.
  __device__ void Fill(const int32_t* tables, int taps, int length, int64_t outputs,
                       int inputs) const {
    constexpr int kWarps = 2 * kTeamWarps, kTaps = kWarpSize / kWarps,
                  kRounds = kMostTileRows / kWarpSize;
    int found[kTaps][kRounds];
#pragma unroll
    for (int t = 0; t < kTaps; ++t) {
      const int tap = t * kWarps + Warp();
      const int32_t* own = tables + tap * outputs + Lane();
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        found[t][i] =
            tap < taps && i * kWarpSize + Lane() < length ? __ldg(own + i * kWarpSize) : -1;
      }
    }
#pragma unroll
    for (int t = 0; t < kTaps; ++t) {
      const int tap = t * kWarps + Warp();
      int end = tap * stride;
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        const bool exists = unsigned(found[t][i]) < unsigned(inputs);
        const unsigned votes = __ballot_sync(kWholeWarp, exists);
        const int at = end + CountEarlierLanes(votes);
        if (exists) sources[at] = found[t][i], rows[at] = i * kWarpSize + Lane();
        end += __popc(votes);
      }
      if (Lane() == 0) counts[tap] = end - tap * stride;
    }
    __syncthreads();
  }

  int *counts, *sources;
  uint8_t* rows;
  int stride;
};

// Steps through the lists, past the taps that have no links.
struct Cursor {
  __device__ explicit Cursor(const LinkLists& lists)
      : own_count(lists.counts[Lane()]), taps_left(__ballot_sync(kWholeWarp, own_count > 0)) {
    NextTap();
  }
  __device__ bool done() const { return tap < 0; }
  __device__ int upcoming_tap() const { return __ffs(taps_left) - 1; }
  __device__ void NextTap() {
    tap = upcoming_tap();
    taps_left &= taps_left - 1;
    count = __shfl_sync(kWholeWarp, own_count, tap);
  }

  int own_count;  // of the tap with the lane's number
  unsigned taps_left;
  int tap, count;
};

}  // namespace ndsparse::gpu::convolution
