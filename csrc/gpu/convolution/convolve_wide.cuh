// Convolution of wide inputs on tensor cores, as a matrix product whose left factor is gathered on
// the way.
//
// A block takes a tile of outputs. For each tap it lists the links, which are the neighbours that
// exist, and multiplies only those, 16 at a time. So the work follows the links, and NaN in a
// weight reaches only the outputs that use it. A warp keeps one tap's weights for 32 output
// channels in registers, and adds its products to the tile's float32 sums in shared memory. The
// links of one tap have distinct outputs, so that needs no atomics and is repeatable.
//
// Half of a block's warps only gather, some stages ahead of the half that multiplies.
#pragma once

#include "gpu/convolution/link_lists.cuh"

namespace ndsparse::gpu::convolution {

// The two teams meet here once for each stage: it is then filled, and the one before it is free.
__device__ inline void MeetOtherTeam() { __barrier_sync(1); }

// Copies `kSteps` steps of each link's input, from `x` on and with zeros past `channels_left`.
template <typename T, int kSteps>
__device__ void GatherLinks(char* shared, const Tile& tile, const T* x, int channels,
                            int channels_left) {
  constexpr int kStages = Tile::kStages, kLinkBytes = Tile::LinkBytes(kSteps);
  constexpr int kVectors = 2 * kSteps, kLinksAtOnce = kTeamThreads / kVectors, kInFlight = 4;
  const LinkLists lists(shared, tile);
  const int vector = threadIdx.x % kVectors, own_link = threadIdx.x % kTeamThreads / kVectors;
  const bool has_channels = vector * kPerVector<T> < channels_left;
  const T* const own_x = x + (has_channels ? vector * kPerVector<T> : 0);
  const unsigned stages = SharedAddress(shared + tile.stages_at() + vector * 16);
  int started = 0, stage = 0;
  for (Cursor cursor(lists); !cursor.done(); cursor.NextTap()) {
    for (int first = 0; first < cursor.count; first += tile.stage_links) {
      const int* sources = lists.sources + cursor.tap * tile.rows + first;
      const int links = min(cursor.count - first, tile.stage_links);
      if (started++ >= kStages - 1) AwaitStage<kStages>(), MeetOtherTeam();
#pragma unroll 1
      for (int link = own_link; link < links; link += kInFlight * kLinksAtOnce) {
        unsigned found[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
          found[i] = sources[min(link + i * kLinksAtOnce, links - 1)];
        const unsigned to = stages + (stage * tile.stage_links + link) * kLinkBytes;
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (link + i * kLinksAtOnce >= links) continue;
          StartCopy(to + i * kLinksAtOnce * kLinkBytes,
                    RowAt(own_x, found[i], channels * sizeof(T)), has_channels);
        }
      }
      CloseStage();
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
  }
  // Empty stages push the last ones out.
  for (int i = 0; i < kStages - 1; ++i) {
    if (started++ >= kStages - 1) AwaitStage<kStages>(), MeetOtherTeam();
    CloseStage();
  }
}

// Adds the products of `kSlabs` slabs, `apart` links from each other, to the sums of their rows.
// Places past the last of the `links` repeat it, down to writing the same sums.
template <typename T, int kSteps, int kSlabs>
__device__ void AddSlabs(const Tile& tile, float4* sums, int quad, const char* staged,
                         const uint8_t* rows, int links, int apart,
                         const uint4 (&weights)[2 * kSteps]) {
  constexpr int kLinkBytes = Tile::LinkBytes(kSteps);
  // For each slab, a lane has two rows, and in each of them two quads that lie 4 apart.
  int at[2 * kSlabs];
  float4 held[2 * kSlabs][2], c[kSlabs][4] = {};
#pragma unroll
  for (int i = 0; i < 2 * kSlabs; ++i) {
    at[i] = tile.QuadAt(rows[min(i / 2 * apart + i % 2 * 8 + Lane() / 4, links - 1)], quad);
  }
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const char* first = staged + slab * apart * kLinkBytes + step * kStepBytes;
      const uint4 a = LoadRows<T>(first, kLinkBytes, links - slab * apart);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 b = weights[2 * step + half];
        MultiplyAdd<T>(c[slab][2 * half], a, b.x, b.y);
        MultiplyAdd<T>(c[slab][2 * half + 1], a, b.z, b.w);
      }
    }
    if (step != kSteps / 2) continue;
    // The remaining products hide these loads.
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) held[i][0] = sums[at[i]], held[i][1] = sums[at[i] ^ 4];
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 2 * kSlabs; ++i) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 left = c[i / 2][2 * half], right = c[i / 2][2 * half + 1];
      const float4 upper = {left.x, left.y, right.x, right.y},
                   lower = {left.z, left.w, right.z, right.w};
      sums[at[i] ^ 4 * half] = Plus(held[i][half], i % 2 == 0 ? upper : lower);
    }
  }
}

