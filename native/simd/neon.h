// The vector primitives for 64-bit Arm, with or without dot products. simd/portable.h says what the common
// ones compute, and simd/avx512.h the others.
#pragma once

#include <arm_neon.h>

#include "simd/types.h"

#define EXPERTMESH_INLINE inline __attribute__((always_inline))
#define EXPERTMESH_UNROLL _Pragma("GCC unroll 16")

#ifdef __ARM_FEATURE_DOTPROD
#define EXPERTMESH_QUAD_DOTS
#endif

namespace expertmesh::EXPERTMESH_TIER {

constexpr int kFloatTile = 6;
constexpr int kCodeTile = 3;
constexpr int kPairTile = 4;

struct Floats {
  float32x4_t part[4];
};

struct Words {
  uint32x4_t part[4];
};

// A vector whose part i is `expression`.
#define EXPERTMESH_PART(number, expression) \
  [&](const int i [[maybe_unused]]) __attribute__((always_inline)) { return expression; }(number)
#define EXPERTMESH_PARTS(expression)                                                                  \
  {                                                                                                   \
    {                                                                                                 \
      EXPERTMESH_PART(0, expression), EXPERTMESH_PART(1, expression), EXPERTMESH_PART(2, expression), \
          EXPERTMESH_PART(3, expression)                                                              \
    }                                                                                                 \
  }

EXPERTMESH_INLINE const uint16_t* bits_of(const void* from) { return static_cast<const uint16_t*>(from); }
EXPERTMESH_INLINE int32x4_t signed_of(uint32x4_t a) { return vreinterpretq_s32_u32(a); }
EXPERTMESH_INLINE int16x8_t halves_of(uint32x4_t a) { return vreinterpretq_s16_u32(a); }

EXPERTMESH_INLINE Floats splat(float value) { return EXPERTMESH_PARTS(vdupq_n_f32(value)); }
EXPERTMESH_INLINE Floats load(const float* from) { return EXPERTMESH_PARTS(vld1q_f32(from + 4 * i)); }
EXPERTMESH_INLINE Floats load(const Half* from) {
  return EXPERTMESH_PARTS(vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(bits_of(from + 4 * i)))));
}
EXPERTMESH_INLINE Floats load(const BFloat* from) {
  return EXPERTMESH_PARTS(vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(bits_of(from + 4 * i)), 16)));
}
EXPERTMESH_INLINE void store(float* to, Floats a) {
  for (int i = 0; i < 4; ++i) vst1q_f32(to + 4 * i, a.part[i]);
}
EXPERTMESH_INLINE void add_to(double* sums, Floats a) {
  for (int i = 0; i < 4; ++i, sums += 4) {
    vst1q_f64(sums, vld1q_f64(sums) + vcvt_f64_f32(vget_low_f32(a.part[i])));
    vst1q_f64(sums + 2, vld1q_f64(sums + 2) + vcvt_high_f64_f32(a.part[i]));
  }
}

EXPERTMESH_INLINE Floats operator+(Floats a, Floats b) { return EXPERTMESH_PARTS(a.part[i] + b.part[i]); }
EXPERTMESH_INLINE Floats operator-(Floats a, Floats b) { return EXPERTMESH_PARTS(a.part[i] - b.part[i]); }
EXPERTMESH_INLINE Floats operator*(Floats a, Floats b) { return EXPERTMESH_PARTS(a.part[i] * b.part[i]); }
EXPERTMESH_INLINE Floats operator/(Floats a, Floats b) { return EXPERTMESH_PARTS(a.part[i] / b.part[i]); }
EXPERTMESH_INLINE Floats fma(Floats a, Floats b, Floats c) {
  return EXPERTMESH_PARTS(vfmaq_f32(c.part[i], a.part[i], b.part[i]));
}
EXPERTMESH_INLINE Floats round(Floats a) { return EXPERTMESH_PARTS(vrndnq_f32(a.part[i])); }
EXPERTMESH_INLINE Floats where_less(Floats a, Floats b, Floats yes, Floats no) {
  return EXPERTMESH_PARTS(vbslq_f32(vcltq_f32(a.part[i], b.part[i]), yes.part[i], no.part[i]));
}
// The instructions of these names treat NaN otherwise.
EXPERTMESH_INLINE Floats min(Floats a, Floats b) { return where_less(a, b, a, b); }
EXPERTMESH_INLINE Floats max(Floats a, Floats b) { return where_less(b, a, a, b); }

template <int Distance>
EXPERTMESH_INLINE Floats exchange(Floats a) {
  if constexpr (Distance == 1) return EXPERTMESH_PARTS(vrev64q_f32(a.part[i]));
  if constexpr (Distance == 2) return EXPERTMESH_PARTS(vextq_f32(a.part[i], a.part[i], 2));
  return EXPERTMESH_PARTS(a.part[i ^ Distance / 4]);
}
EXPERTMESH_INLINE float first(Floats a) { return vgetq_lane_f32(a.part[0], 0); }

