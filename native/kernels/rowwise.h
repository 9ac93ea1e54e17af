// Kernels over one row of floats.
#pragma once

#include "kernels/layout.h"
#include "simd/vector.h"

namespace expertmesh::EXPERTMESH_TIER {

inline void rms_norm(const float* values, const float* weight, int count, float epsilon, float* out) {
  Floats squares = splat(0);
  for (int i = 0; i < count; i += kLanes) {
    const Floats part = load(values + i, count - i);
    squares = fma(part, part, squares);
  }
  const Floats inverse = splat(1 / __builtin_sqrtf(sum_of(squares) / count + epsilon));
  for (int i = 0; i < count; i += kLanes)
    store(out + i, load(values + i, count - i) * inverse * load(weight + i, count - i), count - i);
}

inline void swiglu(const float* gate_up, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats gate = load(gate_up + 2 * i), up = load(gate_up + 2 * i + kLanes);
    const Floats decay = exp2(min(splat(100), gate * splat(-kLog2E)));
    store(out + i, gate * up / (splat(1) + decay), count - i);
  }
}

inline void add_fixed_point(const float* values, float weight, int count, double* sums) {
  const Floats scale = splat(weight * kFixedPointOne);
  for (int i = 0; i < count; i += kLanes) add_to(sums + i, round(load(values + i, count - i) * scale));
}

inline float largest(const float* values, int count) {
  Floats peak = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) peak = max(load(values + i, count - i, -kInfinity), peak);
  return max_of(peak);
}

inline float exponentiate(const float* values, int count, float peak, float scale, float* out) {
  Floats sums = splat(0);
  for (int i = 0; i < count; i += kLanes) {
    const Floats part = exp2((load(values + i, count - i) - splat(peak)) * splat(scale * kLog2E));
    store(out + i, part, count - i);
    sums = sums + (count - i < kLanes ? keep_first(part, count - i) : part);
  }
  return sum_of(sums);
}

}  // namespace expertmesh::EXPERTMESH_TIER
