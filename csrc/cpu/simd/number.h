// The value types: how each is stored, widened for summing, and multiplied.
#pragma once

#include "cpu/simd/vector.h"

namespace ndsparse::cpu::NDSPARSE_ISA {

// A value is kParts scalars: two for a complex number. Loops count scalars, not values.
template <typename T, int kPartCount = 1>
struct Plain {
  using Stored = T;
  using Sum = T;
  static constexpr int kParts = kPartCount;

  template <int L>
  static NDSPARSE_INLINE Vec<T, L> Load(const T* from) {
    return Read<Vec<T, L>>(from);
  }
  template <int L>
  static NDSPARSE_INLINE void Store(T* to, Vec<T, L> v) {
    Write(to, v);
  }
};

struct SixteenBits {
  using Stored = uint16_t;
  using Sum = float;
  static constexpr int kParts = 1;

  template <int L>
  static NDSPARSE_INLINE Vec<uint32_t, L> LoadBits(const uint16_t* from) {
    using Bits = Vec<uint32_t, L>;
    const auto narrow = Read<Vec<uint16_t, L>>(from);
    // GCC would convert each half of the vector separately.
#ifdef __AVX512F__
    if constexpr (L == 16) return BitCast<Bits>(_mm512_cvtepu16_epi32(BitCast<__m256i>(narrow)));
#endif
#ifdef __AVX2__
    if constexpr (L == 8) return BitCast<Bits>(_mm256_cvtepu16_epi32(BitCast<__m128i>(narrow)));
    if constexpr (L == 4) return BitCast<Bits>(_mm_cvtepu16_epi32(_mm_loadu_si64(from)));
#endif
    return Convert<Bits>(narrow);
  }
};

struct BFloat16 : SixteenBits {
  template <int L>
  static NDSPARSE_INLINE Vec<float, L> Load(const uint16_t* from) {
    return BitCast<Vec<float, L>>(LoadBits<L>(from) << 16);
  }
  template <int L>
  static NDSPARSE_INLINE void Store(uint16_t* to, Vec<float, L> v) {
    const auto bits = BitCast<Vec<uint32_t, L>>(v);
    const auto nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    Write(to, Convert<Vec<uint16_t, L>>((v == v ? nearest_even : bits | 0x400000) >> 16));
  }
};

struct Float16 : SixteenBits {
  template <int L>
  static NDSPARSE_INLINE Vec<float, L> Load(const uint16_t* from) {
    using Floats = Vec<float, L>;
    [[maybe_unused]] const auto narrow = Read<Vec<uint16_t, L>>(from);
#if defined(__AVX2__)
#ifdef __AVX512F__
    if constexpr (L == 16) return BitCast<Floats>(_mm512_cvtph_ps(BitCast<__m256i>(narrow)));
#endif
    if constexpr (L == 8) return BitCast<Floats>(_mm256_cvtph_ps(BitCast<__m128i>(narrow)));
    return BitCast<Floats>(_mm_cvtph_ps(_mm_cvtsi64_si128(BitCast<int64_t>(narrow))));
#elif defined(__aarch64__)
    return BitCast<Floats>(vcvt_f32_f16(BitCast<float16x4_t>(narrow)));
#else
    // XLA flushes f32 subnormals, so an f16 subnormal is built as a difference of normal numbers.
    using Bits = Vec<uint32_t, L>;
    const Bits bits = LoadBits<L>(from), exponent = bits & 0x7c00;
    const Bits normal = ((bits & 0x7fff) << 13) + (112 << 23);
    const Bits subnormal = BitCast<Bits>(BitCast<Floats>(normal + (1 << 23)) - 0x1p-14f);
    const Bits size = exponent == 0 ? subnormal : exponent == 0x7c00 ? normal | 255 << 23 : normal;
    return BitCast<Floats>(size | (bits & 0x8000) << 16);
#endif
  }

  template <int L>
  static NDSPARSE_INLINE void Store(uint16_t* to, Vec<float, L> v) {
    using Narrow = Vec<uint16_t, L>;
#if defined(__AVX2__)
    constexpr int kNearest = _MM_FROUND_TO_NEAREST_INT;
#ifdef __AVX512F__
    if constexpr (L == 16) return Write(to, _mm512_cvtps_ph(BitCast<__m512>(v), kNearest));
#endif
    Write(to, BitCast<Narrow>(_mm256_cvtps_ph(BitCast<__m256>(v), kNearest)));
#elif defined(__aarch64__)
    Write(to, BitCast<Narrow>(vcvt_f16_f32(BitCast<float32x4_t>(v))));
#else
    using Bits = Vec<uint32_t, L>;
    const Bits bits = BitCast<Bits>(v), size = bits & 0x7fffffff;
    const Bits normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    // Adding one half leaves the rounded subnormal in the low bits.
    const Bits subnormal = BitCast<Bits>(BitCast<Vec<float, L>>(size) + 0.5f) - (126 << 23);
    const Bits special = size > 255 << 23 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
    const Bits rounded = size >= 143 << 23 ? special : size < 113 << 23 ? subnormal : normal;
    Write(to, Convert<Narrow>(rounded | (bits >> 16 & 0x8000)));
#endif
  }
};

// {-1, 1, -1, 1, ...}
template <typename T, int L>
NDSPARSE_INLINE Vec<T, L> AlternatingSigns() {
  return Generate<L>([](int lane) { return lane % 2 ? T{1} : T{-1}; });
}

// One value, ready to multiply vectors of L scalars.
template <typename Number, int L>
class Factor {
 public:
  using Sum = typename Number::Sum;
  using V = Vec<Sum, L>;

  NDSPARSE_INLINE Factor(Sum real, Sum imaginary) : real_(Broadcast<L>(real)) {
    if constexpr (kIsComplex) imaginary_ = imaginary * AlternatingSigns<Sum, L>();
  }
  NDSPARSE_INLINE explicit Factor(const typename Number::Stored* value)
      : Factor(Number::template Load<1>(value), Number::template Load<1>(value + kIsComplex)) {}

  NDSPARSE_INLINE V TimesPlus(V x, V addend) const {
    if constexpr (kIsComplex) {
      return addend + (real_ * x + imaginary_ * SwapNeighbours(x, LaneNumbers<L>{}));
    } else {
      return addend + real_ * x;
    }
  }

 private:
  static constexpr bool kIsComplex = Number::kParts == 2;
  V real_, imaginary_{};
};

// Calls body(lanes) with the longest vector, as a compile-time constant, that `scalars` can fill.
template <typename Number, int L = kLanes<typename Number::Sum>, typename Body>
NDSPARSE_INLINE void WithLanes(int64_t scalars, Body body) {
  if constexpr (L > Number::kParts) {
    if (scalars < L) return WithLanes<Number, L / 2>(scalars, body);
  }
  body(Constant<L>{});
}

}  // namespace ndsparse::cpu::NDSPARSE_ISA
