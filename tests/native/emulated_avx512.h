// AVX-512 on an AVX2 CPU: SIMDe, and the conversions that Debian's version of it lacks.
#pragma once

#include <immintrin.h>

#include <array>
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

// Rounds to nearest, ties to even; the second operand comes first.
inline simde__m512i to_bfloats(simde__m512 high, simde__m512 low) {
  const auto floats = std::bit_cast<std::array<uint32_t, 32>>(Halves<simde__m512>{low, high});
  std::array<uint16_t, 32> rounded;
  for (int i = 0; i < 32; ++i) rounded[i] = (floats[i] + 0x7fff + (floats[i] >> 16 & 1)) >> 16;
  return std::bit_cast<simde__m512i>(rounded);
}

}  // namespace emulated

#define EMULATED(Out, Half, operand, call) \
  emulated::by_halves<Out, Half>(operand, [](Half half) { return call; })

#undef _mm512_cvtph_ps
#undef _mm512_cvtepi8_epi16
#undef _mm512_cvtps_pd
#undef _mm512_cvtps_epi32
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtepu8_epi16
#undef _mm512_cvtepu16_epi32
#define _mm512_cvtph_ps(a) EMULATED(simde__m512, __m128i, a, _mm256_cvtph_ps(half))
#define _mm512_cvtepi8_epi16(a) EMULATED(simde__m512i, __m128i, a, _mm256_cvtepi8_epi16(half))
#define _mm512_cvtps_pd(a) EMULATED(simde__m512d, __m128, a, _mm256_cvtps_pd(half))
#define _mm512_cvtps_epi32(a) EMULATED(simde__m512i, __m256, a, _mm256_cvtps_epi32(half))
#define _mm512_cvtepi32_ps(a) EMULATED(simde__m512, __m256i, a, _mm256_cvtepi32_ps(half))
#define _mm512_cvtepu8_epi16(a) EMULATED(simde__m512i, __m128i, a, _mm256_cvtepu8_epi16(half))
#define _mm512_cvtepu16_epi32(a) EMULATED(simde__m512i, __m128i, a, _mm256_cvtepu16_epi32(half))

#define _mm512_cvtne2ps_pbh emulated::to_bfloats

// SIMDe has this, but its alias is missing.
#undef _mm512_shuffle_f32x4
#define _mm512_shuffle_f32x4(a, b, order) simde_mm512_shuffle_f32x4(a, b, order)
