// Operands are small integers, so every sum is exact in any order.
#include <algorithm>
#include <complex>
#include <vector>

#include "check.h"
#include "cpu/simd/kernels.h"

namespace ndsparse::cpu {

namespace baseline {
extern const Kernels kKernels;
}

namespace {

using baseline::kKernels;
using Complex = std::complex<double>;

template <typename T>
struct Plain {
  using Stored = T;
  using Sum = T;
  static T Encode(double x) { return x; }
  static double Decode(T x) { return x; }
};

// A 16-bit float, from its definition.
template <int kFractionBits>
struct Half {
  using Stored = uint16_t;
  using Sum = float;
  static constexpr int kOne = 1 << kFractionBits, kInfinity = 0x8000 - kOne;
  static constexpr int kLowestExponent = 2 - (1 << (14 - kFractionBits));

  static uint16_t Encode(double x) {
    if (x != x) return 0x7fff;
    const int exponent = std::clamp(std::ilogb(x), kLowestExponent, 200);
    const double steps = std::nearbyint(std::ldexp(std::abs(x), kFractionBits - exponent));
    const double size = (exponent - kLowestExponent) * kOne + steps;
    return std::signbit(x) << 15 | int(std::min<double>(size, kInfinity));
  }
  static double Decode(uint16_t bits) {
    const int size = bits & 0x7fff, above = std::max(size / kOne - 1, 0);
    if (size > kInfinity) return NAN;
    const int exponent = kLowestExponent + above - kFractionBits;
    const double x = size == kInfinity ? INFINITY : std::ldexp(size - above * kOne, exponent);
    return bits >> 15 ? -x : x;
  }
};

// A first row longer than a block, then empty, short and middling ones, then padding.
template <typename Index>
struct Structure {
  static constexpr int kRows = 90, kColumns = kBlockEntries + 76;

  Structure() {
    for (int row = 0; row < kRows; ++row) {
      const int gap = row == 0 ? 1 : row < 60 ? 900 : 90;
      for (int column = Draw(0, 2 * gap); column < kColumns; column += Draw(1, gap)) {
        columns.push_back(column);
        pairs.insert(pairs.end(), {Index(row), Index(column)});
      }
      indptr.push_back(columns.size());
    }
    columns.resize(columns.size() + 5, kColumns);
    pairs.resize(2 * columns.size(), kColumns);
  }

  Matrix matrix(bool is_coo) const {
    return {(is_coo ? pairs : columns).data(), indptr.data(), kRows, kColumns,
            int64_t(columns.size())};
  }

  std::vector<Index> columns, pairs, indptr{0};
};

template <typename Number, int kParts>
struct Values {
  explicit Values(int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      const int real = Draw(-3, 3), imaginary = kParts == 2 ? Draw(-3, 3) : 0;
      exact.emplace_back(real, imaginary);
      stored.push_back(Number::Encode(real));
      if (kParts == 2) stored.push_back(Number::Encode(imaginary));
    }
  }

  void ExpectRounded(const std::vector<Complex>& want, const std::string& what) const {
    for (size_t i = 0; i < stored.size(); ++i) {
      const double part = i % kParts ? want[i / kParts].imag() : want[i / kParts].real();
      Expect(Number::Decode(stored[i]), Number::Decode(Number::Encode(part)), what);
    }
  }

