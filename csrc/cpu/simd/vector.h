// Vectors of any power-of-two length, on the compiler's vector extensions. One lane is a scalar.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "cpu/simd/cache.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define NDSPARSE_INLINE inline __attribute__((always_inline))
#define NDSPARSE_UNROLL _Pragma("GCC unroll 16")

namespace ndsparse::cpu::NDSPARSE_ISA {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "indices are read in pairs");

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <typename T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <typename T, int L>
struct VectorOf {
  typedef T Type __attribute__((vector_size(L * sizeof(T))));
};
template <typename T>
struct VectorOf<T, 1> {
  using Type = T;
};
template <typename T, int L>
using Vec = typename VectorOf<T, L>::Type;

template <typename T>
using BitsOf = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
template <int N>
using Constant = std::integral_constant<int, N>;
template <int L>
using LaneNumbers = std::make_integer_sequence<int, L>;

// std::min and its like would be shared with the other instruction sets at link time.
template <typename T>
NDSPARSE_INLINE T Min(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
NDSPARSE_INLINE T Max(T a, T b) {
  return a < b ? b : a;
}
template <typename T>
NDSPARSE_INLINE T Clamp(T value, T low, T high) {
  return Min(Max(value, low), high);
}

template <typename V>
NDSPARSE_INLINE V Read(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <typename V>
NDSPARSE_INLINE void Write(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// The same bits as another type: cut short, or extended with zeros.
template <typename To, typename From>
NDSPARSE_INLINE To BitCast(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}

template <typename To, typename From>
NDSPARSE_INLINE To Convert(From from) {
  if constexpr (std::is_arithmetic_v<From>) {
    return static_cast<To>(from);
  } else {
    return __builtin_convertvector(from, To);
  }
}

template <typename Lane, int... I>
NDSPARSE_INLINE auto GenerateLanes(Lane lane, std::integer_sequence<int, I...>) {
  return Vec<decltype(lane(0)), sizeof...(I)>{lane(I)...};
}

// {lane(0), lane(1), ...}
template <int L, typename Lane>
NDSPARSE_INLINE auto Generate(Lane lane) {
  return GenerateLanes(lane, LaneNumbers<L>{});
}

template <int L, typename T>
NDSPARSE_INLINE Vec<T, L> Broadcast(T value) {
  return value - Vec<T, L>{};
}

// Lanes of `a` followed by `b`.
template <int... I, typename V>
NDSPARSE_INLINE V Shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, I...);
#else
  return __builtin_shuffle(a, b, Vec<BitsOf<decltype(+a[0])>, sizeof...(I)>{I...});
#endif
}

template <typename V, int... I>
NDSPARSE_INLINE V SwapNeighbours(V v, std::integer_sequence<int, I...>) {
  return Shuffle<(I ^ 1)...>(v, v);
}

// Clears every lane from `count` on, NaN included. `count` lies within 256 bytes of the vector.
template <typename T, int L>
NDSPARSE_INLINE Vec<T, L> KeepFirst(Vec<T, L> v, int64_t count) {
  constexpr uint64_t k = ~uint64_t{0};
  alignas(64) static constexpr uint64_t kOnesThenZeros[72] = {k, k, k, k, k, k, k, k, k, k, k,
                                                              k, k, k, k, k, k, k, k, k, k, k,
                                                              k, k, k, k, k, k, k, k, k, k};
  using Bits = Vec<BitsOf<T>, L>;
  const Bits mask = Read<Bits>(reinterpret_cast<const T*>(kOnesThenZeros + 32) - count);
  return BitCast<Vec<T, L>>(BitCast<Bits>(v) & mask);
}

template <int kFirst, typename V, int... I>
NDSPARSE_INLINE V EveryOther(V a, V b, std::integer_sequence<int, I...>) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (sizeof(V) == 32 && sizeof...(I) == 8) {
    // Half the cost of the general permutations that GCC would choose.
    const __m256 mixed =
        _mm256_shuffle_ps(BitCast<__m256>(a), BitCast<__m256>(b), kFirst ? 0xdd : 0x88);
    return BitCast<V>(_mm256_permute4x64_pd(_mm256_castps_pd(mixed), 0xd8));
  }
#endif
  return Shuffle<(kFirst + 2 * I)...>(a, b);
}

// Combines the halves of a vector until it has `kTarget` lanes.
template <int kTarget, typename V, typename Combine>
NDSPARSE_INLINE auto Reduce(V v, Combine combine) {
  if constexpr (std::is_arithmetic_v<V>) {
    return v;
  } else if constexpr (sizeof v == kTarget * sizeof v[0]) {
    return v;
  } else {
    using Half = Vec<decltype(+v[0]), sizeof v / sizeof v[0] / 2>;
    const Half high = Read<Half>(reinterpret_cast<const char*>(&v) + sizeof(Half));
    return Reduce<kTarget>(combine(Read<Half>(&v), high), combine);
  }
}

template <int kTarget, typename V>
NDSPARSE_INLINE auto SumTo(V v) {
  return Reduce<kTarget>(v, [](auto a, auto b) { return a + b; });
}

template <int kTarget, typename V>
NDSPARSE_INLINE auto MinTo(V v) {
  return Reduce<kTarget>(v, [](auto a, auto b) { return Min(a, b); });
}

template <int kTarget, typename V>
NDSPARSE_INLINE auto MaxTo(V v) {
  return Reduce<kTarget>(v, [](auto a, auto b) { return Max(a, b); });
}

// totals[i] = the sum of the lanes of v[i]. Four at once share their shuffles.
template <typename T, int L>
NDSPARSE_INLINE void SumLanesOfFour(const Vec<T, L> (&v)[4], T* totals) {
  if constexpr (L < 4) {
    NDSPARSE_UNROLL
    for (int i = 0; i < 4; ++i) totals[i] = SumTo<1>(v[i]);
  } else {
    const auto a = SumTo<4>(v[0]), b = SumTo<4>(v[1]);
    const auto c = SumTo<4>(v[2]), d = SumTo<4>(v[3]);
    const auto ab = Shuffle<0, 4, 1, 5>(a, b) + Shuffle<2, 6, 3, 7>(a, b);
    const auto cd = Shuffle<0, 4, 1, 5>(c, d) + Shuffle<2, 6, 3, 7>(c, d);
    Write(totals, Shuffle<0, 1, 4, 5>(ab, cd) + Shuffle<2, 3, 6, 7>(ab, cd));
  }
}

// Locality 3 is for the L1 cache, and 2 for the L2.
template <int kLocality = 3>
NDSPARSE_INLINE void Prefetch(const void* start, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(start) + at, 0, kLocality);
  }
}

}  // namespace ndsparse::cpu::NDSPARSE_ISA
