// Fused attention. A thread takes one quad, four values of one head, through a tile of consecutive
// entries, so the work is even however long the rows are.
//
// These loops are short enough for address arithmetic to matter. So Python gives every dense
// operand the whole batch and one depth, a power of two, and a single 32-bit offset serves them
// all.
#pragma once

#include <cfloat>

#include "gpu/layers/launch.cuh"

namespace ndsparse::gpu {
namespace {

constexpr int kMostStaged = 8 * kLayerThreads;

// How a block's threads cover several tiles, or a part of the quads of one.
struct Layout {
  Layout(const AttentionInputs& in, int64_t nse, int64_t tile_length)
      : width(AsIndex<int32_t>(in.heads * in.depth / 4)),
        lane_bits(BitsFor(in.depth / 4)),
        length(tile_length),
        scale(in.scale) {
    Require(in.depth == 4 << lane_bits && in.value_depth == in.depth && in.depth <= 4 * kWarpSize,
            "a head does not fit a warp");
    Require(in.q.is_own() && in.k.is_own() && in.v.is_own(), "an operand lacks the whole batch");
    span = std::min(width, kLayerThreads), block_tiles = kLayerThreads / span;
    Require(length > 0 && length % 4 == 0 && staged() <= kMostStaged, "a tile has a bad length");
    tiles = DivideUp(nse, length), blocks = DivideUp(tiles, block_tiles);
    AsIndex<int32_t>(in.elements * std::max<int64_t>({in.rows, in.columns, tiles}) * width);
    grid = dim3(in.elements * blocks, DivideUp(width, span));
  }
  NDSPARSE_HOST_DEVICE int staged() const { return block_tiles * length; }

  int width, lane_bits, length, span, block_tiles;
  unsigned tiles, blocks;
  float scale;
  dim3 grid;
};

// The offsets of an entry's row and column in quads. Padding has the row -1, and the column 0.
struct alignas(8) Offsets {
  int row, column;
};

// One thread's tile. Spare threads read another's, to stay for the shuffles, and write nothing.
struct Walker {
  __device__ Walker(const EntryList& list, const Layout& layout) {
    __shared__ alignas(16) Offsets staged[kMostStaged + 4];
    const unsigned element = blockIdx.x / layout.blocks, block = blockIdx.x % layout.blocks;
    const Entries matrix = list[element];
    const int64_t begin = int64_t{block} * layout.staged();
    for (int i = int(threadIdx.x) - 1; i <= layout.staged(); i += kLayerThreads) {
      const Cell cell = matrix[begin + i];
      const int row = element * matrix.n_rows + cell.row;
      const int column = element * matrix.n_columns + cell.column;
      staged[i + 2] =
          cell.row < 0 ? Offsets{-1, 0} : Offsets{row * layout.width, column * layout.width};
    }
    __syncthreads();
    const int own = threadIdx.x / layout.span, number = block * layout.block_tiles + own;
    quad = blockIdx.y * layout.span + threadIdx.x % layout.span;
    is_spare = own >= layout.block_tiles || number >= layout.tiles || quad >= layout.width;
    if (is_spare) quad = 0;
    entries = staged + 2 + (is_spare ? 0 : own * layout.length);
    tile = is_spare ? 0 : (element * layout.tiles + number) * layout.width;
  }

  // Valid from -1 up to and including the tile's length.
  const Offsets* entries;
  int tile, quad;
  bool is_spare;
};

template <int kCount>
__device__ void SumOverHead(float (&values)[kCount], int lane_bits) {
#pragma unroll
  for (int bit = 0; bit < 5; ++bit) {
    if (bit == lane_bits) break;
#pragma unroll
    for (float& value : values) value += __shfl_xor_sync(kWholeWarp, value, 1 << bit);
  }
}

__device__ float Dot(float4 a, float4 b) {
  return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, a.w * b.w)));
}
__device__ float4 operator*(float s, float4 a) { return {s * a.x, s * a.y, s * a.z, s * a.w}; }
__device__ float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

