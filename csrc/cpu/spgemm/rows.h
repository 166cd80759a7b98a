// Sharing out the rows of a sparse product, and walking the terms of one row.
#pragma once

#include <cstdlib>
#include <memory>
#include <mutex>
#include <vector>

#include "common/spgemm.h"
#include "cpu/runtime/parallel.h"
#include "cpu/runtime/team.h"

// The walk over a row is inlined into a function of its own, which has the registers to itself.
#define NDSPARSE_WALK __attribute__((always_inline)) inline
#define NDSPARSE_HOT_LOOP __attribute__((noinline))

namespace ndsparse::cpu {

// Rows that overlap would multiply the work, and those past the end would read out of bounds.
inline void RequireSoundRows(const ffi::AnyBuffer& indptr, int64_t nse) {
  const int64_t length = TrailingDim(indptr, 1);
  const int32_t* const end = DataOf<int32_t>(indptr) + indptr.element_count();
  for (const int32_t* starts = DataOf<int32_t>(indptr); starts != end; starts += length) {
    int corrupt = starts[0] != 0 || starts[length - 1] > nse;
    for (int64_t i = 1; i < length; ++i) corrupt |= starts[i] < starts[i - 1];
    Require(!corrupt,
            "a matrix has corrupt indices: its rows must ascend from 0, and end within nse");
  }
}

inline Factors CheckedFactors(const ProductCall& call, size_t first, int64_t columns) {
  const Factors factors = call.FactorsAt(first, columns);
  RequireSoundRows(call[first + 1], factors.a.nse());
  RequireSoundRows(call[first + 3], factors.b.nse());
  return factors;
}

inline void PrepareResult(ffi::ThreadPool& pool, const ffi::AnyBuffer& result) {
  const Phase mapping = MapPages(pool, result.untyped_data(), result.size_bytes());
  ParallelFor(pool, mapping.count, mapping.task);
}

// Workspaces are as long as a row, so there is one for each running task rather than each task.
template <typename Space>
class Lender {
 public:
  explicit Lender(int32_t columns) : columns_(columns) {}

  template <typename Body>
  void Lend(const Body& body) {
    std::unique_ptr<Space> space;
    if (const std::lock_guard lock(mutex_); !idle_.empty()) {
      space = std::move(idle_.back());
      idle_.pop_back();
    }
    if (!space) space = std::make_unique<Space>(columns_);
    body(*space);
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(space));
  }

 private:
  const int32_t columns_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Space>> idle_;
};

// Which columns the current row has met. Starting a row forgets them without a pass over memory.
class ColumnMarks {
 public:
  explicit ColumnMarks(int32_t columns) : marks_(columns) {}

  uint32_t* data() { return marks_.data(); }
  uint32_t StartRow() {
    if (++stamp_ == 0) {
      std::fill(marks_.begin(), marks_.end(), 0);
      stamp_ = 1;
    }
    return stamp_;
  }

 private:
  std::vector<uint32_t> marks_;
  uint32_t stamp_ = 0;
};

struct Rows {
  int64_t element;
  int32_t begin, end;
};

// One of `parts` runs of rows that hold equally many entries of `a`.
inline Rows PartOfRows(const Factors& factors, int64_t element, int64_t part, int64_t parts) {
  const int32_t rows = factors.a.rows();
  const int32_t* indptr = factors.a.indptr[element];
  const auto boundary = [&](int64_t at) {
    const int64_t entry = indptr[rows] * at / parts;
    return at == parts ? rows
                       : PartitionPoint(0, rows, [&](int32_t i) { return indptr[i] < entry; });
  };
  return {element, boundary(part), boundary(part + 1)};
}

inline int64_t WorkOf(const Factors& factors) { return factors.TypicalTerms() + factors.a.rows(); }

// Calls body(Rows, Space&) in parallel, on every row of every batch element once.
template <typename Space, typename Body>
void ForRows(ffi::ThreadPool& pool, const Factors& factors, int32_t columns, const Body& body) {
  // The cost of a row depends on the rows of `b` that it meets, so spare tasks even it out.
  constexpr int64_t kTasksPerThread = 16;
  Lender<Space> lender(columns);
  ForElements(pool, factors.elements, WorkOf(factors),
              [&](const Team& team, int64_t first, int64_t last) {
                const int64_t parts = team.parts() == 1 ? 1 : team.parts() * kTasksPerThread;
                ParallelFor(pool, parts, [&](int64_t part) {
                  lender.Lend([&](Space& space) {
                    for (int64_t element = first; element < last; ++element) {
                      body(PartOfRows(factors, element, part, parts), space);
                    }
                  });
                });
              });
}

