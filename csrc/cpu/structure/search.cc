// Counting the entries that precede each query, and going between coordinates and row pointers.
#include <algorithm>
#include <vector>

#include "common/find_cells.h"
#include "cpu/runtime/binding.h"
#include "cpu/runtime/team.h"
#include "cpu/structure/rows.h"

namespace ndsparse::cpu {
namespace {

// Queries go in blocks that halve their ranges in step, so that their cache misses overlap. An
// ascending block first gallops from the last answer to its own end, which makes a sweep linear.
template <typename Key, typename Index, int kRank>
void SearchShare(const Key* rows, int64_t count, int64_t stride, const Key* queries,
                 Rank<kRank> rank, Share share, Index* answers) {
  constexpr int64_t kBlock = 32;
  const auto precedes = [=](int64_t entry, int64_t query) {
    return Precedes(rows + entry * stride, queries + query * rank, rank);
  };
  for (int64_t begin = share.begin; begin < share.end; begin += kBlock) {
    const int64_t end = std::min(begin + kBlock, share.end);
    bool ascends = begin > share.begin;
    for (int64_t i = begin; ascends && i < end; ++i) {
      ascends = !Precedes(queries + i * rank, queries + (i - 1) * rank, rank);
    }
    int64_t low = 0, span = count;
    if (ascends) {
      low = answers[begin - 1];
      for (span = kBlock; low + span < count && precedes(low + span, end - 1);) span *= 2;
      span = std::min(span, count - low);
    }
    std::fill(answers + begin, answers + end, low);
    for (; span > 0; span /= 2) {
      const int64_t half = span / 2, stride_if_before = span - half;
      for (int64_t i = begin; i < end; ++i) {
        answers[i] += -int64_t{precedes(answers[i] + half, i)} & stride_if_before;
      }
    }
  }
}

// The row-major number of the first cell that does not precede each row's leading `rank` axes.
template <typename Index>
void NumberCells(const Team& team, const Index* rows, int64_t count, int64_t stride,
                 const std::vector<Index>& extents, int64_t rank, int64_t* numbers) {
  team.Split(count, [&](Share share) {
    WithRank<Index>(rank, [&](auto rank) {
      const auto sizes = PerAxis(extents, rank);
      for (int64_t i = share.begin; i < share.end; ++i) {
        int64_t number = 0;
        bool is_inside = true;
        for (int axis = 0; axis < rank; ++axis) {
          const Index coordinate = rows[i * stride + axis];
          number = number * sizes[axis] + is_inside * std::clamp<Index>(coordinate, 0, sizes[axis]);
          is_inside &= IsBelow(coordinate, sizes[axis]);
        }
        numbers[i] = number;
      }
    });
  });
}

// indices: (*batch, nse, d). queries: (*batch, q, k). counts: (*batch, q).
void Search(ffi::ThreadPool pool, ffi::AnyBuffer indices, ffi::AnyBuffer queries,
            ffi::Result<ffi::AnyBuffer> counts, int64_t n_batch, Integers extents) {
  const int64_t d = extents.size(), q = TrailingDim(queries, 2), k = TrailingDim(queries, 1);
  Require(TrailingDim(indices, 1) == d && k <= d, "each coordinate needs an extent");
  Require(indices.element_type() == queries.element_type(), "queries need the type of the indices");
  const BatchMap map_indices(indices, *counts, n_batch), map_queries(queries, *counts, n_batch);
  WithIndexType(indices, [&](auto zero) {
    using Index = decltype(zero);
    const int64_t nse = AsIndex<Index>(TrailingDim(indices, 2));
    const std::vector<Index> limits = AsIndices<Index>(extents);
    Index* answers = OutputOf<Index>(counts);
    constexpr int64_t kWorkPerQuery = 4;
    // Many queries repay a pass that turns several coordinates into one number.
    double cells = 1;
    for (int64_t axis = 0; axis < k; ++axis) cells *= std::max<int64_t>(extents[axis], 1);
    const bool by_number = k > 1 && cells < 0x1p62 && 4 * q >= nse;
    ForElements(pool, BatchSize(*counts, n_batch), q * kWorkPerQuery,
                [&](const Team& team, int64_t first, int64_t last) {
                  const auto numbers = Workspace<int64_t>(by_number ? nse + q : 0);
                  for (int64_t element = first; element < last; ++element) {
                    const Index* rows = DataOf<Index>(indices) + map_indices(element) * nse * d;
                    const Index* asked = DataOf<Index>(queries) + map_queries(element) * q * k;
                    const int64_t count = CountEntries(rows, nse, limits);
                    if (by_number) {
                      NumberCells(team, rows, count, d, limits, k, &numbers[0]);
                      NumberCells(team, asked, q, k, limits, k, &numbers[nse]);
                    }
                    team.Split(q, [&](Share share) {
                      if (by_number) {
                        return SearchShare(&numbers[0], count, 1, &numbers[nse], Rank<1>{}, share,
                                           answers + element * q);
                      }
                      WithRank<Index>(k, [&](auto rank) {
                        SearchShare(rows, count, d, asked, rank, share, answers + element * q);
                      });
                    });
                  }
                });
  });
}

// The row-major number of an entry's leading coordinates.
template <typename Index, typename Extents, int kRank>
uint64_t RowNumber(const Index* entry, const Extents& extents, Rank<kRank> rank) {
  uint64_t row = 0;
  for (int axis = 0; axis < rank; ++axis) row = row * extents[axis] + entry[axis];
  return row;
}

// Writes the pointers of the rows [first, last), given the entries at which those can start. Each
// row is marked with its first entry, and the marks are carried back over empty rows.
template <typename Index, int kRank>
void PointToShare(const Index* indices, const std::vector<Index>& extents, Rank<kRank> rank,
                  Share entries, int64_t first, int64_t last, Index* indptr) {
  const auto leading = PerAxis(extents, rank);
  const int64_t stride = extents.size();
  Index start = entries.end;
  std::fill(indptr + first, indptr + last, start);
  for (int64_t i = entries.end - 1; i >= entries.begin; --i) {
    const uint64_t row = RowNumber(indices + i * stride, leading, rank);
    if (row - first < uint64_t(last - first)) indptr[row] = i;
  }
  for (int64_t row = last - 1; row >= first; --row) {
    indptr[row] = start = std::min(start, indptr[row]);
  }
}

// indices: (*batch, nse, d). indptr: (*batch, rows + 1).
void RowPointers(ffi::ThreadPool pool, ffi::AnyBuffer indices, ffi::Result<ffi::AnyBuffer> indptr,
                 int64_t n_batch, Integers extents, int64_t n_leading) {
  const int64_t d = extents.size(), pointers = TrailingDim(*indptr, 1);
  Require(TrailingDim(indices, 1) == d && n_leading <= d, "each coordinate needs an extent");
  WithIndexType(indices, [&](auto zero) {
    using Index = decltype(zero);
    const int64_t nse = AsIndex<Index>(TrailingDim(indices, 2));
    const std::vector<Index> limits = AsIndices<Index>(extents);
    Index* out = OutputOf<Index>(indptr);
    const auto point = [&](const Team& team, int64_t first, int64_t last) {
      // A part owns the rows after that of the entry before its share.
      std::vector<int64_t> cuts(team.parts() + 1, 0);
      cuts.back() = pointers;
      for (int64_t element = first; element < last; ++element) {
        const Index* entries = DataOf<Index>(indices) + element * nse * d;
        const int64_t count = CountEntries(entries, nse, limits);
        for (int64_t part = 1; part < team.parts(); ++part) {
          const int64_t begin = team.Boundary(count, part);
          const Rank<0> rank{static_cast<int>(n_leading)};
          const int64_t row = begin ? RowNumber(entries + (begin - 1) * d, limits, rank) + 1 : 0;
          cuts[part] = std::clamp(row, cuts[part - 1], pointers);
        }
        team.Split(count, [&](Share share) {
          WithRank<Index>(n_leading, [&](auto rank) {
            PointToShare(entries, limits, rank, share, cuts[share.part], cuts[share.part + 1],
                         out + element * pointers);
          });
        });
      }
    };
    ForElements(pool, BatchSize(indices, n_batch), (nse + pointers) / 2, point);
  });
}

// Writes whole blocks, so that short rows have no branch to mispredict. Later rows overwrite the
// excess.
template <typename Index>
void ExpandShare(const Index* row_ends, int64_t rows, Share share, Index* row_of) {
  constexpr int64_t kBlock = 16;
  int64_t at = share.begin;
  int64_t row = PartitionPoint<int64_t>(0, rows, [&](int64_t r) { return row_ends[r] <= at; });
  for (; row < rows && at < share.end; ++row) {
    const int64_t end = std::clamp<int64_t>(row_ends[row], at, share.end);
    if (end + kBlock > share.end) {
      std::fill(row_of + at, row_of + end, row);
    } else {
      do {
        std::fill_n(row_of + at, kBlock, static_cast<Index>(row));
      } while ((at += kBlock) < end);
    }
    at = end;
  }
  std::fill(row_of + at, row_of + share.end, rows);
}

// indptr: (*batch, rows + 1). row_of: (*batch, nse).
void Expand(ffi::ThreadPool pool, ffi::AnyBuffer indptr, ffi::Result<ffi::AnyBuffer> row_of,
            int64_t n_batch, int64_t nse) {
  WithIndexType(indptr, [&](auto zero) {
    using Index = decltype(zero);
    const int64_t rows = AsIndex<Index>(TrailingDim(indptr, 1) - 1);
    Index* out = OutputOf<Index>(row_of);
    ForElements(pool, BatchSize(indptr, n_batch), (nse + rows) / 2,
                [&](const Team& team, int64_t first, int64_t last) {
                  for (int64_t element = first; element < last; ++element) {
                    const Index* row_ends = DataOf<Index>(indptr) + element * (rows + 1) + 1;
                    team.Split(nse, [&](Share share) {
                      ExpandShare(row_ends, rows, share, out + element * nse);
                    });
                  }
                });
  });
}

template <typename Index>
void FindShare(const CellSearch<Index>& job, int64_t element, Share share) {
  constexpr int64_t kAhead = 8;
  const Index *columns = job.all_indices[element], *indptr = job.all_indptr[element];
  const Index* cells = job.all_cells[element];
  Index* found = job.all_found[element];
  for (int64_t i = share.begin; i < share.end; ++i) {
    const Index later = cells[2 * std::min(i + kAhead, share.end - 1)];
    if (IsBelow(later, job.rows)) {
      const int64_t middle = indptr[later] / 2 + indptr[later + 1] / 2;
      __builtin_prefetch(columns + std::clamp<int64_t>(middle, 0, job.nse));
    }
    found[i] = job.Find(columns, indptr, cells + 2 * i);
  }
}

void FindCells(ffi::ThreadPool pool, ffi::AnyBuffer indices, ffi::AnyBuffer indptr,
               ffi::AnyBuffer cells, ffi::Result<ffi::AnyBuffer> found, int64_t n_batch) {
  WithIndexType(indices, [&](auto zero) {
    const CellSearch<decltype(zero)> job(indices, indptr, cells, *found, n_batch);
    ForElements(pool, BatchSize(*found, n_batch), 8 * job.count,
                [&](const Team& team, int64_t first, int64_t last) {
                  for (int64_t element = first; element < last; ++element) {
                    team.Split(job.count, [&](Share share) { FindShare(job, element, share); });
                  }
                });
  });
}

NDSPARSE_HANDLER(find_cells, FindCells, (BindOnPool<3, 1>()));
NDSPARSE_HANDLER(search, Search, (BindOnPool<2, 1>().Attr<Integers>("extents")));
NDSPARSE_HANDLER(row_pointers, RowPointers,
                 (BindOnPool<1, 1>().Attr<Integers>("extents").Attr<int64_t>("n_leading")));
NDSPARSE_HANDLER(expand, Expand, (BindOnPool<1, 1>().Attr<int64_t>("nse")));

}  // namespace
}  // namespace ndsparse::cpu
