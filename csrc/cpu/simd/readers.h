// CSR and COO buffers, which may hold anything, read into blocks that arithmetic can trust.
#pragma once

#include "cpu/simd/kernels.h"
#include "cpu/simd/lookahead.h"
#include "cpu/simd/select.h"

namespace ndsparse::cpu::NDSPARSE_ISA {

// The first position in `range` that is not `before`, or its end.
template <typename Before>
NDSPARSE_INLINE int64_t PartitionPoint(Range range, Before before) {
  int64_t low = range.begin, size = range.end - range.begin;
  if (size <= 0) return low;
  for (; size > 1; size -= size / 2) low += before(low + size / 2 - 1) ? size / 2 : 0;
  return low + before(low);
}

// Negative and huge indices both come out above every extent.
NDSPARSE_INLINE uint32_t Narrow(int32_t index) { return index; }
NDSPARSE_INLINE uint32_t Narrow(int64_t index) { return uint64_t(index) >> 32 ? ~0u : index; }

inline Range SpanOf(const uint32_t* indices, int count) {
  constexpr int L = kLanes<uint32_t>;
  using V = Vec<uint32_t, L>;
  V lows = ~V{}, highs{};
  int i = 0;
  for (; i + 4 * L <= count; i += 4 * L) {
    const V a = Read<V>(indices + i), b = Read<V>(indices + i + L),
            c = Read<V>(indices + i + 2 * L), d = Read<V>(indices + i + 3 * L);
    lows = Min(lows, Min(Min(a, b), Min(c, d)));
    highs = Max(highs, Max(Max(a, b), Max(c, d)));
  }
  uint32_t low = MinTo<1>(lows), high = MaxTo<1>(highs);
  for (; i < count; ++i) low = Min(low, indices[i]), high = Max(high, indices[i]);
  return count ? Range{low, int64_t{high} + 1} : Range{0, 0};
}

NDSPARSE_INLINE void FillSlack(uint32_t* end, uint32_t value = 0) {
  constexpr int L = kLanes<uint32_t>;
  NDSPARSE_UNROLL
  for (int i = 0; i < kBlockSlack; i += L) Write(end + i, Broadcast<L>(value));
}

// Completes a block whose bounds, columns and span are read, by dropping columns outside the
// matrix.
inline void AttachValues(const Matrix& matrix, Stream values, int64_t first, RowBlock& block) {
  const char* source = values.data + first * values.item_bytes;
  block.values = source;
  if (block.column_span.end <= matrix.columns) return;
  uint32_t entry = 0, kept = 0;
  for (int row = 1; row <= block.n_rows; block.bounds[row++] = kept) {
    for (; entry < block.bounds[row]; ++entry) {
      if (block.columns[entry] >= matrix.columns) continue;
      __builtin_memcpy(block.value_storage + kept * values.item_bytes,
                       source + entry * values.item_bytes, values.item_bytes);
      block.column_storage[kept++] = block.columns[entry];
    }
  }
  FillSlack(block.column_storage + kept);
  block.n_entries = kept;
  block.columns = block.column_storage;
  block.values = block.value_storage;
}

// Completes a block whose columns and span are read.
inline void PickColumns(const Matrix& matrix, Range wanted, EntryBlock& block) {
  block.matrix_rows = matrix.rows;
  const Range span = block.column_span;
  block.column_span = {Max(span.begin, wanted.begin), Min(span.end, wanted.end)};
  block.is_whole = wanted.begin <= span.begin && span.end <= wanted.end;
  if (block.is_whole || block.column_span.begin >= block.column_span.end) {
    block.n_picks = block.is_whole ? block.n_entries : 0;
    return;
  }
  const uint32_t first = wanted.begin, size = wanted.end - wanted.begin;
  block.n_picks = Select(block.n_entries, block.picks, [=, columns = block.columns](int i) {
    return Read<SelectVector>(columns + i) - first < size;
  });
}

// Numbers the entries of rows given by their bounds, which it may overwrite past their end. Every
// row writes kAlways numbers for the next to overwrite, so few need a loop that would mispredict.
template <int kAlways>
void RepeatRows(uint32_t* bounds, int n_rows, uint32_t first_row, uint32_t* rows) {
  constexpr int L = kLanes<uint32_t>, kGroup = 4;
  for (int i = 1; i < kGroup; ++i) bounds[n_rows + i] = bounds[n_rows];
  auto number = Broadcast<L>(first_row);
  for (int row = 0; row < n_rows; row += kGroup) {
    int64_t starts[kGroup + 1];
    NDSPARSE_UNROLL
    for (int i = 0; i <= kGroup; ++i) starts[i] = bounds[row + i];
    NDSPARSE_UNROLL
    for (int i = 0; i < kGroup; ++i, number += 1) {
      NDSPARSE_UNROLL
      for (int at = 0; at < kAlways; at += L) Write(rows + starts[i] + at, number);
      for (int64_t at = starts[i] + (kAlways + L - 1) / L * L; at < starts[i + 1]; at += L)
        Write(rows + at, number);
    }
  }
}

template <typename Index>
struct Csr {
  static const Index* Indptr(const Matrix& m) { return static_cast<const Index*>(m.indptr); }

