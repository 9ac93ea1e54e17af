// Reading and writing one span of a quantised panel.
//
// 8-bit codes are stored a quad to a vector. Narrower ones have their low nibbles two quads to a vector,
// and then their remaining bits, as many quads to a vector as fit.
#pragma once

#include "kernels/layout.h"
#include "simd/vector.h"

namespace expertmesh::EXPERTMESH_TIER {

constexpr uint32_t kEveryByte = 0x01010101;
constexpr uint32_t kEveryHalf = 0x00010001;

// Calls `body` with the bits of a quantised matrix as a compile-time constant.
template <class Body>
EXPERTMESH_INLINE void with_bits(const Matrix& matrix, Body body) {
  if (matrix.format == Format::q4) return body(std::integral_constant<int, 4>{});
  if (matrix.format == Format::q5) return body(std::integral_constant<int, 5>{});
  if (matrix.format == Format::q6) return body(std::integral_constant<int, 6>{});
  body(std::integral_constant<int, 8>{});
}

// A span as it is stored. steps() and zeros() hold a row's two groups in the halves of its word.
template <int Bits>
struct PackedSpan {
  static constexpr int kBytes = span_bytes(Bits);
  static constexpr int kHighBits = Bits - 4;
  const uint8_t* bytes;

  EXPERTMESH_INLINE Words steps() const {
    return (load_pairs(bytes) & splat_word(15 * kEveryHalf)) | splat_word(kLeastStep * kEveryHalf);
  }
  EXPERTMESH_INLINE Words zeros() const {
    const Words shifts = load_pairs(bytes) >> 4 & splat_word(15 * kEveryHalf);
    return ((steps() + shifts) << (Bits - 1)) - splat_word(zero_bias(Bits) * kEveryHalf);
  }
  EXPERTMESH_INLINE Words quad(int index) const {
    if constexpr (Bits == 8) return vector(index);
    const Words low = (index % 2 ? vector(index / 2) >> 4 : vector(index / 2)) & splat_word(15 * kEveryByte);
    if constexpr (Bits == 4) return low;
    const int bit = index * kHighBits % 8;
    const Words plane = vector(kQuads / 2 + index * kHighBits / 8);
    const Words moved = bit < 4 ? plane << (4 - bit) : plane >> (bit - 4);
    return low | (moved & splat_word(((1 << Bits) - 16) * kEveryByte));
  }

  static void write_quads(const Words (&quads)[kQuads], uint8_t* span) {
    Words vectors[2 * Bits];
    for (Words& vector : vectors) vector = splat_word(0);
    auto put = [&](int index, Words bits) { vectors[index] = vectors[index] | bits; };
    for (int i = 0; i < kQuads; ++i) {
      if constexpr (Bits == 8) {
        put(i, quads[i]);
      } else {
        put(i / 2, (quads[i] & splat_word(15 * kEveryByte)) << 4 * (i % 2));
        if constexpr (Bits > 4)
          put(kQuads / 2 + i * kHighBits / 8, (quads[i] >> 4 & splat_word(15 * kEveryByte))
                                                  << i * kHighBits % 8);
      }
    }
    for (int i = 0; i < 2 * Bits; ++i) store(span + kGroupBytes + i * kVectorBytes, vectors[i]);
  }

 private:
  EXPERTMESH_INLINE Words vector(int index) const {
    return load_words(bytes + kGroupBytes + index * kVectorBytes);
  }
};

}  // namespace expertmesh::EXPERTMESH_TIER
