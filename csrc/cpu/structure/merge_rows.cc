// Merging the compressed rows of two matrices, and optionally combining their values on the way.
#include <cstring>
#include <vector>

#include "common/per_element.h"
#include "common/reduction.h"
#include "cpu/runtime/binding.h"
#include "cpu/runtime/team.h"
#include "cpu/structure/blend.h"
#include "cpu/structure/matrices.h"

namespace ndsparse::cpu {
namespace {

using Buffer = ffi::AnyBuffer;

// What goes with each merged entry: here, its positions in both operands.
template <typename Index>
struct Sources {
  Index *in_a, *in_b, absent_a, absent_b;

  void Write(int64_t out, int64_t i, int64_t j, bool has_a, bool has_b) const {
    in_a[out] = absent_a ^ ((i ^ absent_a) & -Index{has_a});
    in_b[out] = absent_b ^ ((j ^ absent_b) & -Index{has_b});
  }

  template <typename Body>
  void ForLists(const Body& body) const {
    body(in_a, absent_a), body(in_b, absent_b);
  }
};

template <typename T>
struct Addition {
  static T Combine(T a, T b) { return a + b; }
};

template <typename T>
struct Difference {
  static T Combine(T a, T b) { return a - b; }
};

template <typename T, typename Op>
struct Values {
  const T *a, *b;
  T* combined;

  void Write(int64_t out, int64_t i, int64_t j, bool has_a, bool has_b) const {
    // Choosing an address takes no branch, which would be mispredicted half of the time.
    static constexpr T kZero = 0;
    const T *const from_a[] = {&kZero, a + i}, *const from_b[] = {&kZero, b + j};
    combined[out] = Op::Combine(*from_a[has_a], *from_b[has_b]);
  }