  std::vector<Complex> exact;
  std::vector<typename Number::Stored> stored;
};

template <typename Number, int kParts, typename Index>
void CheckProducts(const Reader& reader, bool is_coo, const Arithmetic& arithmetic, int64_t width,
                   const std::string& name) {
  using Sums = std::vector<typename Number::Sum>;
  const Structure<Index> structure;
  const Matrix m = structure.matrix(is_coo);
  const int64_t count = structure.indptr.back(), scalars = width * kParts;
  Expect(reader.count(m), count, name + " count");
  Values<Number, kParts> a(count), samples(count), x(m.columns * width), y(m.rows * width);

  const Complex alpha(2, kParts - 1);
  std::vector<Complex> forward(y.exact.size()), back(x.exact.size()), dots(count);
  for (size_t i = 0; i < forward.size(); ++i) forward[i] = -3.0 * y.exact[i];
  for (int64_t entry = 0; entry < count; ++entry) {
    const int64_t row = structure.pairs[2 * entry], column = structure.columns[entry];
    for (int64_t i = row * width, j = column * width; i < (row + 1) * width; ++i, ++j) {
      forward[i] += alpha * a.exact[entry] * x.exact[j];
      back[j] += a.exact[entry] * y.exact[i];
      dots[entry] += y.exact[i] * x.exact[j];
    }
  }

  const Stream values{reinterpret_cast<const char*>(a.stored.data()), arithmetic.value_bytes};
  Sums by_row(y.stored.size()), by_column(x.stored.size()), piece(scalars);
  RowBlock rows;
  const int64_t first_end = reader.row_end(m, 0, {0, count});
  for (int64_t at = 0; at < first_end; at += kBlockEntries) {
    reader.read_run(m, values, {at, std::min(at + kBlockEntries, first_end)}, rows);
    arithmetic.gather(rows, x.stored.data(), width, piece.data());
    arithmetic.add(piece.data(), width, by_row.data());
  }
  for (int64_t row = 1, at = first_end; row < m.rows; row += rows.n_rows) {
    at = reader.read_rows(m, values, {row, std::min(row + 59, m.rows)}, {at, count}, rows);
    arithmetic.gather(rows, x.stored.data(), width, &by_row[row * scalars]);
  }

  // Blocks go whole and, for the two bands of columns, in part.
  EntryBlock block;
  for (const Range band : {Range{0, m.columns}, Range{0, 200}, Range{200, m.columns}}) {
    const bool is_whole = band.end - band.begin == m.columns;
    for (int64_t at = 0, hint = 0; at < count; at += kBlockEntries) {
      reader.read_entries(m, {at, std::min(at + kBlockEntries, count)}, band, hint, block);
      if (is_whole) {
        arithmetic.sample(block, y.stored.data(), x.stored.data(), width,
                          &samples.stored[at * kParts]);
      }
      if (block.n_picks == 0) continue;
      arithmetic.scatter(block, &a.stored[at * kParts], y.stored.data(), width, band.begin,
                         &by_column[band.begin * scalars]);
    }
  }
  for (Complex& sum : back) sum *= 2;

  arithmetic.finish(by_row.data(), m.rows * width, {{2, kParts - 1}, {-3, 0}}, y.stored.data());
  arithmetic.finish(by_column.data(), m.columns * width, {{1, 0}, {0, 0}}, x.stored.data());
  y.ExpectRounded(forward, name + " addmm");
  x.ExpectRounded(back, name + " transposed");
  samples.ExpectRounded(dots, name + " sddmm");
}

template <typename Number, int kParts = 1>
void CheckEveryWidth(const Arithmetic& arithmetic, const std::string& type) {
  int turn = 0;
  for (const int width : {1, 1, 1, 1, 2, 3, 4, 7, 8, 9, 16, 17, 23, 28, 32, 33, 130}) {
    const std::string name = type + ", width " + std::to_string(width);
    const bool is_coo = turn % 2, is_wide = turn++ / 2 % 2;
    if (is_wide) {
      CheckProducts<Number, kParts, int64_t>(is_coo ? kKernels.coo64 : kKernels.csr64, is_coo,
                                             arithmetic, width, name);
    } else {
      CheckProducts<Number, kParts, int32_t>(is_coo ? kKernels.coo32 : kKernels.csr32, is_coo,
                                             arithmetic, width, name);
    }
  }
}

// Every value is widened, scaled and rounded back.
template <typename Number>
void CheckRounding(const Arithmetic& arithmetic, const std::string& type) {
  constexpr int kCount = 1 << 16;
  const std::vector<float> zeros(kCount);
  for (const float factor : {1.0f, 1.5f, 0.37f}) {
    std::vector<uint16_t> all;
    for (int bits = 0; bits < kCount; ++bits) all.push_back(bits);
    arithmetic.finish(zeros.data(), kCount, {{1, 0}, {factor, 0}}, all.data());
    for (int bits = 0; bits < kCount; ++bits) {
      const float scaled = factor * float(Number::Decode(bits));
      Expect(Number::Decode(all[bits]), Number::Decode(Number::Encode(scaled)), type + " rounding");
    }
  }
}

void CheckEveryType() {
  CheckEveryWidth<Half<10>>(kKernels.f16, "f16");
  CheckEveryWidth<Half<7>>(kKernels.bf16, "bf16");
  CheckEveryWidth<Plain<float>>(kKernels.f32, "f32");
  CheckEveryWidth<Plain<double>>(kKernels.f64, "f64");
  CheckEveryWidth<Plain<float>, 2>(kKernels.c64, "c64");
  CheckEveryWidth<Plain<double>, 2>(kKernels.c128, "c128");
  CheckEveryWidth<Plain<int32_t>>(kKernels.i32, "i32");
  CheckEveryWidth<Plain<int64_t>>(kKernels.i64, "i64");
  CheckRounding<Half<10>>(kKernels.f16, "f16");
  CheckRounding<Half<7>>(kKernels.bf16, "bf16");
  std::printf("%s agrees\n", kKernels.isa);
}

}  // namespace
}  // namespace ndsparse::cpu

int main() { ndsparse::cpu::CheckEveryType(); }
