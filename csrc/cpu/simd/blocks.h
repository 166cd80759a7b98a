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
      if constexpr (kWidth == 1) __builtin_prefetch(left + 2048 / sizeof(T));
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

// A tiny square block times a vector. Each row is read as one vector, whose spare lanes are
// ignored.
template <typename T, int kSide>
void MultiplyTinyByVector(const BlockRows<T>& given) {
  constexpr int L = kSide <= 2 ? 2 : kSide <= 4 ? 4 : 8, kSize = kSide * kSide;
  if constexpr (L > kLanes<T>) {
    MultiplyTiny<T, kSide, kSide, 1>(given);
  } else {
    const BlockRows<T> job = given;
    const T *last_left = job.left + (job.n_left - 1) * kSize,
            *last_right = job.right + (job.n_right - 1) * kSide;
    // Spare lanes would leave the buffers after their last blocks, so those are read from copies.
    T left_copy[kSize + L] = {}, right_copy[L] = {};
    __builtin_memcpy(left_copy, last_left, kSize * sizeof(T));
    __builtin_memcpy(right_copy, last_right, kSide * sizeof(T));
    for (int64_t result = job.begin; result < job.end; ++result) {
      Vec<T, L> sums[kSide] = {};
      const auto add = [&](const T* left, const T* right) __attribute__((always_inline)) {
        __builtin_prefetch(left + 2048 / sizeof(T));
        if (__builtin_expect(left == last_left, false)) left = left_copy;
        if (__builtin_expect(right == last_right, false)) right = right_copy;
        NDSPARSE_UNROLL
        for (int p = 0; p < kSide; ++p)
          sums[p] += Read<Vec<T, L>>(left + p * kSide) * Read<Vec<T, L>>(right);
      };
      ForEachTerm(job, result, kSize, kSide, add);
      NDSPARSE_UNROLL
      for (int p = 0; p < kSide; ++p)
        job.result[result * kSide + p] = SumTo<1>(KeepFirst<T, L>(sums[p], kSide));
    }
  }
}

// The loop for a square block times a vector, or for either of its derivatives; otherwise null.
template <typename T, int kSide = kLargestTinySide>
auto TinyLoopFor(const BlockRows<T>& job) -> void (*)(const BlockRows<T>&) {
  const auto is = [&](int height, int depth, int width) {
    return job.height == height && job.depth == depth && job.width == width;
  };
  if (is(kSide, kSide, 1)) return MultiplyTinyByVector<T, kSide>;
  if (is(kSide, 1, kSide)) return MultiplyTiny<T, kSide, 1, kSide>;
  if (is(1, kSide, kSide)) return MultiplyTiny<T, 1, kSide, kSide>;
  if constexpr (kSide > 2) return TinyLoopFor<T, kSide - 1>(job);
  return nullptr;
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

// With one column, vectors run along the depth, which has at least L values.
template <typename T, int L>
void MultiplyByVector(const BlockRows<T>& given) {
  const BlockRows<T> job = given;
  const int64_t height = job.height, depth = job.depth, whole = depth / L * L;
  for (int64_t result = job.begin; result < job.end; ++result) {
    for (int64_t next_row = 0; next_row < height; next_row += kTileRows) {
      const int64_t row = Min(next_row, height - kTileRows);
      Vec<T, L> sums[kTileRows] = {};
      T rest[kTileRows] = {}, totals[kTileRows];
      const auto add = [&](const T* left, const T* right) __attribute__((always_inline)) {
        left += row * depth;
        for (int64_t k = 0; k < whole; k += L) {
          NDSPARSE_UNROLL
          for (int p = 0; p < kTileRows; ++p) {
            sums[p] += Read<Vec<T, L>>(left + p * depth + k) * Read<Vec<T, L>>(right + k);
          }
        }
        for (int64_t k = whole; k < depth; ++k) {
          NDSPARSE_UNROLL
          for (int p = 0; p < kTileRows; ++p) rest[p] += left[p * depth + k] * right[k];
        }
      };
      ForEachTerm(job, result, height * depth, depth, add);
      SumLanesOfFour<T, L>(sums, totals);
      for (int p = 0; p < kTileRows; ++p)
        job.result[result * height + row + p] = totals[p] + rest[p];
    }
  }
}

template <typename T, int P = kTileRows>
void MultiplyInTiles(const BlockRows<T>& job) {
  if constexpr (P > 1) {
    if (job.height < P) return MultiplyInTiles<T, P - 1>(job);
  }
  constexpr int kDepthLanes = kLanes<T> < 8 ? kLanes<T> : 8;
  if (job.width == 1 && P == kTileRows && job.depth >= kDepthLanes) {
    return MultiplyByVector<T, kDepthLanes>(job);
  }
  if (job.width >= kWideTile * kLanes<T>) return MultiplyTiles<T, P, kLanes<T>, kWideTile>(job);
  WithLanes<Plain<T>>(job.width, [&](auto lanes) { MultiplyTiles<T, P, lanes, 1>(job); });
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
  // With a height or a depth of one, a block and its transpose lie alike.
  const auto tiny = TinyLoopFor(job);
  (tiny ? tiny : MultiplyInTiles<T>)(job);
}

}  // namespace ndsparse::cpu::NDSPARSE_ISA