  template <typename Body>
  void ForLists(const Body& body) const {
    body(combined, T{});
  }
};

template <typename Index>
struct Merged {
  Index *columns, *indptr, width;
  int64_t nse;
};

// Where a part starts: at a row, and at positions in both operands and in the result.
struct Cut {
  int64_t row, a, b, out;
};

constexpr int64_t kBlock = 8;

// Whether two blocks of columns have one in common. This compiles to vector comparisons.
template <typename Index>
bool Meet(const Index* a, const Index* b) {
  typedef Index Columns __attribute__((vector_size(16)));
  constexpr int kLanes = sizeof(Columns) / sizeof(Index);
  decltype(Columns{} == Columns{}) equal = {};
  for (int i = 0; i < kBlock; i += kLanes) {
    Columns ours;
    std::memcpy(&ours, a + i, sizeof ours);
    for (int j = 0; j < kBlock; ++j) equal |= ours == b[j];
  }
  uint64_t halves[2];
  std::memcpy(halves, &equal, sizeof halves);
  return halves[0] | halves[1];
}

template <bool kIntersect, typename Index, typename Payload>
void MergeBetween(Cut from, Cut to, Rows<Index> a, Rows<Index> b, Merged<Index> merged,
                  Payload payload) {
  // Where one row is so many times as long, branching on its runs beats waiting for each step.
  constexpr int64_t kLopsided = 6;
  int64_t i = from.a, j = from.b, out = from.out;
  const auto write = [&](Index column, bool has_a, bool has_b) {
    merged.columns[out] = column;
    payload.Write(out, i, j, has_a, has_b);
  };
  const auto step = [&] {
    const Index x = a.columns[i], y = b.columns[j];
    write(std::min(x, y), kIntersect || x <= y, kIntersect || y <= x);
    out += !kIntersect || x == y;
    i += x <= y;
    j += y <= x;
  };
  // These take the entries before a column, and tell whether the row has more.
  const auto copy_a = [&](int64_t end, Index limit) {
    for (; i < end && a.columns[i] < limit; ++i, ++out) write(a.columns[i], true, false);
    return i < end;
  };
  const auto copy_b = [&](int64_t end, Index limit) {
    for (; j < end && b.columns[j] < limit; ++j, ++out) write(b.columns[j], false, true);
    return j < end;
  };
  for (int64_t row = from.row; row < to.row; merged.indptr[++row] = out) {
    const int64_t end_a = a.Start(row + 1, i, to.a), end_b = b.Start(row + 1, j, to.b);
    if constexpr (kIntersect) {
      // A block may reach into later rows. That costs no more than a needless look.
      while (i < end_a && j < end_b) {
        const int64_t stop_a = std::min(i + kBlock, end_a), stop_b = std::min(j + kBlock, end_b);
        if (i + kBlock > a.nse || j + kBlock > b.nse || Meet(a.columns + i, b.columns + j)) {
          while (i < stop_a && j < stop_b) step();
        } else {
          const bool a_ends_first = a.columns[stop_a - 1] < b.columns[stop_b - 1];
          i = Blend(a_ends_first, stop_a, i), j = Blend(a_ends_first, j, stop_b);
        }
      }
      i = end_a, j = end_b;
    } else if (end_a - i > kLopsided * (end_b - j)) {
      while (j < end_b && copy_a(end_a, b.columns[j])) step();
    } else if (end_b - j > kLopsided * (end_a - i)) {
      while (i < end_a && copy_b(end_b, a.columns[i])) step();
    } else {
      while (i < end_a && j < end_b) step();
    }
    for (; i < end_a; ++i, ++out) write(a.columns[i], true, false);
    for (; j < end_b; ++j, ++out) write(b.columns[j], false, true);
  }
}

template <typename Index>
void CutRows(const Team& team, Rows<Index> a, Rows<Index> b, bool intersect,
             std::vector<Cut>& cuts) {
  cuts[0] = {};
  for (int64_t part = 1; part <= team.parts(); ++part) {
    const Cut last = cuts[part - 1];
    const int64_t work = team.Boundary(a.used() + b.used() + a.rows, part);
    const auto is_before = [&](int64_t r) {
      return a.Start(r, 0, a.nse) + b.Start(r, 0, b.nse) + r < work;
    };
    const int64_t row = part == team.parts() ? a.rows : PartitionPoint(last.row, a.rows, is_before);
    const int64_t i = a.Start(row, last.a, a.nse), j = b.Start(row, last.b, b.nse);
    cuts[part] = {row, i, j, !intersect ? i + j : a.nse < b.nse ? i : j};
  }
}

// Each part writes where it would if no earlier one fell short of its bound. Closing the gaps
// afterwards costs less than merging twice.
template <bool kIntersect, typename Index, typename Payload>
void MergeElement(const Team& team, Rows<Index> a, Rows<Index> b, Merged<Index> merged,
                  Payload payload, std::vector<Cut>& cuts) {
  const int64_t parts = team.parts();
  CutRows(team, a, b, kIntersect, cuts);
  merged.indptr[0] = 0;
  team.Split(parts, [&](Share share) {
    MergeBetween<kIntersect>(cuts[share.part], cuts[share.part + 1], a, b, merged, payload);
  });

  int64_t used = merged.indptr[cuts[1].row];
  std::vector<int64_t> ends(parts - 1);
  for (int64_t part = 1; part < parts; ++part) {
    const Cut from = cuts[part], to = cuts[part + 1];
    ends[part - 1] = to.row > from.row ? merged.indptr[to.row] : from.out;
    for (int64_t row = from.row; row < to.row; ++row) merged.indptr[row + 1] -= from.out - used;
    used += ends[part - 1] - from.out;
  }
  team.Split(3, [&](Share share) {
    int which = 0;
    const auto close_gaps = [&](auto* list, auto padding) {
      if (!IsBelow(which++ - share.begin, share.end - share.begin)) return;
      for (int64_t part = 1; part < parts; ++part) {
        const Cut from = cuts[part];
        std::memmove(list + merged.indptr[from.row], list + from.out,
                     (ends[part - 1] - from.out) * sizeof *list);
      }
      std::fill(list + used, list + merged.nse, padding);
    };
    close_gaps(merged.columns, merged.width);
    payload.ForLists(close_gaps);
  });
}

// indices_*: (*batch, nse_*). indptr_*, indptr: (*batch, rows + 1). indices: (*batch, nse).
struct Patterns {
  Buffer indices_a, indptr_a, indices_b, indptr_b;
  ffi::Result<Buffer> indices, indptr;
  int64_t n_batch, columns;
};

template <bool kIntersect, typename Index, typename PayloadOf>
void MergeBatch(ffi::ThreadPool& pool, Patterns& in, PayloadOf payload_of) {
  const int64_t rows = TrailingDim(*in.indptr, 1) - 1;
  Require(TrailingDim(in.indptr_a, 1) == rows + 1 && TrailingDim(in.indptr_b, 1) == rows + 1,
          "merged matrices need the same rows");
  const Matrices<Index> a(in.indices_a, in.indptr_a, *in.indices, in.n_batch),
      b(in.indices_b, in.indptr_b, *in.indices, in.n_batch);
  const Merged<Index> all{OutputOf<Index>(in.indices), OutputOf<Index>(in.indptr),
                          AsIndex<Index>(in.columns), AsIndex<Index>(TrailingDim(*in.indices, 1))};
  const auto merge_run = [&](const Team& team, int64_t first, int64_t last) {
    std::vector<Cut> cuts(team.parts() + 1);
    for (int64_t i = first; i < last; ++i) {
      const Merged<Index> own{all.columns + i * all.nse, all.indptr + i * (rows + 1), all.width,
                              all.nse};
      MergeElement<kIntersect>(team, a[i], b[i], own, payload_of(i, i * all.nse), cuts);
    }
  };
  const int64_t work = TrailingDim(in.indices_a, 1) + TrailingDim(in.indices_b, 1) + rows;
  ForElements(pool, BatchSize(*in.indices, in.n_batch), work, merge_run);
}

void MergeRows(ffi::ThreadPool pool, Buffer indices_a, Buffer indptr_a, Buffer indices_b,
               Buffer indptr_b, ffi::Result<Buffer> indices, ffi::Result<Buffer> indptr,
               ffi::Result<Buffer> source_a, ffi::Result<Buffer> source_b, int64_t n_batch,
               int64_t columns, bool intersect) {
  Patterns in{indices_a, indptr_a, indices_b, indptr_b, indices, indptr, n_batch, columns};
  WithIndexType(*indices, [&](auto zero) {
    using Index = decltype(zero);
    Index *in_a = OutputOf<Index>(source_a), *in_b = OutputOf<Index>(source_b);
    const Index nse_a = TrailingDim(indices_a, 1), nse_b = TrailingDim(indices_b, 1);
    const auto sources = [&](int64_t, int64_t at) {
      return Sources<Index>{in_a + at, in_b + at, nse_a, nse_b};
    };
    intersect ? MergeBatch<true, Index>(pool, in, sources)
              : MergeBatch<false, Index>(pool, in, sources);
  });
}

void CombineRows(ffi::ThreadPool pool, Buffer indices_a, Buffer indptr_a, Buffer indices_b,
                 Buffer indptr_b, Buffer data_a, Buffer data_b, ffi::Result<Buffer> indices,
                 ffi::Result<Buffer> indptr, ffi::Result<Buffer> data, int64_t n_batch,
                 int64_t columns, std::string_view op) {
  Require(indices->element_type() == ffi::S32, "indices must be int32");
  Patterns in{indices_a, indptr_a, indices_b, indptr_b, indices, indptr, n_batch, columns};
  WithFloatType(*data, [&](auto zero) {
    using T = decltype(zero);
    const PerElement<const T> a(data_a, *data, n_batch, {TrailingDim(indices_a, 1)}),
        b(data_b, *data, n_batch, {TrailingDim(indices_b, 1)});
    T* combined = OutputOf<T>(data);
    const auto merge = [&](auto chosen) {
      using Op = decltype(chosen);
      MergeBatch<std::is_same_v<Op, Product<T>>, int32_t>(pool, in, [&](int64_t i, int64_t at) {
        return Values<T, Op>{a[i], b[i], combined + at};
      });
    };
    if (op == "add") return merge(Addition<T>{});
    if (op == "subtract") return merge(Difference<T>{});
    if (op == "multiply") return merge(Product<T>{});
    if (op == "maximum") return merge(Maximum<T>{});
    Require(op == "minimum", "unknown operation");
    merge(Minimum<T>{});
  });
}

NDSPARSE_HANDLER(merge_rows, MergeRows,
                 (BindOnPool<4, 4>().Attr<int64_t>("columns").Attr<bool>("intersect")));
NDSPARSE_HANDLER(combine_rows, CombineRows,
                 (BindOnPool<6, 3>().Attr<int64_t>("columns").Attr<std::string_view>("op")));

}  // namespace
}  // namespace ndsparse::cpu
