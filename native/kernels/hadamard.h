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

// One stage of the transform, over two vectors.
EXPERTMESH_INLINE void store_butterfly(Floats a, Floats b, float* out, int stride) {
  store(out, a + b);
  store(out + stride, a - b);
}

// Two stages of the transform, over four vectors.
EXPERTMESH_INLINE void store_butterflies(const Floats (&part)[4], float* out, int stride) {
  const Floats a = part[0] + part[1], b = part[0] - part[1], c = part[2] + part[3], d = part[2] - part[3];
  store(out, a + c);
  store(out + stride, b + d);
  store(out + 2 * stride, a - c);
  store(out + 3 * stride, b - d);
}

// The Walsh-Hadamard transform of the vectors source(0), source(16) and so on. It is not normalised:
// applied twice, it multiplies by `size`.
template <class Source>
EXPERTMESH_INLINE void hadamard(Source source, int size, float* out) {
  auto vector = [&](int at) __attribute__((always_inline)) {
    return butterfly<4>(butterfly<2>(butterfly<1>(butterfly<8>(source(at)))));
  };
  if (size == kLanes) return store(out, vector(0));
  if (size == 2 * kLanes) return store_butterfly(vector(0), vector(kLanes), out, kLanes);
  Floats part[4];
  for (int start = 0; start < size; start += kSpan) {
    EXPERTMESH_UNROLL
    for (int i = 0; i < 4; ++i) part[i] = vector(start + i * kLanes);
    store_butterflies(part, out + start, kLanes);
  }
  for (float* at = out; at < out + kSpan; at += kLanes) {
    if (size == 4 * kSpan) {
      EXPERTMESH_UNROLL
      for (int i = 0; i < 4; ++i) part[i] = load(at + i * kSpan);
      store_butterflies(part, at, kSpan);
    } else if (size == 2 * kSpan) {
      store_butterfly(load(at), load(at + kSpan), at, kSpan);
    }
  }
}

// Rotates a block of which only the first `count` values exist.
EXPERTMESH_INLINE void rotate_block(const float* values, int count, int size, float* out) {
  if (count < size) {
    for (int i = 0; i < size; ++i) out[i] = i < count ? values[i] : 0;
    values = out;
  }
  hadamard([&](int i) { return load(values + i) * load(kSigns.values + i); }, size, out);
}

}  // namespace expertmesh::EXPERTMESH_TIER
