// Transposing, picking, thinning and densifying compressed rows directly, without a detour through
// coordinates.
#include <algorithm>
#include <cstring>
#include <limits>
#include <vector>

#include "common/per_element.h"
#include "cpu/runtime/binding.h"
#include "cpu/runtime/team.h"
#include "cpu/structure/matrices.h"

namespace ndsparse::cpu {
namespace {

// A counting sort by column, in which each part has its own counters. The entry at `i` takes
// item_at(i) along to `items`.
template <typename Index, typename Item, typename ItemAt>
void TransposeElement(const Team& team, Rows<Index> matrix, int64_t width, Index* counters,
                      Index* indices, Index* indptr, ItemAt item_at, Item padding, Item* items) {
  const int64_t parts = team.parts(), used = matrix.used();
  team.Split(used, [&](Share share) {
    Index* own = counters + share.part * width;
    std::fill_n(own, width, 0);
    for (int64_t i = share.begin; i < share.end; ++i) {
      if (IsBelow(matrix.columns[i], width)) ++own[matrix.columns[i]];
    }
  });
  Index total = indptr[0] = 0;
  for (int64_t column = 0; column < width; indptr[++column] = total) {
    for (int64_t part = 0; part < parts; ++part) {
      total += std::exchange(counters[part * width + column], total);
    }
  }
  team.Split(used, [&](Share share) {
    // Every store misses the cache, and the processor overlaps few of those by itself.
    constexpr int64_t kAhead = 16;
    Index* next = counters + share.part * width;
    const Index* columns = matrix.columns;
    int64_t row = PartitionPoint<int64_t>(
        0, matrix.rows - 1, [&](int64_t r) { return matrix.indptr[r + 1] <= share.begin; });
    for (int64_t i = share.begin; i < share.end; ++row) {
      for (const int64_t end = matrix.Start(row + 1, i, share.end); i < end; ++i) {
        if (i + kAhead < used && IsBelow(columns[i + kAhead], width)) {
          const Index later = next[columns[i + kAhead]];
          __builtin_prefetch(indices + later, 1);
          __builtin_prefetch(items + later, 1);
        }
        if (!IsBelow(columns[i], width)) continue;
        const Index at = next[columns[i]]++;
        indices[at] = row;
        items[at] = item_at(i);
      }
    }
  });
  team.Split(matrix.nse - total, [&](Share share) {
    std::fill(indices + total + share.begin, indices + total + share.end, matrix.rows);
    std::fill(items + total + share.begin, items + total + share.end, padding);
  });
}

// indices, new_indices, items: (*batch, nse). indptr: (*batch, rows + 1).
// new_indptr: (*batch, columns + 1).
template <typename Index, typename Item, typename ItemsOf>
void TransposeBatch(ffi::ThreadPool& pool, ffi::AnyBuffer indices, ffi::AnyBuffer indptr,
                    ffi::Result<ffi::AnyBuffer>& new_indices,
                    ffi::Result<ffi::AnyBuffer>& new_indptr, int64_t n_batch, int64_t width,
                    ItemsOf items_of, Item padding, Item* items) {
  const int64_t nse = TrailingDim(indices, 1);
  const Matrices<Index> matrices(indices, indptr, *new_indices, n_batch);
  Index *all_indices = OutputOf<Index>(new_indices), *all_indptr = OutputOf<Index>(new_indptr);
  const auto transpose_run = [&](const Team& whole, int64_t first, int64_t last) {
    // All the counters together are no larger than the result.
    const Team team = whole.AtMost(1 + nse / (width + 1));
    const auto counters = Workspace<Index>(team.parts() * width);
    for (int64_t element = first; element < last; ++element) {
      TransposeElement(team, matrices[element], width, counters.get(), all_indices + element * nse,
                       all_indptr + element * (width + 1), items_of(element), padding,
                       items + element * nse);
    }
  };
  ForElements(pool, BatchSize(*new_indices, n_batch), nse + width, transpose_run);
}

void TransposeRows(ffi::ThreadPool pool, ffi::AnyBuffer indices, ffi::AnyBuffer indptr,
                   ffi::Result<ffi::AnyBuffer> new_indices, ffi::Result<ffi::AnyBuffer> new_indptr,
                   ffi::Result<ffi::AnyBuffer> source, int64_t n_batch, int64_t width) {
  WithIndexType(indices, [&](auto zero) {
    using Index = decltype(zero);
    const auto positions = [](int64_t) { return [](int64_t i) { return i; }; };
    TransposeBatch<Index>(pool, indices, indptr, new_indices, new_indptr, n_batch, width, positions,
                          AsIndex<Index>(TrailingDim(indices, 1)), OutputOf<Index>(source));
  });
}

void TransposeValues(ffi::ThreadPool pool, ffi::AnyBuffer indices, ffi::AnyBuffer indptr,
                     ffi::AnyBuffer data, ffi::Result<ffi::AnyBuffer> new_indices,
                     ffi::Result<ffi::AnyBuffer> new_indptr, ffi::Result<ffi::AnyBuffer> new_data,
                     int64_t n_batch, int64_t width) {
  const int64_t nse = TrailingDim(indices, 1);
  Require(TrailingDim(data, 1) == nse, "each entry needs a value");
  const BatchMap map_data(data, *new_data, n_batch);
  WithIndexType(indices, [&](auto index) {
    WithFloatType(data, [&](auto zero) {
      using Value = decltype(zero);
      const auto values = [&](int64_t element) {
        return [own = DataOf<Value>(data) + map_data(element) * nse](int64_t i) { return own[i]; };
      };
      TransposeBatch<decltype(index)>(pool, indices, indptr, new_indices, new_indptr, n_batch,
                                      width, values, zero, OutputOf<Value>(new_data));
    });
  });
}

// What a picked entry takes along: its position, or its value.
struct Positions {
  void Prefetch(int64_t) const {}
  template <typename Index>
  void Copy(int64_t from, int64_t count, Index* to) const {
    for (int64_t i = 0; i < count; ++i) to[i] = from + i;
  }
};

template <typename T>
struct Values {
  const T* values;

