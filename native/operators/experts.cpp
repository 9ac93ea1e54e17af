#include <cstring>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>

#include "operators/operators.h"

namespace expertmesh {
namespace {

// The (token, expert) pairs of a batch, grouped by expert.
struct Assignments {
  // Pairs of one expert, few enough to multiply in one pass.
  struct Group {
    const Expert* expert;
    int first, count;
  };
  std::vector<Group> groups;
  std::vector<int> tokens;
  std::vector<float> weights;
  int largest_group = 0;

  Assignments(const ExpertBank& bank, Table<const int32_t> experts, Table<const float> routing_weights,
              int threads) {
    // Read once: the table may lie in memory that another process is writing.
    const std::vector<int32_t> chosen(experts.data, experts[experts.rows]);
    std::vector<int> next(bank.size() + 1);
    for (int expert : chosen) {
      if (expert < 0) continue;
      if (size_t(expert) >= bank.size() || !bank[expert])
        throw std::out_of_range("expert " + std::to_string(expert) + " is not placed here");
      ++next[expert + 1];
    }
    std::partial_sum(next.begin(), next.end(), next.begin());
    for (size_t expert = 0; expert < bank.size(); ++expert) {
      const int end = next[expert + 1], count = end - next[expert];
      if (count == 0) continue;
      const int size = Context::inputs_per_pass(bank[expert]->gate_up, count);
      for (int first = next[expert]; first < end; first += size)
        groups.push_back({&*bank[expert], first, std::min(size, end - first)});
      largest_group = std::max(largest_group, size);
    }
    deal(threads);
    tokens.resize(next.back()), weights.resize(next.back());
    for (size_t pair = 0; pair < chosen.size(); ++pair) {
      if (chosen[pair] < 0) continue;
      const int place = next[chosen[pair]]++;
      tokens[place] = int(pair / experts.columns), weights[place] = routing_weights.data[pair];
    }
  }

  const Expert* after(const Group& group) const {
    return &group == &groups.back() ? nullptr : (&group + 1)->expert;
  }

