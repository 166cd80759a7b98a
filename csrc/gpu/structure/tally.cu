// Reducing values by ids in any order, with atomics. Floats are summed as doubles, so the order
// rarely shows in the result.
#include "common/binding.h"
#include "common/per_element.h"
#include "common/reduction.h"
#include "gpu/structure/tiles.cuh"

namespace ndsparse::gpu {
namespace {

using Buffer = ffi::AnyBuffer;

constexpr int kThreads = 256;
// A block first reduces so many cells in shared memory, or all blocks would queue for those that
// are named most often. A slot goes to the first cell that asks for it, which favours those.
constexpr int kFewestSlotBits = 8, kMostSlotBits = 12;

// Sums start from minus zero, which no addition of plus zero or a non-zero value can leave. So one
// table also tells which ids occur.
struct MarkingSum {
  using Value = float;
  using Total = double;
  static constexpr Total kIdentity = -0.0;
};

template <typename Op>
constexpr bool kIsSum =
    std::is_same_v<Op, MarkingSum> || std::is_same_v<Op, Sum<typename Op::Value>>;

template <typename Op, typename Total = typename Op::Total>
__device__ void CombineAtomically(Total* cell, Total value) {
  using Word = std::conditional_t<sizeof(Total) == 4, unsigned, unsigned long long>;
  if constexpr (kIsSum<Op>) {
    using Added = std::conditional_t<std::is_integral_v<Total>, Word, Total>;
    atomicAdd(reinterpret_cast<Added*>(cell), static_cast<Added>(value));
  } else {
    // Most values change no extremum, and so write nothing.
    Word seen = *reinterpret_cast<volatile Word*>(cell), expected, wanted;
    do {
      Total total;
      memcpy(&total, &(expected = seen), sizeof total);
      total = Op::Combine(total, value);
      memcpy(&wanted, &total, sizeof total);
      if (wanted == expected) return;
      seen = atomicCAS(reinterpret_cast<Word*>(cell), expected, wanted);
    } while (seen != expected);
  }
}

constexpr int kCellsPerThread = 8;

// Lists the marked cells of each table, with their sums.
__global__ void ListMarked(Tiling tiling, TileChain chain, const double* tables, int64_t segments,
                           int32_t* found, float* sums) {
  const Tile tile = tiling[blockIdx.x];
  const double* table = tables + tile.element * segments;
  double totals[kCellsPerThread];
  unsigned marked = 0;
#pragma unroll
  for (int k = 0; k < kCellsPerThread; ++k) {
    const int64_t id = tile.begin + Striped<kThreads>(k);
    totals[k] = id < segments ? table[id] : MarkingSum::kIdentity;
    marked |= unsigned{totals[k] != 0 || !signbit(totals[k])} << k;
  }
  int ranks[kCellsPerThread];
  const int count = RankSelected<kThreads>(marked, ranks);
  const int64_t at = tile.element * segments + chain.Offset(tile, count);
#pragma unroll
  for (int k = 0; k < kCellsPerThread; ++k) {
    if (!(marked >> k & 1)) continue;
    found[at + ranks[k]] = tile.begin + Striped<kThreads>(k), sums[at + ranks[k]] = totals[k];
  }
}

template <typename Op>
__global__ void ClearTables(typename Op::Total* tables, int64_t count) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < count) tables[i] = Op::kIdentity;
}

template <typename Op>
__global__ void RoundTables(const typename Op::Total* tables, int64_t count,
                            typename Op::Value* out) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < count) out[i] = tables[i];
}

struct Sizes {
  int64_t cells, segments;
  unsigned width;
  bool has_one_row;
  // For each batch element, how many of its cells count. Null if all do.
  const int32_t* used = nullptr;
};

template <typename Op>
class SharedSlots {
 public:
  using Total = typename Op::Total;
  static size_t Bytes(int bits) { return (sizeof(Total) + sizeof(int)) << bits; }

