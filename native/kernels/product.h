// Matrix products. One tile kernel for floats, here, and one for codes serve any number of inputs, so an
// output does not depend on what it was multiplied beside.
#pragma once

#include "kernels/code_product.h"
#include "kernels/quantize.h"

namespace expertmesh::EXPERTMESH_TIER {

#ifdef EXPERTMESH_BFLOAT_DOTS
// Adds the products of 32 columns, two at a time, with the inputs rounded to bfloat16.
template <int Count>
EXPERTMESH_INLINE void add_bfloat_products(Floats (&sums)[Count], const BFloat* weights,
                                           const float* const (&inputs)[Count], ptrdiff_t first) {
  alignas(kVectorBytes) uint8_t rounded[Count][kVectorBytes];
  EXPERTMESH_UNROLL
  for (int i = 0; i < Count; ++i)
    store(rounded[i], to_bfloats(load(inputs[i] + first), load(inputs[i] + first + kLanes)));
  for (int pair = 0; pair < kLanes; ++pair) {
    const BFloat* columns = weights + (first + 2 * pair) * kLanes;
    __builtin_prefetch(columns + kPrefetchDistance / sizeof(BFloat));
    const Words pairs = load_interleaved(columns);
    EXPERTMESH_UNROLL
    for (int i = 0; i < Count; ++i)
      sums[i] = add_dot_bfloats(sums[i], pairs, broadcast_word(rounded[i] + 4 * pair));
  }
}
#endif

template <int Count, class Weight>
void float_tile(const Product& product, int panel, const Weight* weights, int first_input) {
  const float* inputs[Count];
  Floats sums[Count];
  EXPERTMESH_UNROLL
  for (int i = 0; i < Count; ++i) {
    inputs[i] = reinterpret_cast<const float*>(product.inputs[first_input + i]);
    sums[i] = splat(0);
  }
  ptrdiff_t done = 0;
#ifdef EXPERTMESH_BFLOAT_DOTS
  if constexpr (std::is_same_v<Weight, BFloat>)
    for (; done + 2 * kLanes <= product.matrix.columns; done += 2 * kLanes)
      add_bfloat_products(sums, weights, inputs, done);
#endif
  _Pragma("GCC unroll 4") for (ptrdiff_t k = done; k < product.matrix.columns; ++k) {
    __builtin_prefetch(weights + k * kLanes + kPrefetchDistance / sizeof(Weight));
    const Floats column = load(weights + k * kLanes);
    EXPERTMESH_UNROLL
    for (int i = 0; i < Count; ++i) sums[i] = fma(column, splat(inputs[i][k]), sums[i]);
  }
  write_tile(product, panel, first_input, sums);
}

inline void multiply(const Product& product, uint8_t* scratch) {
  if (product.matrix.quantized())
    return with_bits(product.matrix, [&](auto bits) { multiply_codes<bits()>(product, scratch); });
  for (int panel = 0; panel < product.panels; ++panel)
    with_float_panel(product.matrix, product.first_panel + panel, [&](auto* weights) {
      for_each_tile<kFloatTile>(product.input_count, [&](auto count, int first) {
        float_tile<count()>(product, panel, weights, first);
      });
    });
}

}  // namespace expertmesh::EXPERTMESH_TIER
