// Runs every operator on seeded odd shapes, in arrays of exactly the promised size, and checks that each
// tier on several threads equals the portable tier on one. It is built for sanitizers and for emulators.
#include "operators/operators.h"

#include <cmath>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>

#include "check.h"
#include "runtime/tiers.h"

using namespace expertmesh;

namespace {

// One seeded pass through the operators. Everything that they write ends up in `results`.
class Trial {
 public:
  Trial(Context& context, int seed) : context_(context), random_(seed), format_(Format(seed % 7)) {}

  // Products of bfloat16 weights with inputs that are rounded to bfloat16 move by at most 2^-8 of each term.
  void compare_bfloat_products(Context& exact) {
    const int tokens = between(1, 20), width = between(32, 300), rows = between(1, 40);
    const Matrix weights[] = {matrix(rows, width)};
    std::vector<float> values = floats(tokens * width), row(width), ours(tokens * rows), theirs(ours);
    linear(context_, {values.data(), tokens, width}, weights, {}, {ours.data(), tokens, rows});
    linear(exact, {values.data(), tokens, width}, weights, {}, {theirs.data(), tokens, rows});
    CHECK(ours != theirs);
    for (int i = 0; i < tokens * rows; ++i) {
      exact.kernels.read_row(weights[0], i % rows, 1, row.data());
      float terms = 0;
      for (int k = 0; k < width; ++k) terms += std::abs(row[k] * values[i / rows * width + k]);
      CHECK(std::abs(ours[i] - theirs[i]) <= terms * 0x1p-8f);
    }
  }

  std::vector<uint8_t> run() {
    dense();
    largest_codes();
    experts();
    attention();
    sampling();
    return results_;
  }

 private:
  int between(int low, int high) { return low + int(random_() % (high - low + 1)); }

  std::vector<float> floats(size_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = float(between(-4096, 4096)) / 2048;
    return values;
  }

  template <class Element>
  void keep(const std::vector<Element>& values) {
    if constexpr (std::is_floating_point_v<Element>)
      for (Element value : values) CHECK(std::isfinite(value));
    const auto* bytes = reinterpret_cast<const uint8_t*>(values.data());
    results_.insert(results_.end(), bytes, bytes + values.size() * sizeof(Element));
  }

  Matrix matrix(int rows, int columns) {
    Matrix matrix{nullptr, format_, rows, columns};
    std::vector<uint8_t>& bytes = matrices_.emplace_back(matrix.bytes());
    matrix.data = bytes.data();
    if (matrix.quantized()) {
      quantize(context_, matrix, floats(size_t(rows) * columns).data(), bytes.data());
      keep(bytes);
    } else {
      for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = random_() & (i % 2 ? 0xbf : 0xff);  // below 2
    }
    return matrix;
  }

  void dense() {
    const int tokens = between(1, 30), width = between(1, 520);
    const Matrix matrices[] = {matrix(between(1, 70), width), matrix(between(1, 70), width)};
    const int rows = matrices[0].rows + matrices[1].rows;
    std::vector<int32_t> ids(tokens);
    for (int32_t& id : ids) id = between(0, matrices[0].rows - 1);
    std::vector<float> hidden(tokens * width), normed(tokens * width), out = floats(tokens * rows);
    embed(context_, matrices[0], ids.data(), 3, {hidden.data(), tokens, width});
    rms_norm(context_, {hidden.data(), tokens, width}, floats(width).data(), 1e-5f,
             {normed.data(), tokens, width});
    for (int count : {tokens, 1})
      linear(context_, {normed.data(), count, width}, matrices, 0.5f, {out.data(), count, rows});
    keep(out);
  }

  // Inputs that rotate to one sign throughout, on weights whose codes are all at their maximum.
  void largest_codes() {
    const Matrix weights[] = {matrix(kLanes, kLargestBlock)};
    if (!weights[0].quantized()) return;
    const int size = span_bytes(weights[0].bits());
    for (int at = kScaleBytes; at < int(weights[0].bytes()); at += size) {
      std::fill_n(&matrices_.back()[at], kGroupBytes, 0);
      std::fill_n(&matrices_.back()[at + kGroupBytes], size - kGroupBytes, 255);
    }
    std::vector<int32_t> ids(kLanes);
    std::vector<float> values(kLanes * kLargestBlock), out(kLanes * kLanes);
    embed(context_, weights[0], ids.data(), 1, {values.data(), kLanes, kLargestBlock});
    const float square =
        std::inner_product(values.begin(), values.begin() + kLargestBlock, values.begin(), 0.0f);
    for (int count : {1, kLanes}) {
      linear(context_, {values.data(), count, kLargestBlock}, weights, {}, {out.data(), count, kLanes});
      CHECK(std::abs(out[0] / square - 1) <= 0.5f / (kSumLimit / 16));  // the rounding of one input
    }
  }

