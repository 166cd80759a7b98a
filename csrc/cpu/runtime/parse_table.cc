#include "cpu/runtime/parse_table.h"

#include <charconv>

namespace ndsparse::cpu {

int64_t ParseTable(uintptr_t text, int64_t size, int n_integers, int n_floats, int64_t capacity,
                   int64_t stride, uintptr_t integers, uintptr_t floats) {
#ifdef __cpp_lib_to_chars
  const char *at = reinterpret_cast<const char*>(text), *const end = at + size;
  const auto skip_spaces = [&] {
    while (at < end && (*at == ' ' || *at == '\t')) ++at;
  };
  const auto ends_line = [&] { return at == end || *at == '\n' || *at == '\r'; };
  const auto read = [&](auto& number) {
    const auto [after, error] = std::from_chars(at, end, number);
    at = after;
    skip_spaces();
    return error == std::errc{} && (at > after || ends_line());
  };
  for (int64_t line = 0;; ++line) {
    for (skip_spaces(); at < end && ends_line(); skip_spaces()) ++at;
    if (at == end) return line;
    if (line == capacity) return -1;
    for (int i = 0; i < n_integers; ++i) {
      if (!read(reinterpret_cast<int64_t*>(integers)[i * stride + line])) return -1;
    }
    for (int i = 0; i < n_floats; ++i) {
      if (!read(reinterpret_cast<double*>(floats)[line * n_floats + i])) return -1;
    }
    if (!ends_line()) return -1;
  }
#else
  return -1;
#endif
}

}  // namespace ndsparse::cpu
