// CSR and COO buffers, which may hold anything, read into blocks that arithmetic can trust.
#pragma once

#include "cpu/simd/kernels.h"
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
  uint32_t low = ~0u, high = 0;
  for (int i = 0; i < count; ++i) low = Min(low, indices[i]), high = Max(high, indices[i]);
  return count ? Range{low, int64_t{high} + 1} : Range{0, 0};
}

NDSPARSE_INLINE void ClearSlack(uint32_t* end) {
  __builtin_memset(end, 0, kBlockSlack * sizeof *end);
}

// Completes a block whose bounds and columns are read, by dropping columns outside the matrix.
inline void AttachValues(const Matrix& matrix, Values values, int64_t first, RowBlock& block) {
  const char* source = values.data + first * values.item_bytes;
  block.values = source;
  block.column_span = SpanOf(block.columns, block.n_entries);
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
  ClearSlack(block.column_storage + kept);
  block.n_entries = kept;
  block.columns = block.column_storage;
  block.values = block.value_storage;
}

// Completes a block whose columns are read.
inline void PickColumns(Range wanted, EntryBlock& block) {
  const Range span = SpanOf(block.columns, block.n_entries);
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

  static const uint32_t* ReadColumns(const Matrix& m, int64_t first, int count, uint32_t* storage) {
    const Index* source = static_cast<const Index*>(m.indices) + first;
    if (sizeof(Index) == 4 && first + count + kBlockSlack <= m.capacity) {
      return reinterpret_cast<const uint32_t*>(source);
    }
    for (int i = 0; i < count; ++i) storage[i] = Narrow(source[i]);
    ClearSlack(storage + count);
    return storage;
  }

  static int64_t ReadRows(const Matrix& m, Values values, Range rows, Range entries,
                          RowBlock& block) {
    const Index* ends = Indptr(m) + rows.begin + 1;
    const Index first = entries.begin, last = Min(entries.end, entries.begin + kBlockEntries);
    const int n_rows = PartitionPoint({0, Min<int64_t>(rows.end - rows.begin, kBlockRows)},
                                      [&](int64_t i) { return ends[i] <= last; });
    const Index end = n_rows ? Clamp(ends[n_rows - 1], first, last) : first;
    block.bounds[0] = 0;
    for (int i = 0; i < n_rows; ++i) block.bounds[i + 1] = Clamp(ends[i], first, end) - first;
    block.n_rows = n_rows;
    block.n_entries = end - first;
    block.columns = ReadColumns(m, first, block.n_entries, block.column_storage);
    AttachValues(m, values, first, block);
    return end;
  }

  // Most rows fit the stores that are made regardless, which spares a mispredicted branch each.
  static void ExpandRows(const Matrix& m, Range entries, int64_t& row_hint, uint32_t* rows) {
    constexpr int L = kLanes<uint32_t>, kAlwaysWritten = L == 16 ? 32 : 24;
    const Index* ends = Indptr(m) + 1;
    const int64_t count = entries.end - entries.begin, last_row = m.rows - 1;
    int64_t row = row_hint;
    for (int64_t filled = 0; filled < count;) {
      const auto is_past = [&](int64_t r) { return ends[r] <= entries.begin + filled; };
      if (is_past(row)) row = PartitionPoint({row, last_row}, is_past);
      // Searching again now and then skips long stretches of empty rows.
      for (const int64_t stop = Min(last_row, row + kBlockEntries);; ++row) {
        const int64_t end = Clamp<int64_t>(ends[row], entries.begin, entries.end) - entries.begin;
        const auto copies = Broadcast<L>(uint32_t(row));
        NDSPARSE_UNROLL
        for (int i = 0; i < kAlwaysWritten; i += L) Write(rows + filled + i, copies);
        for (int64_t i = filled + kAlwaysWritten; i < end; i += L) Write(rows + i, copies);
        filled = Max(filled, end);
        if (filled == count || row == stop) break;
      }
    }
    row_hint = row;
  }

  static void ReadEntries(const Matrix& m, Range entries, Range columns, int64_t& row_hint,
                          EntryBlock& block) {
    block.n_entries = entries.end - entries.begin;
    block.columns = ReadColumns(m, entries.begin, block.n_entries, block.column_storage);
    PickColumns(columns, block);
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

  static void Unzip(const Matrix& m, int64_t first, int count, uint32_t* __restrict rows,
                    uint32_t* __restrict columns) {
    const Index* pairs = Pair(m, first);
    for (int i = 0; i < count; ++i) {
      rows[i] = Narrow(pairs[2 * i]);
      columns[i] = Narrow(pairs[2 * i + 1]);
    }
    ClearSlack(rows + count);
    ClearSlack(columns + count);
  }

  static const uint32_t* ReadColumns(const Matrix& m, int64_t first, int count, uint32_t* storage) {
    alignas(64) uint32_t rows[kBlockEntries + kBlockSlack];
    Unzip(m, first, count, rows, storage);
    return storage;
  }

  static int64_t ReadRows(const Matrix& m, Values values, Range rows, Range entries,
                          RowBlock& block) {
    const int64_t last = Min(entries.end, entries.begin + kBlockEntries);
    rows.end = Min(rows.end, rows.begin + kBlockRows);
    if (last < entries.end) rows.end = Clamp(Row(m, last), rows.begin, rows.end);
    const int n_rows = block.n_rows = rows.end - rows.begin;
    if (n_rows == 0) return entries.begin;
    const int count = RowEnd(m, rows.end - 1, {entries.begin, last}) - entries.begin;

    alignas(64) uint32_t row_of[kBlockEntries + kBlockSlack], lasts[kBlockEntries + kBlockSlack];
    Unzip(m, entries.begin, count, row_of, block.column_storage);
    row_of[count] = rows.end;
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
    block.n_entries = count;
    block.columns = block.column_storage;
    AttachValues(m, values, entries.begin, block);
    return entries.begin + count;
  }

  static void ReadEntries(const Matrix& m, Range entries, Range columns, int64_t&,
                          EntryBlock& block) {
    const int count = block.n_entries = entries.end - entries.begin;
    Unzip(m, entries.begin, count, block.rows, block.column_storage);
    if (SpanOf(block.rows, count).end > m.rows) {
      for (int i = 0; i < count; ++i) {
        if (block.rows[i] >= m.rows) block.column_storage[i] = ~0u;
      }
    }
    block.columns = block.column_storage;
    PickColumns(columns, block);
  }
};

template <typename Format>
void ReadRun(const Matrix& m, Values values, Range entries, RowBlock& block) {
  block.n_rows = 1;
  block.bounds[0] = 0;
  block.bounds[1] = block.n_entries = entries.end - entries.begin;
  block.columns = Format::ReadColumns(m, entries.begin, block.n_entries, block.column_storage);
  AttachValues(m, values, entries.begin, block);
}

template <typename Format>
constexpr Reader kReader = {Format::Count,   Format::CutAt,       Format::RowEnd, Format::ReadRows,
                            ReadRun<Format>, Format::ReadEntries, Format::Column};

}  // namespace ndsparse::cpu::NDSPARSE_ISA
