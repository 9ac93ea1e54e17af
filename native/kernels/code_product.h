// Products with quantised matrices.
#pragma once

#include "kernels/kernels.h"
#include "kernels/span.h"

namespace expertmesh::EXPERTMESH_TIER {

constexpr int kPrefetchDistance = 1536;

template <int Count>
EXPERTMESH_INLINE void write_tile(const Product& product, int panel, int first_input,
                                  const Floats (&sums)[Count]) {
  const int rows = product.matrix.rows - (product.first_panel + panel) * kLanes;
  const size_t stride = product.out_stride;
  const float* const add_scaled = product.add_scaled;
  float* out = product.out + first_input * stride + panel * kLanes;
  EXPERTMESH_UNROLL
  for (int i = 0; i < Count; ++i, out += stride)
    store(out, add_scaled ? fma(sums[i], splat(*add_scaled), load(out, rows)) : sums[i], rows);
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
  EXPERTMESH_INLINE void prefetch(int bytes) {
    for (const uint8_t* line = advance(bytes); line < next; line += kCacheLine) __builtin_prefetch(line);
  }
};

// Panels that are multiplied together, each from a run of its own. Memory delivers a third more when two
// runs are fetched line by line in turn than it does for one run, or for bursts.
template <int Runs>
struct Strands {
  int panels[Runs];
  const uint8_t* weights[Runs];
  Cursor cursors[Runs];
  int pace;           // bytes that a cursor moves: along each packed span, or before each unpacked block
  int block, blocks;  // the matrix's, worked out once
};

// A tile of Count inputs over panels made of Spans.
template <int Bits, int Count, class Span, int Runs>
EXPERTMESH_INLINE void code_tile(const Product& product, Strands<Runs>& strands, int first_input) {
  constexpr bool kUnpacked = std::is_same_v<Span, UnpackedSpan>;
  constexpr int kLines = kUnpacked ? 0 : ceil_div(Span::kBytes + kScaleBytes, kCacheLine);
  const ptrdiff_t size = strands.block;
  const uint8_t* inputs[Count];
  Floats sums[Runs][Count];
  EXPERTMESH_UNROLL
  for (int i = 0; i < Count; ++i) {
    inputs[i] = product.inputs[first_input + i];
    for (int run = 0; run < Runs; ++run) sums[run][i] = splat(0);
  }

  ptrdiff_t at = 0;
  for (int blocks = strands.blocks; blocks > 0; --blocks) {
    const ptrdiff_t scales_at = at;
    at += kScaleBytes;
    if constexpr (kUnpacked) strands.cursors[0].prefetch(strands.pace);
    Words totals[Runs][Count];
    EXPERTMESH_UNROLL
    for (int i = 0; i < Runs * Count; ++i) totals[i / Count][i % Count] = splat_word(0);
    for (ptrdiff_t start = 0, sums_at = size; start < size;
         start += kSpan, sums_at += 4, at += Span::kBytes) {
      const uint8_t* ahead[Runs];
      for (int run = 0; run < Runs && !kUnpacked; ++run)
        ahead[run] = strands.cursors[run].advance(strands.pace);
      EXPERTMESH_UNROLL
      for (int run = 0; run < Runs; ++run) {
        const Span span{strands.weights[run] + at};
        add_span<Bits>(totals[run], span, inputs, start, [&](int quad) __attribute__((always_inline)) {
          const int slot = run * kQuads + quad;
          for (int n = ceil_div(slot * kLines, kQuads); n < ceil_div((slot + 1) * kLines, kQuads); ++n)
            __builtin_prefetch(ahead[n % Runs] + n / Runs * kCacheLine);
        });
        const Words zeros = operand_zeros(span);
        EXPERTMESH_UNROLL
        for (int i = 0; i < Count; ++i)
          totals[run][i] = add_dot_halves(totals[run][i], zeros, broadcast_word(inputs[i] + sums_at));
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

template <int Bits, int Count, class Span, int Runs>
__attribute__((noinline)) void one_tile(const Product& product, Strands<Runs>& strands, int first_input) {
  code_tile<Bits, Count, Span>(product, strands, first_input);
}

// Most of a long prompt's time is spent here. Copies and a constant block size can stay in registers.
template <int Bits>
__attribute__((noinline)) void full_tiles(const Product product, Strands<1>& strands, int inputs) {
  Strands<1> copy = strands;
  copy.block = kLargestBlock;
  for (int first = 0; first < inputs; first += kCodeTile)
    code_tile<Bits, kCodeTile, UnpackedSpan>(product, copy, first);
  strands.cursors[0] = copy.cursors[0];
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

// Splits `count` panels of a product evenly into Runs, and calls body(strands) for each step along them.
// The cursors start `lead` bytes ahead, and get through a block in `paces` paces.
template <int Runs, class Body>
EXPERTMESH_INLINE void for_each_panel(const Product& product, int first, int count, size_t lead, int paces,
                                      Body body) {
  const Matrix& matrix = product.matrix;
  const size_t bytes = matrix.panel_bytes(), length = count / Runs;
  const uint8_t* after =
      product.following ? product.following : matrix.panel(product.first_panel + product.panels);
  Strands<Runs> strands;
  strands.pace = ceil_div(matrix.block_bytes(), paces);
  strands.block = matrix.block(), strands.blocks = matrix.blocks();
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
void multiply_unpacked(const Product& product, int tiles, uint8_t* scratch) {
  const Matrix& matrix = product.matrix;
  const int spare = product.input_count % kCodeTile ? 2 : 0;  // tiles that share what is left
  const int full = matrix.block() == kLargestBlock ? (tiles - spare) * kCodeTile : 0;
  for_each_panel<1>(product, 0, product.panels, matrix.panel_bytes(), tiles, [&](Strands<1>& strands) {
    unpack_panel<Bits>(matrix, strands.weights[0], scratch);
    strands.weights[0] = scratch;
    full_tiles<Bits>(product, strands, full);
    for_each_tile<kCodeTile>(product.input_count - full, [&](auto count, int first) {
      one_tile<Bits, count(), UnpackedSpan>(product, strands, full + first);
    });
  });
}

template <int Bits>
void multiply_codes(const Product& product, uint8_t* scratch) {
  const int tiles = ceil_div(product.input_count, kCodeTile), spans = product.matrix.block() / kSpan;
  if (tiles > 3) return multiply_unpacked<Bits>(product, tiles, scratch);
  int done = 0;
  if (product.input_count <= 2) {  // bound by memory
    done = product.panels / 2 * 2;
    for_each_panel<2>(product, 0, done, kPrefetchDistance, spans, [&](Strands<2>& strands) {
      with_constant<2>(product.input_count,
                       [&](auto count) { one_tile<Bits, count(), PackedSpan<Bits>>(product, strands, 0); });
    });
  }
  // One tile streams just ahead of itself. Several share the fetching of the next panel.
  const size_t lead = tiles == 1 ? kPrefetchDistance : product.matrix.panel_bytes();
  for_each_panel<1>(product, done, product.panels - done, lead, tiles * spans, [&](Strands<1>& strands) {
    for_each_tile<kCodeTile>(product.input_count, [&](auto count, int first) {
      one_tile<Bits, count(), PackedSpan<Bits>>(product, strands, first);
    });
  });
}

}  // namespace expertmesh::EXPERTMESH_TIER
