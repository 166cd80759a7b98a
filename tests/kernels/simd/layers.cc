#include "cpu/simd/layers.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <vector>

#include "check.h"

namespace ndsparse::cpu {

namespace baseline {
extern const LayerKernels kLayers;
}

namespace {

using baseline::kLayers;
using Doubles = std::vector<double>;
using Floats = std::vector<float>;

constexpr int kRows = 43, kColumns = 31;

template <typename T = float>
std::vector<T> Quarters(int count) {
  std::vector<T> values(count);
  for (T& value : values) value = Draw(-4, 4) / 4.0;
  return values;
}

void ExpectClose(const Floats& got, const Doubles& want, const std::string& what) {
  for (size_t i = 0; i < got.size(); ++i) Expect(got[i], want[i], what, 1e-4);
}

struct Graph {
  explicit Graph(int longest_row) {
    for (int row = 0; row < kRows; ++row) {
      for (int left = Draw(0, longest_row); left > 0; --left) {
        rows.push_back(row);
        columns.push_back(Draw(0, kColumns - 1));
      }
    }
  }

  int size() const { return rows.size(); }

  template <typename Visit>
  void ForEachBlock(Visit visit) const {
    for (int first = 0; first < size(); first += kLinkBlock) {
      Links links;
      links.count = std::min(kLinkBlock, size() - first);
      for (int i = 0; i < links.count + kLinkSlack; ++i) {
        const int entry = links.entries[i] = first + std::min(i, links.count - 1);
        links.rows[i] = rows[entry], links.columns[i] = columns[entry];
      }
      visit(links);
    }
  }

