// Fused attention as three walks (walk.cuh): along the rows for the result and for dq, and along
// the columns for dk and dv. Each recomputes the scores. One backward walk that scatters dk and dv
// with atomics is slower than the two with their sort, and stored scores cost more to transpose
// than to recompute.
#pragma once

#include <cfloat>

#include "gpu/layers/walk.cuh"
#include "gpu/spmm/values.cuh"

namespace ndsparse::gpu {
namespace {

template <int kBits>
__device__ float SumOverHead(float value) {
#pragma unroll
  for (int bit = 0; bit < kBits; ++bit) value += __shfl_xor_sync(kWholeWarp, value, 1 << bit);
  return value;
}

__device__ float Dot(float4 a, float4 b) {
  return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, a.w * b.w)));
}
__device__ float4 operator*(float s, float4 a) { return {s * a.x, s * a.y, s * a.z, s * a.w}; }
__device__ void AddScaled(float4& sum, float s, float4 a) {
  sum = {fmaf(s, a.x, sum.x), fmaf(s, a.y, sum.y), fmaf(s, a.z, sum.z), fmaf(s, a.w, sum.w)};
}

// `__expf` without its care for subnormal results.
__device__ float Exp(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.442695041f));
  return power;
}

// A total of exponentials is at least 1, unless its row has nothing above -inf.
__device__ float Reciprocal(float total) { return __fdividef(1, total < 1 ? 1 : total); }

template <typename... Values>
__device__ void PrefetchAll(const Values*... addresses) {
  const auto one = [](const void* address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
  };
  (one(addresses), ...);
}

// Four values as they are stored. They are widened only for use, so that loads overlap.
template <typename T>
using Quad = products::Bits<products::Pack<T, 4>>;

template <typename T>
__device__ float4 Wide(Quad<T> quad) {
  return products::BitCast<float4>(products::Widen<T, 4>(quad));
}

template <typename T>
__device__ void StoreQuad(Quad<T>* address, float4 sums) {
  const products::Pack<T, 4> rounded = {{T(sums.x), T(sums.y), T(sums.z), T(sums.w)}};
  __stcs(address, products::BitCast<Quad<T>>(rounded));
}

template <typename T>
struct KeyAndValue {
  Quad<T> key, value;
};

// What the passes share. Statistics and summaries have an item for each head, not for each quad.
template <typename T>
struct Inputs {
  Inputs(const AttentionInputs<T>& in, const WalkShape& shape)
      : q(reinterpret_cast<const Quad<T>*>(in.q[0])),
        k(reinterpret_cast<const Quad<T>*>(in.k[0])),
        v(reinterpret_cast<const Quad<T>*>(in.v[0])),
        scale(in.scale),
        head_bits(shape.head_bits) {
    Require(in.q.is_own() && in.k.is_own() && in.v.is_own(), "an operand lacks the whole batch");
  }

  // Rounded alike in every pass, so that the largest score cancels exactly.
  template <int kBits>
  __device__ float Score(float4 query, float4 key) const {
    return __fmul_rn(SumOverHead<kBits>(Dot(query, key)), scale);
  }

  const Quad<T>*q, *k, *v;
  float scale;
  int head_bits;
};

template <typename T>
struct ResultPass {
  static constexpr int kInFlight = 4, kResidentBlocks = 8;
  using Own = float4;
  using Gathered = KeyAndValue<T>;

  // The weights are exponentials relative to the largest score so far.
  struct Sum {
    __device__ void operator+=(const Sum& other) {
      // Whichever of the two is larger has the factor 1.
      const float factor = Exp(-fabsf(other.largest - largest));
      const bool rises = other.largest > largest;
      const float own_factor = rises ? factor : 1, other_factor = rises ? 1 : factor;
      values = own_factor * values;
      AddScaled(values, other_factor, other.values);
      total = fmaf(own_factor, total, other_factor * other.total);
      largest = rises ? other.largest : largest;
    }

    float4 values = {};
    float largest = -FLT_MAX, total = 0;
  };

