// AVX-512 on an AVX2 CPU: SIMDe, and the conversions that Debian's version of it lacks.
#pragma once

#include <immintrin.h>

#include <bit>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

namespace emulated {

template <class Half>
struct Halves {
  Half low, high;
};

// Applies the 256-bit form of a conversion to each half of its operand.
template <class Out, class Half, class In, class Convert>
Out by_halves(In operand, Convert convert) {
  const auto [low, high] = std::bit_cast<Halves<Half>>(operand);
  return std::bit_cast<Out>(Halves<decltype(convert(low))>{convert(low), convert(high)});
}

}  // namespace emulated

#define EMULATED(Out, Half, operand, call) \
  emulated::by_halves<Out, Half>(operand, [](Half half) { return call; })

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtps_pd
#undef _mm512_cvtps_epi32
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtepu8_epi16
#undef _mm512_cvtepu16_epi32
#define _mm512_cvtph_ps(a) EMULATED(simde__m512, __m128i, a, _mm256_cvtph_ps(half))
#define _mm512_cvtps_ph(a, rounding) EMULATED(__m256i, __m256, a, _mm256_cvtps_ph(half, rounding))
#define _mm512_cvtps_pd(a) EMULATED(simde__m512d, __m128, a, _mm256_cvtps_pd(half))
#define _mm512_cvtps_epi32(a) EMULATED(simde__m512i, __m256, a, _mm256_cvtps_epi32(half))
#define _mm512_cvtepi32_ps(a) EMULATED(simde__m512, __m256i, a, _mm256_cvtepi32_ps(half))
#define _mm512_cvtepu8_epi16(a) EMULATED(simde__m512i, __m128i, a, _mm256_cvtepu8_epi16(half))
#define _mm512_cvtepu16_epi32(a) EMULATED(simde__m512i, __m128i, a, _mm256_cvtepu16_epi32(half))

// SIMDe has these, but their aliases are wrong or missing.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16(a, b) simde_mm512_madd_epi16(a, b)
#undef _mm512_shuffle_f32x4
#define _mm512_shuffle_f32x4(a, b, order) simde_mm512_shuffle_f32x4(a, b, order)
