// Keeping the entries inside a box, in their order.
#include "common/binding.h"
#include "gpu/structure/tiles.cuh"

namespace ndsparse::gpu {
namespace {

constexpr int kRowsPerThread = 8;

template <int kThreads, typename Index>
__global__ void __launch_bounds__(kThreads)
    CompactKernel(Tiling tiling, TileChain chain, const Index* __restrict__ indices, int64_t nse,
                  const __grid_constant__ PerAxis<Index> extents, Index* kept, Index* source) {
  using Unsigned = std::make_unsigned_t<Index>;
  __shared__ uint16_t positions[kThreads * kRowsPerThread];
  const Tile tile = tiling[blockIdx.x];
  const int rank = extents.rank, length = std::min<int64_t>(tiling.size, nse - tile.begin);
  const auto* rows =
      reinterpret_cast<const Unsigned*>(indices) + (tile.element * nse + tile.begin) * rank;

  unsigned inside = ~0u;
  for (int axis = 0; axis < rank; ++axis) {
    const Unsigned extent = extents[axis];
#pragma unroll
    for (int k = 0; k < kRowsPerThread; ++k) {
      const int i = Striped<kThreads>(k);
      const Unsigned coordinate = __ldg(rows + min(i, length - 1) * rank + axis);
      inside &= ~(unsigned{i >= length || coordinate >= extent} << k);
    }
  }
  int ranks[kRowsPerThread];
  const int count = RankSelected<kThreads>(inside, ranks);
#pragma unroll
  for (int k = 0; k < kRowsPerThread; ++k) {
    if (inside >> k & 1) positions[ranks[k]] = Striped<kThreads>(k);
  }

  const int64_t at = tile.element * nse + chain.Offset(tile, count);
  for (int i = threadIdx.x; i < count; i += kThreads) source[at + i] = tile.begin + positions[i];
  WriteRows(kept + at * rank, count, rank, threadIdx.x, kThreads, [&](int axis) {
    return [&, axis](int i) { return __ldg(rows + positions[i] * rank + axis); };
  });
}

// indices, kept: (*batch, nse, d). source: (*batch, nse).
void Compact(Stream stream, ffi::AnyBuffer indices, ffi::Result<ffi::AnyBuffer> kept,
             ffi::Result<ffi::AnyBuffer> source, ffi::Result<ffi::AnyBuffer> workspace,
             int64_t n_batch, Integers extents) {
  Arena scratch(workspace);
  const size_t d = TrailingDim(indices, 1);
  Require(extents.size() == d, "each coordinate needs an extent");
  const int64_t elements = BatchSize(indices, n_batch), nse = TrailingDim(indices, 2);
  WithIndexType(indices, [&](auto zero) {
    using Index = decltype(zero);
    const PerAxis<Index> box(AsIndices<Index>(extents));
    WithBlockSize<kRowsPerThread>(nse, [&](auto threads) {
      constexpr int kThreads = decltype(threads)::value;
      const Tiling tiling(elements, nse, kThreads * kRowsPerThread);
      const TileChain chain(stream, scratch, tiling);
      CompactKernel<kThreads>
          <<<tiling.count, kThreads, 0, stream>>>(tiling, chain, DataOf<Index>(indices), nse, box,
                                                  DataOf<Index>(*kept), DataOf<Index>(*source));
      Pad<Index>(stream, elements, chain, nse, DataOf<Index>(*kept), box,
                 {DataOf<Index>(*source), AsIndex<Index>(nse)});
    });
  });
}

NDSPARSE_HANDLER(compact, Compact, (WithBuffers<1, 3>(BindStream()).Attr<Integers>("extents")),
                 kGraphCompatible);

}  // namespace
}  // namespace ndsparse::gpu
