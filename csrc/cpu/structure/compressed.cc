// Transposing, merging and picking compressed rows directly, without a detour through coordinates.
#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>
#include <vector>

#include "cpu/runtime/binding.h"
#include "cpu/runtime/team.h"

namespace ndsparse::cpu {
namespace {

// The rows of one batch element. Whatever indptr holds, reading stays inside `columns`.
template <typename Index>
struct Rows {
  const Index *columns, *indptr;
  int64_t rows, nse;

  int64_t Start(int64_t row, int64_t low, int64_t high) const {
    return std::clamp<int64_t>(indptr[row], low, high);
  }
  int64_t used() const { return rows ? Start(rows, 0, nse) : 0; }
};

// An operand, by the batch elements of `result`.
template <typename Index>
class Matrices {
 public:
  Matrices(const ffi::AnyBuffer& indices, const ffi::AnyBuffer& indptr,
           const ffi::AnyBuffer& result, int64_t n_batch)
      : first_{DataOf<Index>(indices), DataOf<Index>(indptr),
               AsIndex<Index>(TrailingDim(indptr, 1) - 1), AsIndex<Index>(TrailingDim(indices, 1))},
        map_indices_(indices, result, n_batch),
        map_indptr_(indptr, result, n_batch) {
    Require(indices.element_type() == result.element_type() &&
                indptr.element_type() == result.element_type(),
            "indices and indptr need one type");
  }

  Rows<Index> operator[](int64_t element) const {
    return {first_.columns + map_indices_(element) * first_.nse,
            first_.indptr + map_indptr_(element) * (first_.rows + 1), first_.rows, first_.nse};
  }

 private:
  Rows<Index> first_;
  BatchMap map_indices_, map_indptr_;
};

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

template <typename Index>
struct Merged {
  Index *columns, *indptr, *source_a, *source_b;
  int64_t nse;
};

// Where a part starts: at a row, and at positions in both operands and in the result.
struct Cut {
  int64_t row, a, b, out;
};

template <bool kIntersect, typename Index>
void MergeBetween(Cut from, Cut to, Rows<Index> a, Rows<Index> b, Merged<Index> merged) {
  int64_t i = from.a, j = from.b, out = from.out;
  const auto write = [&](Index column, Index source_a, Index source_b) {
    merged.columns[out] = column;
    merged.source_a[out] = source_a;
    merged.source_b[out] = source_b;
  };
  const Index absent_a = a.nse, absent_b = b.nse;
  for (int64_t row = from.row; row < to.row; merged.indptr[++row] = out) {
    const int64_t end_a = a.Start(row + 1, i, to.a), end_b = b.Start(row + 1, j, to.b);
    while (i < end_a && j < end_b) {
      const Index x = a.columns[i], y = b.columns[j];
      const Index lacks_a = -Index{y < x}, lacks_b = -Index{x < y};
      if constexpr (kIntersect) {
        write(x, i, j);
      } else {
        write(std::min(x, y), i ^ ((i ^ absent_a) & lacks_a), j ^ ((j ^ absent_b) & lacks_b));
      }
      out += !kIntersect || x == y;
      i += x <= y;
      j += y <= x;
    }
    if constexpr (kIntersect) i = end_a, j = end_b;
    for (; i < end_a; ++i, ++out) write(a.columns[i], i, absent_b);
    for (; j < end_b; ++j, ++out) write(b.columns[j], absent_a, j);
  }
}

// Each part writes where it would if no earlier one fell short of its bound. Closing the gaps
// afterwards costs less than merging twice.
template <typename Index>
void MergeElement(const Team& team, Rows<Index> a, Rows<Index> b, bool intersect, Index width,
                  Merged<Index> merged, std::vector<Cut>& cuts) {
  const int64_t parts = team.parts();
  cuts[0] = {};
  for (int64_t part = 1; part <= parts; ++part) {
    const Cut last = cuts[part - 1];
    const int64_t work = team.Boundary(a.used() + b.used() + a.rows, part);
    const int64_t row = part == parts ? a.rows : PartitionPoint(last.row, a.rows, [&](int64_t r) {
      return a.Start(r, 0, a.nse) + b.Start(r, 0, b.nse) + r < work;
    });
    const int64_t i = a.Start(row, last.a, a.nse), j = b.Start(row, last.b, b.nse);
    cuts[part] = {row, i, j, !intersect ? i + j : a.nse < b.nse ? i : j};
  }
  merged.indptr[0] = 0;
  team.Split(parts, [&](Share share) {
    const auto merge = intersect ? MergeBetween<true, Index> : MergeBetween<false, Index>;
    merge(cuts[share.part], cuts[share.part + 1], a, b, merged);
  });

  int64_t used = merged.indptr[cuts[1].row];
  std::vector<int64_t> ends(parts - 1);
  for (int64_t part = 1; part < parts; ++part) {
    const Cut from = cuts[part], to = cuts[part + 1];
    ends[part - 1] = to.row > from.row ? merged.indptr[to.row] : from.out;
    for (int64_t row = from.row; row < to.row; ++row) merged.indptr[row + 1] -= from.out - used;
    used += ends[part - 1] - from.out;
  }
  Index* const lists[] = {merged.columns, merged.source_a, merged.source_b};
  const Index padding[] = {width, static_cast<Index>(a.nse), static_cast<Index>(b.nse)};
  team.Split(3, [&](Share share) {
    for (int64_t which = share.begin; which < share.end; ++which) {
      Index* list = lists[which];
      for (int64_t part = 1; part < parts; ++part) {
        const Cut from = cuts[part];
        std::memmove(list + merged.indptr[from.row], list + from.out,
                     (ends[part - 1] - from.out) * sizeof(Index));
      }
      std::fill(list + used, list + merged.nse, padding[which]);
    }
  });
}

// indices_*: (*batch, nse_*). indptr_*, indptr: (*batch, rows + 1). indices, source_*: (*batch,
// nse).
void MergeRows(ffi::ThreadPool pool, ffi::AnyBuffer indices_a, ffi::AnyBuffer indptr_a,
               ffi::AnyBuffer indices_b, ffi::AnyBuffer indptr_b,
               ffi::Result<ffi::AnyBuffer> indices, ffi::Result<ffi::AnyBuffer> indptr,
               ffi::Result<ffi::AnyBuffer> source_a, ffi::Result<ffi::AnyBuffer> source_b,
               int64_t n_batch, int64_t columns, bool intersect) {
  const int64_t rows = TrailingDim(*indptr, 1) - 1;
  Require(TrailingDim(indptr_a, 1) == rows + 1 && TrailingDim(indptr_b, 1) == rows + 1,
          "merged matrices need the same rows");
  WithIndexType(*indices, [&](auto zero) {
    using Index = decltype(zero);
    const Matrices<Index> a(indices_a, indptr_a, *indices, n_batch),
        b(indices_b, indptr_b, *indices, n_batch);
    const Index width = AsIndex<Index>(columns);
    const Merged<Index> all{OutputOf<Index>(indices), OutputOf<Index>(indptr),
                            OutputOf<Index>(source_a), OutputOf<Index>(source_b),
                            AsIndex<Index>(TrailingDim(*indices, 1))};
    const int64_t work = TrailingDim(indices_a, 1) + TrailingDim(indices_b, 1) + rows;
    ForElements(pool, BatchSize(*indices, n_batch), work,
                [&](const Team& team, int64_t first, int64_t last) {
                  std::vector<Cut> cuts(team.parts() + 1);
                  for (int64_t element = first; element < last; ++element) {
                    const int64_t at = element * all.nse;
                    MergeElement(team, a[element], b[element], intersect, width,
                                 {all.columns + at, all.indptr + element * (rows + 1),
                                  all.source_a + at, all.source_b + at, all.nse},
                                 cuts);
                  }
                });
  });
}

// The new indptr counts every entry, up to the limit of its type, even if `nse` cuts some off.
template <typename Index>
void PickElement(const Team& team, Rows<Index> matrix, const Index* picks, int64_t count,
                 Index width, int64_t nse, Index* indices, Index* indptr, Index* source) {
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
      if (length == 0) continue;
      const int64_t from = matrix.Start(row(i), 0, matrix.nse) + (at - indptr[i]);
      std::copy_n(matrix.columns + from, length, indices + at);
      std::iota(source + at, source + at + length, static_cast<Index>(from));
      at += length;
    }
    std::fill(indices + at, indices + share.end, width);
    std::fill(source + at, source + share.end, matrix.nse);
  });
}

