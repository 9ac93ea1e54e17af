// The products of one span of codes with several inputs. They are whole numbers, so the two ways of
// summing them, by pairs of bytes and by quads, give one result.
#pragma once

#include "kernels/codes.h"

namespace expertmesh::EXPERTMESH_TIER {

#ifndef EXPERTMESH_QUAD_DOTS

template <int Bits>
EXPERTMESH_INLINE Words operand(PackedSpan<Bits> span, int quad) {
  return span.quad(quad);
}
template <int Bits>
EXPERTMESH_INLINE Words operand_zeros(PackedSpan<Bits> span) {
  return span.zeros();
}
EXPERTMESH_INLINE Floats in_operand_order(Floats inputs) { return inputs; }

// totals[input] += the products of one span with the codes at inputs[input] + offset, before zero points.
// Calls before_quad(quad) along the way.
template <int Bits, int Count, class Span, class Hook>
EXPERTMESH_INLINE void add_span(Words (&totals)[Count], Span span, const uint8_t* const (&inputs)[Count],
                                ptrdiff_t offset, Hook before_quad) {
  constexpr int kRun = Bits == 8   ? 1
                       : Bits == 6 ? kQuads / 2
                                   : kQuads;  // quads whose products fit in 16 bits together
  Words halves[Count], products = splat_word(0);
  auto add = [&](int quad, int i) __attribute__((always_inline)) {
    halves[i] = quad % kRun ? add_halves(halves[i], products) : products;
    if ((quad + 1) % kRun) return hold(halves[i]);
    totals[i] = add_dot_halves(totals[i], halves[i], span.steps());
    if constexpr (kRun == 1) hold(totals[i]);
  };
  EXPERTMESH_UNROLL
  for (int quad = 0; quad < kQuads; ++quad) {
    before_quad(quad);
    Words codes = operand(span, quad);
    hold(codes);
    EXPERTMESH_UNROLL
    for (int i = 0; i < Count; ++i) {
      // Each product is added once the next has been started, so that the addition seldom waits.
      Words next = dot_bytes(codes, broadcast_word(inputs[i] + offset + 4 * quad));
      hold(next);
      if (quad || i) add(i ? quad : quad - 1, (i ? i : Count) - 1);
      products = next;
    }
  }
  add(kQuads - 1, Count - 1);
}

#else

// An instruction that sums four bytes needs them from one group. So of two stored quads, the even operand
// takes the first group's halves and the odd one the second's, and inputs are put in the same order.
template <int Bits>
EXPERTMESH_INLINE Words operand(PackedSpan<Bits> span, int quad) {
  const Words codes = join_halves(span.quad(quad & ~1), span.quad(quad | 1), quad % 2);
  return Bits == 8 && kSignedCodes ? codes ^ splat_word(128 * kEveryByte) : codes;
}
template <int Bits>
EXPERTMESH_INLINE Words operand_zeros(PackedSpan<Bits> span) {
  const Words minus_128_steps = add_halves((span.steps() << 7) ^ splat_word(~0u), splat_word(kEveryHalf));
  return Bits == 8 && kSignedCodes ? add_halves(span.zeros(), minus_128_steps) : span.zeros();
}
EXPERTMESH_INLINE Floats in_operand_order(Floats inputs) {
  static constexpr float kMoves[kLanes] = {0, 0, 1, 1, 1, 1, 0, 0, 0, 0, 1, 1, 1, 1, 0, 0};
  return where_less(splat(0), load(kMoves), exchange<4>(exchange<2>(inputs)), inputs);
}

template <int Bits, int Count, class Span, class Hook>
EXPERTMESH_INLINE void add_span(Words (&totals)[Count], Span span, const uint8_t* const (&inputs)[Count],
                                ptrdiff_t offset, Hook before_quad) {
  Words sums[Count][2];
  EXPERTMESH_UNROLL
  for (int quad = 0; quad < kQuads; ++quad) {
    before_quad(quad);
    Words codes = operand(span, quad);
    hold(codes);
    EXPERTMESH_UNROLL
    for (int i = 0; i < Count; ++i) {
      Words& sum = sums[i][quad % 2];
      sum =
          add_dot_bytes(quad < 2 ? splat_word(0) : sum, codes, broadcast_word(inputs[i] + offset + 4 * quad));
    }
  }
  const Words steps[] = {span.steps() & splat_word(0xffff), span.steps() >> 16};
  EXPERTMESH_UNROLL
  for (int i = 0; i < 2 * Count; ++i)
    totals[i / 2] = add_product<Bits <= 5>(totals[i / 2], sums[i / 2][i % 2], steps[i % 2]);
}

#endif

// A span decoded once, for products with many inputs.
struct UnpackedSpan {
  static constexpr int kBytes = (2 + kQuads) * kVectorBytes;
  const uint8_t* bytes;

  EXPERTMESH_INLINE Words steps() const { return load_words(bytes); }
  friend EXPERTMESH_INLINE Words operand_zeros(UnpackedSpan span) {
    return load_words(span.bytes + kVectorBytes);
  }
  friend EXPERTMESH_INLINE Words operand(UnpackedSpan span, int quad) {
    return load_words(span.bytes + (2 + quad) * kVectorBytes);
  }

  template <int Bits>
  EXPERTMESH_INLINE static void write(PackedSpan<Bits> span, uint8_t* to) {
    store(to, span.steps());
    store(to + kVectorBytes, operand_zeros(span));
    EXPERTMESH_UNROLL
    for (int i = 0; i < kQuads; ++i) store(to + (2 + i) * kVectorBytes, operand(span, i));
  }
};

}  // namespace expertmesh::EXPERTMESH_TIER
