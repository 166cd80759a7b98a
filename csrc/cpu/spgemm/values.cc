// The values of a sparse product on a given pattern, and its two gradients. Each row of `c` is
// spread over a dense workspace, where the terms find their cell by column.
#include <algorithm>

#include "cpu/spgemm/rows.h"

namespace ndsparse::cpu {
namespace {

// A row of `b` that is this much longer than the row of `c` is searched instead of read.
constexpr int64_t kSearchRatio = 32;

template <typename T>
struct RowSpace {
  explicit RowSpace(int32_t columns) : cells(columns), marks(columns) {}

  std::vector<T> cells;
  ColumnMarks marks;
};

// The entries of one row of `c`.
struct Sought {
  const int32_t* indices;
  int64_t begin, end;
};

// Calls visit(position in b, column) on at least those of [begin, end) whose column is sought.
template <typename Visit>
NDSPARSE_WALK void ForSoughtTerms(const RowWalker& walker, int64_t begin, int64_t end,
                                  const Sought& sought, const Visit& visit) {
  const int32_t* const indices = walker.b.indices;
  if (__builtin_expect(end - begin <= kSearchRatio * (sought.end - sought.begin), 1)) {
    return walker.ForColumns(indices, begin, end, visit);
  }
  walker.ForColumns(sought.indices, sought.begin, sought.end, [&](int64_t, int32_t column) {
    begin = PartitionPoint(begin, end, [&](int64_t at) { return indices[at] < column; });
    if (begin < end && indices[begin] == column) visit(begin, column);
  });
}

// Other terms may land in cells too, so the sought ones are cleared first.
template <typename T>
NDSPARSE_HOT_LOOP void AddSought(const RowWalker walker, int32_t row, const Sought sought,
                                 const T* a, const T* b, T* cells) {
  walker.ForColumns(sought.indices, sought.begin, sought.end,
                    [&](int64_t, size_t column) { cells[column] = T{}; });
  const auto add_terms = [&](int64_t entry, int64_t begin, int64_t end) {
    const T factor = a[entry];
    ForSoughtTerms(walker, begin, end, sought,
                   [&](int64_t at, size_t column) { cells[column] += factor * b[at]; });
  };
  walker.ForEntries(row, add_terms, b);
}

template <typename T>
class Product {
 public:
  Product(const Factors& factors, const CsrBatch& c, const ProductValues<T>& values, Cover cover)
      : factors_(factors), c_(c), values_(values), cover_(cover) {}

  void Compute(ffi::ThreadPool& pool, Wanted wanted) const {
    if (wanted == Wanted::kB) return SumIntoB(pool);
    ForRows<RowSpace<T>>(pool, factors_, SpaceColumns(), [&](Rows rows, RowSpace<T>& space) {
      if (wanted == Wanted::kA) return SumIntoA(rows, space);
      cover_ == Cover::kDense ? SumIntoDense(rows) : SumIntoC(rows, space.cells.data());
    });
  }

 private:
  int32_t SpaceColumns() const { return cover_ == Cover::kDense ? 0 : factors_.columns; }

  NDSPARSE_HOT_LOOP void SumIntoC(Rows rows, T* cells) const {
    const RowWalker walker(factors_, rows.element);
    const CsrPattern c = c_[rows.element];
    const T *a = values_.a[rows.element], *b = values_.b[rows.element];
    T* const out = values_.c[rows.element];
    for (int32_t row = rows.begin; row < rows.end; ++row) {
      const Sought sought{c.indices, c.indptr[row], c.indptr[row + 1]};
      if (sought.begin == sought.end) continue;
      if (cover_ == Cover::kProduct) {
        AddRow(walker, row, a, b, cells);
      } else {
        AddSought(walker, row, sought, a, b, cells);
      }
      DrainCells(cells, walker.columns, c.indices, sought.begin, sought.end, out);
    }
    ClearPadding(rows, c_.rows(), c.indptr, c_.nse(), out, T{});
  }

  NDSPARSE_HOT_LOOP void SumIntoDense(Rows rows) const {
    const RowWalker walker(factors_, rows.element);
    const T *a = values_.a[rows.element], *b = values_.b[rows.element];
    for (int32_t row = rows.begin; row < rows.end; ++row) {
      T* const cells = values_.c[rows.element] + row * walker.columns;
      std::fill_n(cells, walker.columns, T{});
      AddRow(walker, row, a, b, cells);
    }
  }

