#include "cpu/spmm/product.h"

namespace ndsparse::cpu {
namespace {

// A task should outlast the waking of a thread.
constexpr int64_t kLeastTaskCycles = 64 << 10;
// What starting on a batch element costs, in entries.
constexpr int64_t kElementOverhead = 16;

}  // namespace

std::vector<Task> PlanTasks(const Product& product, int64_t dense_rows, int64_t shares) {
  const int64_t cycles_per_entry = 2 + product.sum_row_bytes() / 32;
  const int64_t least = std::max<int64_t>(1, kLeastTaskCycles / cycles_per_entry);
  const int64_t fixed = dense_rows + kElementOverhead, batch_size = product.batch_size;
  std::vector<Task> tasks;

  // Elements too small to split are not worth counting.
  if (const int64_t most = product.capacity + fixed; most <= least) {
    ForEachPiece({0, batch_size}, std::max(least / most, batch_size / (4 * kManyTasks)),
                 [&](Range elements) { tasks.push_back({elements, 0, 1}); });
    return tasks;
  }

  std::vector<int64_t> work(batch_size);
  int64_t total = 0;
  for (int64_t element = 0; element < batch_size; ++element) {
    total += work[element] = product.reader.count(product.matrix(element)) + fixed;
  }
  const int64_t share = std::max(least, (total + shares - 1) / shares);
  const int64_t group_limit = std::max(least, total / kManyTasks);
  int64_t grouped = group_limit;
  for (int64_t element = 0; element < batch_size; ++element) {
    const int64_t parts = std::max<int64_t>(1, (work[element] + share / 2) / share);
    if (parts == 1 && grouped + work[element] <= group_limit) {
      ++tasks.back().elements.end;
      grouped += work[element];
      continue;
    }
    for (int64_t part = 0; part < parts; ++part)
      tasks.push_back({{element, element + 1}, part, parts});
    grouped = parts == 1 ? work[element] : group_limit;
  }
  return tasks;
}

}  // namespace ndsparse::cpu
