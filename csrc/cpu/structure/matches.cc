// Finding the entries, within runs, whose coordinates are among those of some lists.
#include "common/matches.h"

#include <cstring>
#include <vector>

#include "common/keys.h"
#include "cpu/runtime/binding.h"
#include "cpu/runtime/team.h"

namespace ndsparse::cpu {
namespace {

using Buffer = ffi::AnyBuffer;

// Rules out most coordinates that a list lacks, with one load and no branch.
struct Filter {
  bool MayHold(uint64_t coordinate) const { return marks[coordinate & mask]; }

  const char* marks;
  uint64_t mask;
};

// The places of each coordinate in an ascending list. Its size follows the list, not the axis.
template <typename Index>
class PlaceTable {
 public:
  PlaceTable(const Index* list, int64_t length) : list_(list), ends_(length) {
    const int bits = BitsFor(length + 1) + 1;
    marks_.resize(size_t{1} << std::max(bits + 1, std::min(bits + 4, kCachedFilterBits)));
    shift_ = 64 - bits;
    firsts_.assign(size_t{1} << bits, kEmpty);
    for (int64_t first = 0, end; first < length; first = end) {
      for (end = first + 1; end < length && list[end] == list[first];) ++end;
      ends_[first] = end;
      marks_[list[first] & (marks_.size() - 1)] = 1;
      firsts_[SlotOf(list[first])] = first;
    }
  }

  Filter filter() const { return {marks_.data(), marks_.size() - 1}; }

  Interval Find(Index coordinate) const {
    const Index first = firsts_[SlotOf(coordinate)];
    return first == kEmpty ? Interval{0, 0} : Interval{first, ends_[first]};
  }

 private:
  static constexpr Index kEmpty = -1;
  static constexpr int kCachedFilterBits = 18;

  size_t SlotOf(Index coordinate) const {
    size_t slot = static_cast<uint64_t>(coordinate) * 0x9e3779b97f4a7c15 >> shift_;
    while (firsts_[slot] != kEmpty && list_[firsts_[slot]] != coordinate) {
      slot = (slot + 1) & (firsts_.size() - 1);
    }
    return slot;
  }

  const Index* list_;
  std::vector<Index> ends_, firsts_;
  std::vector<char> marks_;
  int shift_;
};

// Calls visit(element, run, for_matches) on every run, where for_matches(use) calls
// use(position, matches, places) on its entries that have any.
template <typename Index, typename Visit>
void ForRuns(ffi::ThreadPool& pool, const MatchJob<Index>& job, const Visit& visit) {
  constexpr int64_t kRunsAhead = 8;
  int64_t work = job.runs;
  for (int64_t run = 0; run < job.runs; ++run) work += job.Run(0, run).end - job.Run(0, run).begin;
  ForElements(pool, job.elements, work / 8, [&](const Team& team, int64_t first, int64_t last) {
    std::vector<PlaceTable<Index>> tables;
    const auto find = [&](int list, Index coordinate) { return tables[list].Find(coordinate); };
    for (int64_t element = first; element < last; ++element) {
      const Index *indices = job.all_indices[element], *wanted = job.all_wanted[element];
      if (element == first || wanted != job.all_wanted[element - 1]) {
        tables.clear();
        for (int list = 0; list < job.lists; ++list) {
          tables.emplace_back(wanted + job.bounds[list], job.bounds[list + 1] - job.bounds[list]);
        }
      }
      team.WithSpareParts().Split(job.runs, [&](Share share) {
        for (int64_t run = share.begin; run < share.end; ++run) {
          const Interval later = job.Run(element, std::min(run + kRunsAhead, share.end - 1));
          __builtin_prefetch(indices + later.begin * job.rank);
          __builtin_prefetch(indices + later.end * job.rank);
          visit(element, run, [&](const auto& use) {
            const Interval entries = job.Run(element, run);
            Interval places[kMostLists];
            const auto filter = tables[0].filter();
            const Index* const column = indices + job.columns[0];
            const int64_t stride = job.rank;
            for (int64_t at = entries.begin; at < entries.end; ++at) {
              if (!filter.MayHold(column[at * stride])) continue;
              const int64_t matches = job.Match(indices + at * job.rank, find, places);
              if (matches > 0) use(at, matches, places);
            }
          });
        }
      });
    }
  });
}

// counts: (*batch, runs).
void CountMatches(ffi::ThreadPool pool, Buffer indices, Buffer starts, Buffer lengths,
                  Buffer wanted, ffi::Result<Buffer> counts, int64_t n_batch, Integers columns,
                  Integers ends) {
  WithIndexType(indices, [&](auto zero) {
    using Index = decltype(zero);
    const MatchJob<Index> job(indices, starts, lengths, wanted, *counts, n_batch, columns, ends);
    const PerElement<Index> out(*counts, *counts, n_batch, {job.runs});
    ForRuns(pool, job, [&](int64_t element, int64_t run, const auto& for_matches) {
      int64_t total = 0;
      for_matches([&](int64_t, int64_t matches, const Interval*) { total += matches; });
      out[element][run] = total;
    });
  });
}

void ListMatches(ffi::ThreadPool pool, Buffer indices, Buffer starts, Buffer lengths, Buffer wanted,
                 Buffer offsets, ffi::Result<Buffer> positions, ffi::Result<Buffer> places,
                 int64_t n_batch, Integers columns, Integers ends, int64_t size) {
  WithIndexType(indices, [&](auto zero) {
    using Index = decltype(zero);
    const MatchJob<Index> job(indices, starts, lengths, wanted, *positions, n_batch, columns, ends);
    const MatchSlots<Index> out(job, offsets, *positions, *places, n_batch, size);
    std::memset(OutputOf<char>(positions), -1, positions->size_bytes());
    std::memset(OutputOf<char>(places), -1, places->size_bytes());
    ForRuns(pool, job, [&](int64_t element, int64_t run, const auto& for_matches) {
      Interval slots = out.Of(element, run);
      if (slots.begin == slots.end) return;
      for_matches([&](int64_t position, int64_t matches, const Interval* found) {
        const Interval own{slots.begin, std::min(slots.begin + matches, slots.end)};
        job.Write(position, found, own, out.all_positions[element], out.all_places[element]);
        slots.begin = own.end;
      });
    });
  });
}

NDSPARSE_HANDLER(count_matches, CountMatches,
                 (BindOnPool<4, 1>().Attr<Integers>("columns").Attr<Integers>("ends")));
NDSPARSE_HANDLER(
    list_matches, ListMatches,
    (BindOnPool<5, 2>().Attr<Integers>("columns").Attr<Integers>("ends").Attr<int64_t>("size")));

}  // namespace
}  // namespace ndsparse::cpu
