#include <cmath>
#include <numeric>

#include "operators/operators.h"

namespace expertmesh {
namespace {

// The vocabulary of one row, and room to rank it.
class Ranking {
 public:
  Ranking(const Kernels& kernels, std::span<const float> logits, Context::Local& local)
      : kernels_(kernels),
        logits_(logits),
        peak_(kernels.largest(logits.data(), int(logits.size()))),
        weights_(local.values.as<float>()),
        tokens_(local.results.as<int>()) {}

  void fill(const Draw& draw, Sample& sample) {
    // A NaN or an infinity upstream reaches every logit, and leaves no finite peak.
    sample.token = !std::isfinite(peak_) ? -1 : draw.forced >= 0 ? draw.forced : pick(draw);
    if (sample.token < 0 || draw.alternatives < 0) return;
    const float log_sum = float(std::log(double(weigh(1))));
    auto logprob = [&](int token) { return logits_[token] - peak_ - log_sum; };
    sample.logprob = logprob(sample.token);
    for (int token : best(draw.alternatives)) sample.alternatives.emplace_back(token, logprob(token));
  }

 private:
  int size() const { return int(logits_.size()); }
  float weigh(float temperature) {
    return kernels_.exponentiate(logits_.data(), size(), peak_, 1 / temperature, weights_);
  }

  // Orders tokens from the most likely; the lower one wins a tie.
  auto likelier() const {
    return [this](int a, int b) { return logits_[a] > logits_[b] || (logits_[a] == logits_[b] && a < b); };
  }

  // The tokens that pass `keep`, in vocabulary order.
  template <class Keep>
  std::span<int> candidates(Keep keep) {
    size_t count = 0;
    for (int token = 0; token < size(); ++token) tokens_[count] = token, count += keep(token);
    return {tokens_, count};
  }

  std::span<int> best(int count) {
    const auto all = candidates([&](int token) { return !std::isnan(logits_[token]); });
    const auto first = all.first(std::min<size_t>(count, all.size()));
    std::ranges::partial_sort(all, all.begin() + first.size(), likelier());
    return first;
  }

  double total_of(std::span<const int> tokens) const {
    return std::accumulate(tokens.begin(), tokens.end(), 0.0,
                           [&](double sum, int token) { return sum + weights_[token]; });
  }

  // The shortest head of `tokens` whose weight reaches `target`, or all of them.
  std::span<int> reaching(std::span<int> tokens, double target) const {
    size_t count = 0;
    double sum = 0;
    do sum += weights_[tokens[count++]];
    while (count < tokens.size() && sum < target);
    return tokens.first(count);
  }

  int pick(const Draw& draw) {
    if (draw.temperature == 0) return int(std::ranges::find(logits_, peak_) - logits_.begin());
    double total = weigh(draw.temperature);
    std::span<int> tokens;
    if (draw.top_k > 0 && draw.top_k < size()) {
      tokens = best(draw.top_k), total = total_of(tokens);
    } else {
      // All tokens below this weight together hold less than top-p leaves out, so they need no sorting.
      const float negligible = std::min(1.0, (1 - draw.top_p) * total / size());
      tokens = candidates([&](int token) { return weights_[token] >= negligible; });
      if (tokens.empty()) return -1;
      if (draw.top_p < 1) std::ranges::sort(tokens, likelier());
    }
    if (draw.top_p < 1) tokens = reaching(tokens, draw.top_p * total);
    return reaching(tokens, draw.uniform * total_of(tokens)).back();
  }

  const Kernels& kernels_;
  const std::span<const float> logits_;
  const float peak_;
  float* const weights_;  // [vocabulary]
  int* const tokens_;     // [vocabulary]
};

}  // namespace

std::vector<Sample> sample(Context& context, Table<const float> logits, std::span<const Draw> draws) {
  std::vector<Sample> samples(draws.size());
  for (size_t row = 0; row < draws.size(); ++row) {
    if (draws[row].forced >= 0) check_index(draws[row].forced, logits.columns, "token");
    samples[row].alternatives.reserve(std::clamp(draws[row].alternatives, 0, logits.columns));
  }
  context.reserve(&Context::Local::values, logits.columns * sizeof(float));
  context.reserve(&Context::Local::results, logits.columns * sizeof(int));
  context.pool.run(logits.rows, [&](int row, int thread) {
    Ranking(context.kernels, {logits[row], size_t(logits.columns)}, context.locals[thread])
        .fill(draws[row], samples[row]);
  });
  return samples;
}

}  // namespace expertmesh
