// Putting the entries of several arrays end to end.
#include <algorithm>
#include <cstring>
#include <vector>

#include "common/per_element.h"
#include "cpu/runtime/binding.h"
#include "cpu/runtime/team.h"

namespace ndsparse::cpu {
namespace {

struct Part {
  const char* values;
  int64_t nse;
  BatchMap map;
};

// Writes the slots of `share`, whatever `starts` holds.
template <typename Index>
void JoinShare(const std::vector<Part>& parts, const Index* starts, int64_t element,
               int64_t row_bytes, Share share, char* joined) {
  int64_t slot = share.begin, start = 0;
  for (size_t number = 0; number < parts.size(); ++number) {
    const Part& part = parts[number];
    int64_t end = start + part.nse;
    if (number + 1 < parts.size()) end = std::clamp<int64_t>(starts[number + 1], start, end);
    if (const int64_t count = std::min(end, share.end) - slot; count > 0) {
      const int64_t position = part.map(element) * part.nse + slot - start;
      std::memcpy(joined + slot * row_bytes, part.values + position * row_bytes, count * row_bytes);
      slot += count;
    }
    start = end;
  }
  std::memset(joined + slot * row_bytes, 0, (share.end - slot) * row_bytes);
}

// starts: (*batch, parts). Each part: (*batch, nse, width). joined: (*batch, length, width).
void Join(ffi::ThreadPool pool, ffi::AnyBuffer starts, ffi::Result<ffi::AnyBuffer> joined,
          int64_t n_batch, ffi::RemainingArgs operands) {
  const int64_t length = TrailingDim(*joined, 2), width = TrailingDim(*joined, 1);
  const int64_t row_bytes = width * ffi::ByteWidth(joined->element_type());
  std::vector<Part> parts;
  for (size_t number = 0; number < operands.size(); ++number) {
    const ffi::AnyBuffer part = operands.get<ffi::AnyBuffer>(number).value();
    Require(part.element_type() == joined->element_type() && TrailingDim(part, 1) == width,
            "the parts differ in dtype or width");
    parts.push_back({DataOf<char>(part), TrailingDim(part, 2), BatchMap(part, *joined, n_batch)});
  }
  char* const out = OutputOf<char>(joined);
  WithIndexType(starts, [&](auto zero) {
    const PerElement<const decltype(zero)> all_starts(starts, *joined, n_batch,
                                                      {int64_t(parts.size())});
    const auto join = [&](const Team& team, int64_t first, int64_t last) {
      for (int64_t element = first; element < last; ++element) {
        team.Split(length, [&](Share share) {
          JoinShare(parts, all_starts[element], element, row_bytes, share,
                    out + element * length * row_bytes);
        });
      }
    };
    ForElements(pool, BatchSize(*joined, n_batch), CeilDiv(length * row_bytes, 64), join);
  });
}

NDSPARSE_HANDLER(join, Join, (BindOnPool<1, 1>().RemainingArgs()));

}  // namespace
}  // namespace ndsparse::cpu