  static int64_t RowEnd(const Matrix& m, int64_t row, Range entries) {
    return Clamp<int64_t>(Indptr(m)[row + 1], entries.begin, entries.end);
  }

  static int64_t Count(const Matrix& m) { return RowEnd(m, m.rows - 1, {0, m.capacity}); }

  static int64_t Column(const Matrix& m, int64_t entry) {
    return Narrow(static_cast<const Index*>(m.indices)[entry]);
  }

  static Cut CutAt(const Matrix& m, int64_t count, int64_t steps) {
    const int64_t row =
        PartitionPoint({0, m.rows}, [&](int64_t r) { return Indptr(m)[r + 1] < steps - r; });
    if (row == m.rows) return {row, count, false};
    const int64_t start = RowEnd(m, row - 1, {0, count}), entry = Min(steps - row, count);
    return entry - start < kBlockEntries ? Cut{row, start, false} : Cut{row, entry, true};
  }

  template <typename Block>
  static void ReadColumns(const Matrix& m, Range entries, Block& block) {
    const Index* source = static_cast<const Index*>(m.indices) + entries.begin;
    const int count = block.n_entries = entries.end - entries.begin;
    block.indices = {reinterpret_cast<const char*>(source), sizeof(Index)};
    if (sizeof(Index) == 4 && entries.end + kBlockSlack <= m.capacity) {
      block.columns = reinterpret_cast<const uint32_t*>(source);
    } else {
      for (int i = 0; i < count; ++i) block.column_storage[i] = Narrow(source[i]);
      FillSlack(block.column_storage + count);
      block.columns = block.column_storage;
    }
    block.column_span = SpanOf(block.columns, count);
  }

  static int64_t ReadRows(const Matrix& m, Stream values, Range rows, Range entries,
                          RowBlock& block) {
    const Index* ends = Indptr(m) + rows.begin + 1;
    const Index first = entries.begin, last = Min(entries.end, entries.begin + kBlockEntries);
    const int n_rows = PartitionPoint({0, Min<int64_t>(rows.end - rows.begin, kBlockRows)},
                                      [&](int64_t i) { return ends[i] <= last; });
    const Index end = n_rows ? Clamp(ends[n_rows - 1], first, last) : first;
    block.bounds[0] = 0;
    for (int i = 0; i < n_rows; ++i) block.bounds[i + 1] = Clamp(ends[i], first, end) - first;
    block.n_rows = n_rows;
    block.diagonal = m.rows == m.columns ? rows.begin : -1;
    Prefetch(ends + 2 * kBlockRows, n_rows * sizeof(Index));
    ReadColumns(m, {first, end}, block);
    AttachValues(m, values, first, block);
    return end;
  }