// Whether neighbouring rows meet distant rows of `b`, judging by a few. If not, as in a band, the
// hardware already prefetches them.
inline bool JumpsAround(const CsrPattern& a, int64_t rows) {
  constexpr int kSamples = 8, kNear = 16;
  int near = 0;
  for (int sample = 0; sample < kSamples && rows > kSamples; ++sample) {
    const int32_t* const starts = a.indptr + (rows - 1) * sample / kSamples;
    near += starts[0] < starts[1] && starts[1] < starts[2] &&
            std::abs(int64_t{a.indices[starts[1]]} - a.indices[starts[0]]) < kNear;
  }
  return near <= kSamples / 2;
}

// One batch element. Passed by value, it stays in registers across stores to the result.
struct RowWalker {
  RowWalker(const Factors& factors, int64_t element)
      : a(factors.a[element]),
        b(factors.b[element]),
        inner(factors.b.rows()),
        columns(factors.columns),
        last_prefetched(JumpsAround(a, factors.a.rows()) ? factors.a.nse() - kAhead : 0) {}

  // Calls visit(position in a, begin, end) with the row of `b` that each entry of `row` meets.
  // Coming rows are prefetched from the indices of `b`, and from its values if they are given.
  template <typename Visit, typename... Values>
  NDSPARSE_WALK void ForEntries(int32_t row, const Visit& visit, const Values*... values) const {
    for (int64_t entry = a.indptr[row], end = a.indptr[row + 1]; entry < end; ++entry) {
      if (entry < last_prefetched) {
        if (const size_t later = static_cast<uint32_t>(a.indices[entry + kAhead]); later < inner) {
          const int64_t first = b.indptr[later], last = b.indptr[later + 1];
          __builtin_prefetch(b.indices + first), __builtin_prefetch(b.indices + last);
          ((__builtin_prefetch(values + first), __builtin_prefetch(values + last)), ...);
        }
      }
      const size_t k = static_cast<uint32_t>(a.indices[entry]);
      if (k < inner) visit(entry, int64_t{b.indptr[k]}, int64_t{b.indptr[k + 1]});
    }
  }

  // Calls visit(position, column) on entries of one pattern, but for those with a corrupt column.
  template <typename Visit>
  NDSPARSE_WALK void ForColumns(const int32_t* indices, int64_t begin, int64_t end,
                                const Visit& visit) const {
    for (int64_t at = begin; at < end; ++at) {
      const size_t column = static_cast<uint32_t>(indices[at]);
      if (__builtin_expect(column < columns, 1)) visit(at, column);
    }
  }

  // Calls visit(column) on every term of a row.
  template <typename Visit>
  NDSPARSE_WALK void ForTerms(int32_t row, const Visit& visit) const {
    ForEntries(row, [&](int64_t, int64_t begin, int64_t end) {
      ForColumns(b.indices, begin, end, [&](int64_t, size_t column) { visit(column); });
    });
  }

  static constexpr int kAhead = 4;
  const CsrPattern a, b;
  const size_t inner, columns;
  const int64_t last_prefetched;
};

// Adds the terms of one row to `cells`, which has a place for every column.
template <typename T>
NDSPARSE_WALK void AddRow(const RowWalker& walker, int32_t row, const T* a, const T* b, T* cells) {
  const auto add_terms = [&](int64_t entry, int64_t begin, int64_t end) {
    const T factor = a[entry];
    walker.ForColumns(walker.b.indices, begin, end,
                      [&](int64_t at, size_t column) { cells[column] += factor * b[at]; });
  };
  walker.ForEntries(row, add_terms, b);
}

// Moves the cells of the entries [begin, end) to `out`, and leaves zeros behind.
template <typename T>
NDSPARSE_WALK void DrainCells(T* cells, size_t columns, const int32_t* indices, int64_t begin,
                              int64_t end, T* out) {
  for (int64_t at = begin; at < end; ++at) {
    const size_t column = static_cast<uint32_t>(indices[at]);
    out[at] = __builtin_expect(column < columns, 1) ? std::exchange(cells[column], T{}) : T{};
  }
}

// The padding goes with the last row.
template <typename T>
void ClearPadding(Rows rows, int64_t count, const int32_t* indptr, int64_t nse, T* out, T padding) {
  if (rows.begin < rows.end && rows.end == count)
    std::fill(out + indptr[count], out + nse, padding);
}

}  // namespace ndsparse::cpu
