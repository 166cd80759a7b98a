// Triangular solves and factorisation on a known pattern. Threads share out the batch and the
// right-hand sides; one system is one thread's work.
#include <complex>
#include <cstring>
#include <vector>

#include "common/solvers.h"
#include "cpu/runtime/binding.h"
#include "cpu/runtime/team.h"

namespace ndsparse::cpu {
namespace {

using Buffer = ffi::AnyBuffer;

constexpr int kPanelBytes = 64, kRegisterBytes = 16;

// What one register holds of a panel. Left to itself, the compiler keeps such sums in memory.
template <typename Real, int kBytes, bool kIsVector = (kBytes > sizeof(Real))>
struct Register {
  using Values = Real;
};

template <typename Real, int kBytes>
struct Register<Real, kBytes, true> {
  typedef Real Values __attribute__((vector_size(kBytes)));
};

template <typename Real, typename Values>
Values Times(Real factor, Values values) {
  return factor * values;
}

// `values` are real and imaginary parts in turn.
template <typename Real, typename Values>
Values Times(std::complex<Real> factor, Values values) {
  if constexpr (sizeof(Values) == sizeof(factor)) {
    return factor.real() * values +
           Values{-factor.imag(), factor.imag()} * Values{values[1], values[0]};
  } else {
    const Values signed_parts = {-factor.imag(), factor.imag(), -factor.imag(), factor.imag()};
    return factor.real() * values +
           signed_parts * Values{values[1], values[0], values[3], values[2]};
  }
}

// Solves for the columns in `share`, kPanel at a time, whose sums stay in registers. The last panel
// may overlap the one before. Each row is read from its far end towards the diagonal, so the
// unknown that was solved last is needed last. A corrupt column ends the row.
template <bool kLower, int kPanel, typename T>
void SubstituteInPanels(SquareRows matrix, const T* data, const T* b, int64_t width, Share share,
                        bool unit, T* x) {
  constexpr int kStep = kLower ? 1 : -1, kRowsAhead = 8;
  constexpr int kTogether = std::clamp<int>(kPanelBytes / (kPanel * sizeof(T)), 1, 4);
  constexpr int kBytes = std::min<int>(kPanel * sizeof(T), kRegisterBytes);
  using Values = typename Register<decltype(std::real(T{})), kBytes>::Values;
  constexpr int kRegisters = kPanel * sizeof(T) / kBytes;
  const auto load = [](const T* panel, int c) {
    Values values;
    std::memcpy(&values, panel + c * (kPanel / kRegisters), sizeof values);
    return values;
  };
  // A vector's loops then have no strides.
  if constexpr (kPanel == 1) width = 1, share = {0, 0, 1};
  const int32_t size = matrix.size;
  for (int32_t step = 0; step < size; ++step) {
    const int32_t row = kLower ? step : size - 1 - step;
    // Skipping the other triangle of each row defeats the processor's own prefetching.
    const int32_t later =
        matrix.Start(std::clamp<int64_t>(int64_t{row} + kStep * kRowsAhead, 0, size));
    __builtin_prefetch(matrix.columns + later), __builtin_prefetch(data + later);
    const int32_t begin = matrix.Start(row), end = matrix.Start(row + 1), length = end - begin;
    const auto position = [&](int64_t i) { return kLower ? begin + i : end - 1 - i; };
    // Counted from the first unknown on that side, a known one is below `step`.
    const auto distance = [&](int64_t i) -> uint32_t {
      const uint32_t own = matrix.columns[position(i)];
      return kLower ? own : size - 1u - own;
    };
    const uint32_t known = step;
    for (int64_t next = share.begin; next < share.end; next += kPanel) {
      const int64_t first = std::min(next, share.end - kPanel);
      Values sums[kTogether][kRegisters] = {};
      const auto subtract_term = [&](int64_t i, Values(&sum)[kRegisters]) {
        const T value = data[position(i)];
        const T* solved = x + matrix.columns[position(i)] * width + first;
        for (int c = 0; c < kRegisters; ++c) sum[c] -= Times(value, load(solved, c));
      };
      int64_t i = 0;
      for (; i + kTogether < length; i += kTogether) {
        uint32_t farthest = 0;
        for (int j = 0; j < kTogether; ++j) farthest = std::max(farthest, distance(i + j));
        if (farthest >= known) break;
        for (int j = 0; j < kTogether; ++j) subtract_term(i + j, sums[j]);
      }
      Values total[kRegisters];
      for (int c = 0; c < kRegisters; ++c) {
        for (int j = 1; j < kTogether; ++j) sums[0][c] += sums[j][c];
        total[c] = load(b + row * width + first, c) + sums[0][c];
      }
      for (; i < length && distance(i) < known; ++i) subtract_term(i, total);
      T solution[kPanel];
      std::memcpy(solution, total, sizeof total);
      if (!unit) {
        const T diagonal = i < length && distance(i) == known ? data[position(i)] : T{};
        for (T& unknown : solution) unknown /= diagonal;
      }
      std::copy_n(solution, kPanel, x + row * width + first);
    }
  }
}

// Takes the widest panel that fits.
template <typename T, int kPanel = kPanelBytes / sizeof(T)>
void Substitute(SquareRows matrix, const T* data, const T* b, int64_t width, Share share,
                bool lower, bool unit, T* x) {
  if constexpr (kPanel > 1) {
    if (share.end - share.begin < kPanel) {
      return Substitute<T, kPanel / 2>(matrix, data, b, width, share, lower, unit, x);
    }
  }
  (lower ? SubstituteInPanels<true, kPanel, T>
         : SubstituteInPanels<false, kPanel, T>)(matrix, data, b, width, share, unit, x);
}

// data: (*batch, nse). b, x: (*batch, size, width).
void SolveTriangular(ffi::ThreadPool pool, Buffer data, Buffer indices, Buffer indptr, Buffer b,
                     ffi::Result<Buffer> x, int64_t n_batch, bool lower, bool unit) {
  const SquareMatrices matrices(indices, indptr, *x, n_batch);
  const int64_t width = TrailingDim(*x, 1);
  WithInexactType<std::complex>(*x, [&](auto zero) {
    using T = decltype(zero);
    const PerElement<const T> values(data, *x, n_batch, {matrices.nse});
    const PerElement<const T> sides(b, *x, n_batch, {matrices.size, width});
    const PerElement<T> solutions(*x, *x, n_batch, {matrices.size, width});
    const auto solve_run = [&](const Team& team, int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) {
        // Threads that shared a cache line of each row would only slow each other down.
        team.AtMost(CeilDiv(width, 32)).Split(width, [&](Share share) {
          Substitute(matrices[i], values[i], sides[i], width, share, lower, unit, solutions[i]);
        });
      }
    };
    ForElements(pool, BatchSize(*x, n_batch), matrices.nse * CeilDiv(width, 4), solve_run);
  });
}

// Row by row, subtracts multiples of the earlier rows. What falls outside the pattern is dropped.
// `places` holds -1 for each column, before and after.
template <typename T>
void Eliminate(SquareRows matrix, T* data, int32_t* places, int32_t* pivots) {
  const int32_t* columns = matrix.columns;
  const auto mark = [&](int32_t begin, int32_t end, bool is_set) {
    for (int32_t at = begin; at < end; ++at) {
      if (IsBelow(columns[at], matrix.size)) places[columns[at]] = is_set ? at : -1;
    }
  };
  for (int32_t row = 0; row < matrix.size; ++row) {
    const int32_t begin = matrix.Start(row), end = matrix.Start(row + 1);
    mark(begin, end, true);
    int32_t at = begin;
    for (; at < end && IsBelow(columns[at], row); ++at) {
      const int32_t earlier = columns[at], stop = matrix.Start(earlier + 1);
      const bool has_pivot = pivots[earlier] < stop && columns[pivots[earlier]] == earlier;
      const T multiple = data[at] /= has_pivot ? data[pivots[earlier]] : T{};
      for (int32_t from = pivots[earlier] + has_pivot; from < stop; ++from) {
        const int32_t to = IsBelow(columns[from], matrix.size) ? places[columns[from]] : -1;
        if (to >= 0) data[to] -= multiple * data[from];
      }
    }
    pivots[row] = at;
    mark(begin, end, false);
  }
}

// data, factors: (*batch, nse).
void Factorise(ffi::ThreadPool pool, Buffer data, Buffer indices, Buffer indptr,
               ffi::Result<Buffer> factors, int64_t n_batch) {
  const SquareMatrices matrices(indices, indptr, *factors, n_batch);
  WithInexactType<std::complex>(*factors, [&](auto zero) {
    using T = decltype(zero);
    const PerElement<const T> values(data, *factors, n_batch, {matrices.nse});
    const PerElement<T> results(*factors, *factors, n_batch, {matrices.nse});
    const auto factorise_run = [&](const Team&, int64_t first, int64_t last) {
      std::vector<int32_t> places(matrices.size, -1), pivots(matrices.size);
      for (int64_t i = first; i < last; ++i) {
        std::copy_n(values[i], matrices.nse, results[i]);
        Eliminate(matrices[i], results[i], places.data(), pivots.data());
      }
    };
    ForElements(pool, BatchSize(*factors, n_batch), int64_t{4} * matrices.nse, factorise_run);
  });
}

// labels: (*batch, size). Each is the least that is above, or else unlike, those of the earlier
// rows that its row names.
void LabelRows(ffi::ThreadPool, Buffer indices, Buffer indptr, ffi::Result<Buffer> labels,
               int64_t n_batch, bool above) {
  const SquareMatrices matrices(indices, indptr, *labels, n_batch);
  const PerElement<int32_t> results(*labels, *labels, n_batch, {matrices.size});
  for (int64_t element = 0; element < BatchSize(*labels, n_batch); ++element) {
    const SquareRows matrix = matrices[element];
    int32_t* own = results[element];
    std::vector<int32_t> last_met_by(matrix.size, -1);
    for (int32_t row = 0; row < matrix.size; ++row) {
      int32_t label = 0;
      for (int32_t at = matrix.Start(row), end = matrix.Start(row + 1); at < end; ++at) {
        if (!IsBelow(matrix.columns[at], row)) continue;
        const int32_t theirs = own[matrix.columns[at]];
        last_met_by[theirs] = row;
        if (above) label = std::max(label, theirs + 1);
      }
      while (last_met_by[label] == row) ++label;
      own[row] = label;
    }
  }
}

NDSPARSE_HANDLER(solve_triangular, SolveTriangular,
                 (BindOnPool<4, 1>().Attr<bool>("lower").Attr<bool>("unit")));
NDSPARSE_HANDLER(factorise, Factorise, (BindOnPool<3, 1>()));
NDSPARSE_HANDLER(label_rows, LabelRows, (BindOnPool<2, 1>().Attr<bool>("above")));

}  // namespace
}  // namespace ndsparse::cpu