  __device__ SharedSlots(Total* table, int bits) : table_(table), bits_(bits) {
    extern __shared__ uint64_t shared[];
    totals_ = reinterpret_cast<Total*>(shared);
    owners_ = reinterpret_cast<int*>(totals_ + (1 << bits));
    for (int i = threadIdx.x; i < 1 << bits; i += kThreads) {
      totals_[i] = Op::kIdentity, owners_[i] = kNoCell;
    }
    __syncthreads();
  }

  __device__ void Combine(int64_t cell, Total value) const {
    // The cells of a table that fits never compete.
    const unsigned slot =
        (cell + (unsigned(cell >> bits_) * 2654435761u >> 16)) & ((1 << bits_) - 1);
    int owner = static_cast<volatile int*>(owners_)[slot];
    if (owner == kNoCell && cell <= INT32_MAX) {
      owner = atomicCAS(owners_ + slot, kNoCell, int(cell));
      if (owner == kNoCell) owner = cell;
    }
    if (owner == cell) return CombineAtomically<Op>(totals_ + slot, value);
    CombineAtomically<Op>(table_ + cell, value);
  }

  __device__ void MoveToTable() const {
    __syncthreads();
    for (int i = threadIdx.x; i < 1 << bits_; i += kThreads) {
      if (owners_[i] != kNoCell) CombineAtomically<Op>(table_ + owners_[i], totals_[i]);
    }
  }

 private:
  static constexpr int kNoCell = -1;
  Total *table_, *totals_;
  int* owners_;
  int bits_;
};

template <typename Op>
__global__ void Scatter(Tiling tiling, PerElement<const typename Op::Value> all_values,
                        PerElement<const int32_t> all_ids, Sizes sizes, int slot_bits,
                        typename Op::Total* tables) {
  constexpr int kInFlight = 4;
  const Tile tile = tiling[blockIdx.x];
  const auto* values = all_values[tile.element];
  const int32_t* ids = all_ids[tile.element] + tile.begin / sizes.width;
  const unsigned skipped = tile.begin % sizes.width;
  const int64_t used = sizes.used ? sizes.used[tile.element] : sizes.cells;
  const int count = std::clamp<int64_t>(std::min(used, sizes.cells) - tile.begin, 0, tiling.size);
  const SharedSlots<Op> slots(tables + tile.element * sizes.segments * sizes.width, slot_bits);
  for (int first = threadIdx.x; first < count; first += kInFlight * kThreads) {
    int64_t cells[kInFlight];
    typename Op::Total totals[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int wanted = first + k * kThreads, i = min(wanted, count - 1);
      const unsigned row = sizes.width == 1 ? i : (skipped + i) / sizes.width;
      const unsigned column = skipped + i - row * sizes.width;
      const int64_t id = __ldg(ids + row);
      cells[k] = wanted < count && IsBelow(id, sizes.segments) ? id * sizes.width + column : -1;
      totals[k] = __ldg(values + (sizes.has_one_row ? column : tile.begin + i));
      if constexpr (std::is_same_v<Op, MarkingSum>) totals[k] += 0.0;
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (cells[k] >= 0) slots.Combine(cells[k], totals[k]);
    }
  }
  slots.MoveToTable();
}

// Returns the number of blocks that cover the tables.
template <typename Op>
unsigned FillTables(Stream stream, int64_t elements, PerElement<const typename Op::Value> values,
                    PerElement<const int32_t> ids, Sizes sizes, typename Op::Total* tables) {
  constexpr int kValuesPerSlot = 8, kBlocksToFill = 512;
  const int64_t size = sizes.segments * sizes.width;
  const int64_t per_block = std::min(sizes.cells, elements * sizes.cells / kBlocksToFill);
  // Other reductions wait for each atomic, so they gain more from many small blocks than from
  // slots.
  const int64_t in_large_table = kIsSum<Op> ? per_block / kValuesPerSlot : 1;
  const int64_t slots = size <= 1 << kMostSlotBits ? size : in_large_table;
  const int bits = std::clamp(BitsFor(std::max<int64_t>(slots, 1)), kFewestSlotBits, kMostSlotBits);
  const Tiling tiling(elements, sizes.cells, kValuesPerSlot << bits);
  const unsigned blocks = AsIndex<int32_t>(CeilDiv(elements * size, kThreads));
  ClearTables<Op><<<blocks, kThreads, 0, stream>>>(tables, elements * size);
  Scatter<Op><<<tiling.count, kThreads, SharedSlots<Op>::Bytes(bits), stream>>>(
      tiling, values, ids, sizes, bits, tables);
  return blocks;
}