// indices: (*batch, old nse). indptr: (*batch, rows + 1). picks: (*batch, q).
// new_indices, source: (*batch, nse). new_indptr: (*batch, q + 1).
void PickRows(ffi::ThreadPool pool, ffi::AnyBuffer indices, ffi::AnyBuffer indptr,
              ffi::AnyBuffer picks, ffi::Result<ffi::AnyBuffer> new_indices,
              ffi::Result<ffi::AnyBuffer> new_indptr, ffi::Result<ffi::AnyBuffer> source,
              int64_t n_batch, int64_t columns, int64_t nse) {
  Require(picks.element_type() == source->element_type(), "rows need the type of the indices");
  Require(TrailingDim(indptr, 1) > 1, "there is no row to pick");
  const int64_t count = TrailingDim(picks, 1);
  const BatchMap map_picks(picks, *source, n_batch);
  WithIndexType(*source, [&](auto zero) {
    using Index = decltype(zero);
    const Matrices<Index> matrices(indices, indptr, *source, n_batch);
    const Index width = AsIndex<Index>(columns);
    Index *all_indices = OutputOf<Index>(new_indices), *all_indptr = OutputOf<Index>(new_indptr);
    Index* sources = OutputOf<Index>(source);
    ForElements(pool, BatchSize(*source, n_batch), nse / 4 + count,
                [&](const Team& team, int64_t first, int64_t last) {
                  for (int64_t element = first; element < last; ++element) {
                    PickElement(team, matrices[element],
                                DataOf<Index>(picks) + map_picks(element) * count, count, width,
                                nse, all_indices + element * nse,
                                all_indptr + element * (count + 1), sources + element * nse);
                  }
                });
  });
}

NDSPARSE_HANDLER(pick_rows, PickRows,
                 (BindOnPool<3, 3>().Attr<int64_t>("columns").Attr<int64_t>("nse")));
NDSPARSE_HANDLER(transpose_values, TransposeValues, (BindOnPool<3, 3>().Attr<int64_t>("columns")));
NDSPARSE_HANDLER(transpose_rows, TransposeRows, (BindOnPool<2, 3>().Attr<int64_t>("columns")));
NDSPARSE_HANDLER(merge_rows, MergeRows,
                 (BindOnPool<4, 4>().Attr<int64_t>("columns").Attr<bool>("intersect")));

}  // namespace
}  // namespace ndsparse::cpu