  static void ExpandRows(const Matrix& m, Range entries, int64_t& row, uint32_t* rows) {
    const Index* ends = Indptr(m) + 1;
    const Index first = entries.begin, last = entries.end;
    for (Index next = first;; ++row) {
      const auto is_past = [&](int64_t r) { return ends[r] <= next; };
      if (is_past(row)) row = PartitionPoint({row, m.rows - 1}, is_past);
      const int n_rows = 1 - row +
                         PartitionPoint({row, Min(row + kBlockRows, m.rows) - 1},
                                        [&](int64_t r) { return ends[r] < last; });
      alignas(64) uint32_t bounds[kBlockRows + kBlockSlack];
      bounds[0] = next - first;
      for (int i = 0; i < n_rows; ++i) bounds[i + 1] = Clamp(ends[row + i], next, last) - first;
      Prefetch(ends + row + 2 * kBlockRows, n_rows * sizeof(Index));
      const bool are_short = bounds[n_rows] - bounds[0] < uint32_t(n_rows) * 8;
      (are_short ? RepeatRows<8> : RepeatRows<24>)(bounds, n_rows, row, rows);
      row += n_rows - 1;
      next = first + bounds[n_rows];
      if (next == last) return;
    }
  }

  static void ReadEntries(const Matrix& m, Range entries, Range columns, int64_t& row_hint,
                          EntryBlock& block) {
    ReadColumns(m, entries, block);
    PickColumns(m, columns, block);
    if (block.n_picks) ExpandRows(m, entries, row_hint, block.rows);
  }
};

template <typename Index>
struct Coo {
  static const Index* Pair(const Matrix& m, int64_t entry) {
    return static_cast<const Index*>(m.indices) + 2 * entry;
  }
  static int64_t Row(const Matrix& m, int64_t entry) { return Narrow(Pair(m, entry)[0]); }
  static int64_t Column(const Matrix& m, int64_t entry) { return Narrow(Pair(m, entry)[1]); }

  static int64_t RowEnd(const Matrix& m, int64_t row, Range entries) {
    return PartitionPoint(entries, [&](int64_t e) { return Row(m, e) <= row; });
  }

  static int64_t Count(const Matrix& m) {
    const auto is_entry = [&](int64_t e) { return Row(m, e) < m.rows && Column(m, e) < m.columns; };
    return is_entry(m.capacity - 1) ? m.capacity : PartitionPoint({0, m.capacity}, is_entry);
  }

  static Cut CutAt(const Matrix& m, int64_t count, int64_t steps) {
    const int64_t entry =
        PartitionPoint({0, count}, [&](int64_t e) { return e + Row(m, e) < steps; });
    const int64_t row = Max<int64_t>(steps - entry, 0);
    if (row >= m.rows) return {m.rows, count, false};
    const int64_t start = RowEnd(m, row - 1, {Max<int64_t>(entry - kBlockEntries, 0), entry});
    return entry - start < kBlockEntries ? Cut{row, start, false} : Cut{row, entry, true};
  }

  // Returns the highest row.
  template <typename Block>
  static uint32_t Unzip(const Matrix& m, Range entries, uint32_t* rows, Block& block) {
    constexpr int L = kLanes<uint32_t>;
    using V = Vec<uint32_t, L>;
    const Index* pairs = Pair(m, entries.begin);
    const int count = block.n_entries = entries.end - entries.begin;
    uint32_t* columns = block.column_storage;
    // Even lanes follow the rows, and odd lanes the columns.
    V low = ~V{}, high{};
    int i = 0;
    for (; sizeof(Index) == 4 && i + L <= count; i += L) {
      const V a = Read<V>(pairs + 2 * i), b = Read<V>(pairs + 2 * i + L);
      Write(rows + i, EveryOther<0>(a, b, LaneNumbers<L>{}));
      Write(columns + i, EveryOther<1>(a, b, LaneNumbers<L>{}));
      low = Min(low, Min(a, b));
      high = Max(high, Max(a, b));
    }
    const auto lowest = MinTo<2>(low);
    const auto highest = MaxTo<2>(high);
    uint32_t low_column = lowest[1], high_column = highest[1], high_row = highest[0];
    for (; i < count; ++i) {
      const uint32_t row = rows[i] = Narrow(pairs[2 * i]);
      const uint32_t column = columns[i] = Narrow(pairs[2 * i + 1]);
      high_row = Max(high_row, row);
      low_column = Min(low_column, column);
      high_column = Max(high_column, column);
    }

    FillSlack(columns + count);
    block.columns = columns;
    block.column_span = count ? Range{low_column, int64_t{high_column} + 1} : Range{0, 0};
    block.indices = {reinterpret_cast<const char*>(pairs), 2 * sizeof(Index)};
    return high_row;
  }