  void experts() {
    const int tokens = between(1, 25), width = between(1, 140), inner = between(1, 300);
    const int count = between(1, 4), chosen = between(1, count);
    ExpertBank bank;
    for (int i = 0; i < count; ++i)
      bank.push_back(Expert{matrix(2 * round_up(inner, kLanes), width), matrix(width, inner)});
    std::vector<int32_t> ids(tokens * chosen);
    std::vector<float> weights(tokens * chosen), hidden = floats(tokens * width);
    std::vector<double> partial(tokens * width);
    route(context_, {floats(tokens * count).data(), tokens, count}, {ids.data(), tokens, chosen},
          {weights.data(), tokens, chosen});
    mix_experts(context_, bank, {hidden.data(), tokens, width}, {ids.data(), tokens, chosen},
                {weights.data(), tokens, chosen}, {partial.data(), tokens, width});
    const Table<const double> sums{partial.data(), tokens, width}, partials[] = {sums, sums};
    add_partials(context_, partials, 0.5f, {hidden.data(), tokens, width});
    keep(hidden);
  }

  // A prompt, and then its last token again, which is split by segments if there are threads to spare.
  void attention() {
    const int tokens = between(0, 5) ? between(1, 300) : between(513, 600), width = 2 * between(1, 34);
    const int kv_heads = between(1, 2), heads = kv_heads * between(1, 3);
    const int blocks = ceil_div(tokens, kBlockPositions), columns = (heads + 2 * kv_heads) * width;
    const CachedHead head{width, 8 * between(1, 2)};
    const size_t stride = kv_heads * head.bytes();
    std::vector<int32_t> positions(tokens), starts(tokens), table(blocks);
    std::iota(positions.begin(), positions.end(), 0);
    std::iota(table.rbegin(), table.rend(), 0);
    std::vector<uint8_t> cache(blocks * stride, 0xff);
    std::vector<float> qkv = floats(tokens * columns), rotation(tokens * width);
    rotary(context_, positions.data(), floats(width / 2).data(), {rotation.data(), tokens, width});
    auto attend_from = [&](int first) {
      const int count = tokens - first;
      std::vector<float> out(count * heads * width);
      attend(context_, {{&qkv[first * columns], count, columns},
                        {&rotation[first * width], count, width},
                        &positions[first],
                        starts.data(),
                        table,
                        cache.data(),
                        blocks,
                        stride,
                        heads,
                        kv_heads,
                        head,
                        0.4f,
                        Table<float>{out.data(), count, heads * width}});
      return out;
    };
    const std::vector<float> all = attend_from(0), last = attend_from(tokens - 1);
    CHECK(std::equal(last.rbegin(), last.rend(), all.rbegin()));
    keep(cache), keep(all);
  }

  void sampling() {
    const int rows = between(1, 6), vocabulary = between(1, 200);
    std::vector<Draw> draws;
    for (int row = 0; row < rows; ++row)
      draws.push_back({between(0, 3) / 2.0f, between(0, 1) * between(1, 250), between(0, 4) / 4.0f,
                       between(1, 99) / 100.0, -1, between(-1, 20)});
    for (const Sample& drawn :
         sample(context_, {floats(rows * vocabulary).data(), rows, vocabulary}, draws)) {
      CHECK(drawn.token >= 0 && drawn.token < vocabulary);
      keep(std::vector{float(drawn.token), drawn.logprob}), keep(drawn.alternatives);
    }
  }

  Context& context_;
  std::mt19937 random_;
  const Format format_;
  std::deque<std::vector<uint8_t>> matrices_;
  std::vector<uint8_t> results_;
};

std::vector<uint8_t> run_trial(const Kernels& kernels, Pool& pool, int seed) {
  Context context(kernels, pool);  // new, so that its scratch is no larger than this trial asks for
  return Trial(context, seed).run();
}

}  // namespace

// The arguments name tiers that must be among those tested.
int main(int count, char** arguments) {
  for (int i = 1; i < count; ++i) tier_named(arguments[i]);
  std::vector<const Kernels*> tiers = supported_tiers(), inexact = inexact_tiers();
#ifdef EXPERTMESH_EMULATE_AVX512
  tiers = {&avx512::kKernels}, inexact = {&avx512_bf16::kKernels};
#endif
  static Doors doors[2];
  Pool alone({0}, doors[0], {}), several({0, 1, 2}, doors[1], {});
  constexpr int kSeeds = 42;
  for (int seed = 0; seed < kSeeds; ++seed) {
    const auto expected = run_trial(tier_named("portable"), alone, seed);
    for (const Kernels* tier : tiers) CHECK(run_trial(*tier, several, seed) == expected);
  }
  for (const Kernels* tier : tiers) std::printf("%s agrees on %d seeds\n", tier->name, kSeeds);
  for (const Kernels* tier : inexact) {
    Context ours(*tier, several), exact(tier_named("portable"), alone);
    for (int seed = 0; seed < kSeeds; ++seed)
      Trial(ours, 7 * seed + int(Format::bf16)).compare_bfloat_products(exact);
    std::printf("%s is within its rounding on %d seeds\n", tier->name, kSeeds);
  }
}
