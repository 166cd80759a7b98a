// A.T @ x, without atomics or a sort. Threads share a batch element in two ways that combine:
//
// - by entries, each summing into its own copy of the result, while copies are small;
// - by columns, each scanning the entries for the part of the result that it alone writes.
//
// Both give every sum a fixed order on a pool of a given size.
#include <cstring>

#include "cpu/runtime/memory.h"
#include "cpu/runtime/parallel.h"
#include "cpu/spmm/product.h"

namespace ndsparse::cpu {
namespace {

constexpr int64_t kMostColumnSamples = 4096;
constexpr int64_t kLeastScratchBytes = 16 << 10;

// The sums of some columns. They are zeroed only as entries reach them, so that a banded matrix
// finds them in cache and leaves most of a copy untouched.
class ColumnSums {
 public:
  ColumnSums() = default;
  ColumnSums(char* data, Range columns, int64_t row_bytes)
      : data_(data), columns_(columns), row_bytes_(row_bytes) {}

  Range columns() const { return columns_; }
  Range reached() const { return reached_; }
  char* at(int64_t column) const { return data_ + (column - columns_.begin) * row_bytes_; }

  void Reach(Range span) {
    if (reached_.begin == reached_.end) reached_ = {span.begin, span.begin};
    Clear(span.begin, reached_.begin);
    Clear(reached_.end, span.end);
    reached_ = {std::min(span.begin, reached_.begin), std::max(span.end, reached_.end)};
  }

 private:
  void Clear(int64_t begin, int64_t end) {
    if (begin < end) std::memset(at(begin), 0, (end - begin) * row_bytes_);
  }

