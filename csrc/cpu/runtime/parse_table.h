// Reading plain lines of numbers several times as quickly as numpy.loadtxt.
#pragma once

#include <cstdint>

namespace ndsparse::cpu {

// Each line of text holds `n_integers` integers, which go to `integers (n_integers, stride)`, and
// then `n_floats` numbers, which go to `floats (capacity, n_floats)`. Those three are addresses.
// Returns the number of lines, or -1 past `capacity` lines or at anything else but blanks.
int64_t ParseTable(uintptr_t text, int64_t size, int n_integers, int n_floats, int64_t capacity,
                   int64_t stride, uintptr_t integers, uintptr_t floats);

}  // namespace ndsparse::cpu
