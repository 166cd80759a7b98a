// The product over entries. A group of lanes spans the channels of one term.
#include "common/binding.h"
#include "common/entrywise.h"
#include "gpu/runtime/floats.cuh"
#include "gpu/spmm/values.cuh"

namespace ndsparse::gpu {
namespace {

using products::LoadBits;
using products::Pack;
using products::Sum;
using products::Widen;
using Buffer = ffi::AnyBuffer;

constexpr int kThreads = 256, kTermsInFlight = 4;

// A block takes one slice of the channels, and gives each of its groups a chunk of entries.
struct Grid {
  int lanes, chunk;
  unsigned blocks_per_element, slices;
};

struct Place {
  int64_t element, chunk;
  int slice, lane;
};

__device__ Place PlaceIn(const Grid& grid) {
  const unsigned block = blockIdx.x % grid.blocks_per_element;
  const unsigned rest = blockIdx.x / grid.blocks_per_element;
  return {rest / grid.slices, int64_t{block} * (kThreads / grid.lanes) + threadIdx.x / grid.lanes,
          static_cast<int>(rest % grid.slices), static_cast<int>(threadIdx.x % grid.lanes)};
}

// Where a block's batch element has its buffers.
template <typename T>
struct Element {
  const int32_t* indices;
  const T* factors[kMostFactors];
};

template <typename T>
__device__ const Element<T>& FindElement(const EntryProduct& job, int64_t element) {
  __shared__ Element<T> found;
  if (threadIdx.x < job.n_factors) {
    found.factors[threadIdx.x] = job.factors[threadIdx.x].At<const T>(element);
  }
  if (threadIdx.x == kWarpSize) found.indices = job.indices.At<const int32_t>(element);
  __syncthreads();
  return found;
}

// Several terms at once, so that their loads overlap.
template <typename T, int kSize>
struct Terms {
  const int32_t* coordinates[kTermsInFlight];
  int entries[kTermsInFlight];
  bool exist[kTermsInFlight];
  Pack<Sum<T>, kSize> values[kTermsInFlight];

  __device__ Terms(const EntryProduct& job, const Element<T>& in, int64_t first, int step) {
#pragma unroll
    for (int k = 0; k < kTermsInFlight; ++k) {
      exist[k] = first + k * step < job.nse;
      entries[k] = exist[k] ? first + k * step : 0;
      coordinates[k] = in.indices + int64_t{entries[k]} * job.rank;
    }
    for (int axis = 0; axis < job.rank; ++axis) {
      const unsigned extent = job.extents[axis];
#pragma unroll
      for (int k = 0; k < kTermsInFlight; ++k) {
        exist[k] &= static_cast<unsigned>(__ldg(coordinates[k] + axis)) < extent;
      }
    }
  }

  // Padding reads the first row.
  __device__ unsigned Row(int k, int axis) const {
    return axis == kPerEntry ? entries[k] : exist[k] ? __ldg(coordinates[k] + axis) : 0;
  }

  __device__ void Multiply(const EntryProduct& job, const Element<T>& in, int channel) {
#pragma unroll
    for (int k = 0; k < kTermsInFlight; ++k) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[k].at[i] = 1;
    }
    for (int factor = 0; factor < job.n_factors; ++factor) {
      const T* rows = in.factors[factor];
      const int axis = job.factors[factor].axis;
      if (job.factors[factor].is_wide) {
#pragma unroll
        for (int k = 0; k < kTermsInFlight; ++k) {
          const T* row = rows + uint64_t{Row(k, axis)} * static_cast<unsigned>(job.width);
          const auto pack = Widen<T, kSize>(LoadBits<kSize>(row + channel));
#pragma unroll
          for (int i = 0; i < kSize; ++i) values[k].at[i] *= pack.at[i];
        }
      } else {
#pragma unroll
        for (int k = 0; k < kTermsInFlight; ++k) {
          const Sum<T> scale = Widen<T, 1>(LoadBits<1>(rows + Row(k, axis))).at[0];
#pragma unroll
          for (int i = 0; i < kSize; ++i) values[k].at[i] *= scale;
        }
      }
    }
  }
};

// A result for each entry: all the channels, or their sum.
template <typename T, int kSize>
__global__ void __launch_bounds__(kThreads)
    KeepTerms(const __grid_constant__ EntryProduct job, Grid grid) {
  const Place place = PlaceIn(grid);
  const Element<T>& in = FindElement<T>(job, place.element);
  const int groups = kThreads / grid.lanes;
  const int64_t first = place.chunk / groups * groups * kTermsInFlight + place.chunk % groups;
  Terms<T, kSize> terms(job, in, first, groups);
  T* result = job.result.At<T>(place.element);
  Sum<T> totals[kTermsInFlight] = {};
  for (int64_t channel = place.lane * kSize; channel < job.width; channel += grid.lanes * kSize) {
    terms.Multiply(job, in, channel);
#pragma unroll
    for (int k = 0; k < kTermsInFlight; ++k) {
      Pack<T, kSize> rounded;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const Sum<T> value = terms.exist[k] ? terms.values[k].at[i] : 0;
        totals[k] += value, rounded.at[i] = static_cast<T>(value);
      }
      if (job.result.is_wide && first + k * groups < job.nse) {
        T* row = result + int64_t{terms.entries[k]} * job.width;
        *reinterpret_cast<Pack<T, kSize>*>(row + channel) = rounded;
      }
    }
  }
  if (job.result.is_wide) return;
#pragma unroll
  for (int k = 0; k < kTermsInFlight; ++k) {
    const Sum<T> total = products::SumOverLanes(totals[k], grid.lanes);
    if (place.lane == 0 && first + k * groups < job.nse) {
      result[terms.entries[k]] = static_cast<T>(total);
    }
  }
}

