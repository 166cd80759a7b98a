// Attention over a block of entries, one phase at a time, so that no branch follows a row's length.
// Scalars for each entry and head lie at [head * kLinkBlock + entry].
#pragma once

#include "cpu/simd/layers.h"
#include "cpu/simd/number.h"

namespace ndsparse::cpu::NDSPARSE_ISA {

constexpr int kLinksAhead = 8;

// For x <= 0. Gives zero below the normal range, and keeps NaN.
template <int L>
NDSPARSE_INLINE Vec<float, L> Exp(Vec<float, L> x) {
  using V = Vec<float, L>;
  // Adding this leaves the nearest integer in the low bits.
  constexpr float kRounder = 12582912.0f;
  const V rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  const V r = x - n * 0.693359375f + n * 2.12194440e-4f;
  V series = Broadcast<L>(1.0f / 5040);
  constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  NDSPARSE_UNROLL
  for (const float term : kTerms) series = series * r + term;
  const V power = BitCast<V>((BitCast<Vec<uint32_t, L>>(rounded) + 127) << 23);
  return x < -87.0f ? V{} : series * power;
}

inline void Exponentiate(float* values, int64_t heads, int count) {
  constexpr int L = kLanes<float>;
  for (float* head = values; head < values + heads * kLinkBlock; head += kLinkBlock) {
    for (int i = 0; i < count; i += L) Write(head + i, Exp<L>(Read<Vec<float, L>>(head + i)));
  }
}

// A depth that the compiler knows, or any depth if kDepth is 0.
template <int kDepth>
struct Depth {
  static constexpr int L = kDepth == 0 || kDepth >= kLanes<float> ? kLanes<float> : kDepth;
  static constexpr bool kHasTail = kDepth == 0;
  int64_t value;
  NDSPARSE_INLINE operator int64_t() const { return kDepth ? kDepth : value; }
};

template <typename Body>
NDSPARSE_INLINE void WithDepth(int64_t depth, Body body) {
  if (depth == 4) return body(Depth<4>{});
  if (depth == 8) return body(Depth<8>{});
  if (depth == 16) return body(Depth<16>{});
  if (depth == 32) return body(Depth<32>{});
  body(Depth<0>{depth});
}

// dots = scale * by_row[row] . by_column[column]
template <typename Number, typename Stored>
void Dots(const Links& links, const Stored* by_row, const Stored* by_column, int64_t heads,
          int64_t any_depth, float scale, float* dots) {
  WithDepth(any_depth, [=, &links](auto depth) {
    constexpr int L = decltype(depth)::L;
    using V = Vec<float, L>;
    const int64_t width = heads * depth;
    for (int first = 0, count = links.count; first < count; first += 4) {
      const Stored *left[4], *right[4];
      NDSPARSE_UNROLL
      for (int i = 0; i < 4; ++i) {
        left[i] = by_row + links.rows[first + i] * width;
        right[i] = by_column + links.columns[first + i] * width;
        Prefetch(by_column + links.columns[first + i + kLinksAhead] * width,
                 width * sizeof(Stored));
      }
      for (int64_t head = 0; head < heads; ++head) {
        V sums[4] = {};
        const int64_t start = head * depth;
        int64_t at = 0;
        for (; at + L <= depth; at += L) {
          NDSPARSE_UNROLL
          for (int i = 0; i < 4; ++i) {
            sums[i] += Number::template Load<L>(left[i] + start + at) *
                       Number::template Load<L>(right[i] + start + at);
          }
        }
        float totals[4];
        SumLanesOfFour<float, L>(sums, totals);
        auto total = Read<Vec<float, 4>>(totals);
        for (; depth.kHasTail && at < depth; ++at) {
          total += Generate<4>([&](int i) {
            return Number::template Load<1>(left[i] + start + at) *
                   Number::template Load<1>(right[i] + start + at);
          });
        }
        Write(dots + head * kLinkBlock + first, total * scale);
      }
    }
  });
}

enum class Into { kRows, kColumns };

// sums[row] += weights * terms[column], or the reverse.
template <typename Number, typename Stored>
void AddWeighted(const Links& links, const float* weights, const Stored* terms, Into into,
                 float* sums, int64_t heads, int64_t any_depth) {
  const int count = links.count;
  const int32_t *targets = into == Into::kRows ? links.rows : links.columns,
                *sources = into == Into::kRows ? links.columns : links.rows,
                *upcoming = links.columns + kLinksAhead;
  const void* by_column = into == Into::kRows ? static_cast<const void*>(terms) : sums;
  const int64_t value_bytes = into == Into::kRows ? sizeof(Stored) : sizeof(float);
  WithDepth(any_depth, [=](auto depth) {
    constexpr int L = decltype(depth)::L;
    using V = Vec<float, L>;
    const int64_t width = heads * depth;
    for (int i = 0; i < count; ++i) {
      const Stored* term = terms + sources[i] * width;
      float* sum = sums + targets[i] * width;
      const char* ahead = static_cast<const char*>(by_column) + upcoming[i] * width * value_bytes;
      for (int64_t head = 0; head < heads; ++head, term += depth, sum += depth) {
        Prefetch(ahead + head * depth * value_bytes, depth * value_bytes);
        const float weight = weights[head * kLinkBlock + i];
        int64_t at = 0;
        for (; at + L <= depth; at += L) {
          Write(sum + at, Read<V>(sum + at) + weight * Number::template Load<L>(term + at));
        }
        for (; depth.kHasTail && at < depth; ++at)
          sum[at] += weight * Number::template Load<1>(term + at);
      }
    }
  });
}

// Calls body(place in a block of scalars, place in an array for each entry and head).
template <typename Body>
NDSPARSE_INLINE void ForEachTerm(const Links& links, int64_t heads, Body body) {
  for (int i = 0, count = links.count; i < count; ++i) {
    const int64_t first = links.entries[i] * heads;
    for (int64_t head = 0; head < heads; ++head) body(head * kLinkBlock + i, first + head);
  }
}

template <typename Number, typename Stored>
void Scores(const Links& links, const Heads<Stored>& in, float* scores) {
  Dots<Number>(links, in.q, in.k, in.heads, in.depth, in.scale, scores);
  if (const float* bias = in.terms.bias) {
    ForEachTerm(links, in.heads, [=](int64_t at, int64_t term) { scores[at] += bias[term]; });
  }
}

inline void DropOut(const Links& links, int64_t heads, ScoreTerms terms, float* values) {
  if (!terms.keeps) return;
  ForEachTerm(links, heads,
              [=](int64_t at, int64_t term) { values[at] *= terms.keeps[term] * terms.gain; });
}

template <typename Number, typename Stored>
void Attend(const Links& links, const Heads<Stored>& in, float* statistics, float* sums) {
  const int64_t heads = in.heads, count = links.count;
  float *scores = in.workspace, *earlier_largest = scores + heads * kLinkBlock;
  const auto statistics_of = [=, &links](int i) { return statistics + links.rows[i] * heads * 2; };
  const auto for_each_score = [=](auto body) {
    for (int i = 0; i < count; ++i) {
      float* own = statistics_of(i);
      for (int64_t h = 0; h < heads; ++h)
        body(scores[h * kLinkBlock + i], own[2 * h], own[2 * h + 1]);
    }
  };
  Scores<Number>(links, in, scores);

  // Only the first row can have been begun by an earlier block, under a smaller maximum.
  float* first = statistics_of(0);
  for (int64_t head = 0; head < heads; ++head) earlier_largest[head] = first[2 * head];
  for_each_score([](float score, float& largest, float&) { largest = Max(largest, score); });
  for (int64_t head = 0; head < heads; ++head) {
    const float shrink = Exp<4>(Broadcast<4>(earlier_largest[head] - first[2 * head]))[0];
    float* sum = sums + (links.rows[0] * heads + head) * in.value_depth;
    for (int64_t at = 0; at < in.value_depth; ++at) sum[at] *= shrink;
    first[2 * head + 1] *= shrink;
  }

  for_each_score([](float& score, float largest, float&) { score -= largest; });
  Exponentiate(scores, heads, count);
  for_each_score([](float weight, float, float& total) { total += weight; });
  DropOut(links, heads, in.terms, scores);
  AddWeighted<Number>(links, scores, in.v, Into::kRows, sums, heads, in.value_depth);
}

template <typename Number, typename Stored>
void AttendBackward(const Links& links, const Heads<Stored>& in, const HeadGradients<Stored>& to) {
  const int64_t heads = in.heads, count = links.count;
  const int32_t* rows = links.rows;
  float *weights = in.workspace, *slopes = weights + heads * kLinkBlock;
  const auto for_each_score = [=](auto body) {
    for (int i = 0; i < count; ++i) {
      const int64_t row = rows[i] * heads;
      for (int64_t head = 0; head < heads; ++head) body(head * kLinkBlock + i, row + head);
    }
  };
  Scores<Number>(links, in, weights);
  Dots<Number>(links, to.g, in.v, heads, in.value_depth, 1, slopes);
  DropOut(links, heads, in.terms, slopes);
  for_each_score([=](int64_t at, int64_t row) { weights[at] -= to.statistics[2 * row]; });
  Exponentiate(weights, heads, count);
  // The gradient of a bias is the slope before it is scaled.
  const float scale = in.scale, early_scale = in.terms.bias ? 1 : scale;
  for_each_score([=](int64_t at, int64_t row) {
    const float weight = weights[at] / Max(to.statistics[2 * row + 1], 1.0f);
    weights[at] = weight;
    slopes[at] = weight * (slopes[at] - to.deltas[row]) * early_scale;
  });
  if (in.terms.bias) {
    ForEachTerm(links, heads, [=](int64_t at, int64_t term) {
      to.dbias[term] = slopes[at];
      slopes[at] *= scale;
    });
  }
  DropOut(links, heads, in.terms, weights);
  AddWeighted<Number>(links, slopes, in.k, Into::kRows, to.dq, heads, in.depth);
  AddWeighted<Number>(links, slopes, in.q, Into::kColumns, to.dk, heads, in.depth);
  AddWeighted<Number>(links, weights, to.g, Into::kColumns, to.dv, heads, in.value_depth);
}

// deltas[i] = g[i] . out[i]
template <typename Number, typename Stored>
void PairwiseDots(const Stored* g, const Stored* out, int64_t count, int64_t depth, float* deltas) {
  for (int64_t i = 0; i < count; ++i, g += depth, out += depth) {
    Vec<float, 4> sums{};
    int64_t at = 0;
    for (; at + 4 <= depth; at += 4) {
      sums += Number::template Load<4>(g + at) * Number::template Load<4>(out + at);
    }
    for (; at < depth; ++at) {
      sums[0] += Number::template Load<1>(g + at) * Number::template Load<1>(out + at);
    }
    deltas[i] = SumTo<1>(sums);
  }
}

template <typename Number, typename Stored = typename Number::Stored>
constexpr AttentionLoops<Stored> kAttentionLoops = {
    Attend<Number, Stored>, AttendBackward<Number, Stored>, PairwiseDots<Number, Stored>};

}  // namespace ndsparse::cpu::NDSPARSE_ISA