  __device__ void Prefetch(unsigned at) const { PrefetchAll(in.q + at); }
  __device__ Own Load(unsigned at) const { return Wide<T>(__ldcs(in.q + at)); }
  template <int kBits>
  __device__ void Begin(const Own&, unsigned, bool) const {}
  __device__ Gathered Gather(unsigned at) const { return {__ldg(in.k + at), __ldg(in.v + at)}; }
  template <int kBits>
  __device__ void Add(Sum& sum, const Own& query, const Gathered& column) const {
    sum += {Wide<T>(column.value), in.template Score<kBits>(query, Wide<T>(column.key)), 1};
  }
  __device__ void Write(unsigned at, const Sum& sum) const {
    // The difference is zero, or NaN for an infinite score, which gives NaN in any softmax.
    const float total = sum.total + (sum.largest - sum.largest);
    StoreQuad<T>(out + at, Reciprocal(total) * sum.values);
    const unsigned head = at >> in.head_bits;
    if (head << in.head_bits == at) statistics[head] = {sum.largest, total};
  }

  Inputs<T> in;
  Quad<T>* out;
  float2* statistics;
};

// A row and head's largest score, the reciprocal of its total, and g . out.
struct alignas(16) Summary {
  float largest, reciprocal, delta, unused;
};

// Also leaves the summaries of the rows that have entries.
template <typename T>
struct QueryPass {
  static constexpr int kInFlight = 4, kResidentBlocks = 7;
  using Gathered = KeyAndValue<T>;

  struct Own {
    float4 query, gradient;
    float largest, reciprocal;
    float delta;  // This quad's part.
  };
  struct Sum {
    __device__ void operator+=(const Sum& other) { AddScaled(dq, 1, other.dq); }
    float4 dq = {};
  };

  __device__ void Prefetch(unsigned at) const {
    PrefetchAll(in.q + at, g + at, out + at, statistics + (at >> in.head_bits));
  }
  __device__ Own Load(unsigned at) const {
    const float4 gradient = Wide<T>(__ldcs(g + at));
    const float2 softmax = __ldcs(statistics + (at >> in.head_bits));
    return {Wide<T>(__ldcs(in.q + at)), gradient, softmax.x, Reciprocal(softmax.y),
            Dot(gradient, Wide<T>(__ldcs(out + at)))};
  }
  template <int kBits>
  __device__ void Begin(const Own& row, unsigned at, bool is_new) const {
    if (!__any_sync(kWholeWarp, is_new)) return;
    const Summary summary = {row.largest, row.reciprocal, SumOverHead<kBits>(row.delta)};
    if (is_new && at % (1 << kBits) == 0) summaries[at >> kBits] = summary;
  }
  __device__ Gathered Gather(unsigned at) const { return {__ldg(in.k + at), __ldg(in.v + at)}; }
  template <int kBits>
  __device__ void Add(Sum& sum, const Own& row, const Gathered& column) const {
    const float weight =
        Exp(in.template Score<kBits>(row.query, Wide<T>(column.key)) - row.largest) *
        row.reciprocal;
    const float excess = SumOverHead<kBits>(Dot(row.gradient, Wide<T>(column.value)) - row.delta);
    AddScaled(sum.dq, weight * excess, Wide<T>(column.key));
  }
  __device__ void Write(unsigned at, const Sum& sum) const {
    StoreQuad<T>(dq + at, in.scale * sum.dq);
  }

  Inputs<T> in;
  const Quad<T>*g, *out;
  const float2* statistics;
  Summary* summaries;
  Quad<T>* dq;
};

// Walks the transposed matrix.
template <typename T>
struct KeyPass {
  static constexpr int kInFlight = 4, kResidentBlocks = 6;

  struct Own {
    float4 key, value;
  };
  struct Gathered {
    Quad<T> query, gradient;
    Summary summary;
  };
  struct Sum {
    __device__ void operator+=(const Sum& other) {
      AddScaled(dk, 1, other.dk), AddScaled(dv, 1, other.dv);
    }
    float4 dk = {}, dv = {};
  };

