// Matrix products. One tile kernel for floats and one for codes serve any number of inputs, so an output
// does not depend on what it was multiplied beside.
#pragma once

#include "kernels/kernels.h"
#include "kernels/quantize.h"

namespace expertmesh::EXPERTMESH_TIER {

constexpr int kCacheLine = 64;
constexpr int kPrefetchDistance = 2048;

// sums[input] += weights[k] * inputs[input][k] for k below `depth`. Prefetches as much from `ahead`.
template <int Count, class Weight>
EXPERTMESH_INLINE void add_products(Floats (&sums)[Count], const Weight* weights,
                                    const float* const (&inputs)[Count], int depth, const void* ahead) {
  _Pragma("GCC unroll 4") for (ptrdiff_t k = 0; k < depth; ++k) {
    __builtin_prefetch(static_cast<const Weight*>(ahead) + k * kLanes);
    const Floats column = load(weights + k * kLanes);
    EXPERTMESH_UNROLL
    for (int i = 0; i < Count; ++i) sums[i] = fma(column, splat(inputs[i][k]), sums[i]);
  }
}

template <int Count>
EXPERTMESH_INLINE void write_tile(const Product& product, int panel, int first_input,
                                  const Floats (&sums)[Count]) {
  const int rows = product.matrix.rows - (product.first_panel + panel) * kLanes;
  EXPERTMESH_UNROLL
  for (int i = 0; i < Count; ++i) {
    float* out = product.out + (first_input + i) * product.out_stride + panel * kLanes;
    store(out, product.add_scaled ? fma(sums[i], splat(*product.add_scaled), load(out, rows)) : sums[i],
          rows);
  }
}

template <int Count, class Weight>
void float_tile(const Product& product, int panel, const Weight* weights, int first_input) {
  const float* inputs[Count];
  Floats sums[Count];
  EXPERTMESH_UNROLL
  for (int i = 0; i < Count; ++i) {
    inputs[i] = reinterpret_cast<const float*>(product.inputs[first_input + i]);
    sums[i] = splat(0);
  }
  add_products(sums, weights, inputs, product.matrix.columns, weights + kPrefetchDistance / sizeof(Weight));
  write_tile(product, panel, first_input, sums);
}

// Walks ahead of the weights being multiplied, and on into those that follow them.
struct Prefetcher {
  const uint8_t *next, *end, *following;

