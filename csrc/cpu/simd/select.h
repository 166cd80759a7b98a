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

// LaneBits has a bit for each lane of a comparison. Compress starts with the lanes of those set.
#if defined(__AVX512F__)
NDSPARSE_INLINE unsigned LaneBits(Vec<int32_t, 16> passed) {
  return _mm512_movepi32_mask(BitCast<__m512i>(passed));
}
NDSPARSE_INLINE unsigned LaneBits(decltype(Vec<double, 8>{} < 0) passed) {
  return _mm512_movepi64_mask(BitCast<__m512i>(passed));
}
NDSPARSE_INLINE SelectVector Compress(unsigned bits, SelectVector values) {
  return BitCast<SelectVector>(_mm512_maskz_compress_epi32(bits, BitCast<__m512i>(values)));
}
#elif defined(__AVX2__)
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

NDSPARSE_INLINE unsigned LaneBits(Vec<int32_t, 8> passed) {
  return _mm256_movemask_ps(BitCast<__m256>(passed));
}
NDSPARSE_INLINE unsigned LaneBits(decltype(Vec<double, 4>{} < 0) passed) {
  return _mm256_movemask_pd(BitCast<__m256d>(passed));
}
NDSPARSE_INLINE SelectVector Compress(unsigned bits, SelectVector values) {
  const __m256i lanes = _mm256_cvtepu8_epi32(_mm_loadu_si64(kSetBits.bits[bits]));
  return BitCast<SelectVector>(_mm256_permutevar8x32_epi32(BitCast<__m256i>(values), lanes));
}
#else
NDSPARSE_INLINE unsigned LaneBits(bool passed) { return passed; }
template <typename V>
NDSPARSE_INLINE unsigned LaneBits(V passed) {
  unsigned bits = 0;
  for (unsigned lane = 0; lane < sizeof(V) / sizeof passed[0]; ++lane)
    bits |= passed[lane] & 1 << lane;
  return bits;
}
NDSPARSE_INLINE SelectVector Compress(unsigned, SelectVector values) { return values; }
#endif

// `test(i)` compares SelectVectors that start at position i. Both it and `picks` overrun `count` by
// up to a vector. Returns the number of picks.
template <typename Test>
NDSPARSE_INLINE int Select(int count, uint32_t* picks, Test test) {
  int64_t found = 0;
  SelectVector places = Generate<kSelectLanes>([](uint32_t lane) { return lane; });
#pragma GCC unroll 4
  for (int i = 0; i < count; i += kSelectLanes, places += kSelectLanes) {
    const unsigned passed = LaneBits(test(i));
    Write(picks + found, Compress(passed, places));
    found += kSelectLanes == 1 ? passed : __builtin_popcount(passed);
  }
  while (found > 0 && picks[found - 1] >= uint32_t(count)) --found;
  return found;
}

}  // namespace ndsparse::cpu::NDSPARSE_ISA