  char* data_ = nullptr;
  Range columns_{}, reached_{};
  int64_t row_bytes_ = 0;
};

void Accumulate(const Multiplication& product, int64_t element, Range entries, ColumnSums& sums) {
  const Matrix matrix = product.matrix(element);
  const Range columns = sums.columns();
  const char *values = product.values[element], *x = product.x[element];
  EntryBlock block;
  int64_t row_hint = 0;
  ForEachPiece(entries, kBlockEntries, [&](Range piece) {
    product.reader.read_entries(matrix, piece, columns, row_hint, block);
    if (block.n_picks == 0) return;
    sums.Reach(block.column_span);
    product.arithmetic.scatter(block, values + piece.begin * product.arithmetic.value_bytes, x,
                               product.width, columns.begin, sums.at(columns.begin));
  });
}

// One of `bands` ranges of columns with about equal work, judged from a sample of the entries.
Range BandOf(const Product& product, int64_t element, Range entries, int64_t band, int64_t bands) {
  if (bands == 1) return {0, product.columns};
  const Matrix matrix = product.matrix(element);
  const int64_t count = entries.end - entries.begin, work = count + product.columns;
  const int64_t stride = std::max<int64_t>(64, work / std::min(kMostColumnSamples, 256 * bands));
  std::vector<int64_t> samples;
  // Writing a column of the result is work as well.
  for (int64_t column = 0; column < product.columns; column += stride) samples.push_back(column);
  // The jitter keeps the stride from locking onto rows of equal length.
  uint32_t jitter = 0;
  for (int64_t entry = entries.begin; entry + stride <= entries.end; entry += stride) {
    jitter += 0x9e3779b9;
    const int64_t column = product.reader.column(matrix, entry + (jitter * stride >> 32));
    samples.push_back(std::min(column, product.columns));
  }
  const auto edge = [&](int64_t i) -> int64_t {
    if (i == 0 || i == bands) return i ? product.columns : 0;
    const auto quantile = samples.begin() + samples.size() * i / bands;
    std::nth_element(samples.begin(), quantile, samples.end());
    return *quantile;
  };
  return {edge(band), edge(band + 1)};
}

// Whole sums of some columns, in as many passes as `scratch_bytes` demands.
void SumBand(const Multiplication& product, int64_t element, Range entries, Range band,
             int64_t scratch_bytes) {
  const int64_t row_bytes = product.sum_row_bytes(), size = band.end - band.begin;
  if (size == 0) return;
  const bool in_place = product.sums_in_place();
  const int64_t passes = in_place ? 1 : (size * row_bytes + scratch_bytes - 1) / scratch_bytes;
  const int64_t most = (size + passes - 1) / passes;
  const Scratch scratch = in_place ? nullptr : AllocateScratch(most * row_bytes);
  ForEachPiece(band, most, [&](Range columns) {
    char* result = product.result[element] + columns.begin * product.row_bytes();
    ColumnSums sums(in_place ? result : scratch.get(), columns, row_bytes);
    Accumulate(product, element, entries, sums);
    sums.Reach(columns);
    if (in_place) return;
    product.arithmetic.finish(scratch.get(), (columns.end - columns.begin) * product.width,
                              product.scaling, result);
  });
}

// A task's place in the grid of copies and bands that shares its element.
struct Cell {
  int64_t copy, copies, band, bands;
};

// `spare_copies` is how many copies of an element's result the scratch of one task would hold.
Cell CellOf(const Task& task, double spare_copies, bool in_place) {
  const int64_t affordable =
      std::clamp<double>(spare_copies * task.parts + in_place, 1, task.parts);
  const int64_t bands = (task.parts + affordable - 1) / affordable;
  return {task.part / bands, task.parts / bands, task.part % bands, bands};
}

struct PartialSums {
  Scratch storage;
  ColumnSums sums;
};

// Adds up the copies of some columns.
void JoinCopies(const Multiplication& product, int64_t element, Range columns,
                const PartialSums* partials, int64_t count) {
  const int64_t row_bytes = product.sum_row_bytes();
  const int64_t most = std::max<int64_t>(1, kLeastScratchBytes / row_bytes);
  const Scratch totals = AllocateScratch(most * row_bytes);
  ForEachPiece(columns, most, [&](Range piece) {
    std::memset(totals.get(), 0, (piece.end - piece.begin) * row_bytes);
    for (int64_t i = 0; i < count; ++i) {
      const ColumnSums& sums = partials[i].sums;
      const int64_t begin = std::max(piece.begin, sums.reached().begin);
      const int64_t end = std::min(piece.end, sums.reached().end);
      if (begin >= end) continue;
      product.arithmetic.add(sums.at(begin), (end - begin) * product.width,
                             totals.get() + (begin - piece.begin) * row_bytes);
    }
    product.arithmetic.finish(totals.get(), (piece.end - piece.begin) * product.width,
                              product.scaling,
                              product.result[element] + piece.begin * product.row_bytes());
  });
}

}  // namespace

void MultiplyTransposed(ffi::ThreadPool& pool, const Multiplication& product) {
  const std::vector<Task> tasks = PlanTasks(product, product.columns, ThreadCount(pool));
  const int64_t n_tasks = tasks.size(), row_bytes = product.sum_row_bytes();
  const bool in_place = product.sums_in_place();
  // Copies are held to the size of the matrix, beyond which they cost more than they save.
  const int64_t matrix_bytes = product.values.bytes() + product.indices.bytes();
  const double spare_copies = 0.75 * matrix_bytes / n_tasks / (product.columns * row_bytes);
  const int64_t band_bytes = std::max(kLeastScratchBytes, (matrix_bytes / 4 + product.x.bytes()) /
                                                              std::min(n_tasks, ThreadCount(pool)));

  std::vector<PartialSums> partials(n_tasks);
  const auto sum = [&](int64_t i) {
    const Task& task = tasks[i];
    const Cell cell = CellOf(task, spare_copies, in_place);
    if (cell.copy >= cell.copies) return;
    for (int64_t element = task.elements.begin; element < task.elements.end; ++element) {
      const Range entries =
          PartOf(product.reader.count(product.matrix(element)), cell.copy, cell.copies);
      const Range band = BandOf(product, element, entries, cell.band, cell.bands);
      if (cell.copies == 1) {
        SumBand(product, element, entries, band, band_bytes);
        continue;
      }
      char* data = product.result[element] + band.begin * product.row_bytes();
      if (cell.copy > 0 || !in_place) {
        partials[i].storage = AllocateScratch((band.end - band.begin) * row_bytes);
        data = partials[i].storage.get();
      }
      ColumnSums sums(data, band, row_bytes);
      Accumulate(product, element, entries, sums);
      partials[i].sums = sums;
    }
  };

  std::vector<int64_t> with_copies;
  for (int64_t i = 0; i < n_tasks; ++i) {
    if (CellOf(tasks[i], spare_copies, in_place).copies > 1) with_copies.push_back(i);
  }
  const auto join = [&](int64_t i) {
    const Task& task = tasks[with_copies[i]];
    JoinCopies(product, task.elements.begin, PartOf(product.columns, task.part, task.parts),
               &partials[with_copies[i] - task.part], task.parts);
  };
  RunPhases(
      pool,
      {product.MapResult(pool), {n_tasks, sum}, {static_cast<int64_t>(with_copies.size()), join}});
}

}  // namespace ndsparse::cpu
