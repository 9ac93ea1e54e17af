// The vector primitives for AVX2 with FMA and F16C. simd/portable.h says what each one computes.
#pragma once

#include <immintrin.h>

#include "simd/types.h"

#define EXPERTMESH_INLINE inline __attribute__((always_inline))
#define EXPERTMESH_UNROLL _Pragma("GCC unroll 16")

namespace expertmesh::avx2 {

constexpr int kFloatTile = 6;
constexpr int kCodeTile = 4;
constexpr int kPairTile = 4;

struct Floats {
  __m256 low, high;
};

struct Words {
  __m256i low, high;
};

#define EXPERTMESH_BINARY(Vector, name, intrinsic)               \
  EXPERTMESH_INLINE Vector name(Vector a, Vector b) {            \
    return {intrinsic(a.low, b.low), intrinsic(a.high, b.high)}; \
  }

EXPERTMESH_BINARY(Floats, operator+, _mm256_add_ps)
EXPERTMESH_BINARY(Floats, operator-, _mm256_sub_ps)
EXPERTMESH_BINARY(Floats, operator*, _mm256_mul_ps)
EXPERTMESH_BINARY(Floats, operator/, _mm256_div_ps)
EXPERTMESH_BINARY(Floats, min, _mm256_min_ps)
EXPERTMESH_BINARY(Floats, max, _mm256_max_ps)
EXPERTMESH_BINARY(Words, operator+, _mm256_add_epi32)
EXPERTMESH_BINARY(Words, operator-, _mm256_sub_epi32)
EXPERTMESH_BINARY(Words, operator&, _mm256_and_si256)
EXPERTMESH_BINARY(Words, operator|, _mm256_or_si256)
EXPERTMESH_BINARY(Words, add_halves, _mm256_add_epi16)
EXPERTMESH_BINARY(Words, dot_bytes, _mm256_maddubs_epi16)

#undef EXPERTMESH_BINARY

EXPERTMESH_INLINE Words add_dot_halves(Words sums, Words a, Words b) {
  return sums + Words{_mm256_madd_epi16(a.low, b.low), _mm256_madd_epi16(a.high, b.high)};
}

EXPERTMESH_INLINE __m128i load_128(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}
EXPERTMESH_INLINE void store_128(void* to, __m128i a) { _mm_storeu_si128(static_cast<__m128i*>(to), a); }

EXPERTMESH_INLINE Floats splat(float value) { return {_mm256_set1_ps(value), _mm256_set1_ps(value)}; }
EXPERTMESH_INLINE Floats load(const float* from) {
  return {_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8)};
}
EXPERTMESH_INLINE Floats load(const Half* from) {
  return {_mm256_cvtph_ps(load_128(from)), _mm256_cvtph_ps(load_128(from + 8))};
}
EXPERTMESH_INLINE Floats load(const BFloat* from) {
  // A broadcasting load needs no arithmetic unit, which leaves one shuffle for eight values.
  const __m256i spread = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,  //
                                           -1, 0x0908, -1, 0x0b0a, -1, 0x0d0c, -1, 0x0f0e);
  return {_mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_128(from)), spread)),
          _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_128(from + 8)), spread))};
}
EXPERTMESH_INLINE void store(float* to, Floats a) {
  _mm256_storeu_ps(to, a.low);
  _mm256_storeu_ps(to + 8, a.high);
}
EXPERTMESH_INLINE void add_to(double* sums, Floats a) {
  const __m128 quarters[] = {_mm256_castps256_ps128(a.low), _mm256_extractf128_ps(a.low, 1),
                             _mm256_castps256_ps128(a.high), _mm256_extractf128_ps(a.high, 1)};
  for (int i = 0; i < 4; ++i)
    _mm256_storeu_pd(sums + 4 * i,
                     _mm256_add_pd(_mm256_loadu_pd(sums + 4 * i), _mm256_cvtps_pd(quarters[i])));
}

EXPERTMESH_INLINE Floats fma(Floats a, Floats b, Floats c) {
  return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}
