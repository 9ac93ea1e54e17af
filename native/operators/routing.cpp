#include "operators/operators.h"

namespace expertmesh {

void route(Context& context, Table<const float> logits, Table<int32_t> experts, Table<float> weights) {
  context.for_each_row(logits.rows, [&](int token, int) {
    // An insertion sort, which prefers the lower expert in a tie and picks valid ones even among NaNs.
    const int wanted = experts.columns;
    int32_t* chosen = experts[token];
    float* best = weights[token];
    for (int expert = 0; expert < logits.columns; ++expert) {
      const float logit = logits[token][expert];
      int place = std::min(expert, wanted);
      for (; place > 0 && logit > best[place - 1]; --place)
        if (place < wanted) best[place] = best[place - 1], chosen[place] = chosen[place - 1];
      if (place < wanted) best[place] = logit, chosen[place] = expert;
    }
    const float sum = context.kernels.exponentiate(best, wanted, best[0], 1, best);
    for (int i = 0; i < wanted; ++i) best[i] /= sum;
  });
}

void select_experts(Table<const int32_t> experts, std::span<const bool> kept, Table<int32_t> out) {
  std::transform(experts.data, experts[experts.rows], out.data, [&](int32_t expert) {
    check_index(expert, kept.size(), "expert");
    return kept[expert] ? expert : -1;
  });
}

}  // namespace expertmesh
