// The neighbours of points: those within a radius, and the k nearest.
#include <atomic>
#include <vector>

#include "cpu/runtime/binding.h"
#include "cpu/spatial/tree.h"

namespace ndsparse::cpu {
namespace {

using Buffer = ffi::AnyBuffer;

const NeighbourLoops<float>& SearchesFor(float) { return SelectedNeighbours().f32; }
const NeighbourLoops<double>& SearchesFor(double) { return SelectedNeighbours().f64; }

// `columns` can be read for kTreeWidth more.
void SortInto(int32_t* columns, int64_t count, int32_t* row) {
  const NeighbourKernels& kernels = SelectedNeighbours();
  if (count <= kernels.longest_to_rank) return kernels.sort_by_rank(columns, count, row);
  std::sort(row, std::copy_n(columns, count, row));
}

// Calls body(team, element, tree, query_at) on each batch element. `query_at(i)` gives the queries
// in an order that suits the cache.
template <typename T, typename Body>
void ForTrees(ffi::ThreadPool& pool, const NeighbourJob<T>& job, const Body& body) {
  constexpr int64_t kWorkPerPoint = 32;
  const int64_t work = (int64_t{job.queries.count} + job.points.count) * kWorkPerPoint;
  ForElements(pool, job.elements, work, [&](const Team& team, int64_t first, int64_t last) {
    PointTree<T> tree(job.points.count);
    for (int64_t element = first; element < last; ++element) {
      tree.Build(team, job.points, element);
      body(team.WithSpareParts(), element, tree.view(),
           [&](int64_t i) { return job.is_one_set ? tree[i] : job.queries.At(element, i); });
    }
  });
}

// Rows in the order in which one thread found them.
struct FoundRows {
  std::vector<int32_t> rows, columns;
};

// Turns the lengths in indptr[1:] into ends, which stop at the limit of their type.
int64_t LengthsToEnds(int32_t* indptr, int64_t rows) {
  int64_t total = indptr[0] = 0;
  for (int64_t row = 1; row <= rows; ++row) {
    indptr[row] = std::min<int64_t>(total += indptr[row], INT32_MAX);
  }
  return total;
}

// limit: (*batch,). indices: (*batch, nse). indptr: (*batch, queries + 1).
template <typename T>
void FindWithin(ffi::ThreadPool& pool, const NeighbourJob<T>& job, PerElement<const T> limits,
                int64_t nse, PerElement<int32_t> all_indices, PerElement<int32_t> all_indptr) {
  ForTrees(pool, job, [&](const Team& team, int64_t element, const auto& tree, auto query_at) {
    int32_t *indices = all_indices[element], *indptr = all_indptr[element];
    std::vector<FoundRows> parts(team.parts());
    std::atomic<int64_t> reserved = 0;
    team.Split(job.queries.count, [&](Share share) {
      const std::unique_ptr<int32_t[]> found(new int32_t[(tree.shape.leaves + 1) * kTreeWidth]);
      FoundRows own;
      own.columns.reserve(nse / team.parts());
      // Once the parts hold more than the result can, they only count.
      constexpr int64_t kBetweenReports = 1 << 16;
      int64_t unreported = 0;
      for (int64_t i = share.begin; i < share.end; ++i) {
        const Point<T> point = query_at(i);
        const int64_t count = point.group == kNoGroup
                                  ? 0
                                  : SearchesFor(T{}).within(tree, job.QueryFor(element, point),
                                                            *limits[element], found.get());
        indptr[point.index + 1] = count;
        if ((unreported += count) > kBetweenReports) reserved += std::exchange(unreported, 0);
        if (reserved.load(std::memory_order_relaxed) > nse) continue;
        own.rows.push_back(point.index);
        own.columns.resize(own.columns.size() + count);
        SortInto(found.get(), count, own.columns.data() + own.columns.size() - count);
      }
      parts[share.part] = std::move(own);
    });
    const int64_t total = LengthsToEnds(indptr, job.queries.count);
    std::fill(indices + (total > nse ? 0 : total), indices + nse, job.points.count);
    if (total > nse) return;
    team.Split(parts.size(), [&](Share share) {
      const int32_t* columns = parts[share.part].columns.data();
      for (const int32_t row : parts[share.part].rows) {
        const int64_t length = indptr[row + 1] - indptr[row];
        std::copy_n(std::exchange(columns, columns + length), length, indices + indptr[row]);
      }
    });
  });
}

void PointsWithin(ffi::ThreadPool pool, Buffer queries, Buffer query_groups, Buffer points,
                  Buffer point_groups, Buffer shifts, Buffer surely_nearest, Buffer limit,
                  ffi::Result<Buffer> indices, ffi::Result<Buffer> indptr, int64_t n_batch,
                  bool is_one_set, int64_t nse) {
  WithPositionType(points, [&](auto zero) {
    using T = decltype(zero);
    const NeighbourJob<T> job({queries, query_groups, points, point_groups, shifts, surely_nearest},
                              *indices, n_batch, is_one_set);
    PreferHugePages(indices->untyped_data(), indices->size_bytes());
    FindWithin<T>(pool, job, {limit, *indices, n_batch, {}}, AsIndex<int32_t>(nse),
                  {*indices, *indices, n_batch, {nse}},
                  {*indptr, *indices, n_batch, {int64_t{job.queries.count} + 1}});
  });
}

// columns: (*batch, queries, k). farthest: (*batch, queries).
template <typename T>
void FindNearest(ffi::ThreadPool& pool, const NeighbourJob<T>& job, int64_t k,
                 PerElement<int32_t> all_columns, PerElement<T> all_farthest) {
  ForTrees(pool, job, [&](const Team& team, int64_t element, const auto& tree, auto query_at) {
    team.Split(job.queries.count, [&](Share share) {
      std::vector<Neighbour<T>> found(k);
      std::vector<int32_t> columns(k + kTreeWidth);
      for (int64_t i = share.begin; i < share.end; ++i) {
        const Point<T> point = query_at(i);
        const int64_t count =
            point.group == kNoGroup
                ? 0
                : SearchesFor(T{}).nearest(tree, job.QueryFor(element, point), k, found.data());
        int32_t* row = all_columns[element] + point.index * k;
        for (int64_t j = 0; j < count; ++j) columns[j] = found[j].index;
        SortInto(columns.data(), count, row);
        std::fill(row + count, row + k, job.points.count);
        all_farthest[element][point.index] = count ? found[0].distance : 0;
      }
    });
  });
}

void NearestPoints(ffi::ThreadPool pool, Buffer queries, Buffer query_groups, Buffer points,
                   Buffer point_groups, Buffer shifts, Buffer surely_nearest,
                   ffi::Result<Buffer> columns, ffi::Result<Buffer> farthest, int64_t n_batch,
                   bool is_one_set, int64_t k) {
  Require(k > 0, "k must be positive");
  WithPositionType(points, [&](auto zero) {
    using T = decltype(zero);
    const NeighbourJob<T> job({queries, query_groups, points, point_groups, shifts, surely_nearest},
                              *columns, n_batch, is_one_set);
    PreferHugePages(columns->untyped_data(), columns->size_bytes());
    FindNearest<T>(pool, job, k, {*columns, *columns, n_batch, {job.queries.count, k}},
                   {*farthest, *columns, n_batch, {job.queries.count}});
  });
}

NDSPARSE_HANDLER(points_within, PointsWithin,
                 (BindOnPool<7, 2>().Attr<bool>("is_one_set").Attr<int64_t>("nse")));
NDSPARSE_HANDLER(nearest_points, NearestPoints,
                 (BindOnPool<6, 2>().Attr<bool>("is_one_set").Attr<int64_t>("k")));

}  // namespace
}  // namespace ndsparse::cpu