EXPERTMESH_INLINE Floats round(Floats a) {
  constexpr int kNearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
  return {_mm256_round_ps(a.low, kNearest), _mm256_round_ps(a.high, kNearest)};
}
EXPERTMESH_INLINE Floats where_less(Floats a, Floats b, Floats yes, Floats no) {
  return {_mm256_blendv_ps(no.low, yes.low, _mm256_cmp_ps(a.low, b.low, _CMP_LT_OQ)),
          _mm256_blendv_ps(no.high, yes.high, _mm256_cmp_ps(a.high, b.high, _CMP_LT_OQ))};
}

template <int Distance>
EXPERTMESH_INLINE Floats exchange(Floats a) {
  if constexpr (Distance == 8) {
    return {a.high, a.low};
  } else if constexpr (Distance == 4) {
    return {_mm256_permute2f128_ps(a.low, a.low, 1), _mm256_permute2f128_ps(a.high, a.high, 1)};
  } else {
    constexpr int kOrder = Distance == 2 ? 0b01'00'11'10 : 0b10'11'00'01;
    return {_mm256_shuffle_ps(a.low, a.low, kOrder), _mm256_shuffle_ps(a.high, a.high, kOrder)};
  }
}
EXPERTMESH_INLINE float first(Floats a) { return _mm256_cvtss_f32(a.low); }

EXPERTMESH_INLINE Words splat_word(uint32_t value) {
  return {_mm256_set1_epi32(value), _mm256_set1_epi32(value)};
}
EXPERTMESH_INLINE Words load_words(const uint8_t* from) {
  const auto* vectors = reinterpret_cast<const __m256i*>(from);
  return {_mm256_loadu_si256(vectors), _mm256_loadu_si256(vectors + 1)};
}
EXPERTMESH_INLINE Words load_pairs(const uint8_t* from) {
  return {_mm256_cvtepu8_epi16(load_128(from)), _mm256_cvtepu8_epi16(load_128(from + 16))};
}
EXPERTMESH_INLINE Words load_pairs(const int8_t* from) {
  return {_mm256_cvtepi8_epi16(load_128(from)), _mm256_cvtepi8_epi16(load_128(from + 16))};
}
EXPERTMESH_INLINE void store(uint8_t* to, Words a) {
  auto* vectors = reinterpret_cast<__m256i*>(to);
  _mm256_storeu_si256(vectors, a.low);
  _mm256_storeu_si256(vectors + 1, a.high);
}
EXPERTMESH_INLINE void store(int16_t* to, Floats a) {
  const __m256i halves = _mm256_packs_epi32(_mm256_cvtps_epi32(a.low), _mm256_cvtps_epi32(a.high));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_permute4x64_epi64(halves, 0b11'01'10'00));
}
EXPERTMESH_INLINE void store(int8_t* to, Floats a) {
  const __m256i halves = _mm256_packs_epi32(_mm256_cvtps_epi32(a.low), _mm256_cvtps_epi32(a.high));
  const __m128i bytes = _mm_packs_epi16(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
  store_128(to, _mm_shuffle_epi32(bytes, 0b11'01'10'00));
}

EXPERTMESH_INLINE Words operator<<(Words a, int bits) {
  return {_mm256_slli_epi32(a.low, bits), _mm256_slli_epi32(a.high, bits)};
}
EXPERTMESH_INLINE Words operator>>(Words a, int bits) {
  return {_mm256_srli_epi32(a.low, bits), _mm256_srli_epi32(a.high, bits)};
}

EXPERTMESH_INLINE Floats to_floats(Words a) {
  return {_mm256_cvtepi32_ps(a.low), _mm256_cvtepi32_ps(a.high)};
}
EXPERTMESH_INLINE Floats as_floats(Words a) {
  return {_mm256_castsi256_ps(a.low), _mm256_castsi256_ps(a.high)};
}
EXPERTMESH_INLINE Words as_words(Floats a) {
  return {_mm256_castps_si256(a.low), _mm256_castps_si256(a.high)};
}

// Without this GCC reloads weights for every input, and regroups integer sums until they spill.
EXPERTMESH_INLINE void hold(Words& a) {
  __m256i low = a.low, high = a.high;  // an operand that is a member would pin the whole vector to memory
  asm volatile("" : "+x"(low), "+x"(high));
  a = {low, high};
}

}  // namespace expertmesh::avx2