  template <int Lines>
  EXPERTMESH_INLINE void advance(int bytes) {
    if (next >= end) [[unlikely]]
      next = following, end = following + (1 << 30);
    EXPERTMESH_UNROLL
    for (int line = 0; line < Lines; ++line) __builtin_prefetch(next + line * kCacheLine);
    next += bytes;
  }
};

// totals[input] += the products of one span with the codes at inputs[input] + offset, before zero points.
template <int Bits, int Count, class Span>
EXPERTMESH_INLINE void add_span(Words (&totals)[Count], Span span, const uint8_t* const (&inputs)[Count],
                                ptrdiff_t offset) {
  constexpr int kRun = kQuads >> (Bits - 4);  // quads whose products fit in 16 bits together
  EXPERTMESH_UNROLL
  for (int start = 0; start < kQuads; start += kRun) {
    Words halves[Count];
    EXPERTMESH_UNROLL
    for (int quad = start; quad < start + kRun; ++quad) {
      Words codes = span.quad(quad);
      hold(codes);
      EXPERTMESH_UNROLL
      for (int i = 0; i < Count; ++i) {
        const Words products = dot_bytes(codes, broadcast_word(inputs[i] + offset + 4 * quad));
        halves[i] = quad == start ? products : add_halves(halves[i], products);
        if (quad + 1 < start + kRun) {
          hold(halves[i]);
        } else {
          totals[i] = totals[i] + dot_halves(halves[i], span.steps());
          if constexpr (kRun == 1) hold(totals[i]);
        }
      }
    }
  }
}

// A tile over `weights`, a panel made of Spans. It prefetches Lines cache lines for each span, and moves
// `prefetcher` on by `pace` bytes.
template <int Bits, int Count, class Span, int Lines>
__attribute__((noinline)) void code_tile(const Product& product, int panel, const uint8_t* weights,
                                         int first_input, Prefetcher& shared_prefetcher, int pace) {
  const int size = product.matrix.block(), blocks = product.matrix.blocks();
  Prefetcher prefetcher = shared_prefetcher;
  const uint8_t* inputs[Count];
  Floats sums[Count];
  EXPERTMESH_UNROLL
  for (int i = 0; i < Count; ++i) inputs[i] = product.inputs[first_input + i], sums[i] = splat(0);

  for (int block = 0; block < blocks; ++block) {
    const auto* scales = reinterpret_cast<const BFloat*>(weights);
    weights += kScaleBytes;
    Words totals[Count];
    EXPERTMESH_UNROLL
    for (int i = 0; i < Count; ++i) totals[i] = splat_word(0);
    for (int start = 0; start < size; start += kSpan, weights += Span::kBytes) {
      prefetcher.advance<Lines>(pace);
      const Span span{weights};
      add_span<Bits>(totals, span, inputs, start);
      const Words zeros = span.zeros();
      EXPERTMESH_UNROLL
      for (int i = 0; i < Count; ++i)
        totals[i] = totals[i] + dot_halves(zeros, broadcast_word(inputs[i] + size + start / kSpan * 4));
    }
    EXPERTMESH_UNROLL
    for (int i = 0; i < Count; ++i) {
      const float input_scale = reinterpret_cast<const InputTrailer*>(inputs[i] + size)->scale;
      sums[i] = fma(to_floats(totals[i]), load(scales) * splat(input_scale), sums[i]);
      inputs[i] += size + sizeof(InputTrailer);
    }
  }
  shared_prefetcher = prefetcher;
  write_tile(product, panel, first_input, sums);
}

template <int Bits>
void unpack_panel(const Matrix& matrix, const uint8_t* panel, uint8_t* out) {
  for (int block = 0; block < matrix.blocks(); ++block) {
    std::memcpy(out, panel, kScaleBytes);
    panel += kScaleBytes, out += kScaleBytes;
    for (int start = 0; start < matrix.block(); start += kSpan) {
      UnpackedSpan::write(PackedSpan<Bits>{panel}, out);
      panel += PackedSpan<Bits>::kBytes, out += UnpackedSpan::kBytes;
    }
  }
}

// Calls tile(count, first) over `total` inputs, in tiles of at most Most and of nearly equal size.
template <int Most, class Tile>
EXPERTMESH_INLINE void for_each_tile(int total, Tile tile) {
  for (int first = 0, tiles = ceil_div(total, Most); tiles > 0; --tiles) {
    const int left = total - first;
    const int count = tiles > 2 ? Most : tiles == 2 ? (left + 1) / 2 : left;
    with_constant<Most>(count, [&](auto constant) { tile(constant, first); });
    first += count;
  }
}

template <int Bits>
void multiply_codes(const Product& product, uint8_t* scratch) {
  constexpr int kSpanLines = ceil_div(span_bytes(Bits) + kScaleBytes, kCacheLine);
  const Matrix& matrix = product.matrix;
  const int tiles = ceil_div(product.input_count, kCodeTile);
  const bool unpack = tiles > 3;
  const uint8_t* end = matrix.panel(product.first_panel + product.panels);
  const int pace = ceil_div(matrix.block_bytes(), matrix.block() / kSpan * tiles);
  for (int panel = 0; panel < product.panels; ++panel) {
    const uint8_t* weights = matrix.panel(product.first_panel + panel);
    // One tile streams just ahead of itself. Several share the fetching of the next panel.
    const uint8_t* ahead =
        weights + (tiles == 1 ? smaller<size_t>(kPrefetchDistance, end - weights) : matrix.panel_bytes());
    Prefetcher prefetcher{ahead, end, product.following ? product.following : end};
    if (unpack) unpack_panel<Bits>(matrix, weights, scratch);
    for_each_tile<kCodeTile>(product.input_count, [&](auto count, int first) {
      if (unpack)
        code_tile<Bits, count(), UnpackedSpan, 2>(product, panel, scratch, first, prefetcher, pace);
      else
        code_tile<Bits, count(), PackedSpan<Bits>, kSpanLines>(product, panel, weights, first, prefetcher,
                                                               pace);
    });
  }
}

inline void multiply(const Product& product, uint8_t* scratch) {
  if (product.matrix.quantized())
    return with_bits(product.matrix, [&](auto bits) { multiply_codes<bits()>(product, scratch); });
  for (int panel = 0; panel < product.panels; ++panel)
    with_float_panel(product.matrix, product.first_panel + panel, [&](auto* weights) {
      for_each_tile<kFloatTile>(product.input_count, [&](auto count, int first) {
        float_tile<count()>(product, panel, weights, first);
      });
    });
}

}  // namespace expertmesh::EXPERTMESH_TIER