// Multiplies what `GatherLinks` stages. `weights` is this lane's first vector of the first tap.
template <typename T, int kSteps>
__device__ void MultiplyLinks(char* shared, const Tile& tile, const uint4* weights,
                              int64_t tap_vectors) {
  constexpr int kLinkBytes = Tile::LinkBytes(kSteps);
  // Two slabs at once hide more latency, but at 4 steps their registers would cost a block.
  constexpr bool kPairs = kSteps != 4;
  const LinkLists lists(shared, tile);
  float4* const sums = reinterpret_cast<float4*>(shared);
  const int quad = (Warp() & ((1 << tile.column_bits) - 1)) * 8 + Lane() % 4;
  const int own_link = (Warp() >> tile.column_bits) * kSlabLinks;
  const int apart = (kTeamWarps >> tile.column_bits) * kSlabLinks;
  const int stride = kPairs ? 2 * apart : apart;
  Cursor cursor(lists);
  int stage = 0;

  uint4 own[2 * kSteps], upcoming[2 * kSteps];
  // Unconditional, or the compiler would merge the two sets and wait for the loads at once.
  const auto fetch = [&](int tap) {
    const uint4* from = weights + max(tap, 0) * tap_vectors;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) upcoming[i] = __ldg(from + i * kWarpSize);
  };
  for (fetch(cursor.tap); !cursor.done(); cursor.NextTap()) {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) own[i] = upcoming[i];
    fetch(cursor.upcoming_tap());
    for (int first = 0; first < cursor.count; first += tile.stage_links) {
      const int links = min(cursor.count - first, tile.stage_links);
      MeetOtherTeam();
#pragma unroll 1
      for (int link = own_link; link < links; link += stride) {
        const char* staged =
            shared + tile.stages_at() + (stage * tile.stage_links + link) * kLinkBytes;
        const uint8_t* rows = lists.rows + cursor.tap * tile.rows + first + link;
        if (kPairs && link + apart < links) {
          AddSlabs<T, kSteps, 2>(tile, sums, quad, staged, rows, links - link, apart, own);
        } else {
          AddSlabs<T, kSteps, 1>(tile, sums, quad, staged, rows, links - link, apart, own);
        }
      }
      stage = stage + 1 == Tile::kStages ? 0 : stage + 1;
    }
  }
}