__device__ void AddAtomically(float4* target, float4 value) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(target, value);
#else
  atomicAdd(&target->x, value.x), atomicAdd(&target->y, value.y);
  atomicAdd(&target->z, value.z), atomicAdd(&target->w, value.w);
#endif
}

// A softmax-weighted mean that grows term by term.
struct RunningMean {
  // `value` stands for terms whose exponentials, relative to `score`, sum to `weight`.
  __device__ void Add(float score, float weight, float4 value) {
    // Whichever of the two is larger has the factor 1.
    const float factor = __expf(-fabsf(score - largest));
    const bool rises = score > largest;
    const float shrink = rises ? factor : 1, share = weight * (rises ? 1 : factor);
    sum = shrink * sum + share * value;
    total = shrink * total + share;
    largest = rises ? score : largest;
  }
  // An infinite score gives NaN, as in any softmax.
  __device__ float4 mean() const {
    return __fdividef(1, fmaxf(total, 1) + (largest - largest)) * sum;
  }

  float largest = -FLT_MAX, total = 0;
  float4 sum = {};
};

// Of a tile's part of a row that an earlier tile began. `row` is -1 if it has no such part.
struct alignas(16) Share {
  float largest, total;
  int row, unused;
};

// Statistics and shares have one item for each head, where the others have quads.
struct ForwardBuffers {
  const float4 *q, *k, *v;
  float4 *out, *share_means;
  float2* statistics;
  Share* shares;
};

__global__ void ClearResults(ForwardBuffers to, int quads, int lane_bits) {
  const int64_t at = ThreadNumber();
  if (at < quads) to.out[at] = {};
  if (at < quads >> lane_bits) to.statistics[at] = {};
}

__global__ void __launch_bounds__(kLayerThreads)
    AttendTiles(ForwardBuffers at, const __grid_constant__ EntryList list, Layout layout) {
  constexpr int kInFlight = 4;
  const Walker walker(list, layout);
  const int quad = walker.quad, bits = layout.lane_bits, share = walker.tile + quad;
  const int continued =
      walker.entries[-1].row == walker.entries[0].row ? walker.entries[0].row : -1;
  const bool leads_head = (quad >> bits << bits) == quad && !walker.is_spare;
  if (leads_head && continued < 0) at.shares[share >> bits] = {0, 0, -1, 0};
  int row = -1;
  RunningMean running;
  const auto finish_row = [&] {
    if (row < 0) return;
    *(row == continued ? at.share_means + share : at.out + (row + quad)) = running.mean();
    if (!leads_head) return;
    if (row == continued) {
      at.shares[share >> bits] = {running.largest, running.total, row, 0};
    } else {
      at.statistics[(row + quad) >> bits] = {running.largest, running.total};
    }
  };
  for (int done = 0; done < layout.length; done += kInFlight) {
    int rows[kInFlight];
    float scores[kInFlight];
    float4 values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Offsets entry = walker.entries[done + i];
      const unsigned query = max(entry.row, 0) + quad, key = entry.column + quad;
      rows[i] = walker.is_spare ? -1 : entry.row;
      values[i] = __ldg(at.v + key);
      scores[i] = Dot(__ldg(at.q + query), __ldg(at.k + key));
    }
    SumOverHead(scores, bits);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (rows[i] < 0) continue;
      if (rows[i] != row) finish_row(), running = {}, row = rows[i];
      running.Add(__fmul_rn(scores[i], layout.scale), 1, values[i]);
    }
  }
  finish_row();
}