  std::vector<int> rows, columns;
};

double Dot(const float* a, const float* b, int size) {
  double sum = 0;
  for (int i = 0; i < size; ++i) sum += a[i] * b[i];
  return sum;
}

// Quarters are exact in both 16-bit formats, so converting them only moves bits.
uint32_t BitsOf(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}
float AsFloat(float value) { return value; }
uint16_t AsBFloat16(float value) { return BitsOf(value) >> 16; }
uint16_t AsFloat16(float value) {
  return value == 0 ? 0 : (value < 0) << 15 | (BitsOf(std::abs(value)) - (112 << 23)) >> 13;
}

template <typename Stored>
void CheckAttention(const AttentionLoops<Stored>& loops, Stored (*convert)(float), int heads,
                    int depth, int value_depth, bool has_bias, bool has_dropout) {
  constexpr float kScale = 0.5f, kGain = 2;
  const Graph graph(20);
  const Floats q = Quarters(kRows * heads * depth), g = Quarters(kRows * heads * value_depth);
  const Floats k = Quarters(kColumns * heads * depth), v = Quarters(kColumns * heads * value_depth);
  const Floats bias = Quarters(graph.size() * heads);
  std::vector<uint8_t> keeps(bias.size());
  for (uint8_t& keep : keeps) keep = Draw(0, 1);
  const auto gain_of = [&](int term) { return has_dropout ? keeps[term] * kGain : 1; };
  // Calls visit(term, query, key, exp(score), the slope for its share) for each entry and head.
  const auto for_each_score = [&](auto visit) {
    for (int at = 0; at < graph.size() * heads; ++at) {
      const int i = graph.rows[at / heads] * heads + at % heads;
      const int j = graph.columns[at / heads] * heads + at % heads;
      const double score = kScale * Dot(&q[i * depth], &k[j * depth], depth) + has_bias * bias[at];
      visit(at, i, j, std::exp(score),
            gain_of(at) * Dot(&g[i * value_depth], &v[j * value_depth], value_depth));
    }
  };
  Doubles totals(kRows * heads), out(g.size()), dq(q.size()), dk(k.size()), dv(v.size());
  Doubles dbias(bias.size());
  Floats deltas(totals.size());
  for_each_score([&](int, int i, int, double weight, double) { totals[i] += weight; });
  for_each_score(
      [&](int, int i, int, double weight, double pull) { deltas[i] += weight / totals[i] * pull; });
  for_each_score([&](int term, int i, int j, double weight, double pull) {
    dbias[term] = weight / totals[i] * (pull - deltas[i]);
    const double share = gain_of(term) * weight / totals[i], slope = kScale * dbias[term];
    for (int at = 0; at < value_depth; ++at) {
      out[i * value_depth + at] += share * v[j * value_depth + at];
      dv[j * value_depth + at] += share * g[i * value_depth + at];
    }
    for (int at = 0; at < depth; ++at) {
      dq[i * depth + at] += slope * k[j * depth + at];
      dk[j * depth + at] += slope * q[i * depth + at];
    }
  });

  Floats workspace(2 * heads * kLinkBlock), statistics(2 * totals.size());
  Floats got_out(g.size()), got_dq(q.size()), got_dk(k.size()), got_dv(v.size());
  Floats got_dbias(bias.size());
  for (size_t i = 0; i < totals.size(); ++i)
    statistics[2 * i] = std::numeric_limits<float>::lowest();
  const auto stored = [&](const Floats& values) {
    std::vector<Stored> converted(values.size());
    std::transform(values.begin(), values.end(), converted.begin(), convert);
    return converted;
  };
  const auto stored_q = stored(q), stored_k = stored(k), stored_v = stored(v), stored_g = stored(g);
  const ScoreTerms terms{has_bias ? bias.data() : nullptr, has_dropout ? keeps.data() : nullptr,
                         kGain};
  const Heads<Stored> in{heads,           depth,           value_depth,
                         kScale,          stored_q.data(), stored_k.data(),
                         stored_v.data(), terms,           workspace.data()};
  const HeadGradients<Stored> to{stored_g.data(), statistics.data(), deltas.data(),   got_dq.data(),
                                 got_dk.data(),   got_dv.data(),     got_dbias.data()};
  graph.ForEachBlock(
      [&](const Links& links) { loops.forward(links, in, statistics.data(), got_out.data()); });
  graph.ForEachBlock([&](const Links& links) { loops.backward(links, in, to); });
  for (size_t i = 0; i < got_out.size(); ++i) {
    got_out[i] /= std::max(statistics[i / value_depth * 2 + 1], 1.0f);
  }
  ExpectClose(got_out, out, "attention");
  ExpectClose(got_dq, dq, "the gradient for q");
  ExpectClose(got_dk, dk, "the gradient for k");
  ExpectClose(got_dv, dv, "the gradient for v");
  if (has_bias) ExpectClose(got_dbias, dbias, "the gradient for the bias");

  Floats dots(kColumns * heads);
  loops.deltas(stored_g.data(), stored_v.data(), dots.size(), value_depth, dots.data());
  for (size_t i = 0; i < dots.size(); ++i) {
    Expect(dots[i], Dot(&g[i * value_depth], &v[i * value_depth], value_depth), "deltas");
  }
}

template <typename T>
void CheckExtremum(ExtremumLoop<T> loop, int width, bool is_max, bool adds) {
  const Graph graph(20);
  const int nobody = graph.size();
  const std::vector<T> data = Quarters<T>(graph.size()), x = Quarters<T>(kColumns * width);
  std::vector<T> got(kRows * width), best(got);
  std::vector<int32_t> got_winners(got.size(), nobody), winners(got_winners);
  graph.ForEachBlock([&](const Links& links) {
    loop(links, data.data(), x.data(),
         {is_max, adds, nobody, 0, width, got.data(), nullptr, got_winners.data()});
  });
  for (int at = 0; at < graph.size() * width; ++at) {
    const int entry = at / width, i = graph.rows[entry] * width + at % width;
    const T feature = x[graph.columns[entry] * width + at % width];
    const T term = adds ? data[entry] + feature : data[entry] * feature;
    if (winners[i] == nobody || (is_max ? term > best[i] : term < best[i])) {
      best[i] = term, winners[i] = entry;
    }
  }
  for (size_t i = 0; i < got.size(); ++i) {
    Expect(got[i], best[i], "extremum");
    Expect(got_winners[i], winners[i], "winner");
  }
}

void CheckConvolution(int channels, int out_channels) {
  const Graph graph(1);
  const Floats x = Quarters(kColumns * channels), g = Quarters(kRows * out_channels);
  const Floats weights = Quarters(channels * out_channels);
  Floats got_y(g.size()), got_sums(weights.size());
  graph.ForEachBlock([&](const Links& links) {
    kLayers.convolve(links, x.data(), weights.data(), channels, out_channels, got_y.data());
    kLayers.correlate(links, x.data(), g.data(), channels, out_channels, got_sums.data());
  });
  Doubles y(g.size()), sums(weights.size());
  for (int link = 0; link < graph.size(); ++link) {
    for (int at = 0; at < channels * out_channels; ++at) {
      const float input = x[graph.columns[link] * channels + at / out_channels];
      const int output = graph.rows[link] * out_channels + at % out_channels;
      y[output] += input * weights[at];
      sums[at] += input * g[output];
    }
  }
  ExpectClose(got_y, y, "convolve");
  ExpectClose(got_sums, sums, "correlate");
}

void CheckDepthwise(int channels) {
  const Graph graph(1);
  const Floats x = Quarters(kColumns * channels), g = Quarters(kRows * channels);
  const Floats weights = Quarters(channels);
  Floats got_y(g.size()), got_sums(channels);
  graph.ForEachBlock([&](const Links& links) {
    kLayers.convolve_depthwise(links, x.data(), weights.data(), channels, channels, got_y.data());
    kLayers.correlate_depthwise(links, x.data(), g.data(), channels, channels, got_sums.data());
  });
  Doubles y(g.size()), sums(channels);
  for (int link = 0; link < graph.size(); ++link) {
    for (int at = 0; at < channels; ++at) {
      const float input = x[graph.columns[link] * channels + at];
      y[graph.rows[link] * channels + at] += input * weights[at];
      sums[at] += input * g[graph.rows[link] * channels + at];
    }
  }
  ExpectClose(got_y, y, "depthwise convolve");
  ExpectClose(got_sums, sums, "depthwise correlate");
}

void CheckEverySize() {
  for (const int size : {1, 3, 4, 8, 13, 16, 32, 37}) {
    for (const bool has_bias : {false, true}) {
      for (const bool has_dropout : {false, true}) {
        CheckAttention(kLayers.attention_f32, AsFloat, 1 + size % 3, size, size, has_bias,
                       has_dropout);
        CheckAttention(kLayers.attention_f32, AsFloat, 2, size, 5, has_bias, has_dropout);
        CheckAttention(kLayers.attention_f16, AsFloat16, 2, size, size, has_bias, has_dropout);
        CheckAttention(kLayers.attention_bf16, AsBFloat16, 3, 6, size, has_bias, has_dropout);
      }
    }
    CheckExtremum(kLayers.extremum_f32, size, size % 2, size % 3);
    CheckExtremum(kLayers.extremum_f64, size, !(size % 2), !(size % 3));
    CheckConvolution(size, size);
    CheckConvolution(6, size);
    CheckDepthwise(size);
  }
  std::printf("the layers agree\n");
}

}  // namespace
}  // namespace ndsparse::cpu

int main() { ndsparse::cpu::CheckEverySize(); }
