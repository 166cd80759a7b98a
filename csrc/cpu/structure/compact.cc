// Keeping the entries inside a box, or the true ones of a mask, in their order.
#include <algorithm>
#include <cstring>
#include <vector>

#include "common/per_element.h"
#include "cpu/runtime/binding.h"
#include "cpu/runtime/team.h"
#include "cpu/structure/rows.h"

namespace ndsparse::cpu {
namespace {

template <typename Index>
using Box = std::vector<Index>;

// Calls found(positions, count) for the rows of a share that lie in the box. Listing a block at a
// time needs no branch per row.
template <typename Index, int kRank, typename Found>
void Select(const Index* rows, Share share, const Box<Index>& box, Rank<kRank> rank, Found found) {
  using Unsigned = std::make_unsigned_t<Index>;
  constexpr int64_t kBlock = 512;
  const auto extents = PerAxis(box, rank);
  Index positions[kBlock];
  for (int64_t begin = share.begin; begin < share.end; begin += kBlock) {
    int64_t count = 0;
    for (int64_t i = begin, end = std::min(begin + kBlock, share.end); i < end; ++i) {
      bool inside = true;
      for (int axis = 0; axis < rank; ++axis) {
        inside &=
            static_cast<Unsigned>(rows[i * rank + axis]) < static_cast<Unsigned>(extents[axis]);
      }
      positions[count] = i;
      count += inside;
    }
    found(positions, count);
  }
}

template <typename Index, int kRank>
void CompactElement(const Team& team, const Index* rows, Index nse, const Box<Index>& box,
                    Rank<kRank> rank, std::vector<int64_t>& offsets, Index* kept, Index* source) {
  std::fill(offsets.begin(), offsets.end(), 0);
  if (team.parts() > 1) {
    team.Split(nse, [&](Share share) {
      Select(rows, share, box, rank,
             [&](const Index*, int64_t count) { offsets[share.part] += count; });
    });
    CountsToOffsets(offsets);
  }
  team.Split(nse, [&](Share share) {
    int64_t next = offsets[share.part];
    Select(rows, share, box, rank, [&](const Index* positions, int64_t count) {
      std::copy_n(positions, count, source + next);
      Index* out = kept + next * rank;
      for (int64_t i = 0; i < count; ++i) {
        const Index* row = rows + int64_t{positions[i]} * rank;
        for (int axis = 0; axis < rank; ++axis) *out++ = row[axis];
      }
      next += count;
    });
    offsets[share.part] = next;
  });
  const int64_t used = offsets.back();
  team.Split(nse - used, [&](Share share) {
    PadRows(kept, used + share.begin, used + share.end, box);
    std::fill(source + used + share.begin, source + used + share.end, nse);
  });
}

// indices, kept: (*batch, nse, d). source: (*batch, nse).
void Compact(ffi::ThreadPool pool, ffi::AnyBuffer indices, ffi::Result<ffi::AnyBuffer> kept,
             ffi::Result<ffi::AnyBuffer> source, int64_t n_batch, Integers extents) {
  const size_t d = TrailingDim(indices, 1);
  Require(extents.size() == d, "each coordinate needs an extent");
  WithIndexType(indices, [&](auto zero) {
    using Index = decltype(zero);
    const Index nse = AsIndex<Index>(TrailingDim(indices, 2));
    const Box<Index> box = AsIndices<Index>(extents);
    Index *all_kept = OutputOf<Index>(kept), *sources = OutputOf<Index>(source);
    ForElements(pool, BatchSize(indices, n_batch), nse,
                [&](const Team& team, int64_t first, int64_t last) {
                  std::vector<int64_t> offsets(team.parts());
                  WithRank<Index>(d, [&](auto rank) {
                    for (int64_t at = first * nse; at < last * nse; at += nse) {
                      CompactElement(team, DataOf<Index>(indices) + at * rank, nse, box, rank,
                                     offsets, all_kept + at * rank, sources + at);
                    }
                  });
                });
  });
}

constexpr int64_t kWordBits = 64;

// The booleans from `begin` on as the bits of a word; those from `end` on are false.
uint64_t AsBits(const uint8_t* mask, int64_t begin, int64_t end) {
  uint64_t bits = 0;
  if (__BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || end - begin < kWordBits) {
    for (int64_t i = std::min(end, begin + kWordBits); i-- > begin;)
      bits = bits << 1 | (mask[i] & 1);
    return bits;
  }
  for (int bit = 0; bit < kWordBits; bit += 8) {
    uint64_t eight;
    std::memcpy(&eight, mask + begin + bit, sizeof eight);
    // The product collects the lowest bit of each byte in its top byte.
    bits |= ((eight & 0x0101010101010101) * 0x0102040810204080 >> 56) << bit;
  }
  return bits;
}

int64_t CountTrue(const uint8_t* mask, Share share) {
  // A block's count fits a byte, so that a vector adds many at once.
  constexpr int64_t kBlock = 240;
  int64_t total = 0;
  for (int64_t begin = share.begin; begin < share.end; begin += kBlock) {
    const int64_t end = std::min(begin + kBlock, share.end);
    uint8_t count = 0;
    for (int64_t i = begin; i < end; ++i) count += mask[i] & 1;
    total += count;
  }
  return total;
}

template <typename Index>
void ListTrue(const uint8_t* mask, Share share, int64_t out, int64_t size, Index* positions) {
  for (int64_t begin = share.begin; begin < share.end && out < size; begin += kWordBits) {
    for (uint64_t bits = AsBits(mask, begin, share.end); bits && out < size; bits &= bits - 1) {
      positions[out++] = begin + __builtin_ctzll(bits);
    }
  }
}

// mask: (*batch, n). positions: (*batch, size), which is padded with n.
void FindTrue(ffi::ThreadPool pool, ffi::AnyBuffer mask, ffi::Result<ffi::AnyBuffer> positions,
              int64_t n_batch) {
  const int64_t n = TrailingDim(mask, 1), size = TrailingDim(*positions, 1);
  const PerElement<const uint8_t> masks(mask, *positions, n_batch, {n});
  WithIndexType(*positions, [&](auto zero) {
    using Index = decltype(zero);
    Index* all = OutputOf<Index>(positions);
    const auto find_run = [&](const Team& team, int64_t first, int64_t last) {
      std::vector<int64_t> offsets(team.parts());
      for (int64_t element = first; element < last; ++element) {
        const uint8_t* own = masks[element];
        Index* out = all + element * size;
        team.Split(n, [&](Share share) { offsets[share.part] = CountTrue(own, share); });
        std::fill(out + std::min(CountsToOffsets(offsets), size), out + size, AsIndex<Index>(n));
        team.Split(n, [&](Share share) { ListTrue(own, share, offsets[share.part], size, out); });
      }
    };
    ForElements(pool, BatchSize(*positions, n_batch), n / 4, find_run);
  });
}

NDSPARSE_HANDLER(find_true, FindTrue, (BindOnPool<1, 1>()));
NDSPARSE_HANDLER(compact, Compact, (BindOnPool<1, 2>().Attr<Integers>("extents")));

}  // namespace
}  // namespace ndsparse::cpu