template <typename S, int kSize>
__device__ void AddAtomically(S* address, const Pack<S, kSize>& sums) {
#if __CUDA_ARCH__ >= 900
  if constexpr (std::is_same_v<S, float> && kSize == 4) {
    atomicAdd(reinterpret_cast<float4*>(address), products::BitCast<float4>(sums));
  } else
#endif
  {
#pragma unroll
    for (int i = 0; i < kSize; ++i) atomicAdd(address + i, sums.at[i]);
  }
}

// A chunk's first run of entries with one target may have begun in an earlier chunk.
template <typename S>
struct FirstRuns {
  S* sums;
  int32_t* rows;
  int64_t per_element;
};

// Adds terms to the rows of a result of zeros. Along the first axis the targets ascend, so there
// only the first run of a chunk is shared. It is set aside for the caller to add, in a fixed order.
template <typename T, int kSize>
__global__ void __launch_bounds__(kThreads)
    AddTerms(const __grid_constant__ EntryProduct job, Grid grid, FirstRuns<Sum<T>> first_runs) {
  using Sums = Pack<Sum<T>, kSize>;
  const Place place = PlaceIn(grid);
  const Element<T>& in = FindElement<T>(job, place.element);
  const int64_t begin = place.chunk * grid.chunk;
  const int64_t channel = (int64_t{place.slice} * grid.lanes + place.lane) * kSize;
  if (begin >= job.nse || channel >= job.width) return;
  Sum<T>* result = job.result.At<Sum<T>>(place.element) + channel;
  const int axis = job.result.axis, nowhere = job.extents[axis];
  if (const int64_t copy = axis ? blockIdx.x % (1 + first_runs.per_element / nowhere) : 0) {
    const int64_t row = place.element * first_runs.per_element + (copy - 1) * nowhere;
    result = first_runs.sums + row * job.width + channel;
  }
  bool is_first = axis == 0;
  int target = nowhere;
  Sums sums = {};
  const auto finish_run = [&] {
    if (is_first) {
      const int64_t at = place.element * first_runs.per_element + place.chunk;
      *reinterpret_cast<Sums*>(first_runs.sums + at * job.width + channel) = sums;
      if (channel == 0) first_runs.rows[at] = target;
    } else if (target != nowhere && axis == 0) {
      *reinterpret_cast<Sums*>(result + int64_t{target} * job.width) = sums;
    } else if (target != nowhere) {
      AddAtomically(result + int64_t{target} * job.width, sums);
    }
    is_first = false, sums = {};
  };
  for (int64_t next = begin; next < begin + grid.chunk && next < job.nse; next += kTermsInFlight) {
    Terms<T, kSize> terms(job, in, next, 1);
    terms.Multiply(job, in, channel);
#pragma unroll
    for (int k = 0; k < kTermsInFlight; ++k) {
      if (!terms.exist[k]) continue;
      const int row = terms.Row(k, axis);
      if (row != target && target != nowhere) finish_run();
      target = row, sums += terms.values[k];
    }
  }
  finish_run();
}

