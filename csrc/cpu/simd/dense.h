// Elementwise steps on sums.
#pragma once

#include "cpu/simd/kernels.h"
#include "cpu/simd/number.h"

namespace ndsparse::cpu::NDSPARSE_ISA {

// Calls step(lanes, at) for whole vectors, then for single values.
template <typename Number, typename Step>
NDSPARSE_INLINE void ForEachVector(int64_t count, Step step) {
  constexpr int L = kLanes<typename Number::Sum>, kParts = Number::kParts;
  int64_t at = 0;
  for (; at + L <= count * kParts; at += L) step(Constant<L>{}, at);
  for (; at < count * kParts; at += kParts) step(Constant<kParts>{}, at);
}

template <typename Number>
void Add(const void* terms, int64_t count, void* sums) {
  using Sum = typename Number::Sum;
  ForEachVector<Number>(count, [=](auto lanes, int64_t at) {
    using V = Vec<Sum, lanes>;
    Sum* target = static_cast<Sum*>(sums) + at;
    Write(target, Read<V>(target) + Read<V>(static_cast<const Sum*>(terms) + at));
  });
}

template <typename Number>
void Round(const void* sums, int64_t count, void* result) {
  using Sum = typename Number::Sum;
  ForEachVector<Number>(count, [=](auto lanes, int64_t at) {
    Number::template Store<lanes>(static_cast<typename Number::Stored*>(result) + at,
                                  Read<Vec<Sum, lanes>>(static_cast<const Sum*>(sums) + at));
  });
}

template <typename Number, int L>
NDSPARSE_INLINE Factor<Number, L> FactorOf(const double (&parts)[2]) {
  using Sum = typename Number::Sum;
  if constexpr (std::is_integral_v<Sum>) {
    return {parts[0] < 0 ? -Sum(uint64_t(-parts[0])) : Sum(uint64_t(parts[0])), 0};
  } else {
    return {Sum(parts[0]), Sum(parts[1])};
  }
}

template <typename Number>
void Finish(const void* sums, int64_t count, const Scaling& scaling, void* result) {
  using Sum = typename Number::Sum;
  const bool ignores_result = scaling.beta[0] == 0 && scaling.beta[1] == 0;
  if (ignores_result && scaling.alpha[0] == 1 && scaling.alpha[1] == 0) {
    return Round<Number>(sums, count, result);
  }
  ForEachVector<Number>(count, [=](auto lanes, int64_t at) {
    constexpr int L = lanes;
    auto* target = static_cast<typename Number::Stored*>(result) + at;
    Vec<Sum, L> kept{};
    if (!ignores_result) {
      kept = FactorOf<Number, L>(scaling.beta).TimesPlus(Number::template Load<L>(target), kept);
    }
    const auto total = Read<Vec<Sum, L>>(static_cast<const Sum*>(sums) + at);
    Number::template Store<L>(target, FactorOf<Number, L>(scaling.alpha).TimesPlus(total, kept));
  });
}

}  // namespace ndsparse::cpu::NDSPARSE_ISA
