// A @ x. Tasks take equal stretches of the walk through entries and row ends, so one huge row and a
// million empty ones both spread over the pool. Every sum has a fixed order.
#include <cstring>

#include "cpu/runtime/memory.h"
#include "cpu/runtime/parallel.h"
#include "cpu/spmm/product.h"

namespace ndsparse::cpu {
namespace {

// Sums that still need scaling or rounding wait in a buffer that fits the L1 cache.
constexpr int64_t kStagingBytes = 16 << 10;

// One task's share of a row that several tasks sum.
struct RowPiece {
  char* result;
  Scratch sums;
};

class RowSummer {
 public:
  RowSummer(const Multiplication& product, std::vector<RowPiece>& pieces)
      : product_(product),
        pieces_(pieces),
        staged_rows_(
            std::clamp<int64_t>(kStagingBytes / product.sum_row_bytes(), 1, product.rows)) {}

  void Run(int64_t element, int64_t part, int64_t parts) {
    matrix_ = product_.matrix(element);
    values_ = {product_.values[element], product_.arithmetic.value_bytes};
    x_ = product_.x[element];
    result_ = product_.result[element];

    const Reader& reader = product_.reader;
    const int64_t count = reader.count(matrix_);
    const Range steps = PartOf(count + matrix_.rows, part, parts);
    const Cut from = part == 0 ? Cut{0, 0, false} : reader.cut(matrix_, count, steps.begin);
    const Cut to =
        part == parts - 1 ? Cut{matrix_.rows, count, false} : reader.cut(matrix_, count, steps.end);
    Range rows{from.row, to.row}, entries{from.entry, std::max(from.entry, to.entry)};
    if (from.splits_row) SumPiece(rows.begin++, entries);
    while (rows.begin < rows.end) SumNextRows(rows, entries);
    if (to.splits_row && rows.begin == to.row) SumPiece(to.row, entries);
  }

 private:
  // This and the next two advance their ranges past what they have summed.
  void SumNextRows(Range& rows, Range& entries) {
    const bool in_place = product_.sums_in_place();
    const Range wanted{rows.begin,
                       in_place ? rows.end : std::min(rows.end, rows.begin + staged_rows_)};
    char* result = result_ + rows.begin * product_.row_bytes();
    entries.begin = product_.reader.read_rows(matrix_, values_, wanted, entries, block_);
    if (block_.n_rows == 0) {
      return Finish(SumLongRow(rows.begin++, entries).get(), 1, result);
    }
    product_.arithmetic.gather(block_, x_, product_.width, in_place ? result : Staging());
    if (!in_place) Finish(Staging(), block_.n_rows, result);
    rows.begin += block_.n_rows;
  }

  void SumPiece(int64_t row, Range& entries) {
    pieces_.push_back({result_ + row * product_.row_bytes(), SumLongRow(row, entries)});
  }

  Scratch SumLongRow(int64_t row, Range& entries) {
    Scratch sums = AllocateScratch(product_.sum_row_bytes());
    std::memset(sums.get(), 0, product_.sum_row_bytes());
    const int64_t end = product_.reader.row_end(matrix_, row, entries);
    ForEachPiece({entries.begin, end}, kBlockEntries, [&](Range run) {
      product_.reader.read_run(matrix_, values_, run, block_);
      product_.arithmetic.gather(block_, x_, product_.width, Staging());
      product_.arithmetic.add(Staging(), product_.width, sums.get());
    });
    entries.begin = end;
    return sums;
  }

  void Finish(const char* sums, int64_t rows, char* result) const {
    product_.arithmetic.finish(sums, rows * product_.width, product_.scaling, result);
  }

  char* Staging() {
    if (!staging_) staging_ = AllocateScratch(staged_rows_ * product_.sum_row_bytes());
    return staging_.get();
  }

  const Multiplication& product_;
  std::vector<RowPiece>& pieces_;
  const int64_t staged_rows_;
  Scratch staging_;
  Matrix matrix_;
  Stream values_;
  const char* x_;
  char* result_;
  RowBlock block_;
};

void JoinPieces(const Multiplication& product, std::vector<std::vector<RowPiece>>& pieces_by_task) {
  RowPiece* open = nullptr;
  const auto close = [&] {
    if (!open) return;
    product.arithmetic.finish(open->sums.get(), product.width, product.scaling, open->result);
  };
  for (std::vector<RowPiece>& pieces : pieces_by_task) {
    for (RowPiece& piece : pieces) {
      if (open && open->result == piece.result) {
        product.arithmetic.add(piece.sums.get(), product.width, open->sums.get());
      } else {
        close();
        open = &piece;
      }
    }
  }
  close();
}

}  // namespace

void Multiply(ffi::ThreadPool& pool, const Multiplication& product) {
  const std::vector<Task> tasks = PlanTasks(product, product.rows, kManyTasks);
  std::vector<std::vector<RowPiece>> pieces(tasks.size());
  const auto sum = [&](int64_t i) {
    const Task& task = tasks[i];
    RowSummer summer(product, pieces[i]);
    for (int64_t element = task.elements.begin; element < task.elements.end; ++element) {
      summer.Run(element, task.part, task.parts);
    }
  };
  RunPhases(pool, {product.MapResult(pool), {static_cast<int64_t>(tasks.size()), sum}});
  JoinPieces(product, pieces);
}

}  // namespace ndsparse::cpu
