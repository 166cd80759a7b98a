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

static_assert(kMostWideFactors >= kMostFactors);

struct Interval {
  int64_t begin, end;
};

// The terms of one batch element.
template <typename T, typename Index>
class Terms {
 public:
  Terms(const EntryProduct& job, int64_t element)
      : job_(job), element_(element), indices_(job.indices.At<const Index>(element)) {
    count_ = PartitionPoint<int64_t>(0, job.nse, [&](int64_t i) {
      const Index* entry = indices_ + i * job.rank;
      return std::equal(entry, entry + job.rank, job.extents, IsBelow<Index>);
    });
  }

  // The entries before the padding.
  int64_t count() const { return count_; }

  int64_t Coordinate(int64_t entry, int axis) const {
    return axis == kPerEntry ? entry : indices_[entry * job_.rank + axis];
  }

  // Adds to `result` the terms of those `entries` that belong to the given rows.
  void AddTo(T* result, Interval entries, Interval rows) const {
    const int axis = job_.result.axis;
    const bool takes_all = axis == kPerEntry || rows.end - rows.begin == job_.extents[axis];
    Lists lists{};
    uint32_t picks[kTermBlock];
    for (int64_t begin = entries.begin; begin < entries.end; begin += kTermBlock) {
      const int64_t end = std::min(begin + kTermBlock, entries.end);
      if (takes_all) {
        AddBlock(result, end - begin, [begin](int term) { return begin + term; }, lists);
      } else {
        const int count = Pick({begin, end}, rows, picks);
        AddBlock(result, count, [&picks](int term) { return int64_t{picks[term]}; }, lists);
      }
    }
  }

 private:
  // For each term of a block, its row in the result and in each wide factor.
  struct Lists {
    uint32_t targets[kTermBlock + kTermsAhead], sources[kMostFactors][kTermBlock + kTermsAhead];
  };

  int Pick(Interval entries, Interval rows, uint32_t* picks) const {
    int count = 0;
    for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
      const int64_t row = Coordinate(entry, job_.result.axis);
      picks[count] = entry;
      count += (row >= rows.begin) & (row < rows.end);
    }
    return count;
  }

  // Calls visit(term, its coordinate). A corrupt one becomes the last of its axis, which is not
  // empty if there is an entry.
  template <typename EntryOf, typename Visit>
  void ForEachCoordinate(int count, EntryOf entry_of, int axis, Visit visit) const {
    if (axis == kPerEntry) {
      for (int term = 0; term < count; ++term) visit(term, entry_of(term));
      return;
    }
    const Index* column = indices_ + axis;
    const int64_t rank = job_.rank;
    const uint32_t last = job_.extents[axis] - 1;
    for (int term = 0; term < count; ++term) {
      visit(term, std::min<uint32_t>(column[entry_of(term) * rank], last));
    }
  }

  template <typename EntryOf>
  void AddBlock(T* result, int count, EntryOf entry_of, Lists& lists) const {
    const auto list = [&](int axis, uint32_t* rows) {
      ForEachCoordinate(count, entry_of, axis, [=](int term, int64_t row) { rows[term] = row; });
    };
    T scales[kTermBlock];
    std::fill_n(scales, count, T{1});
    const T* wide[kMostFactors];
    int n_wide = 0;
    for (int i = 0; i < job_.n_factors; ++i) {
      const EntryProduct::Array& factor = job_.factors[i];
      const T* values = factor.At<const T>(element_);
      if (factor.is_wide) {
        wide[n_wide] = values;
        list(factor.axis, lists.sources[n_wide++]);
      } else {
        const auto scale = [&](int term, int64_t row) { scales[term] *= values[row]; };
        ForEachCoordinate(count, entry_of, factor.axis, scale);
      }
    }
    if (n_wide == 0 && !job_.result.is_wide) {
      for (int term = 0; term < count; ++term) result[entry_of(term)] = scales[term];
      return;
    }
    list(job_.result.axis, lists.targets);
    const EntryTerms<T> terms{count,         n_wide,        job_.width, wide,
                              lists.sources, lists.targets, scales};
    if (job_.result.is_wide) {
      LoopsFor(T{}).write_terms(terms, job_.result.axis != kPerEntry, result);
    } else {
      LoopsFor(T{}).sum_terms(terms, result);
    }
  }

  const EntryProduct& job_;
  const int64_t element_;
  const Index* indices_;
  int64_t count_;
};

// Bands of rows that get about equally many terms, judging by a sample.
template <typename Terms>
std::vector<int64_t> CutIntoBands(const Terms& terms, int axis, int64_t rows, int64_t parts) {
  std::vector<int64_t> sample, cuts(parts + 1, rows);
  for (int64_t i = 0, count = parts == 1 ? 0 : 64 * parts; i < count; ++i) {
    const int64_t row = terms.Coordinate(terms.count() * i / count, axis);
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
  const int64_t count = terms.count();
  if (axis == kPerEntry) {
    const int64_t row_size = job.result.is_wide ? job.width : 1;
    std::fill(result + count * row_size, result + job.nse * row_size, T{});
    return team.Split(
        count, [&](Share share) { terms.AddTo(result, {share.begin, share.end}, {0, count}); });
  }
  const int64_t rows = job.extents[axis], size = rows * job.width, parts = team.parts();
  if (parts > 1 && 8 * rows * parts <= job.nse) {
    const auto copies = Workspace<T>((parts - 1) * size);
    team.Split(count, [&](Share share) {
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
  const std::vector<int64_t> cuts = CutIntoBands(terms, axis, rows, parts);
  const auto first_entry_of = [&](int64_t row) {
    return PartitionPoint<int64_t>(0, count,
                                   [&](int64_t i) { return terms.Coordinate(i, 0) < row; });
  };
  team.Split(parts, [&](Share share) {
    const Interval band{cuts[share.part], cuts[share.part + 1]};
    std::fill(result + band.begin * job.width, result + band.end * job.width, T{});
    const Interval entries = axis == 0
                                 ? Interval{first_entry_of(band.begin), first_entry_of(band.end)}
                                 : Interval{0, count};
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