 private:
  // Gives each thread's run of groups a like share, and ends it with small ones that are cheap to even out.
  void deal(int threads) {
    if (largest_group == 1) return;
    std::vector<Group> sorted = std::exchange(groups, {});
    std::ranges::sort(sorted, std::greater<>(), &Group::count);
    for (int thread = 0; thread < threads; ++thread)
      for (size_t i = thread; i < sorted.size(); i += threads) groups.push_back(sorted[i]);
  }
};

// Gate, up and activation. A task makes one block of the inner width, ready for the down projection.
std::vector<const uint8_t*> activate(Context& context, const Assignments& assignments,
                                     Table<const float> values) {
  const Expert& shape = *assignments.groups[0].expert;
  const int pairs = int(assignments.tokens.size()), inner = shape.down.columns;
  const size_t stride = Context::input_stride(shape.down);
  constexpr int kResultStride = 2 * kLargestBlock + kLanes;
  context.shared.reserve(pairs * stride);
  context.reserve(&Context::Local::results, assignments.largest_group * kResultStride * sizeof(float));
  context.reserve(&Context::Local::unpacked, shape.gate_up.unpacked_bytes());

  const uint8_t* const* by_token = context.prepare(shape.gate_up, values);
  std::vector<const uint8_t*> inputs(pairs), activations(pairs);
  uint8_t* const activated = context.shared.as<uint8_t>();
  for (int pair = 0; pair < pairs; ++pair)
    inputs[pair] = by_token[assignments.tokens[pair]], activations[pair] = activated + pair * stride;

  const int blocks = ceil_div(inner, kLargestBlock);
  context.pool.run(int(assignments.groups.size()) * blocks, [&](int task, int thread) {
    const auto& group = assignments.groups[task / blocks];
    const int first = task % blocks * kLargestBlock, count = std::min(kLargestBlock, inner - first);
    Context::Local& local = context.locals[thread];
    float* results = local.results.as<float>();
    const auto* next = first + count == inner ? assignments.after(group) : nullptr;
    context.kernels.multiply({.matrix = group.expert->gate_up,
                              .first_panel = 2 * first / kLanes,
                              .panels = 2 * ceil_div(count, kLanes),
                              .inputs = &inputs[group.first],
                              .input_count = group.count,
                              .out = results,
                              .out_stride = kResultStride,
                              .following = next ? next->gate_up.data : nullptr},
                             local.unpacked.as<uint8_t>());
    for (int i = 0; i < group.count; ++i) {
      alignas(kVectorBytes) float activation[kLargestBlock];
      context.kernels.swiglu(results + i * kResultStride, count, activation);
      context.kernels.prepare(shape.down, activation, first, count, activated + (group.first + i) * stride);
    }
  });
  return activations;
}

// Down and combine. A task owns some output columns across all experts, so no two write the same sum.
void combine(Context& context, const Assignments& assignments, const std::vector<const uint8_t*>& activations,
             Table<double> out) {
  const Matrix& shape = assignments.groups[0].expert->down;
  const int task_panels = 2 * std::clamp(shape.panels() / (4 * context.pool.threads()), 1, 8);
  const int width = task_panels * kLanes;
  context.reserve(&Context::Local::results, assignments.largest_group * width * sizeof(float));
  context.reserve(&Context::Local::sums, size_t(out.rows) * width * sizeof(double));
  context.reserve(&Context::Local::unpacked, shape.unpacked_bytes());

  context.pool.run(ceil_div(shape.panels(), task_panels), [&](int task, int thread) {
    const int first_panel = task * task_panels, first = first_panel * kLanes;
    const int panels = std::min(task_panels, shape.panels() - first_panel),
              count = std::min(width, shape.rows - first);
    Context::Local& local = context.locals[thread];
    const Table<float> results{local.results.as<float>(), assignments.largest_group, width};
    const Table<double> sums{local.sums.as<double>(), out.rows, width};  // denser in the cache than `out`
    std::fill(sums.data, sums[sums.rows], 0.0);
    for (const auto& group : assignments.groups) {
      const Expert* next = assignments.after(group);
      context.kernels.multiply(
          {.matrix = group.expert->down,
           .first_panel = first_panel,
           .panels = panels,
           .inputs = &activations[group.first],
           .input_count = group.count,
           .out = results.data,
           .out_stride = size_t(width),
           .following = next ? next->down.panel(first_panel)
                             : assignments.groups[0].expert->down.panel(first_panel + panels)},
          local.unpacked.as<uint8_t>());
      for (int i = 0, pair = group.first; i < group.count; ++i, ++pair)
        context.kernels.add_fixed_point(results[i], assignments.weights[pair], count,
                                        sums[assignments.tokens[pair]]);
    }
    for (int token = 0; token < out.rows; ++token) std::copy_n(sums[token], count, out[token] + first);
  });
}

}  // namespace

void mix_experts(Context& context, const ExpertBank& bank, Table<const float> values,
                 Table<const int32_t> experts, Table<const float> weights, Table<double> out) {
  const Assignments assignments(bank, experts, weights, context.pool.threads());
  if (assignments.groups.empty()) return std::fill(out.data, out[out.rows], 0.0);
  combine(context, assignments, activate(context, assignments, values), out);
}

void add_partials(Context& context, std::span<const Table<const double>> partials, float scale,
                  Table<float> hidden) {
  const float unit = scale / kFixedPointOne;
  context.reserve(&Context::Local::sums, hidden.columns * sizeof(double));
  context.for_each_row(hidden.rows, [&](int token, int thread) {
    const int width = hidden.columns;
    const double* sums = partials[0][token];
    for (const auto& partial : partials.subspan(1)) {
      double* total = context.locals[thread].sums.as<double>();
      std::transform(sums, sums + width, partial[token], total, std::plus<>());
      sums = total;
    }
    float* row = hidden[token];
    for (int i = 0; i < width; ++i) row[i] += float(sums[i]) * unit;
  });
}

}  // namespace expertmesh
