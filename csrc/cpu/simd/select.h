// Lists the positions that pass a test, without a branch on the outcome.
#pragma once

#include "cpu/simd/vector.h"

namespace ndsparse::cpu::NDSPARSE_ISA {

#if defined(__AVX2__)
constexpr int kSelectLanes = kLanes<uint32_t>;
#else
constexpr int kSelectLanes = 1;
#endif
using SelectVector = Vec<uint32_t, kSelectLanes>;

#if defined(__AVX2__) && !defined(__AVX512F__)
// For each byte, the numbers of its set bits.
struct SetBitTable {
  uint8_t bits[256][8] = {};
  constexpr SetBitTable() {
    for (int byte = 0; byte < 256; ++byte) {
      for (int bit = 0, count = 0; bit < 8; ++bit) {
        if (byte >> bit & 1) bits[byte][count++] = bit;
      }
    }
  }
};
inline constexpr SetBitTable kSetBits;
#endif

// `test(i)` compares SelectVectors that start at position i. Both it and `picks` overrun `count` by
// up to a vector. Returns the number of picks.
template <typename Test>
NDSPARSE_INLINE int Select(int count, uint32_t* picks, Test test) {
  int64_t found = 0;
  SelectVector first{};
  for (int i = 0; i < count; i += kSelectLanes, first += kSelectLanes) {
#if defined(__AVX512F__)
    const __mmask16 passed = _mm512_movepi32_mask(BitCast<__m512i>(test(i)));
    const auto positions = first + Generate<16>([](int lane) { return uint32_t(lane); });
    Write(picks + found, _mm512_maskz_compress_epi32(passed, BitCast<__m512i>(positions)));
    found += __builtin_popcount(passed);
#elif defined(__AVX2__)
    const unsigned passed = _mm256_movemask_ps(BitCast<__m256>(test(i)));
    const __m256i lanes = _mm256_cvtepu8_epi32(_mm_loadu_si64(kSetBits.bits[passed]));
    Write(picks + found, first + BitCast<SelectVector>(lanes));
    found += __builtin_popcount(passed);
#else
    picks[found] = first;
    found += test(i);
#endif
  }
  while (found > 0 && picks[found - 1] >= uint32_t(count)) --found;
  return found;
}

}  // namespace ndsparse::cpu::NDSPARSE_ISA