// Calls body(T{}, pack size, lanes).
template <typename Body>
void WithPacks(const EntryProduct& job, const Buffer& indices, const Buffer& model, Body body) {
  Require(indices.element_type() == ffi::S32, "indices must be int32");
  const auto with_type = [&](auto zero) {
    constexpr int kWhole = sizeof(zero) == 8 ? 2 : 4;
    auto addresses = reinterpret_cast<uintptr_t>(job.result.data);
    for (int i = 0; i < job.n_factors; ++i) {
      addresses |= reinterpret_cast<uintptr_t>(job.factors[i].data);
    }
    const auto lanes = [](int packs) { return 1 << BitsFor(std::min(packs, kWarpSize)); };
    if (job.width % kWhole == 0 && addresses % 16 == 0) {
      return body(zero, std::integral_constant<int, kWhole>{}, lanes(job.width / kWhole));
    }
    body(zero, std::integral_constant<int, 1>{}, lanes(job.width));
  };
  if (model.element_type() == ffi::F64) return with_type(double{});
  WithFloatType(model, with_type);
}

// The grid, and its number of blocks.
std::pair<Grid, unsigned> Cover(const EntryProduct& job, int lanes, int chunk, int64_t slices) {
  const int64_t per_element = CeilDiv(job.nse, int64_t{chunk} * (kThreads / lanes));
  const unsigned blocks = AsIndex<int32_t>(job.elements * per_element * slices);
  return {{lanes, chunk, static_cast<unsigned>(per_element), static_cast<unsigned>(slices)},
          blocks};
}

void Keep(Stream stream, Buffer indices, ffi::RemainingArgs factors, ffi::Result<Buffer> result,
          int64_t n_batch, Integers extents, Integers axes) {
  const EntryProduct job(indices, factors, *result, n_batch, extents, axes, kPerEntry);
  Require(job.type == result->element_type(), "the result needs the dtype of the factors");
  WithPacks(job, indices, *result, [&](auto zero, auto size, int lanes) {
    const auto [grid, blocks] = Cover(job, lanes, kTermsInFlight, 1);
    KeepTerms<decltype(zero), decltype(size)::value><<<blocks, kThreads, 0, stream>>>(job, grid);
  });
  ThrowIfLaunchFailed();
}

// first_sums: (*batch, chunks, width). first_rows: (*batch, chunks). Unless `target` is zero, the
// former holds further copies of the result for the caller to add, and the latter is not written.
void Add(Stream stream, Buffer indices, ffi::RemainingArgs factors, ffi::Result<Buffer> result,
         ffi::Result<Buffer> first_sums, ffi::Result<Buffer> first_rows, int64_t n_batch,
         Integers extents, Integers axes, int64_t target, int64_t chunk) {
  const EntryProduct job(indices, factors, *result, n_batch, extents, axes, target);
  Require(target != kPerEntry && chunk > 0 && chunk % kTermsInFlight == 0, "bad target or chunk");
  const int64_t chunks = target == 0 ? CeilDiv(job.nse, chunk) : TrailingDim(*first_sums, 2);
  ThrowIfFailed(cudaMemsetAsync(result->untyped_data(), 0, result->size_bytes(), stream));
  if (target != 0 && chunks > 0) {
    ThrowIfFailed(cudaMemsetAsync(first_sums->untyped_data(), 0, first_sums->size_bytes(), stream));
  }
  WithPacks(job, indices, factors.get<Buffer>(0).value(), [&](auto zero, auto size, int lanes) {
    using T = decltype(zero);
    constexpr int kSize = decltype(size)::value;
    const PerElement<Sum<T>> sums(*first_sums, *result, n_batch, {chunks, job.width});
    const PerElement<int32_t> rows(*first_rows, *result, n_batch, {chunks});
    Require(result->element_type() == first_sums->element_type() && sums.is_own() && rows.is_own(),
            "the results do not agree");
    const auto [grid, blocks] = Cover(job, lanes, chunk, CeilDiv(job.width, lanes * kSize));
    AddTerms<T, kSize><<<blocks, kThreads, 0, stream>>>(job, grid, {sums[0], rows[0], chunks});
  });
  ThrowIfLaunchFailed();
}

template <int kResults>
auto BindFactors() {
  return WithBuffers<0, kResults>(BindStream().Arg<Buffer>().RemainingArgs())
      .template Attr<Integers>("extents")
      .template Attr<Integers>("axes");
}

NDSPARSE_HANDLER(entry_product, Keep, BindFactors<1>(), kGraphCompatible);
NDSPARSE_HANDLER(entry_product_sums, Add,
                 BindFactors<3>().Attr<int64_t>("target").Attr<int64_t>("chunk"), kGraphCompatible);

}  // namespace
}  // namespace ndsparse::gpu
