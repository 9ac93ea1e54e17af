// The vector primitives for AVX-512 F, BW and VNNI. simd/portable.h says what the common ones compute.
#pragma once

#include <immintrin.h>

#include "simd/types.h"

#define EXPERTMESH_INLINE inline __attribute__((always_inline))
#define EXPERTMESH_UNROLL _Pragma("GCC unroll 16")

#define EXPERTMESH_QUAD_DOTS

namespace expertmesh::EXPERTMESH_TIER {

constexpr int kFloatTile = 8;
constexpr int kCodeTile = 6;
constexpr int kPairTile = 8;

struct Floats {
  __m512 all;
};

struct Words {
  __m512i all;
};

#define EXPERTMESH_BINARY(Vector, name, intrinsic) \
  EXPERTMESH_INLINE Vector name(Vector a, Vector b) { return {intrinsic(a.all, b.all)}; }

EXPERTMESH_BINARY(Floats, operator+, _mm512_add_ps)
EXPERTMESH_BINARY(Floats, operator-, _mm512_sub_ps)
EXPERTMESH_BINARY(Floats, operator*, _mm512_mul_ps)
EXPERTMESH_BINARY(Floats, operator/, _mm512_div_ps)
EXPERTMESH_BINARY(Floats, min, _mm512_min_ps)
EXPERTMESH_BINARY(Floats, max, _mm512_max_ps)
EXPERTMESH_BINARY(Words, operator+, _mm512_add_epi32)
EXPERTMESH_BINARY(Words, operator-, _mm512_sub_epi32)
EXPERTMESH_BINARY(Words, operator&, _mm512_and_si512)
EXPERTMESH_BINARY(Words, operator|, _mm512_or_si512)
EXPERTMESH_BINARY(Words, operator^, _mm512_xor_si512)
EXPERTMESH_BINARY(Words, add_halves, _mm512_add_epi16)

#undef EXPERTMESH_BINARY

constexpr int kNearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;

EXPERTMESH_INLINE __m256i load_256(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

EXPERTMESH_INLINE Words operator<<(Words a, int bits) { return {_mm512_slli_epi32(a.all, bits)}; }
EXPERTMESH_INLINE Words operator>>(Words a, int bits) { return {_mm512_srli_epi32(a.all, bits)}; }
EXPERTMESH_INLINE Floats to_floats(Words a) { return {_mm512_cvtepi32_ps(a.all)}; }
EXPERTMESH_INLINE Floats as_floats(Words a) { return {_mm512_castsi512_ps(a.all)}; }
EXPERTMESH_INLINE Words as_words(Floats a) { return {_mm512_castps_si512(a.all)}; }

EXPERTMESH_INLINE Floats splat(float value) { return {_mm512_set1_ps(value)}; }
EXPERTMESH_INLINE Floats load(const float* from) { return {_mm512_loadu_ps(from)}; }
EXPERTMESH_INLINE Floats load(const Half* from) { return {_mm512_cvtph_ps(load_256(from))}; }
EXPERTMESH_INLINE Floats load(const BFloat* from) {
  return as_floats(Words{_mm512_cvtepu16_epi32(load_256(from))} << 16);
}
EXPERTMESH_INLINE void store(float* to, Floats a) { _mm512_storeu_ps(to, a.all); }

EXPERTMESH_INLINE Floats fma(Floats a, Floats b, Floats c) { return {_mm512_fmadd_ps(a.all, b.all, c.all)}; }
EXPERTMESH_INLINE Floats round(Floats a) { return {_mm512_roundscale_ps(a.all, kNearest)}; }
EXPERTMESH_INLINE Floats where_less(Floats a, Floats b, Floats yes, Floats no) {
  return {_mm512_mask_blend_ps(_mm512_cmp_ps_mask(a.all, b.all, _CMP_LT_OQ), no.all, yes.all)};
}

template <int Distance>
EXPERTMESH_INLINE Floats exchange(Floats a) {
  constexpr int kOrder = Distance == 2 || Distance == 8 ? 0b01'00'11'10 : 0b10'11'00'01;
  if constexpr (Distance < 4) return {_mm512_shuffle_ps(a.all, a.all, kOrder)};
  return {_mm512_shuffle_f32x4(a.all, a.all, kOrder)};
}
EXPERTMESH_INLINE float first(Floats a) { return a.all[0]; }
EXPERTMESH_INLINE void add_to(double* sums, Floats a) {
  for (int i = 0; i < kLanes; i += 8, a = exchange<8>(a))
    _mm512_storeu_pd(
        sums + i, _mm512_add_pd(_mm512_loadu_pd(sums + i), _mm512_cvtps_pd(_mm512_castps512_ps256(a.all))));
}

EXPERTMESH_INLINE Words splat_word(uint32_t value) { return {_mm512_set1_epi32(value)}; }
EXPERTMESH_INLINE Words load_words(const uint8_t* from) { return {_mm512_loadu_si512(from)}; }
EXPERTMESH_INLINE Words load_pairs(const uint8_t* from) { return {_mm512_cvtepu8_epi16(load_256(from))}; }
EXPERTMESH_INLINE Words load_pairs(const int8_t* from) { return {_mm512_cvtepi8_epi16(load_256(from))}; }
EXPERTMESH_INLINE void store(uint8_t* to, Words a) { _mm512_storeu_si512(to, a.all); }
EXPERTMESH_INLINE void store(int16_t* to, Floats a) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(a.all)));
}
EXPERTMESH_INLINE void store(int8_t* to, Floats a) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(a.all)));
}

