// The vector primitives in plain C++. This tier runs on any CPU and defines what the others compute.
#pragma once

#include <bit>
#include <cmath>
#include <concepts>
#include <cstring>

#include "simd/types.h"

// These vectors are arrays, not registers: unrolling the kernels over them takes minutes to compile.
#define EXPERTMESH_INLINE inline
#define EXPERTMESH_UNROLL _Pragma("GCC unroll 1")

namespace expertmesh::portable {

// Inputs multiplied at once: by float weights, by quantised ones, and by the KV cache.
constexpr int kFloatTile = 4;
constexpr int kCodeTile = 2;
constexpr int kPairTile = 2;

struct Floats {
  float lane[kLanes];
};

// 16 words of 32 bits. Some primitives see a word as two 16-bit halves or as four bytes.
struct Words {
  uint32_t lane[kLanes];
};

template <class Vector, class Lane>
EXPERTMESH_INLINE Vector generate(Lane lane) {
  Vector result;
  for (int i = 0; i < kLanes; ++i) result.lane[i] = lane(i);
  return result;
}

#define EXPERTMESH_LANES(Vector, expression) \
  generate<Vector>([&]([[maybe_unused]] int i) { return expression; })

inline float widen(Half half) {
  const float magnitude = std::bit_cast<float>(uint32_t(half.bits & 0x7fff) << 13) * 0x1p112f;
  const uint32_t special = (half.bits & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
  return std::bit_cast<float>(std::bit_cast<uint32_t>(magnitude) | special |
                              uint32_t(half.bits & 0x8000) << 16);
}

inline Floats splat(float value) { return EXPERTMESH_LANES(Floats, value); }
inline Floats load(const float* from) { return EXPERTMESH_LANES(Floats, from[i]); }
inline Floats load(const Half* from) { return EXPERTMESH_LANES(Floats, widen(from[i])); }
inline Floats load(const BFloat* from) {
  return EXPERTMESH_LANES(Floats, std::bit_cast<float>(uint32_t(from[i].bits) << 16));
}
inline void store(float* to, Floats a) { std::memcpy(to, &a, sizeof a); }
inline void add_to(double* sums, Floats a) {
  for (int i = 0; i < kLanes; ++i) sums[i] += a.lane[i];
}

inline Floats operator+(Floats a, Floats b) { return EXPERTMESH_LANES(Floats, a.lane[i] + b.lane[i]); }
inline Floats operator-(Floats a, Floats b) { return EXPERTMESH_LANES(Floats, a.lane[i] - b.lane[i]); }
inline Floats operator*(Floats a, Floats b) { return EXPERTMESH_LANES(Floats, a.lane[i] * b.lane[i]); }
inline Floats operator/(Floats a, Floats b) { return EXPERTMESH_LANES(Floats, a.lane[i] / b.lane[i]); }
inline Floats fma(Floats a, Floats b, Floats c) {
  return EXPERTMESH_LANES(Floats, std::fma(a.lane[i], b.lane[i], c.lane[i]));
}
inline Floats round(Floats a) { return EXPERTMESH_LANES(Floats, std::nearbyint(a.lane[i])); }
inline Floats where_less(Floats a, Floats b, Floats yes, Floats no) {
  return EXPERTMESH_LANES(Floats, a.lane[i] < b.lane[i] ? yes.lane[i] : no.lane[i]);
}
// min and max return `b` where either operand is NaN.
inline Floats min(Floats a, Floats b) { return where_less(a, b, a, b); }
inline Floats max(Floats a, Floats b) { return where_less(b, a, a, b); }

// Lane i takes the value of lane i ^ Distance.
template <int Distance>
inline Floats exchange(Floats a) {
  return EXPERTMESH_LANES(Floats, a.lane[i ^ Distance]);
}
inline float first(Floats a) { return a.lane[0]; }

inline Words splat_word(uint32_t value) { return EXPERTMESH_LANES(Words, value); }
inline Words load_words(const uint8_t* from) {
  Words result;
  std::memcpy(&result, from, sizeof result);
  return result;
}
inline uint32_t join(int low, int high) { return uint16_t(low) | uint32_t(high) << 16; }
// 32 bytes, each widened to a half.
inline Words load_pairs(const uint8_t* from) {
  return EXPERTMESH_LANES(Words, join(from[2 * i], from[2 * i + 1]));
}
inline Words load_pairs(const int8_t* from) {
  return EXPERTMESH_LANES(Words, join(from[2 * i], from[2 * i + 1]));
}
inline void store(uint8_t* to, Words a) { std::memcpy(to, &a, sizeof a); }
// Each lane rounded to the nearest whole number. One that does not fit gives any code.
template <std::signed_integral Code>
inline void store(Code* to, Floats a) {
  for (int i = 0; i < kLanes; ++i) to[i] = Code(std::lrint(a.lane[i]));
}

inline Words operator+(Words a, Words b) { return EXPERTMESH_LANES(Words, a.lane[i] + b.lane[i]); }
inline Words operator-(Words a, Words b) { return EXPERTMESH_LANES(Words, a.lane[i] - b.lane[i]); }
inline Words operator&(Words a, Words b) { return EXPERTMESH_LANES(Words, a.lane[i] & b.lane[i]); }
inline Words operator|(Words a, Words b) { return EXPERTMESH_LANES(Words, a.lane[i] | b.lane[i]); }
inline Words operator<<(Words a, int bits) { return EXPERTMESH_LANES(Words, a.lane[i] << bits); }
inline Words operator>>(Words a, int bits) { return EXPERTMESH_LANES(Words, a.lane[i] >> bits); }

inline Floats to_floats(Words a) { return EXPERTMESH_LANES(Floats, float(int32_t(a.lane[i]))); }
inline Floats as_floats(Words a) { return std::bit_cast<Floats>(a); }
inline Words as_words(Floats a) { return std::bit_cast<Words>(a); }

inline Words add_halves(Words a, Words b) {
  return EXPERTMESH_LANES(
      Words, join(uint16_t(a.lane[i]) + uint16_t(b.lane[i]), (a.lane[i] >> 16) + (b.lane[i] >> 16)));
}
// Each half is the dot product of its two unsigned bytes in `a` and signed bytes in `b`. It must fit.
inline Words dot_bytes(Words a, Words b) {
  auto product = [&](int i, int byte) {
    return uint8_t(a.lane[i] >> 8 * byte) * int8_t(b.lane[i] >> 8 * byte);
  };
  return EXPERTMESH_LANES(Words, join(product(i, 0) + product(i, 1), product(i, 2) + product(i, 3)));
}
// Adds to each word the dot product of its two signed halves in `a` and in `b`.
inline Words add_dot_halves(Words sums, Words a, Words b) {
  auto product = [&](int i, int half) {
    return int16_t(a.lane[i] >> 16 * half) * int16_t(b.lane[i] >> 16 * half);
  };
  return EXPERTMESH_LANES(Words, sums.lane[i] + product(i, 0) + product(i, 1));
}

// Asks that a value be computed here and held in registers.
inline void hold(Words&) {}

#undef EXPERTMESH_LANES

}  // namespace expertmesh::portable
