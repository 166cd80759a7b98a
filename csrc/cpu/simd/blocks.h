// Sums of products of small dense matrices. A tile of a result stays in registers for all its
// terms.
#pragma once

#include "cpu/simd/contractions.h"
#include "cpu/simd/number.h"

namespace ndsparse::cpu::NDSPARSE_ISA {

constexpr int kTileRows = 4, kLargestTinySide = 6;
// Beside kTileRows rows of sums, these fill the registers.
constexpr int kWideTile = kVectorBytes == 64 ? 4 : 2;

// Calls visit(left block, right block) for each term of a result that is no padding.
template <typename T, typename Visit>
NDSPARSE_INLINE void ForEachTerm(const BlockRows<T>& job, int64_t result, int64_t left_size,
                                 int64_t right_size, Visit visit) {
  const int64_t begin = job.offsets ? Max(job.offsets[result], 0) : result;
  const int64_t end = Min<int64_t>(job.offsets ? job.offsets[result + 1] : result + 1, job.n_terms);
  for (int64_t term = begin; term < end; ++term) {
    const uint32_t left = job.left_ids ? job.left_ids[term] : term, right = job.right_ids[term];
    if (left >= job.n_left || right >= job.n_right) continue;
    visit(job.left + left * left_size, job.right + right * right_size);
  }
}

// Blocks so small that loops over their sides would cost more than the arithmetic.
template <typename T, int kHeight, int kDepth, int kWidth>
void MultiplyTiny(const BlockRows<T>& given) {
  const BlockRows<T> job = given;
  for (int64_t result = job.begin; result < job.end; ++result) {
    T sums[kHeight][kWidth] = {};
    const auto add = [&](const T* left, const T* right) __attribute__((always_inline)) {
      NDSPARSE_UNROLL
      for (int k = 0; k < kDepth; ++k) {
        NDSPARSE_UNROLL
        for (int p = 0; p < kHeight; ++p) {
          NDSPARSE_UNROLL
          for (int i = 0; i < kWidth; ++i)
            sums[p][i] += left[p * kDepth + k] * right[k * kWidth + i];
        }
      }
    };
    ForEachTerm(job, result, kHeight * kDepth, kDepth * kWidth, add);
    T* block = job.result + result * kHeight * kWidth;
    NDSPARSE_UNROLL
    for (int p = 0; p < kHeight; ++p) {
      NDSPARSE_UNROLL
      for (int i = 0; i < kWidth; ++i) block[p * kWidth + i] = sums[p][i];
    }
  }
}

// Tiles of P rows by N vectors. The last tile of either axis overlaps the one before: no masks.
template <typename T, int P, int L, int N>
void MultiplyTiles(const BlockRows<T>& given) {
  const BlockRows<T> job = given;
  const int64_t height = job.height, depth = job.depth, width = L == 1 ? 1 : job.width;
  const int64_t row_step = job.is_transposed ? 1 : depth,
                depth_step = job.is_transposed ? height : 1;
  // Columns go outermost, so that their share of the right blocks stays in the cache.
  for (int64_t next_column = 0; next_column < width; next_column += N * L) {
    const int64_t column = Min(next_column, width - N * L);
    for (int64_t result = job.begin; result < job.end; ++result) {
      for (int64_t next_row = 0; next_row < height; next_row += P) {
        const int64_t row = Min(next_row, height - P);
        Vec<T, L> sums[P][N] = {};
        const auto add = [&](const T* left, const T* right) __attribute__((always_inline)) {
          left += row * row_step, right += column;
          for (int64_t k = 0; k < depth; ++k, left += depth_step, right += width) {
            NDSPARSE_UNROLL
            for (int p = 0; p < P; ++p) {
              NDSPARSE_UNROLL
              for (int i = 0; i < N; ++i) {
                sums[p][i] += left[p * row_step] * Read<Vec<T, L>>(right + i * L);
              }
            }
          }
        };
        ForEachTerm(job, result, height * depth, depth * width, add);
        T* tile = job.result + (result * height + row) * width + column;
        NDSPARSE_UNROLL
        for (int p = 0; p < P; ++p) {
          NDSPARSE_UNROLL
          for (int i = 0; i < N; ++i) Write(tile + p * width + i * L, sums[p][i]);
        }
      }
    }
  }
}

// Adds the products of L values in each of P rows of `left` with as many rows of `right`.
template <int L, typename T, typename V, int W, int P>
NDSPARSE_INLINE void AddProducts(const T* left, int64_t depth, const T* right, V (&sums)[W][P]) {
  V columns[W] = {Read<V>(right)};
  if constexpr (W == 2) {
    const V first = columns[0], second = Read<V>(right + L);
    columns[0] = EveryOther<0>(first, second, LaneNumbers<L>{});
    columns[1] = EveryOther<1>(first, second, LaneNumbers<L>{});
  }
  NDSPARSE_UNROLL
  for (int p = 0; p < P; ++p) {
    const V row = Read<V>(left + p * depth);
    NDSPARSE_UNROLL
    for (int w = 0; w < W; ++w) sums[w][p] += row * columns[w];
  }
}

// With one column, or the two of a complex one, vectors run along the depth. Tiles have P rows.
// Given kDepth, blocks are P x kDepth, and every loop but those over results and terms unrolls.
template <typename T, int P, int L, int W, int kDepth = 0>
void MultiplyAlongDepth(const BlockRows<T>& given) {
  const BlockRows<T> job = given;
  const int64_t height = kDepth ? P : job.height, depth = kDepth ? kDepth : job.depth;
  const int64_t whole = depth / L * L, rest = depth - whole;
  const int64_t ahead = Max<int64_t>(2048 / sizeof(T), 8 * height * depth);
  // Only the first of several passes over a row of blocks waits for memory.
  const auto look_ahead = [=](const T* left) __attribute__((always_inline)) {
    Prefetch(left + ahead, height * depth * sizeof(T));
  };
  // The rest of a row is read as a vector too, whose spare lanes are ignored. They would leave the
  // buffers in the last blocks, so those take scalar code.
  const auto first_unsafe = [](const T* blocks, int64_t count, int64_t size, int64_t spare) {
    return blocks + Max<int64_t>(count * size - spare, 0) / size * size;
  };
  const T* unsafe_left = first_unsafe(job.left, job.n_left, height * depth, L - rest);
  const T* unsafe_right = first_unsafe(job.right, job.n_right, depth * W, (L - rest) * W);
  for (int64_t result = job.begin; result < job.end; ++result) {
    for (int64_t next_row = 0; next_row < height; next_row += P) {
      const int64_t row = Min(next_row, height - P);
      Vec<T, L> sums[W][P] = {};
      T scalar_sums[W][P] = {};
      const auto add_rest = [&](const T* left, const T* right) __attribute__((always_inline)) {
        if (row == 0) look_ahead(left);
        const bool is_safe = left < unsafe_left && right < unsafe_right;
        left += row * depth + whole, right += whole * W;
        if (__builtin_expect(is_safe, true)) return AddProducts<L>(left, depth, right, sums);
        for (int64_t i = 0; i < P * rest * W; ++i) {
          const int64_t p = i % P, w = i / P % W, k = i / (P * W);
          scalar_sums[w][p] += left[p * depth + k] * right[k * W + w];
        }
      };
      const auto add_whole = [&](const T* left, const T* right) __attribute__((always_inline)) {
        if (row == 0 && rest == 0) look_ahead(left);
        for (int64_t k = 0; k < whole; k += L) {
          AddProducts<L>(left + row * depth + k, depth, right + k * W, sums);
        }
      };
      if (rest) {
        ForEachTerm(job, result, height * depth, depth * W, add_rest);
        NDSPARSE_UNROLL
        for (int i = 0; i < P * W; ++i) {
          sums[i % W][i / W] = KeepFirst<T, L>(sums[i % W][i / W], rest);
        }
      }
      if (whole) ForEachTerm(job, result, height * depth, depth * W, add_whole);
      T* tile = job.result + (result * height + row) * W;
      NDSPARSE_UNROLL
      for (int i = 0; i < P * W; ++i) {
        tile[i] = SumTo<1>(sums[i % W][i / W]) + scalar_sums[i % W][i / W];
      }
    }
  }
}

template <typename T>
constexpr int LanesForDepth(int depth) {
  const int lanes = depth <= 2 ? 2 : depth <= 4 ? 4 : 8;
  return lanes < kLanes<T> ? lanes : kLanes<T>;
}

template <typename T, int kHeight, int kDepth, int W>
constexpr auto kTinyAlongDepth =
    MultiplyAlongDepth<T, kHeight, LanesForDepth<T>(kDepth), W, kDepth>;

template <typename T, int P, int W>
void MultiplyNarrow(const BlockRows<T>& job) {
  if (job.depth <= 4) return MultiplyAlongDepth<T, P, LanesForDepth<T>(4), W>(job);
  MultiplyAlongDepth<T, P, LanesForDepth<T>(8), W>(job);
}

template <typename T, int P = kTileRows>
void MultiplyInTiles(const BlockRows<T>& job) {
  if constexpr (P > 1) {
    // Smaller tiles overlap less, so they are better if there are no more of them.
    const auto tiles_of = [&](int64_t rows) { return (job.height + rows - 1) / rows; };
    if (tiles_of(P - 1) == tiles_of(P)) return MultiplyInTiles<T, P - 1>(job);
  }
  if (job.width == 1 && !job.is_transposed) return MultiplyNarrow<T, P, 1>(job);
  if (job.width == 2 && job.depth > 1 && !job.is_transposed) return MultiplyNarrow<T, P, 2>(job);
  if (job.width >= kWideTile * kLanes<T>) return MultiplyTiles<T, P, kLanes<T>, kWideTile>(job);
  WithLanes<Plain<T>>(job.width, [&](auto lanes) { MultiplyTiles<T, P, lanes, 1>(job); });
}

// The loop for a tiny block times a vector, or for either derivative if it is square; else null.
template <typename T, int kSide = kLargestTinySide>
auto TinyLoopFor(const BlockRows<T>& job) -> void (*)(const BlockRows<T>&) {
  const auto is = [&](int height, int depth, int width) {
    // With a height or a depth of one, a block and its transpose lie alike.
    const bool lies_by_rows = !job.is_transposed || height == 1 || depth == 1;
    return lies_by_rows && job.height == height && job.depth == depth && job.width == width;
  };
  if (is(kSide, kSide, 1)) return kTinyAlongDepth<T, kSide, kSide, 1>;
  if (is(kSide, 1, kSide)) return MultiplyTiny<T, kSide, 1, kSide>;
  if (is(1, kSide, kSide)) return MultiplyTiny<T, 1, kSide, kSide>;
  if constexpr (kSide <= 3) {
    // Complex blocks, as pairs.
    if (is(kSide, 2 * kSide, 2)) return kTinyAlongDepth<T, kSide, 2 * kSide, 2>;
    // Oblong ones: of the sides 2 and 3, kOther is the one that kSide is not.
    constexpr int kOther = 5 - kSide;
    if (is(kSide, kOther, 1)) return kTinyAlongDepth<T, kSide, kOther, 1>;
    if (is(1, kSide, 1)) return kTinyAlongDepth<T, 1, kSide, 1>;
    if (is(kSide, 1, 1)) return MultiplyTiny<T, kSide, 1, 1>;
  }
  if constexpr (kSide > 2) return TinyLoopFor<T, kSide - 1>(job);
  return nullptr;
}

// A transposed product meets its blocks out of order, so the hardware cannot predict them. That
// costs little if they are large, or if all of them fit a typical L3 cache.
template <typename T>
bool NeedsPrefetch(const BlockRows<T>& job) {
  const int64_t left = job.height * job.depth * sizeof(T);
  const int64_t right = job.depth * job.width * sizeof(T);
  return job.offsets && job.left_ids && Max(left, right) <= 4 * kCacheLine &&
         job.n_left * left + job.n_right * right > kTypicalL3Bytes;
}

// Multiplies a few results at a time, while the blocks of the next few are being fetched.
template <typename T>
void MultiplyWithPrefetch(const BlockRows<T>& job, void (*multiply)(const BlockRows<T>&)) {
  constexpr int64_t kTermsAtOnce = 32;
  const auto fetch = [](const T* blocks, int64_t count, int64_t size, uint32_t id) {
    if (id >= count) return;
    Prefetch(blocks + id * size, size * sizeof(T));
    __builtin_prefetch(blocks + (id + int64_t{1}) * size - 1);
  };
  BlockRows<T> few = job;
  for (; few.begin < job.end; few.begin = few.end) {
    const int64_t first = Max(job.offsets[few.begin], 0);
    few.end = few.begin + 1;
    while (few.end < job.end && job.offsets[few.end + 1] <= first + kTermsAtOnce) ++few.end;
    const int64_t end = Min<int64_t>(job.offsets[few.end] + kTermsAtOnce, job.n_terms);
    for (int64_t term = first + kTermsAtOnce; term < end; ++term) {
      fetch(job.left, job.n_left, job.height * job.depth, job.left_ids[term]);
      fetch(job.right, job.n_right, job.depth * job.width, job.right_ids[term]);
    }
    multiply(few);
  }
}

template <typename T>
void MultiplyBlocks(const BlockRows<T>& given) {
  BlockRows<T> job = given;
  if (job.is_transposed && job.width == 1) {
    // The vector as a row, times the block as it is stored, gives the same values.
    job.left = given.right, job.left_ids = given.right_ids, job.n_left = given.n_right;
    job.right = given.left, job.right_ids = given.left_ids, job.n_right = given.n_left;
    job.height = 1, job.width = given.height, job.is_transposed = false;
  }
  const auto tiny = TinyLoopFor(job);
  const auto multiply = tiny ? tiny : MultiplyInTiles<T>;
  if (NeedsPrefetch(job)) return MultiplyWithPrefetch(job, multiply);
  multiply(job);
}

}  // namespace ndsparse::cpu::NDSPARSE_ISA
