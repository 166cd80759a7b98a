// For test_instruction_sets.py: the inner loops against plain ones, without XLA or Python.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>

inline int Draw(int low, int high) {
  static std::minstd_rand generator;
  return low + generator() % (high - low + 1);
}

inline void Expect(double got, double want, const std::string& what, double tolerance = 0) {
  if (got == want || std::abs(got - want) <= tolerance || (got != got && want != want)) return;
  std::printf("%s: got %.9g, not %.9g\n", what.c_str(), got, want);
  std::exit(1);
}
