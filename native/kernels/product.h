// Matrix products. One tile kernel for floats and one for codes serve any number of inputs, so an output
// does not depend on what it was multiplied beside.
#pragma once

#include "kernels/kernels.h"
#include "kernels/quantize.h"

namespace expertmesh::EXPERTMESH_TIER {

constexpr int kPrefetchDistance = 1536;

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

// Walks ahead of a run of panels as they are multiplied, and on into the weights that follow them.
struct Cursor {
  const uint8_t *next, *end, *following;

  EXPERTMESH_INLINE const uint8_t* advance(int bytes) {
    if (next >= end) [[unlikely]]
      next = following, end = following + (1 << 30);
    next += bytes;
    return next - bytes;
  }
};

// totals[input] += the products of one span with the codes at inputs[input] + offset, before zero points.
// Calls before_quad(quad) along the way.
template <int Bits, int Count, class Span, class Hook>
EXPERTMESH_INLINE void add_span(Words (&totals)[Count], Span span, const uint8_t* const (&inputs)[Count],
                                ptrdiff_t offset, Hook before_quad) {
  constexpr int kRun = kQuads >> (Bits - 4);  // quads whose products fit in 16 bits together
  EXPERTMESH_UNROLL
  for (int start = 0; start < kQuads; start += kRun) {
    Words halves[Count];
    EXPERTMESH_UNROLL
    for (int quad = start; quad < start + kRun; ++quad) {
      before_quad(quad);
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

// Panels that are multiplied together, each from a run of its own. Memory delivers a third more when two
// runs are fetched line by line in turn than it does for one run, or for bursts.
template <int Runs>
struct Strands {
  int panels[Runs];
  const uint8_t* weights[Runs];
  Cursor cursors[Runs];
  int pace;  // bytes that a cursor moves for each span
};

// A tile over panels made of Spans. Along each span it prefetches Lines cache lines from each cursor.
template <int Bits, int Count, class Span, int Lines, int Runs>
__attribute__((noinline)) void code_tile(const Product& product, Strands<Runs>& strands, int first_input) {
  const ptrdiff_t size = product.matrix.block();
  const uint8_t* inputs[Count];
  Floats sums[Runs][Count];
  EXPERTMESH_UNROLL
  for (int i = 0; i < Count; ++i) {
    inputs[i] = product.inputs[first_input + i];
    for (int run = 0; run < Runs; ++run) sums[run][i] = splat(0);
  }

  ptrdiff_t at = 0;
  for (int blocks = product.matrix.blocks(); blocks > 0; --blocks) {
    const ptrdiff_t scales_at = at;
    at += kScaleBytes;
    Words totals[Runs][Count];
    EXPERTMESH_UNROLL
    for (int i = 0; i < Runs * Count; ++i) totals[i / Count][i % Count] = splat_word(0);
    for (ptrdiff_t start = 0, sums_at = size; start < size;
         start += kSpan, sums_at += 4, at += Span::kBytes) {
      const uint8_t* ahead[Runs];
      for (int run = 0; run < Runs; ++run) ahead[run] = strands.cursors[run].advance(strands.pace);
      EXPERTMESH_UNROLL
      for (int run = 0; run < Runs; ++run) {
        const Span span{strands.weights[run] + at};
        add_span<Bits>(totals[run], span, inputs, start, [&](int quad) __attribute__((always_inline)) {
          const int slot = run * kQuads + quad;
          for (int n = ceil_div(slot * Lines, kQuads); n < ceil_div((slot + 1) * Lines, kQuads); ++n)
            __builtin_prefetch(ahead[n % Runs] + n / Runs * kCacheLine);
        });
        const Words zeros = span.zeros();
        EXPERTMESH_UNROLL
        for (int i = 0; i < Count; ++i)
          totals[run][i] = totals[run][i] + dot_halves(zeros, broadcast_word(inputs[i] + sums_at));
      }
    }
    EXPERTMESH_UNROLL
    for (int run = 0; run < Runs; ++run) {
      const Floats scales = load(reinterpret_cast<const BFloat*>(strands.weights[run] + scales_at));
      EXPERTMESH_UNROLL
      for (int i = 0; i < Count; ++i) {
        const float input_scale = reinterpret_cast<const InputTrailer*>(inputs[i] + size)->scale;
        sums[run][i] = fma(to_floats(totals[run][i]), scales * splat(input_scale), sums[run][i]);
      }
    }
    for (const uint8_t*& input : inputs) input += size + sizeof(InputTrailer);
  }
  EXPERTMESH_UNROLL
  for (int run = 0; run < Runs; ++run) write_tile(product, strands.panels[run], first_input, sums[run]);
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

// Splits `count` panels of a product evenly into Runs, and calls body(strands) for each step along them.
// The cursors start `lead` bytes ahead, and are paced to get through a panel in `tiles` tiles.
template <int Runs, class Body>
EXPERTMESH_INLINE void for_each_panel(const Product& product, int first, int count, size_t lead, int tiles,
                                      Body body) {
  const Matrix& matrix = product.matrix;
  const size_t bytes = matrix.panel_bytes(), length = count / Runs;
  const uint8_t* after =
      product.following ? product.following : matrix.panel(product.first_panel + product.panels);
  Strands<Runs> strands;
  strands.pace = ceil_div(matrix.block_bytes(), matrix.block() / kSpan * tiles);
  for (size_t step = 0; step < length; ++step) {
    for (int run = 0; run < Runs; ++run) {
      strands.panels[run] = first + run * length + step;
      const uint8_t* weights = strands.weights[run] =
          matrix.data + (product.first_panel + strands.panels[run]) * bytes;
      const uint8_t* end = weights + (length - step) * bytes;
      const uint8_t* following = after + run * length * bytes;
      strands.cursors[run] = {weights + smaller<size_t>(lead, end - weights), end, following};
    }
    body(strands);
  }
}

template <int Bits>
void multiply_codes(const Product& product, uint8_t* scratch) {
  using Packed = PackedSpan<Bits>;
  constexpr int kLines = ceil_div(Packed::kBytes + kScaleBytes, kCacheLine);
  const int tiles = ceil_div(product.input_count, kCodeTile);
  int done = 0;
  if (product.input_count <= 2) {  // bound by memory
    done = product.panels / 2 * 2;
    for_each_panel<2>(product, 0, done, kPrefetchDistance, 1, [&](Strands<2>& strands) {
      with_constant<2>(product.input_count,
                       [&](auto count) { code_tile<Bits, count(), Packed, kLines>(product, strands, 0); });
    });
  }
  // One tile streams just ahead of itself. Several share the fetching of the next panel.
  const size_t lead = tiles == 1 ? kPrefetchDistance : product.matrix.panel_bytes();
  for_each_panel<1>(product, done, product.panels - done, lead, tiles, [&](Strands<1>& strands) {
    const bool unpack = tiles > 3;
    if (unpack) {
      unpack_panel<Bits>(product.matrix, strands.weights[0], scratch);
      strands.weights[0] = scratch;
    }
    for_each_tile<kCodeTile>(product.input_count, [&](auto count, int first) {
      if (unpack)
        code_tile<Bits, count(), UnpackedSpan, ceil_div(kLines, 8)>(product, strands, first);
      else
        code_tile<Bits, count(), Packed, kLines>(product, strands, first);
    });
  });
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