  __device__ void Prefetch(unsigned at) const { PrefetchAll(in.k + at, in.v + at); }
  __device__ Own Load(unsigned at) const {
    return {Wide<T>(__ldcs(in.k + at)), Wide<T>(__ldcs(in.v + at))};
  }
  template <int kBits>
  __device__ void Begin(const Own&, unsigned, bool) const {}
  __device__ Gathered Gather(unsigned at) const {
    const float4 four = __ldg(reinterpret_cast<const float4*>(summaries + (at >> in.head_bits)));
    return {__ldg(in.q + at), __ldg(g + at), {four.x, four.y, four.z}};
  }
  template <int kBits>
  __device__ void Add(Sum& sum, const Own& column, const Gathered& row) const {
    const float4 query = Wide<T>(row.query), gradient = Wide<T>(row.gradient);
    const float weight = Exp(in.template Score<kBits>(query, column.key) - row.summary.largest) *
                         row.summary.reciprocal;
    const float excess = SumOverHead<kBits>(Dot(gradient, column.value)) - row.summary.delta;
    AddScaled(sum.dk, weight * excess, query);
    AddScaled(sum.dv, weight, gradient);
  }
  __device__ void Write(unsigned at, const Sum& sum) const {
    StoreQuad<T>(dk + at, in.scale * sum.dk), StoreQuad<T>(dv + at, sum.dv);
  }

  Inputs<T> in;
  const Quad<T>* g;
  const Summary* summaries;
  Quad<T>*dk, *dv;
};

void Attention(Stream stream, Buffer q, Buffer k, Buffer v, Buffer rows, Buffer columns,
               AnyResult out, AnyResult statistics, AnyResult shares, int64_t n_batch, float scale,
               int64_t span, int64_t tile) {
  WithFloatType(q, [&](auto zero) {
    using T = decltype(zero);
    const AttentionForward<T> job({q, k, v, *out, n_batch, scale}, *out, *statistics, n_batch);
    const EntryList list(rows, columns, *out, n_batch, job.rows, job.columns);
    const WalkShape shape(job, list.nse(), span, tile);
    const ResultPass<T> pass{{job, shape}, DataOf<Quad<T>>(*out), DataOf<float2>(*statistics)};
    const Walk walk(pass, list, job.rows, shape, *shares);
    Chain chain(stream);
    Start(chain, walk);
    Finish(chain, walk);
  });
}

// `transposed_rows` and `transposed_columns` list the entries of the transposed matrix.
void AttentionGradients(Stream stream, Buffer q, Buffer k, Buffer v, Buffer out, Buffer statistics,
                        Buffer g, Buffer rows, Buffer columns, Buffer transposed_rows,
                        Buffer transposed_columns, AnyResult dq, AnyResult dk, AnyResult dv,
                        AnyResult summaries, AnyResult query_shares, AnyResult key_shares,
                        int64_t n_batch, float scale, int64_t span, int64_t tile) {
  WithFloatType(q, [&](auto zero) {
    using T = decltype(zero);
    const AttentionBackward<T> job({q, k, v, *dq, n_batch, scale}, out, statistics, g, *dq, *dk,
                                   *dv, n_batch);
    const EntryList list(rows, columns, *dq, n_batch, job.rows, job.columns);
    const WalkShape shape(job, list.nse(), span, tile);
    Require(job.out.is_own() && job.statistics.is_own() && job.g.is_own(),
            "an operand lacks the whole batch");
    Require(summaries->size_bytes() == 2 * statistics.size_bytes(), "each row needs a summary");
    const EntryList by_column(transposed_rows, transposed_columns, *dq, n_batch, job.columns,
                              job.rows);
    Require(by_column.nse() == list.nse(), "the transposed matrix has another capacity");

    const QueryPass<T> query_pass{{job, shape},
                                  DataOf<Quad<T>>(g),
                                  DataOf<Quad<T>>(out),
                                  DataOf<float2>(statistics),
                                  DataOf<Summary>(*summaries),
                                  DataOf<Quad<T>>(*dq)};
    const KeyPass<T> key_pass{{job, shape},
                              query_pass.g,
                              query_pass.summaries,
                              DataOf<Quad<T>>(*dk),
                              DataOf<Quad<T>>(*dv)};
    const Walk queries(query_pass, list, job.rows, shape, *query_shares);
    const Walk keys(key_pass, by_column, job.columns, shape, *key_shares);
    Chain chain(stream);
    Start(chain, queries);
    Start(chain, keys);
    Finish(chain, queries, keys);
  });
}

}  // namespace
}  // namespace ndsparse::gpu