EXPERTMESH_INLINE Words add_dot_halves(Words sums, Words a, Words b) {
  return {_mm512_dpwssd_epi32(sums.all, a.all, b.all)};
}

// Adds to each word the dot product of its four bytes in `codes` and its four signed bytes in `inputs`.
constexpr bool kSignedCodes = false;
EXPERTMESH_INLINE Words add_dot_bytes(Words sums, Words codes, Words inputs) {
  return {_mm512_dpbusd_epi32(sums.all, codes.all, inputs.all)};
}
// sums + a * b, where b is small and positive. Narrow promises that `a` fits in 16 bits.
template <bool Narrow>
EXPERTMESH_INLINE Words add_product(Words sums, Words a, Words b) {
  return Narrow ? add_dot_halves(sums, a, b) : sums + Words{_mm512_mullo_epi32(a.all, b.all)};
}
// Each word takes its low half from `a` and its high half from `b`: their low halves, or their high ones.
EXPERTMESH_INLINE Words join_halves(Words a, Words b, bool high) {
  return {_mm512_mask_blend_epi16(0xaaaaaaaa, (high ? a >> 16 : a).all, (high ? b : b << 16).all)};
}

#ifdef EXPERTMESH_BFLOAT_DOTS
// The 32 numbers, in order, rounded to nearest.
EXPERTMESH_INLINE Words to_bfloats(Floats a, Floats b) {
  return {__m512i(_mm512_cvtne2ps_pbh(b.all, a.all))};
}
// Word i holds from[i] and from[16 + i].
EXPERTMESH_INLINE Words load_interleaved(const BFloat* from) {
  const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  const Words order = Words{lanes} | (Words{lanes} + splat_word(kLanes)) << 16;
  return {_mm512_permutexvar_epi16(order.all, _mm512_loadu_si512(from))};
}
EXPERTMESH_INLINE Floats add_dot_bfloats(Floats sums, Words a, Words b) {
  return {_mm512_dpbf16_ps(sums.all, __m512bh(a.all), __m512bh(b.all))};
}
#endif

EXPERTMESH_INLINE void hold([[maybe_unused]] Words& a) {
#ifdef __AVX512F__  // an emulated vector fits no register
  asm volatile("" : "+v"(a.all));
#endif
}

}  // namespace expertmesh::EXPERTMESH_TIER
