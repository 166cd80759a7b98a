// Summing the values of a sparse product in the same walk that lists its columns.
#pragma once

#include "cpu/spgemm/repeats.h"
#include "cpu/spgemm/terms.h"

namespace ndsparse::cpu {

inline void SetBit(uint64_t* words, size_t bit) { words[bit / 64] |= uint64_t{1} << bit % 64; }

// Stands in for `RowSums` where only the pattern is wanted.
struct NoSums {
  NDSPARSE_HOT_LOOP static void AddAndSetBits(const RowWalker walker, int32_t row,
                                              uint64_t* words) {
    walker.ForTerms(row, [&](size_t column) { SetBit(words, column); });
  }
  static void Add(const RowWalker&, int32_t) {}
  static void Drain(const RowWalker&, const int32_t*, int64_t, int64_t) {}
  template <typename Copy>
  NDSPARSE_WALK static int Flatten(const Flattener& flattener, int32_t row, int most,
                                   const Copy& copy) {
    return flattener.Flatten(row, most, copy);
  }
  static void AddProducts(const uint32_t*, int, int64_t, int64_t) {}
  static void AddRepeats(const RowWalker&, int32_t, Repeats, const uint32_t*, int64_t, int64_t) {}
};

// Sums the values of a row while its columns are listed.
template <typename T>
struct RowSums {
  NDSPARSE_HOT_LOOP void AddAndSetBits(const RowWalker walker, int32_t row, uint64_t* words) const {
    const auto add_terms = [&, a = a, b = b, cells = cells](int64_t entry, int64_t begin,
                                                            int64_t end) {
      const T factor = a[entry];
      walker.ForColumns(walker.b.indices, begin, end, [&](int64_t at, size_t column) {
        cells[column] += factor * b[at];
        SetBit(words, column);
      });
    };
    walker.ForEntries(row, add_terms, b);
  }
  NDSPARSE_HOT_LOOP void Add(const RowWalker walker, int32_t row) const {
    AddRow(walker, row, a, b, cells);
  }
  void Drain(const RowWalker& walker, const int32_t* indices, int64_t begin, int64_t end) const {
    DrainCells(cells, walker.columns, indices, begin, end, out);
  }
  // Lists the product of each term, along with what `copy` lists.
  template <typename Copy>
  NDSPARSE_WALK int Flatten(const Flattener& flattener, int32_t row, int most,
                            const Copy& copy) const {
    const auto multiply = [&](auto width, int64_t entry, int64_t from, int64_t to) {
      T terms[width];
      for (int i = 0; i < width; ++i) terms[i] = a[entry] * b[from + i];
      std::memcpy(products + to, terms, sizeof terms);
      copy(width, entry, from, to);
    };
    return flattener.Flatten(row, most, multiply, b);
  }
  NDSPARSE_WALK void AddProducts(const uint32_t* places, int terms, int64_t begin,
                                 int64_t count) const {
    T* const sums = out + begin;
    PrefetchAfter(sums, count);
    std::fill_n(sums, count, T{});
#pragma GCC unroll 4
    for (int i = 0; i < terms; ++i) sums[places[i]] += products[i];
  }
  // The terms of the rows that repeat `row` go to the same `places` as its own.
  NDSPARSE_HOT_LOOP void AddRepeats(const RowWalker& walker, int32_t row, Repeats run,
                                    const uint32_t* places, int64_t first, int64_t count) const {
    std::fill_n(out + first, run.rows * count, T{});
    const int64_t entries = walker.a.indptr[row + 1] - walker.a.indptr[row];
    walker.ForEntries(row, [&](int64_t entry, int64_t begin, int64_t end) {
      const int64_t length = end - begin, step = run.shift * length;
      // A few terms at a time keep their places in registers through the whole run.
      const auto add = [&](auto width, int64_t term) {
        size_t own[width];
        std::copy_n(places + term, +width, own);
        const T *factor = a + entry, *terms = b + begin + term;
        for (T *sums = out + first, *last = sums + run.rows * count; sums != last; sums += count) {
          const T scale = *(factor += entries);
          terms += step;
          for (int i = 0; i < width; ++i) sums[own[i]] += scale * terms[i];
        }
      };
      int64_t term = 0;
      for (; term + 4 <= length; term += 4) add(std::integral_constant<int, 4>{}, term);
      if (length & 2) add(std::integral_constant<int, 2>{}, term);
      if (length & 1) add(std::integral_constant<int, 1>{}, length - 1);
      places += length;
    });
  }

  const T *a, *b;
  T *cells, *products, *out;
};

}  // namespace ndsparse::cpu