  // Calls body(position in a, for_terms) on each entry, where for_terms(visit) calls
  // visit(position in b, value of c) on the terms that `c` has an entry for.
  template <typename Body>
  NDSPARSE_HOT_LOOP void ForKnownC(Rows rows, RowSpace<T>& space, const Body& body) const {
    const RowWalker walker(factors_, rows.element);
    const CsrPattern c = c_[rows.element];
    const T* const known = values_.c[rows.element];
    T* const cells = space.cells.data();
    uint32_t* const marks = space.marks.data();
    for (int32_t row = rows.begin; row < rows.end; ++row) {
      if (cover_ == Cover::kDense) {
        const T* const whole = known + int64_t{row} * walker.columns;
        walker.ForEntries(row, [&](int64_t entry, int64_t begin, int64_t end) {
          body(entry, [&](const auto& visit) {
            walker.ForColumns(walker.b.indices, begin, end,
                              [&](int64_t at, size_t column) { visit(at, whole[column]); });
          });
        });
        continue;
      }
      const Sought sought{c.indices, c.indptr[row], c.indptr[row + 1]};
      const uint32_t stamp = space.marks.StartRow();
      walker.ForColumns(c.indices, sought.begin, sought.end, [&](int64_t at, size_t column) {
        cells[column] = known[at];
        marks[column] = stamp;
      });
      walker.ForEntries(row, [&](int64_t entry, int64_t begin, int64_t end) {
        body(entry, [&](const auto& visit) {
          ForSoughtTerms(walker, begin, end, sought, [&](int64_t at, size_t column) {
            if (marks[column] == stamp) visit(at, cells[column]);
          });
        });
      });
    }
  }

  void SumIntoA(Rows rows, RowSpace<T>& space) const {
    const T* const b = values_.b[rows.element];
    T* const out = values_.a[rows.element];
    const int32_t* const indptr = factors_.a.indptr[rows.element];
    std::fill(out + indptr[rows.begin], out + indptr[rows.end], T{});
    ForKnownC(rows, space, [&](int64_t entry, const auto& for_terms) {
      T sum{};
      for_terms([&](int64_t at, T known) { sum += known * b[at]; });
      out[entry] = sum;
    });
    ClearPadding(rows, factors_.a.rows(), indptr, factors_.a.nse(), out, T{});
  }

  // Any row can add to any entry of `b`, so each thread sums into a copy of its own.
  void SumIntoB(ffi::ThreadPool& pool) const {
    const int64_t nse = factors_.b.nse();
    const int64_t most_copies = 1 + (factors_.a.nse() + values_.c.size() + 2 * nse) / nse;
    Lender<RowSpace<T>> lender(SpaceColumns());
    const auto sum_element = [&](const Team& team, int64_t element) {
      const auto copies = Workspace<T>((team.parts() - 1) * nse);
      const T* const a = values_.a[element];
      T* const out = values_.b[element];
      team.Split(team.parts(), [&](Share share) {
        T* const sums = share.part == 0 ? out : copies.get() + (share.part - 1) * nse;
        std::fill_n(sums, nse, T{});
        lender.Lend([&](RowSpace<T>& space) {
          const Rows rows = PartOfRows(factors_, element, share.part, team.parts());
          ForKnownC(rows, space, [&](int64_t entry, const auto& for_terms) {
            const T factor = a[entry];
            for_terms([&](int64_t at, T known) { sums[at] += factor * known; });
          });
        });
      });
      team.Split(nse, [&](Share share) {
        for (int64_t copy = 0; copy < team.parts() - 1; ++copy) {
          for (int64_t at = share.begin; at < share.end; ++at) out[at] += copies[copy * nse + at];
        }
      });
    };
    ForElements(pool, factors_.elements, WorkOf(factors_) + nse,
                [&](const Team& team, int64_t first, int64_t last) {
                  for (; first < last; ++first) sum_element(team.AtMost(most_copies), first);
                });
  }

  const Factors factors_;
  const CsrBatch c_;
  const ProductValues<T> values_;
  const Cover cover_;
};

// The operands are the two known sets of values, then the patterns of a, b and c.
void Values(ffi::ThreadPool pool, ffi::RemainingArgs operands, int64_t n_batch, int64_t columns,
            ffi::Result<ffi::AnyBuffer> result, int64_t wanted, int64_t cover) {
  const ProductCall call{operands, *result, n_batch};
  const Factors factors = CheckedFactors(call, 2, columns);
  const CsrBatch c = call.MatrixAt(6);
  RequireSoundRows(call[7], c.nse());
  PrepareResult(pool, *result);
  WithProductType(*result, [&](auto zero) {
    using T = decltype(zero);
    const auto values = ProductValues<T>::From(call[0], call[1], *result, Wanted{wanted}, n_batch);
    Product<T>(factors, c, values, Cover{cover}).Compute(pool, Wanted{wanted});
  });
}

NDSPARSE_HANDLER(spgemm, Values,
                 BindProduct(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>())
                     .Attr<int64_t>("wanted")
                     .Attr<int64_t>("cover"));

}  // namespace
}  // namespace ndsparse::cpu
