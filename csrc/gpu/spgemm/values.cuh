// The values of a sparse product on a given pattern, and its two gradients.
#pragma once

#include "gpu/spgemm/corrupt_rows.cuh"

namespace ndsparse::gpu {

// A row of `b` that is this much longer than the cells that are sought is searched instead of read.
constexpr unsigned kSearchRatio = 8;

template <typename T>
struct ValuesJob {
  Factors factors;
  CsrBatch c;
  ProductValues<T> values;
  Wanted wanted;
  bool dense;
  CorruptRows corrupt;
  // Set on the device if a row of `a` has more than `longest_tiled` entries.
  unsigned* has_long_rows;
  unsigned longest_tiled = 0;
};

// Ascending columns: `count` that are listed, or without a list, those from `first` on.
struct Cells {
  const int32_t* listed;
  unsigned first, count;
};

// Calls visit(position in b, position among the cells) wherever their columns agree. The lanes
// share the work, and meet distinct cells.
template <int kLanes, typename Visit>
__device__ void ForMatches(const int32_t* b_indices, Span span, bool dense, Cells cells,
                           Visit visit) {
  const int lane = Lanes<kLanes>::lane();
  if (!dense && span.size() / kSearchRatio > cells.count) {
    for (unsigned cell = lane; cell < cells.count; cell += kLanes) {
      const int32_t column = cells.listed[cell];
      const unsigned at = span.begin + LastUpTo(b_indices + span.begin, span.size(), column);
      if (b_indices[at] == column) visit(at, cell);
    }
    return;
  }
  for (unsigned at = span.begin + lane; at < span.end; at += kLanes) {
    const int32_t column = b_indices[at];
    const unsigned cell =
        dense ? column - cells.first : LastUpTo(cells.listed, cells.count, column);
    if (dense ? cell < cells.count : cells.listed[cell] == column) visit(at, cell);
  }
}

// Part of a row of the result, as positions in its pattern or, if it is dense, as columns.
struct RowTile {
  unsigned row = 0;
  Span span;
  bool is_whole_row = false;
};

// A row that is too long for one tile is cut at the multiples of `kSize` among all entries. There
// is one item for each such multiple, and after those, one for the start of each row.
template <int kSize>
__device__ RowTile SparseTile(const CsrPattern& c, unsigned rows, int64_t cuts, int64_t item) {
  if (item >= cuts + rows) return {};
  if (item >= cuts) {
    const unsigned row = item - cuts;
    const Span all = RowOf(c, rows, row);
    if (all.size() <= kSize) return {row, all, true};
    return {row, {all.begin, (all.begin / kSize + 1) * kSize}};
  }
  const unsigned cut = item * kSize, row = LastUpTo(c.indptr, rows, cut);
  const Span all = RowOf(c, rows, row);
  if (all.size() <= kSize || cut <= all.begin || cut >= all.end) return {};
  return {row, {cut, min(cut + kSize, all.end)}};
}

template <int kSize>
__device__ RowTile DenseTile(unsigned rows, unsigned columns, int64_t item) {
  const int64_t per_row = CeilDiv(columns, kSize);
  if (item >= rows * per_row) return {};
  const unsigned first = item % per_row * kSize;
  return {
      static_cast<unsigned>(item / per_row), {first, min(first + kSize, columns)}, per_row == 1};
}

// A group sums a tile in shared memory, one entry of `a` after another, so results are repeatable.
// It writes zeros for rows of `a` that are too long for that.
template <typename T, int kLanes, int kSize>
__global__ void __launch_bounds__(kProductThreads)
    SumTilesKernel(const __grid_constant__ ValuesJob<T> job, BlockGrid grid) {
  using Group = Lanes<kLanes>;
  __shared__ int32_t all_columns[Group::kPerBlock][kSize + Group::kSkew];
  __shared__ T all_sums[Group::kPerBlock][kSize + Group::kSkew];
  int32_t* const columns = all_columns[Group::group()];
  T* const sums = all_sums[Group::group()];

  const unsigned element = grid.element(), rows = job.factors.a.rows();
  const int64_t item = grid.block() * Group::kPerBlock + Group::group();
  const CsrPattern a = job.factors.a[element], b = job.factors.b[element], c = job.c[element];
  T* out = job.values.c[element];
  const bool is_corrupt = job.corrupt.In(element);
  RowTile tile;
  if (job.dense) {
    tile = DenseTile<kSize>(rows, job.factors.columns, item);
    out += int64_t{tile.row} * job.factors.columns;
  } else {
    const int64_t nse = job.c.nse(), padding_end = std::min((item + 1) * kSize, nse);
    const int64_t used = is_corrupt ? 0 : c.indptr[rows];
    for (int64_t at = std::max(item * kSize, used) + Group::lane(); at < padding_end;
         at += kLanes) {
      out[at] = T{};
    }
    if (!is_corrupt) tile = SparseTile<kSize>(c, rows, CeilDiv(nse, kSize), item);
  }
  const Cells cells{columns, tile.span.begin, tile.span.size()};
  if (cells.count == 0) return;

  Span entries = is_corrupt ? Span{} : RowOf(a, rows, tile.row);
  if (entries.size() > job.longest_tiled) {
    entries = {};
    *job.has_long_rows = 1;
  }
#pragma unroll 4
  for (unsigned cell = Group::lane(); cell < cells.count; cell += kLanes) {
    columns[cell] = job.dense ? cells.first + cell : c.indices[cells.first + cell];
    sums[cell] = T{};
  }
  Group::Sync();

  const T *const a_values = job.values.a[element], *const b_values = job.values.b[element];
  for (unsigned first = entries.begin; first < entries.end; first += kLanes) {
    const unsigned entry = first + Group::lane();
    Span own;
    T own_factor{};
    if (entry < entries.end) {
      own = RowOf(b, job.factors.b.rows(), a.indices[entry]);
      own_factor = a_values[entry];
    }
    if (!tile.is_whole_row) {
      own.begin = FirstFrom(b.indices, own, columns[0]);
      own.end = FirstFrom(b.indices, own, int64_t{columns[cells.count - 1]} + 1);
    }
    for (unsigned waiting = Group::Ballot(own.size() > 0); waiting; waiting &= waiting - 1) {
      const int owner = __ffs(waiting) - 1;
      const T factor = Group::From(owner, own_factor);
      ForMatches<kLanes>(b.indices, Group::From(owner, own), job.dense, cells,
                         [&](unsigned at, unsigned cell) { sums[cell] += factor * b_values[at]; });
      Group::Sync();
    }
  }
  for (unsigned cell = Group::lane(); cell < cells.count; cell += kLanes) {
    out[cells.first + cell] = sums[cell];
  }
}

template <typename T>
__device__ void AddAtomically(T* sum, T term) {
  atomicAdd(sum, term);
}

template <typename T>
__device__ void AddAtomically(ComplexPair<T>* sum, ComplexPair<T> term) {
  atomicAdd(&sum->real, term.real);
  atomicAdd(&sum->imag, term.imag);
}

// Each lane of a group brings one entry of `a`, of any row, or none: `nse`. Sums for `a` stay in
// the group; those for `b` and `c` are added atomically to a result that starts as zeros.
template <int kLanes, typename T>
__device__ void SumEntries(const ValuesJob<T>& job, unsigned element, unsigned entry) {
  using Group = Lanes<kLanes>;
  const unsigned rows = job.factors.a.rows(), columns = job.factors.columns;
  const CsrPattern a = job.factors.a[element], b = job.factors.b[element], c = job.c[element];
  T *const a_values = job.values.a[element], *const b_values = job.values.b[element];
  T* const c_values = job.values.c[element];

  // For a dense `c`, a span of rows instead of positions.
  Span own, own_cells;
  T own_value{};
  if (!job.corrupt.In(element) && entry < static_cast<unsigned>(a.indptr[rows])) {
    const unsigned row = LastUpTo(a.indptr, rows, entry);
    if (RowOf(a, rows, row).size() > job.longest_tiled) {
      own = RowOf(b, job.factors.b.rows(), a.indices[entry]);
    }
    own_cells = job.dense ? Span{row, row + 1} : RowOf(c, rows, row);
    if (job.wanted != Wanted::kA) own_value = a_values[entry];
  }
  for (unsigned waiting = Group::Ballot(own.size() > 0 && own_cells.size() > 0); waiting;
       waiting &= waiting - 1) {
    const int owner = __ffs(waiting) - 1;
    const Span span = Group::From(owner, own), sought = Group::From(owner, own_cells);
    const T factor = Group::From(owner, own_value);
    const Cells cells{job.dense ? nullptr : c.indices + sought.begin, 0,
                      job.dense ? columns : sought.size()};
    T* const row_values = c_values + int64_t{sought.begin} * (job.dense ? columns : 1);
    T sum{};
    ForMatches<kLanes>(b.indices, span, job.dense, cells, [&](unsigned at, unsigned cell) {
      if (job.wanted == Wanted::kA) {
        sum += row_values[cell] * b_values[at];
      } else if (job.wanted == Wanted::kB) {
        AddAtomically(b_values + at, factor * row_values[cell]);
      } else {
        AddAtomically(row_values + cell, factor * b_values[at]);
      }
    });
    if (job.wanted == Wanted::kA) {
      sum = Group::Reduce(sum, [](T x, T y) { return x += y, x; });
      if (Group::lane() == owner) own_value = sum;
    }
  }
  if (job.wanted == Wanted::kA && entry < static_cast<unsigned>(job.factors.a.nse())) {
    a_values[entry] = own_value;
  }
}

template <typename T, int kLanes>
__global__ void __launch_bounds__(kProductThreads)
    SumEntriesKernel(const __grid_constant__ ValuesJob<T> job, BlockGrid grid, int per_group) {
  using Group = Lanes<kLanes>;
  if (job.wanted == Wanted::kC && !*job.has_long_rows) return;
  const int64_t nse = job.factors.a.nse();
  const int64_t step = int64_t{grid.per_element} * Group::kPerBlock * per_group;
  for (int64_t first = (grid.block() * Group::kPerBlock + Group::group()) * per_group; first < nse;
       first += step) {
    SumEntries<kLanes>(job, grid.element(),
                       Group::lane() < per_group ? first + Group::lane() : nse);
  }
}

inline bool HasShortRows(const CsrBatch& matrix) {
  return matrix.nse() <= int64_t{2 * kFewLanes} * matrix.rows();
}

template <int kLanes, typename T>
void LaunchEntries(Stream stream, const ValuesJob<T>& job, int per_group) {
  const int64_t elements = job.factors.elements;
  const int64_t needed = CeilDiv(job.factors.a.nse(), Lanes<kLanes>::kPerBlock * per_group);
  const int64_t most = job.wanted == Wanted::kC ? CeilDiv(kStandbyBlocks, elements) : needed;
  const BlockGrid grid(elements, std::min(needed, most));
  SumEntriesKernel<T, kLanes><<<grid.count, kProductThreads, 0, stream>>>(job, grid, per_group);
}

// A group works through its entries in turn, so it takes few unless they fill the device.
template <typename T>
void SumByEntries(Stream stream, const ValuesJob<T>& job) {
  constexpr int64_t kBusyWarps = 32768;
  const int per_warp =
      std::clamp<int64_t>(job.factors.elements * job.factors.a.nse() / kBusyWarps, 1, kWarpSize);
  if (per_warp >= kWarpSize / 2 && HasShortRows(job.factors.b)) {
    return LaunchEntries<kFewLanes>(stream, job, kFewLanes);
  }
  LaunchEntries<kWarpSize>(stream, job, per_warp);
}

template <int kLanes, int kSize, typename T>
void LaunchTiles(Stream stream, const ValuesJob<T>& job) {
  const int64_t rows = job.factors.a.rows();
  const int64_t items =
      job.dense ? rows * CeilDiv(job.factors.columns, kSize) : rows + CeilDiv(job.c.nse(), kSize);
  const BlockGrid grid(job.factors.elements, CeilDiv(items, Lanes<kLanes>::kPerBlock));
  SumTilesKernel<T, kLanes, kSize><<<grid.count, kProductThreads, 0, stream>>>(job, grid);
}

// A tile is to hold most rows whole. The smallest would be too slow at a long row of `a`.
template <typename T>
void SumByTiles(Stream stream, const ValuesJob<T>& job, bool takes_every_row) {
  const double cells = 1.0 * job.values.c.size() / job.factors.a.rows();
  const double terms = job.factors.TermsPerRow();
  if (!takes_every_row) {
    if (terms <= kTermsForOneLane && cells <= 12) return LaunchTiles<1, 16>(stream, job);
    if (terms <= kTermsForFourLanes && cells <= 26) return LaunchTiles<4, 32>(stream, job);
  }
  if (HasShortRows(job.factors.b)) {
    if (cells <= 48) return LaunchTiles<kFewLanes, 64>(stream, job);
    if (cells <= 96) return LaunchTiles<kFewLanes, 128>(stream, job);
  }
  LaunchTiles<kWarpSize, 512>(stream, job);
}

// The entries of a row of `a` past which one group would still be at it when the others are done.
inline unsigned LongestTiledRow(const Factors& factors, int64_t cells) {
  constexpr int64_t kLeast = 32, kMost = 2048, kTimesAverage = 4, kCellsPerEntry = 32768;
  const int64_t above_average = kTimesAverage * factors.a.nse() / factors.a.rows();
  return std::clamp(std::max(above_average, factors.elements * cells / kCellsPerEntry), kLeast,
                    kMost);
}

template <typename T>
void RunValuesJob(Stream stream, ValuesJob<T> job, const ffi::AnyBuffer& result,
                  bool deterministic) {
  if (job.wanted == Wanted::kB) {
    ThrowIfFailed(cudaMemsetAsync(result.untyped_data(), 0, result.size_bytes(), stream));
  } else if (job.wanted == Wanted::kC) {
    job.longest_tiled =
        deterministic ? job.factors.a.nse() : LongestTiledRow(job.factors, job.values.c.size());
    SumByTiles(stream, job, deterministic);
  }
  if (job.longest_tiled < static_cast<unsigned>(job.factors.a.nse())) SumByEntries(stream, job);
  ThrowIfLaunchFailed();
}

}  // namespace ndsparse::gpu
