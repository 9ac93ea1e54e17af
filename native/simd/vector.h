// The primitives of the tier being compiled, and what is built from them alone.
#pragma once

#include <cstring>
#include <initializer_list>
#include <limits>
#include <type_traits>

#include EXPERTMESH_TIER_HEADER

namespace expertmesh::EXPERTMESH_TIER {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = 1.44269504f;

template <class Number>
constexpr Number smaller(Number a, Number b) {
  return a < b ? a : b;
}

template <class Number>
constexpr Number larger(Number a, Number b) {
  return a < b ? b : a;
}

// Calls `body` with `count`, which is 1 to Most, as a compile-time constant.
template <int Most, class Body>
EXPERTMESH_INLINE void with_constant(int count, Body body) {
  if (count == Most) return body(std::integral_constant<int, Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(count, body);
}

// Calls tile(count, first) over `total` inputs, in tiles of Most. The last two share what is left.
template <int Most, class Tile>
EXPERTMESH_INLINE void for_each_tile(int total, Tile tile) {
  for (int first = 0, tiles = ceil_div(total, Most); tiles > 0; --tiles) {
    const int left = total - first;
    const int count = tiles > 2 ? Most : tiles == 2 ? (left + 1) / 2 : left;
    with_constant<Most>(count, [&](auto constant) { tile(constant, first); });
    first += count;
  }
}

// Only the ends of odd-sized rows come here. Inlined, it would be most of the code.
__attribute__((noinline, cold)) inline void copy_floats(const float* from, int count, float* to) {
  for (int i = 0; i < count; ++i) to[i] = from[i];
}

// The first `count` lanes from memory, or all if there are more; the others hold `rest`.
EXPERTMESH_INLINE Floats load(const float* from, int count, float rest = 0) {
  if (count >= kLanes) [[likely]]
    return load(from);
  float lanes[kLanes];
  store(lanes, splat(rest));
  copy_floats(from, count, lanes);
  return load(lanes);
}

EXPERTMESH_INLINE void store(float* to, Floats a, int count) {
  if (count >= kLanes) [[likely]]
    return store(to, a);
  float lanes[kLanes];
  store(lanes, a);
  copy_floats(lanes, count, to);
}

// Zero in all lanes but the first `count`.
EXPERTMESH_INLINE Floats keep_first(Floats a, int count) {
  static constexpr float kIndexes[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return where_less(load(kIndexes), splat(count), a, splat(0));
}

EXPERTMESH_INLINE Words load_pairs(const int16_t* from) {
  return load_words(reinterpret_cast<const uint8_t*>(from));
}

// The four bytes at `from`, in every word.
EXPERTMESH_INLINE Words broadcast_word(const void* from) {
  uint32_t word;
  std::memcpy(&word, from, sizeof word);
  return splat_word(word);
}

EXPERTMESH_INLINE Floats abs(Floats a) { return as_floats(as_words(a) & splat_word(0x7fffffff)); }
// NaN becomes `low`.
EXPERTMESH_INLINE Floats clamp(Floats a, float low, float high) {
  return min(max(a, splat(low)), splat(high));
}

// For positive numbers.
EXPERTMESH_INLINE Floats round_up_to_bfloat(Floats a) {
  return as_floats((as_words(a) + splat_word(0xffff)) & splat_word(0xffff0000));
}

template <class Combine>
EXPERTMESH_INLINE float reduce(Floats a, Combine combine) {
  a = combine(a, exchange<8>(a));
  a = combine(a, exchange<4>(a));
  a = combine(a, exchange<2>(a));
  return first(combine(a, exchange<1>(a)));
}
EXPERTMESH_INLINE float sum_of(Floats a) {
  return reduce(a, [](Floats x, Floats y) { return x + y; });
}
EXPERTMESH_INLINE float max_of(Floats a) {
  return reduce(a, [](Floats x, Floats y) { return max(x, y); });
}

// 2 to the power x, for x up to 127, within 3e-7 of its value. Below -100 it stays at 2^-100, so that
// products with it do not become denormal.
EXPERTMESH_INLINE Floats exp2(Floats x) {
  const Floats shifter = splat(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
  x = max(splat(-100), x);
  const Floats shifted = x + shifter;
  const Floats fraction = x - (shifted - shifter);
  Floats power = splat(1.32647272e-3f);
  for (float coefficient : {9.67151265e-3f, 5.55073374e-2f, 2.40222421e-1f, 6.93146978e-1f, 1.0f})
    power = fma(power, fraction, splat(coefficient));
  return as_floats(as_words(power) + (as_words(shifted) << 23));
}

}  // namespace expertmesh::EXPERTMESH_TIER