EXPERTMESH_INLINE Words splat_word(uint32_t value) { return EXPERTMESH_PARTS(vdupq_n_u32(value)); }
EXPERTMESH_INLINE Words load_words(const uint8_t* from) {
  return EXPERTMESH_PARTS(vreinterpretq_u32_u8(vld1q_u8(from + 16 * i)));
}
EXPERTMESH_INLINE Words load_pairs(const uint8_t* from) {
  return EXPERTMESH_PARTS(vreinterpretq_u32_u16(vmovl_u8(vld1_u8(from + 8 * i))));
}
EXPERTMESH_INLINE Words load_pairs(const int8_t* from) {
  return EXPERTMESH_PARTS(vreinterpretq_u32_s16(vmovl_s8(vld1_s8(from + 8 * i))));
}
EXPERTMESH_INLINE void store(uint8_t* to, Words a) {
  for (int i = 0; i < 4; ++i) vst1q_u8(to + 16 * i, vreinterpretq_u8_u32(a.part[i]));
}
EXPERTMESH_INLINE int16x8_t to_halves(float32x4_t a, float32x4_t b) {
  return vcombine_s16(vmovn_s32(vcvtnq_s32_f32(a)), vmovn_s32(vcvtnq_s32_f32(b)));
}
EXPERTMESH_INLINE void store(int16_t* to, Floats a) {
  for (int i = 0; i < 4; i += 2) vst1q_s16(to + 4 * i, to_halves(a.part[i], a.part[i + 1]));
}
EXPERTMESH_INLINE void store(int8_t* to, Floats a) {
  for (int i = 0; i < 4; i += 2) vst1_s8(to + 4 * i, vmovn_s16(to_halves(a.part[i], a.part[i + 1])));
}

EXPERTMESH_INLINE Words operator+(Words a, Words b) { return EXPERTMESH_PARTS(a.part[i] + b.part[i]); }
EXPERTMESH_INLINE Words operator-(Words a, Words b) { return EXPERTMESH_PARTS(a.part[i] - b.part[i]); }
EXPERTMESH_INLINE Words operator&(Words a, Words b) { return EXPERTMESH_PARTS(a.part[i] & b.part[i]); }
EXPERTMESH_INLINE Words operator|(Words a, Words b) { return EXPERTMESH_PARTS(a.part[i] | b.part[i]); }
EXPERTMESH_INLINE Words operator^(Words a, Words b) { return EXPERTMESH_PARTS(a.part[i] ^ b.part[i]); }
EXPERTMESH_INLINE Words operator<<(Words a, int bits) { return EXPERTMESH_PARTS(a.part[i] << bits); }
EXPERTMESH_INLINE Words operator>>(Words a, int bits) { return EXPERTMESH_PARTS(a.part[i] >> bits); }

EXPERTMESH_INLINE Floats to_floats(Words a) { return EXPERTMESH_PARTS(vcvtq_f32_s32(signed_of(a.part[i]))); }
EXPERTMESH_INLINE Floats as_floats(Words a) { return EXPERTMESH_PARTS(vreinterpretq_f32_u32(a.part[i])); }
EXPERTMESH_INLINE Words as_words(Floats a) { return EXPERTMESH_PARTS(vreinterpretq_u32_f32(a.part[i])); }

EXPERTMESH_INLINE Words add_halves(Words a, Words b) {
  return EXPERTMESH_PARTS(vreinterpretq_u32_s16(halves_of(a.part[i]) + halves_of(b.part[i])));
}
EXPERTMESH_INLINE uint32x4_t add_dot_halves(int32x4_t sums, int32x4_t a, int32x4_t b) {
  return vreinterpretq_u32_s32(
      vmlal_s16(vmlal_s16(sums, vmovn_s32(a), vmovn_s32(b)), vshrn_n_s32(a, 16), vshrn_n_s32(b, 16)));
}
EXPERTMESH_INLINE Words add_dot_halves(Words sums, Words a, Words b) {
  return EXPERTMESH_PARTS(
      add_dot_halves(signed_of(sums.part[i]), signed_of(a.part[i]), signed_of(b.part[i])));
}

#ifdef EXPERTMESH_QUAD_DOTS
constexpr bool kSignedCodes = true;
EXPERTMESH_INLINE Words add_dot_bytes(Words sums, Words codes, Words inputs) {
  return EXPERTMESH_PARTS(vreinterpretq_u32_s32(vdotq_s32(
      signed_of(sums.part[i]), vreinterpretq_s8_u32(codes.part[i]), vreinterpretq_s8_u32(inputs.part[i]))));
}
template <bool Narrow>
EXPERTMESH_INLINE Words add_product(Words sums, Words a, Words b) {
  return EXPERTMESH_PARTS(vmlaq_u32(sums.part[i], a.part[i], b.part[i]));
}
EXPERTMESH_INLINE Words join_halves(Words a, Words b, bool high) {
  return EXPERTMESH_PARTS(
      vreinterpretq_u32_s16(high ? vtrn2q_s16(halves_of(a.part[i]), halves_of(b.part[i]))
                                 : vtrn1q_s16(halves_of(a.part[i]), halves_of(b.part[i]))));
}
#else
EXPERTMESH_INLINE uint32x4_t dot_bytes(uint32x4_t a, uint32x4_t b) {
  const uint16x8_t codes = vreinterpretq_u16_u32(a);
  const int16x8_t low = vreinterpretq_s16_u16(codes & 255), high = vreinterpretq_s16_u16(codes >> 8);
  return vreinterpretq_u32_s16(vmlaq_s16(low * (vshlq_n_s16(halves_of(b), 8) >> 8), high, halves_of(b) >> 8));
}
EXPERTMESH_INLINE Words dot_bytes(Words a, Words b) {
  return EXPERTMESH_PARTS(dot_bytes(a.part[i], b.part[i]));
}
#endif

EXPERTMESH_INLINE void hold(Words& a) {
  asm volatile("" : "+w"(a.part[0]), "+w"(a.part[1]), "+w"(a.part[2]), "+w"(a.part[3]));
}

#undef EXPERTMESH_PARTS
#undef EXPERTMESH_PART

}  // namespace expertmesh::EXPERTMESH_TIER
