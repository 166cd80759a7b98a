#include "cpu/simd/contractions.h"

#include <vector>

#include "check.h"

namespace ndsparse::cpu {

namespace baseline {
extern const ContractionKernels kContractions;
}

namespace {

template <typename T>
std::vector<T> SmallIntegers(int count) {
  std::vector<T> values(count);
  for (T& value : values) value = Draw(-3, 3);
  return values;
}

template <typename T>
void CheckTerms(const Contractions<T>& loops, int width) {
  constexpr int kCount = 40;
  const auto a = SmallIntegers<T>(9 * width), b = SmallIntegers<T>(9 * width);
  const auto scales = SmallIntegers<T>(kCount);
  const T* factors[] = {a.data(), b.data()};
  uint32_t rows[2][kTermBlock + kTermsAhead] = {}, targets[kTermBlock + kTermsAhead] = {};
  std::vector<T> want(3 * width), got(3 * width), want_sums(3), got_sums(3);
  for (int term = 0; term < kCount; ++term) {
    const int i = rows[0][term] = Draw(0, 8), j = rows[1][term] = Draw(0, 8);
    const int target = targets[term] = Draw(0, 2);
    want_sums[target] = 0;
    for (int c = 0; c < width; ++c) {
      const T product = scales[term] * a[i * width + c] * b[j * width + c];
      want[target * width + c] += product, want_sums[target] += product;
    }
  }
  const EntryTerms<T> terms{kCount, 2, width, factors, rows, targets, scales.data()};
  loops.write_terms(terms, true, got.data());
  loops.sum_terms(terms, got_sums.data());
  for (size_t i = 0; i < want.size(); ++i) Expect(got[i], want[i], "a sum of terms");
  for (int i = 0; i < 3; ++i) Expect(got_sums[i], want_sums[i], "a sum of channels");
}

template <typename T>
void CheckBlocks(const Contractions<T>& loops, int height, int depth, int width) {
  const int32_t offsets[] = {0, 3, 3, 5}, columns[] = {0, 1, 2, 2, 0}, rows[] = {0, 0, 0, 2, 2};
  const auto left = SmallIntegers<T>(5 * height * depth),
             right = SmallIntegers<T>(3 * depth * width);
  std::vector<T> want(3 * height * width), got(want.size(), 7);
  for (int term = 0; term < 5; ++term) {
    for (int cell = 0; cell < height * width; ++cell) {
      for (int k = 0; k < depth; ++k) {
        want[rows[term] * height * width + cell] +=
            left[(term * height + cell / width) * depth + k] *
            right[(columns[term] * depth + k) * width + cell % width];
      }
    }
  }
  loops.multiply_blocks({left.data(), right.data(), nullptr, columns, offsets, 5, 5, 3, height,
                         depth, width, 0, 3, got.data(), false});
  for (size_t i = 0; i < want.size(); ++i) Expect(got[i], want[i], "a sum of blocks");

  const int32_t backwards[] = {4, 3, 2, 1, 0};
  std::vector<T> transposes(left.size());
  for (int at = 0, size = height * depth; at < 5 * size; ++at) {
    transposes[backwards[at / size] * size + at % depth * height + at % size / depth] = left[at];
  }
  got.assign(got.size(), 7);
  loops.multiply_blocks({transposes.data(), right.data(), backwards, columns, offsets, 5, 5, 3,
                         height, depth, width, 0, 3, got.data(), true});
  for (size_t i = 0; i < want.size(); ++i) Expect(got[i], want[i], "a sum of transposed blocks");
}

template <typename T>
void CheckEverySize(const Contractions<T>& loops) {
  for (const int width : {1, 2, 3, 8, 37}) {
    CheckTerms(loops, width);
    for (const int height : {1, 2, 3, 4, 5, 6, 9}) {
      for (const int depth : {1, 2, 3, height, 2 * height, 7, 11, 16})
        CheckBlocks(loops, height, depth, width);
    }
  }
}

}  // namespace
}  // namespace ndsparse::cpu

int main() {
  using namespace ndsparse::cpu;
  CheckEverySize(baseline::kContractions.f32);
  CheckEverySize(baseline::kContractions.f64);
  std::printf("the contractions agree\n");
}