template <typename T, int kSteps>
__global__ void __launch_bounds__(2 * kTeamThreads, kSteps == 8 ? 1 : 2)
    ConvolveWide(const __grid_constant__ Convolution<T> job,
                 const __grid_constant__ PackedWeights<T> packed, const Tile tile) {
  extern __shared__ uint4 tile_memory[];
  char* const shared = reinterpret_cast<char*>(tile_memory);
  unsigned element = blockIdx.x;
  const int column_tile = TakeDigit(element, CeilDiv<int>(job.out_channels, tile.width()));
  const unsigned first = TakeDigit(element, CeilDiv<unsigned>(job.outputs, tile.rows)) * tile.rows;
  const int rows = min(unsigned(job.outputs) - first, tile.rows), quads = tile.width() / 4;
  for (int i = threadIdx.x; i < rows * quads; i += 2 * kTeamThreads) tile_memory[i] = {};

  // Warps past the last column repeat it, into sums that nobody reads.
  const int column_warp =
      min((column_tile << tile.column_bits) + int(Warp() & ((1 << tile.column_bits) - 1)),
          packed.column_warps - 1);
  const int64_t tap_vectors = packed.tap_vectors();
  const uint4* weights = packed.VectorsOf(element, column_warp);
  const int32_t* tables = job.sources[element] + first;
  const T* x = job.x[element];
  for (int64_t tap = 0; tap < job.taps; tap += tile.taps) {
    const int taps = std::min<int64_t>(job.taps - tap, tile.taps);
    LinkLists(shared, tile).Fill(tables + tap * job.outputs, taps, rows, job.outputs, job.inputs);
    for (int step = 0; step * kPerStep<T> < job.channels; step += kSteps) {
      const int channel = step * kPerStep<T>;
      if (Warp() < kTeamWarps) {
        MultiplyLinks<T, kSteps>(shared, tile, weights + tap * tap_vectors + step * kStepVectors,
                                 tap_vectors);
      } else {
        GatherLinks<T, kSteps>(shared, tile, x + channel, job.channels, job.channels - channel);
      }
      __syncthreads();
    }
  }

  const int quad = threadIdx.x % quads, column = column_tile * tile.width() + 4 * quad;
  if (column >= job.out_channels) return;
  T* y = job.y[element] + first * job.out_channels + column;
#pragma unroll 4
  for (int row = threadIdx.x / quads; row < rows; row += 2 * kTeamThreads / quads) {
    StoreRounded(RowAt(y, row, job.out_channels * sizeof(T)),
                 BitCast<Pack<float, 4>>(tile_memory[tile.QuadAt(row, quad)]));
  }
}

template <typename T>
int64_t BlocksFor(const Convolution<T>& job, const Tile& tile) {
  return job.elements * CeilDiv(job.outputs, tile.rows) * CeilDiv(job.out_channels, tile.width());
}

// Long tiles use each tap's weights for more links, but must fit the GPU and fill it.
template <typename T>
Tile ChooseTile(const Convolution<T>& job) {
  constexpr int kStageLinks = 64, kFewTaps = 9, kReservedBytes = 1024;
  Tile tile{kMostTileRows, kStageLinks};
  tile.steps = job.channels <= 4 * kPerStep<T> ? 4 : 8;
  tile.column_bits = std::min(BitsFor(CeilDiv(job.out_channels, kWarpColumns)), 2);
  tile.taps = std::min<int64_t>(job.taps, kWarpSize);
  const int most_bytes = MostSharedBytes();
  const int processors = DeviceAttribute(cudaDevAttrMultiProcessorCount);
  while (tile.rows > kWarpSize &&
         (tile.bytes() > most_bytes || BlocksFor(job, tile) < processors)) {
    tile.rows /= 2;
  }
  // Shorter lists are worth it where they make room for a second block.
  Tile lean = tile;
  lean.taps = std::min(tile.taps, kFewTaps);
  const auto fits_twice = [&](const Tile& t) {
    return 2 * t.bytes() + kReservedBytes <= most_bytes;
  };
  return tile.steps == 4 && !fits_twice(tile) && fits_twice(lean) ? lean : tile;
}

template <typename T>
void ConvolveWideInputs(Stream stream, const Convolution<T>& job, const PackedWeights<T>& packed) {
  packed.template Fill<Factor::kRight>(stream, job);
  const Tile tile = ChooseTile(job);
  const auto kernel = tile.steps == 4 ? ConvolveWide<T, 4> : ConvolveWide<T, 8>;
  Launch(stream, {BlocksFor(job, tile), 2 * kTeamThreads, tile.bytes()}, kernel, job, packed, tile);
}

}  // namespace ndsparse::gpu::convolution