// The first share of each row adds itself and the rest to the part in the result.
__global__ void __launch_bounds__(kLayerThreads)
    MergeShares(ForwardBuffers at, int quads, int width, int bits) {
  constexpr int kInFlight = 8;
  const unsigned first = ThreadNumber();
  const int row = first < quads ? at.shares[first >> bits].row : -1;
  // Tile 0 continues nothing, so there is a tile before.
  const bool merges = row >= 0 && at.shares[(first - width) >> bits].row != row;
  const unsigned own = row + first % width;
  RunningMean running;
  if (merges) {
    const float2 begun = at.statistics[own >> bits];
    running.Add(begun.x, begun.y, at.out[own]);
  }
  bool goes_on = merges;
  for (int64_t next = first; goes_on; next += kInFlight * int64_t{width}) {
    Share shares[kInFlight];
    float4 means[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      // Tile 0 stands in for those past the end.
      const int64_t wanted = next + i * int64_t{width};
      const unsigned share = wanted < quads ? wanted : 0;
      shares[i] = at.shares[share >> bits], means[i] = at.share_means[share];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      goes_on &= shares[i].row == row;
      if (goes_on) running.Add(shares[i].largest, shares[i].total, means[i]);
    }
  }
  // Every lane has read the statistics that the first one is about to replace.
  __syncwarp();
  if (!merges) return;
  at.out[own] = running.mean();
  if (own >> bits << bits == own) at.statistics[own >> bits] = {running.largest, running.total};
}

void Attention(Stream stream, Buffer q, Buffer k, Buffer v, Buffer rows, Buffer columns,
               AnyResult out, AnyResult statistics, AnyResult share_means, AnyResult shares,
               int64_t n_batch, float scale, int64_t tile) {
  const AttentionForward job({q, k, v, *out, n_batch, scale}, *out, *statistics, n_batch);
  const EntryList list(rows, columns, *out, n_batch, job.rows, job.columns);
  const Layout layout(job, list.nse(), tile);
  const int quads = job.elements * job.rows * layout.width, bits = layout.lane_bits;
  const int share_quads = job.elements * layout.tiles * layout.width;
  Require(share_means->size_bytes() == share_quads * sizeof(float4) &&
              shares->size_bytes() == (share_quads >> bits) * sizeof(Share),
          "each tile needs room for a share");
  const ForwardBuffers at{DataOf<float4>(q),
                          DataOf<float4>(k),
                          DataOf<float4>(v),
                          DataOf<float4>(*out),
                          DataOf<float4>(*share_means),
                          DataOf<float2>(*statistics),
                          DataOf<Share>(*shares)};
  Launch(stream, quads, ClearResults, at, quads, bits);
  Launch(stream, layout.grid, AttendTiles, at, list, layout);
  Launch(stream, share_quads, MergeShares, at, share_quads, layout.width, bits);
}

// A summary holds a row and head's largest score, the reciprocal of its total, and g . out.
struct BackwardBuffers {
  const float4 *q, *k, *v, *out, *g;
  const float2* statistics;
  float4 *dq, *dk, *dv, *summaries;
};

__global__ void SummarizeAndClear(BackwardBuffers at, int row_quads, int column_quads, int bits) {
  const int64_t own = ThreadNumber();
  float delta[] = {own < row_quads ? Dot(at.g[own], at.out[own]) : 0};
  SumOverHead(delta, bits);
  if (own < column_quads) at.dk[own] = at.dv[own] = {};
  if (own >= row_quads) return;
  at.dq[own] = {};
  if (own >> bits << bits != own) return;
  const float2 statistics = at.statistics[own >> bits];
  at.summaries[own >> bits] = {statistics.x, 1 / fmaxf(statistics.y, 1), delta[0], 0};
}

// The gradients that one walk yields. A walk along the rows sums dq in registers and has to scatter
// dk and dv; a walk along the transposed matrix sums those in registers instead.
enum class Walk { kAll, kQueries, kKeysAndValues };

