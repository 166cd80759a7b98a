// The product over entries. No two threads write one row, so it needs no atomics: each has a band
// of the result's rows, or a private copy of a small result.
#include <cstring>

#include "common/entrywise.h"
#include "cpu/runtime/binding.h"
#include "cpu/runtime/team.h"
#include "cpu/simd/contractions.h"

namespace ndsparse::cpu {
namespace {

using Buffer = ffi::AnyBuffer;

struct Interval {
  int64_t begin, end;
};

// The terms of one batch element.
template <typename T, typename Index>
class Terms {
 public:
  Terms(const EntryProduct& job, int64_t element)
      : job_(job), element_(element), indices_(job.indices.At<const Index>(element)) {}

  int64_t Coordinate(int64_t entry, int axis) const {
    return axis == kPerEntry ? entry : indices_[entry * job_.rank + axis];
  }

  // Adds to `result` the terms of those `entries` that belong to the given rows.
  void AddTo(T* result, Interval entries, Interval rows) const {
    const bool is_per_entry = job_.result.axis == kPerEntry;
    const int64_t row_size = job_.result.is_wide ? job_.width : 1;
    uint32_t picks[kTermBlock], targets[kTermBlock + kTermsAhead] = {};
    uint32_t sources[kMostFactors][kTermBlock + kTermsAhead] = {};
    T scales[kTermBlock];
    const T* wide[kMostFactors];
    for (int64_t begin = entries.begin; begin < entries.end; begin += kTermBlock) {
      const int64_t end = std::min(begin + kTermBlock, entries.end);
      const int count = Pick({begin, end}, rows, picks);
      if (is_per_entry && count < end - begin) {
        std::fill(result + begin * row_size, result + end * row_size, T{});
      }
      List(picks, count, job_.result.axis, targets);
      std::fill_n(scales, count, T{1});
      int n_wide = 0;
      for (int i = 0; i < job_.n_factors; ++i) {
        const T* values = wide[n_wide] = job_.factors[i].template At<const T>(element_);
        uint32_t* at = sources[n_wide];
        List(picks, count, job_.factors[i].axis, at);
        if (job_.factors[i].is_wide) {
          ++n_wide;
        } else {
          for (int term = 0; term < count; ++term) scales[term] *= values[at[term]];
        }
      }
      const EntryTerms<T> terms{count, n_wide, job_.width, wide, sources, targets, scales};
      if (job_.result.is_wide) {
        LoopsFor(T{}).write_terms(terms, !is_per_entry, result);
      } else if (n_wide > 0) {
        LoopsFor(T{}).sum_terms(terms, result);
      } else {
        for (int term = 0; term < count; ++term) result[targets[term]] = scales[term];
      }
    }
  }

 private:
  int Pick(Interval entries, Interval rows, uint32_t* picks) const {
    int count = 0;
    for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
      const int64_t row = Coordinate(entry, job_.result.axis);
      picks[count] = entry;
      count += (row >= rows.begin) & (row < rows.end);
    }
    // Padding is rare, so look for it first.
    const auto is_entry = [&](int64_t entry) {
      bool inside = true;
      for (int axis = 0; axis < job_.rank; ++axis) {
        inside &= IsBelow(indices_[entry * job_.rank + axis], job_.extents[axis]);
      }
      return inside;
    };
    return std::remove_if(picks, picks + count, std::not_fn(is_entry)) - picks;
  }

  void List(const uint32_t* picks, int count, int axis, uint32_t* coordinates) const {
    for (int term = 0; term < count; ++term) coordinates[term] = Coordinate(picks[term], axis);
  }

  const EntryProduct& job_;
  const int64_t element_;
  const Index* indices_;
};

// Bands of rows that get about equally many terms, judging by a sample.
template <typename Terms>
std::vector<int64_t> CutIntoBands(const Terms& terms, int64_t nse, int axis, int64_t rows,
                                  int64_t parts) {
  std::vector<int64_t> sample, cuts(parts + 1, rows);
  for (int64_t i = 0, count = parts == 1 ? 0 : 64 * parts; i < count; ++i) {
    const int64_t row = terms.Coordinate(nse * i / count, axis);
    if (IsBelow(row, rows)) sample.push_back(row);
  }
  std::sort(sample.begin(), sample.end());
  for (int64_t part = 1; part < parts && !sample.empty(); ++part) {
    cuts[part] = sample[sample.size() * part / parts];
  }
  cuts[0] = 0;
  return cuts;
}

template <typename T, typename Index>
void MultiplyElement(const Team& team, const EntryProduct& job, int64_t element) {
  const Terms<T, Index> terms(job, element);
  T* result = job.result.At<T>(element);
  const int axis = job.result.axis;
  if (axis == kPerEntry) {
    return team.Split(
        job.nse, [&](Share share) { terms.AddTo(result, {share.begin, share.end}, {0, job.nse}); });
  }
  const int64_t rows = job.extents[axis], size = rows * job.width, parts = team.parts();
  if (parts > 1 && 8 * rows * parts <= job.nse) {
    const auto copies = Workspace<T>((parts - 1) * size);
    team.Split(job.nse, [&](Share share) {
      T* own = share.part ? &copies[(share.part - 1) * size] : result;
      std::fill_n(own, size, T{});
      terms.AddTo(own, {share.begin, share.end}, {0, rows});
    });
    return team.Split(size, [&](Share share) {
      for (const T* copy = &copies[0]; copy < &copies[0] + (parts - 1) * size; copy += size) {
        for (int64_t i = share.begin; i < share.end; ++i) result[i] += copy[i];
      }
    });
  }
  const std::vector<int64_t> cuts = CutIntoBands(terms, job.nse, axis, rows, parts);
  const Rank<0> rank{job.rank};
  const auto first_entry_of = [&](int64_t row) {
    const Index* indices = job.indices.At<const Index>(element);
    return PartitionPoint<int64_t>(0, job.nse, [&](int64_t i) {
      const Index* entry = indices + i * rank;
      return entry[0] < row && std::equal(entry, entry + rank, job.extents, IsBelow<Index>);
    });
  };
  team.Split(parts, [&](Share share) {
    const Interval band{cuts[share.part], cuts[share.part + 1]};
    std::fill(result + band.begin * job.width, result + band.end * job.width, T{});
    const Interval entries = axis == 0
                                 ? Interval{first_entry_of(band.begin), first_entry_of(band.end)}
                                 : Interval{0, job.nse};
    terms.AddTo(result, entries, band);
  });
}

void Multiply(ffi::ThreadPool pool, Buffer indices, ffi::RemainingArgs factors,
              ffi::Result<Buffer> result, int64_t n_batch, Integers extents, Integers axes,
              int64_t target) {
  const EntryProduct job(indices, factors, *result, n_batch, extents, axes, target);
  Require(job.type == result->element_type(), "the result needs the dtype of the factors");
  OutputOf<char>(result);
  WithIndexType(indices, [&](auto index) {
    WithFloatType(*result, [&](auto zero) {
      ForElements(pool, job.elements, job.nse * CeilDiv(job.width, 8),
                  [&](const Team& team, int64_t first, int64_t last) {
                    for (int64_t element = first; element < last; ++element) {
                      MultiplyElement<decltype(zero), decltype(index)>(team, job, element);
                    }
                  });
    });
  });
}

NDSPARSE_HANDLER(
    entry_product, Multiply,
    (WithBuffers<0, 1>(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Buffer>().RemainingArgs())
         .Attr<Integers>("extents")
         .Attr<Integers>("axes")
         .Attr<int64_t>("target")));

}  // namespace
}  // namespace ndsparse::cpu