  void Prefetch(int64_t at) const { __builtin_prefetch(values + at); }
  void Copy(int64_t from, int64_t count, T* to) const {
    std::memcpy(to, values + from, count * sizeof(T));
  }
};

// The new indptr counts every entry, up to the limit of its type, even if `nse` cuts some off.
template <typename Index, typename Item, typename Source>
void PickElement(const Team& team, Rows<Index> matrix, const Index* picks, int64_t count,
                 Index width, int64_t nse, Index* indices, Index* indptr, Source source,
                 Item padding, Item* items) {
  constexpr int64_t kRowsAhead = 8, kShortRow = 24;
  const Values<Index> columns{matrix.columns};
  const auto row = [&](int64_t i) {
    return std::clamp<int64_t>(picks[i] + (picks[i] < 0 ? matrix.rows : 0), 0, matrix.rows - 1);
  };
  indptr[0] = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t start = matrix.Start(row(i), 0, matrix.nse);
    const int64_t length = matrix.Start(row(i) + 1, start, matrix.nse) - start;
    indptr[i + 1] =
        indptr[i] + std::min<int64_t>(length, std::numeric_limits<Index>::max() - indptr[i]);
  }
  team.Split(nse, [&](Share share) {
    int64_t at = share.begin;
    int64_t i = std::upper_bound(indptr + 1, indptr + count + 1, at) - (indptr + 1);
    for (; i < count && at < share.end; ++i) {
      const int64_t length = std::min<int64_t>(indptr[i + 1], share.end) - at;
      if (i + kRowsAhead < count) {
        const int64_t later = matrix.Start(row(i + kRowsAhead), 0, matrix.nse);
        for (const int64_t entry : {later, std::min(later + kShortRow - 1, matrix.nse)}) {
          columns.Prefetch(entry), source.Prefetch(entry);
        }
      }
      const int64_t from = matrix.Start(row(i), 0, matrix.nse) + (at - indptr[i]);
      // A copy of fixed size has no branch to mispredict. Later rows overwrite its excess.
      if (length <= kShortRow && from + kShortRow <= matrix.nse && at + kShortRow <= share.end) {
        columns.Copy(from, kShortRow, indices + at), source.Copy(from, kShortRow, items + at);
      } else {
        columns.Copy(from, length, indices + at), source.Copy(from, length, items + at);
      }
      at += length;
    }
    std::fill(indices + at, indices + share.end, width);
    std::fill(items + at, items + share.end, padding);
  });
}

// indices: (*batch, old nse). indptr: (*batch, rows + 1). picks: (*batch, q).
// new_indices, items: (*batch, nse). new_indptr: (*batch, q + 1).
template <typename Index, typename Item, typename ItemsOf>
void PickBatch(ffi::ThreadPool& pool, ffi::AnyBuffer indices, ffi::AnyBuffer indptr,
               ffi::AnyBuffer picks, ffi::Result<ffi::AnyBuffer>& new_indices,
               ffi::Result<ffi::AnyBuffer>& new_indptr, int64_t n_batch, int64_t columns,
               ItemsOf items_of, Item padding, Item* items) {
  Require(TrailingDim(indptr, 1) > 1, "there is no row to pick");
  const int64_t count = TrailingDim(picks, 1), nse = TrailingDim(*new_indices, 1);
  const PerElement<const Index> all_picks(picks, *new_indices, n_batch, {count});
  const Matrices<Index> matrices(indices, indptr, *new_indices, n_batch);
  Index *all_indices = OutputOf<Index>(new_indices), *all_indptr = OutputOf<Index>(new_indptr);
  const auto pick_run = [&](const Team& threads, int64_t first, int64_t last) {
    const Team team = threads.WithSpareParts();
    for (int64_t i = first; i < last; ++i) {
      PickElement(team, matrices[i], all_picks[i], count, AsIndex<Index>(columns), nse,
                  all_indices + i * nse, all_indptr + i * (count + 1), items_of(i), padding,
                  items + i * nse);
    }
  };
  ForElements(pool, BatchSize(*new_indices, n_batch), nse / 4 + count, pick_run);
}

void PickRows(ffi::ThreadPool pool, ffi::AnyBuffer indices, ffi::AnyBuffer indptr,
              ffi::AnyBuffer picks, ffi::Result<ffi::AnyBuffer> new_indices,
              ffi::Result<ffi::AnyBuffer> new_indptr, ffi::Result<ffi::AnyBuffer> source,
              int64_t n_batch, int64_t columns, int64_t) {
  WithIndexType(*source, [&](auto zero) {
    using Index = decltype(zero);
    const auto positions = [](int64_t) { return Positions{}; };
    PickBatch<Index>(pool, indices, indptr, picks, new_indices, new_indptr, n_batch, columns,
                     positions, AsIndex<Index>(TrailingDim(indices, 1)), OutputOf<Index>(source));
  });
}

void PickValues(ffi::ThreadPool pool, ffi::AnyBuffer indices, ffi::AnyBuffer indptr,
                ffi::AnyBuffer picks, ffi::AnyBuffer data, ffi::Result<ffi::AnyBuffer> new_indices,
                ffi::Result<ffi::AnyBuffer> new_indptr, ffi::Result<ffi::AnyBuffer> new_data,
                int64_t n_batch, int64_t columns, int64_t) {
  Require(indices.element_type() == ffi::S32, "indices must be int32");
  WithFloatType(data, [&](auto zero) {
    using Value = decltype(zero);
    const PerElement<const Value> all(data, *new_data, n_batch, {TrailingDim(indices, 1)});
    const auto values = [&](int64_t element) { return Values<Value>{all[element]}; };
    PickBatch<int32_t>(pool, indices, indptr, picks, new_indices, new_indptr, n_batch, columns,
                       values, zero, OutputOf<Value>(new_data));
  });
}

// Each part clears its rows of the dense matrix and fills them while they are in its cache.
// dense: (*batch, rows, columns).
void LayOutRows(ffi::ThreadPool pool, ffi::AnyBuffer indices, ffi::AnyBuffer indptr,
                ffi::AnyBuffer data, ffi::Result<ffi::AnyBuffer> dense, int64_t n_batch,
                int64_t columns) {
  const int64_t rows = TrailingDim(*dense, 2), nse = TrailingDim(indices, 1);
  const PerElement<const int32_t> all_indices(indices, *dense, n_batch, {nse});
  const PerElement<const int32_t> all_indptr(indptr, *dense, n_batch, {rows + 1});
  WithFloatType(data, [&](auto zero) {
    using Value = decltype(zero);
    const PerElement<const Value> values(data, *dense, n_batch, {nse});
    Value* cells = OutputOf<Value>(dense);
    const auto lay_out = [&](const Team& team, int64_t first, int64_t last) {
      for (int64_t element = first; element < last; ++element) {
        const Rows<int32_t> matrix{all_indices[element], all_indptr[element], rows, nse};
        const Value* own = values[element];
        team.Split(rows, [&](Share share) {
          for (int64_t row = share.begin; row < share.end; ++row) {
            Value* out = cells + (element * rows + row) * columns;
            std::fill_n(out, columns, 0);
            for (int64_t i = matrix.Start(row, 0, nse), end = matrix.Start(row + 1, i, nse);
                 i < end; ++i) {
              if (IsBelow(matrix.columns[i], columns)) out[matrix.columns[i]] += own[i];
            }
          }
        });
      }
    };
    ForElements(pool, BatchSize(*dense, n_batch), nse + rows * columns / 8, lay_out);
  });
}

template <typename Index, typename Value>
void KeepElement(const Team& team, Rows<Index> matrix, const Value* data, Index width,
                 std::vector<int64_t>& offsets, Index* indices, Index* indptr, Value* kept) {
  const int64_t used = matrix.used(), parts = team.parts();
  const Index* columns = matrix.columns;
  team.Split(used, [&](Share share) {
    // A count as narrow as the columns fills the vectors.
    using Unsigned = std::make_unsigned_t<Index>;
    Index count = 0;
    for (int64_t i = share.begin; i < share.end; ++i) {
      count += static_cast<Unsigned>(columns[i]) < static_cast<Unsigned>(width);
    }
    offsets[share.part] = count;
  });
  const int64_t total = CountsToOffsets(offsets);
  std::vector<int64_t> first_rows(parts + 1, matrix.rows + 1);
  for (int64_t part = 0, row = 0; part < parts; first_rows[part++] = row) {
    const int64_t begin = team.Boundary(used, part);
    if (part)
      row = PartitionPoint(row, matrix.rows, [&](int64_t r) { return matrix.indptr[r] < begin; });
  }
  team.Split(used, [&](Share share) {
    // Counting a block of entries at a time needs no branch on an entry, or on a row's length.
    constexpr int64_t kBlock = 1024;
    Index positions[kBlock], before[kBlock];
    int64_t out = offsets[share.part], row = first_rows[share.part];
    const int64_t last_row = first_rows[share.part + 1];
    for (int64_t begin = share.begin; begin < share.end; begin += kBlock) {
      const int64_t end = std::min(begin + kBlock, share.end);
      Index count = 0;
      for (int64_t i = begin; i < end; ++i) {
        before[i - begin] = count, positions[count] = i;
        count += IsBelow(columns[i], width);
      }
      for (; row < last_row && matrix.indptr[row] < end; ++row) {
        indptr[row] = out + before[matrix.Start(row, begin, end) - begin];
      }
      for (Index i = 0; i < count; ++i, ++out) {
        indices[out] = columns[positions[i]], kept[out] = data[positions[i]];
      }
    }
    std::fill(indptr + row, indptr + last_row, out);
  });
  team.Split(matrix.nse - total, [&](Share share) {
    std::fill(indices + total + share.begin, indices + total + share.end, width);
    std::fill(kept + total + share.begin, kept + total + share.end, 0);
  });
}

// Drops the entries whose column is out of range.
// indices, data and their results: (*batch, nse). indptr, new_indptr: (*batch, rows + 1).
void KeepRows(ffi::ThreadPool pool, ffi::AnyBuffer indices, ffi::AnyBuffer indptr,
              ffi::AnyBuffer data, ffi::Result<ffi::AnyBuffer> new_indices,
              ffi::Result<ffi::AnyBuffer> new_indptr, ffi::Result<ffi::AnyBuffer> new_data,
              int64_t n_batch, int64_t columns) {
  const int64_t nse = TrailingDim(indices, 1), pointers = TrailingDim(indptr, 1);
  WithIndexType(indices, [&](auto index) {
    WithFloatType(data, [&](auto zero) {
      using Index = decltype(index);
      using Value = decltype(zero);
      const Matrices<Index> matrices(indices, indptr, *new_indices, n_batch);
      const PerElement<const Value> values(data, *new_data, n_batch, {nse});
      Index *all_indices = OutputOf<Index>(new_indices), *all_indptr = OutputOf<Index>(new_indptr);
      Value* kept = OutputOf<Value>(new_data);
      const auto keep_run = [&](const Team& team, int64_t first, int64_t last) {
        std::vector<int64_t> offsets(team.parts());
        for (int64_t i = first; i < last; ++i) {
          KeepElement(team, matrices[i], values[i], AsIndex<Index>(columns), offsets,
                      all_indices + i * nse, all_indptr + i * pointers, kept + i * nse);
        }
      };
      ForElements(pool, BatchSize(*new_data, n_batch), nse + pointers, keep_run);
    });
  });
}

NDSPARSE_HANDLER(pick_rows, PickRows,
                 (BindOnPool<3, 3>().Attr<int64_t>("columns").Attr<int64_t>("nse")));
NDSPARSE_HANDLER(pick_values, PickValues,
                 (BindOnPool<4, 3>().Attr<int64_t>("columns").Attr<int64_t>("nse")));
NDSPARSE_HANDLER(lay_out_rows, LayOutRows, (BindOnPool<3, 1>().Attr<int64_t>("columns")));
NDSPARSE_HANDLER(transpose_values, TransposeValues, (BindOnPool<3, 3>().Attr<int64_t>("columns")));
NDSPARSE_HANDLER(transpose_rows, TransposeRows, (BindOnPool<2, 3>().Attr<int64_t>("columns")));
NDSPARSE_HANDLER(keep_rows, KeepRows, (BindOnPool<3, 3>().Attr<int64_t>("columns")));

}  // namespace
}  // namespace ndsparse::cpu