// values: (*batch, n or 1, width). ids: (*batch, n). reduced: (*batch, segments, width).
void ScatterReduce(Stream stream, ffi::ScratchAllocator scratch, Buffer values, Buffer ids,
                   ffi::Result<Buffer> reduced, int64_t n_batch, std::string_view op) {
  const int64_t n = TrailingDim(ids, 1), width = AsIndex<int32_t>(TrailingDim(values, 1));
  const int64_t segments = TrailingDim(*reduced, 2), given = TrailingDim(values, 2) == 1 ? 1 : n;
  const int64_t elements = BatchSize(*reduced, n_batch), cells = elements * segments * width;
  const PerElement<const int32_t> all_ids(ids, *reduced, n_batch, {n});
  WithReduction(values, op, [&](auto reduction) {
    using Op = decltype(reduction);
    using Value = typename Op::Value;
    using Total = typename Op::Total;
    const PerElement<const Value> all_values(values, *reduced, n_batch, {given, width});
    Value* out = PerElement<Value>(*reduced, *reduced, n_batch, {segments, width})[0];
    constexpr bool kIsWider = sizeof(Total) > sizeof(Value);
    Total* tables = kIsWider ? Workspace<Total>(scratch, cells) : reinterpret_cast<Total*>(out);
    const Sizes sizes{n * width, segments, static_cast<unsigned>(width), given == 1};
    const unsigned blocks = FillTables<Op>(stream, elements, all_values, all_ids, sizes, tables);
    if constexpr (kIsWider) RoundTables<Op><<<blocks, kThreads, 0, stream>>>(tables, cells, out);
  });
  ThrowIfLaunchFailed();
}

// ids, values: (*batch, n). used: (*batch, 1). found, sums: (*batch, segments).
void SumById(Stream stream, ffi::ScratchAllocator scratch, Buffer ids, Buffer used, Buffer values,
             ffi::Result<Buffer> found, ffi::Result<Buffer> sums, int64_t n_batch,
             int64_t segments) {
  const int64_t n = TrailingDim(ids, 1), elements = BatchSize(*sums, n_batch);
  const PerElement<const int32_t> all_used(used, *sums, n_batch, {1});
  Require(all_used.is_own(), "each batch element needs a count of its own");
  int32_t* all_found = PerElement<int32_t>(*found, *sums, n_batch, {segments})[0];
  float* all_sums = PerElement<float>(*sums, *sums, n_batch, {segments})[0];
  double* tables = Workspace<double>(scratch, elements * segments);
  FillTables<MarkingSum>(stream, elements, {values, *sums, n_batch, {n}},
                         {ids, *sums, n_batch, {n}}, {n, segments, 1, false, all_used[0]}, tables);
  const Tiling tiling(elements, segments, kThreads * kCellsPerThread);
  const TileChain chain(stream, scratch, tiling);
  ListMarked<<<tiling.count, kThreads, 0, stream>>>(tiling, chain, tables, segments, all_found,
                                                    all_sums);
  const PerAxis<int32_t> absent(std::vector{AsIndex<int32_t>(segments)});
  Pad(stream, elements, chain, segments, all_found, absent,
      {reinterpret_cast<int32_t*>(all_sums), 0});
}

NDSPARSE_HANDLER(scatter_reduce, ScatterReduce,
                 (WithBuffers<2, 1>(BindStreamAndScratch()).Attr<std::string_view>("op")));
NDSPARSE_HANDLER(sum_by_id, SumById,
                 (WithBuffers<3, 2>(BindStreamAndScratch()).Attr<int64_t>("segments")));

}  // namespace
}  // namespace ndsparse::gpu