template <Walk kWalk>
__global__ void __launch_bounds__(kLayerThreads)
    BackwardTiles(BackwardBuffers at, const __grid_constant__ EntryList list, Layout layout) {
  constexpr int kInFlight = 2;
  constexpr bool kIsTransposed = kWalk == Walk::kKeysAndValues;
  const Walker walker(list, layout);
  const int before = walker.entries[-1].row, after = walker.entries[layout.length].row;
  int run = -1;
  float4 sum = {}, value_sum = {};
  const auto put = [&](float4* gradient, float4 value) {
    float4* target = gradient + (run + walker.quad);
    if (run == before || run == after) return AddAtomically(target, value);
    *target = value;
  };
  const auto finish_run = [&] {
    if (run < 0) return;
    put(kIsTransposed ? at.dk : at.dq, sum);
    if (kIsTransposed) put(at.dv, value_sum);
  };
  for (int done = 0; done < layout.length; done += kInFlight) {
    Offsets entries[kInFlight];
    float dots[2 * kInFlight];
    float4 queries[kInFlight], keys[kInFlight], gradients[kInFlight], summaries[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      entries[i] = walker.entries[done + i];
      const unsigned row = max(entries[i].row, 0) + walker.quad;
      const unsigned column = entries[i].column + walker.quad;
      const unsigned query = kIsTransposed ? column : row, key = kIsTransposed ? row : column;
      queries[i] = __ldg(at.q + query), keys[i] = __ldg(at.k + key);
      gradients[i] = __ldg(at.g + query);
      summaries[i] = __ldg(at.summaries + (query >> layout.lane_bits));
      dots[2 * i] = Dot(queries[i], keys[i]);
      dots[2 * i + 1] = Dot(gradients[i], __ldg(at.v + key));
    }
    SumOverHead(dots, layout.lane_bits);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (entries[i].row < 0 || walker.is_spare) continue;
      if (entries[i].row != run) finish_run(), sum = value_sum = {}, run = entries[i].row;
      // Rounded as in the forward pass, so that the largest score cancels exactly.
      const float score = __fmul_rn(dots[2 * i], layout.scale);
      const float weight = __expf(score - summaries[i].x) * summaries[i].y;
      const float slope = weight * (dots[2 * i + 1] - summaries[i].z) * layout.scale;
      sum = sum + slope * (kIsTransposed ? queries[i] : keys[i]);
      if (kIsTransposed) value_sum = value_sum + weight * gradients[i];
      if (kWalk == Walk::kAll) {
        const unsigned key = entries[i].column + walker.quad;
        AddAtomically(at.dk + key, slope * queries[i]);
        AddAtomically(at.dv + key, weight * gradients[i]);
      }
    }
  }
  finish_run();
}

void AttentionGradients(Stream stream, Buffer q, Buffer k, Buffer v, Buffer out, Buffer statistics,
                        Buffer g, Buffer rows, Buffer columns, Buffer transposed_rows,
                        Buffer transposed_columns, AnyResult dq, AnyResult dk, AnyResult dv,
                        AnyResult summaries, int64_t n_batch, float scale, int64_t tile,
                        bool is_prepared) {
  const AttentionBackward job({q, k, v, *dq, n_batch, scale}, out, statistics, g, *dq, *dk, *dv,
                              n_batch);
  const EntryList list(rows, columns, *dq, n_batch, job.rows, job.columns);
  const Layout layout(job, list.nse(), tile);
  Require(job.out.is_own() && job.statistics.is_own() && job.g.is_own(),
          "an operand lacks the whole batch");
  Require(summaries->size_bytes() == 2 * statistics.size_bytes(), "each row needs a summary");
  const BackwardBuffers at{
      DataOf<float4>(q),   DataOf<float4>(k),          DataOf<float4>(v),   DataOf<float4>(out),
      DataOf<float4>(g),   DataOf<float2>(statistics), DataOf<float4>(*dq), DataOf<float4>(*dk),
      DataOf<float4>(*dv), DataOf<float4>(*summaries)};
  const int row_quads = job.elements * job.rows * layout.width;
  const int column_quads = job.elements * job.columns * layout.width;
  Launch(stream, std::max(row_quads, column_quads), SummarizeAndClear, at, row_quads, column_quads,
         layout.lane_bits);
  if (!is_prepared) return Launch(stream, layout.grid, BackwardTiles<Walk::kAll>, at, list, layout);
  const EntryList transposed(transposed_rows, transposed_columns, *dq, n_batch, job.columns,
                             job.rows);
  Launch(stream, layout.grid, BackwardTiles<Walk::kQueries>, at, list, layout);
  Launch(stream, layout.grid, BackwardTiles<Walk::kKeysAndValues>, at, transposed, layout);
}

}  // namespace
}  // namespace ndsparse::gpu
