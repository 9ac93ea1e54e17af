// The rotation applied to quantised weights and to their inputs. It spreads outliers over a block, so
// that one scale suits all of it, and cancels in the product.
#pragma once

#include "kernels/layout.h"
#include "simd/vector.h"

namespace expertmesh::EXPERTMESH_TIER {

struct Signs {
  float values[kLargestBlock];
};

// Fixed, patternless signs: without them a constant block would rotate to a single spike.
inline constexpr Signs kSigns = [] {
  Signs signs{};
  uint32_t state = 1;
  for (float& sign : signs.values) {
    state = state * 1664525 + 1013904223;
    sign = state >> 31 ? -1 : 1;
  }
  return signs;
}();

template <int Distance>
EXPERTMESH_INLINE Floats butterfly(Floats a) {
  static constexpr Signs kUpperNegated = [] {
    Signs signs{};
    for (int lane = 0; lane < kLanes; ++lane) signs.values[lane] = lane & Distance ? -1 : 1;
    return signs;
  }();
  return fma(a, load(kUpperNegated.values), exchange<Distance>(a));
}

// The Walsh-Hadamard transform in place, unnormalised: applied twice, it multiplies by `size`.
inline void hadamard(float* values, int size) {
  for (float* span = values; span < values + size; span += kSpan) {
    Floats part[4];
    EXPERTMESH_UNROLL
    for (int i = 0; i < 4; ++i)
      part[i] = butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(load(span + i * kLanes)))));
    const Floats a = part[0] + part[1], b = part[0] - part[1], c = part[2] + part[3], d = part[2] - part[3];
    store(span, a + c);
    store(span + kLanes, b + d);
    store(span + 2 * kLanes, a - c);
    store(span + 3 * kLanes, b - d);
  }
  for (int distance = kSpan; distance < size; distance *= 2)
    for (int start = 0; start < size; start += 2 * distance)
      for (int i = start; i < start + distance; i += kLanes) {
        const Floats a = load(values + i), b = load(values + i + distance);
        store(values + i, a + b);
        store(values + i + distance, a - b);
      }
}

// Rotates a block of which only the first `count` values exist.
inline void rotate_block(const float* values, int count, int size, float* out) {
  for (int i = 0; i < size; i += kLanes)
    store(out + i, i < count ? load(values + i, count - i) * load(kSigns.values + i) : splat(0));
  hadamard(out, size);
}

}  // namespace expertmesh::EXPERTMESH_TIER