  static void ReadColumns(const Matrix& m, Range entries, RowBlock& block) {
    alignas(64) uint32_t rows[kBlockEntries + kBlockSlack];
    Unzip(m, entries, rows, block);
  }

  static int64_t ReadRows(const Matrix& m, Stream values, Range rows, Range entries,
                          RowBlock& block) {
    const int64_t last = Min(entries.end, entries.begin + kBlockEntries);
    rows.end = Min(rows.end, rows.begin + kBlockRows);
    if (last < entries.end) rows.end = Clamp(Row(m, last), rows.begin, rows.end);
    const int n_rows = block.n_rows = rows.end - rows.begin;
    if (n_rows == 0) return entries.begin;
    const int count = RowEnd(m, rows.end - 1, {entries.begin, last}) - entries.begin;

    alignas(64) uint32_t row_of[kBlockEntries + kBlockSlack], lasts[kBlockEntries + kBlockSlack];
    Unzip(m, {entries.begin, entries.begin + count}, row_of, block);
    FillSlack(row_of + count, rows.end);
    const int n_filled = Select(count, lasts, [&](int i) {
      return Read<SelectVector>(row_of + i) != Read<SelectVector>(row_of + i + 1);
    });
    uint32_t* ends = block.bounds + 1;
    if (n_filled == n_rows) {
      for (int i = 0; i < n_rows; ++i) ends[i] = lasts[i] + 1;
    } else {
      __builtin_memset(ends, 0, n_rows * sizeof *ends);
      for (int i = 0; i < n_filled; ++i) {
        ends[Min<uint32_t>(row_of[lasts[i]] - rows.begin, n_rows - 1)] = lasts[i] + 1;
      }
      for (uint32_t i = 0, end = 0; i < uint32_t(n_rows); ++i) ends[i] = end = Max(end, ends[i]);
    }
    block.bounds[0] = 0;
    block.diagonal = m.rows == m.columns ? rows.begin : -1;
    AttachValues(m, values, entries.begin, block);
    return entries.begin + count;
  }

  static void ReadEntries(const Matrix& m, Range entries, Range columns, int64_t&,
                          EntryBlock& block) {
    if (Unzip(m, entries, block.rows, block) >= m.rows) {
      for (int i = 0; i < block.n_entries; ++i) {
        if (block.rows[i] >= m.rows) block.column_storage[i] = ~0u;
      }
      block.column_span = SpanOf(block.columns, block.n_entries);
    }
    PickColumns(m, columns, block);
  }
};

template <typename Format>
void ReadRun(const Matrix& m, Stream values, Range entries, RowBlock& block) {
  block.n_rows = 1;
  block.bounds[0] = 0;
  block.bounds[1] = entries.end - entries.begin;
  block.diagonal = -1;
  Format::ReadColumns(m, entries, block);
  AttachValues(m, values, entries.begin, block);
}

template <typename Format>
constexpr Reader kReader = {Format::Count,   Format::CutAt,       Format::RowEnd, Format::ReadRows,
                            ReadRun<Format>, Format::ReadEntries, Format::Column};

}  // namespace ndsparse::cpu::NDSPARSE_ISA
