// The single-threaded kernels. They are written once and compiled for each tier by kernels/tier.cpp.
#pragma once

#include <type_traits>

#include "kernels/layout.h"

namespace expertmesh {

// out[input][row - 16 * first_panel] = the product of some panels of a matrix with prepared inputs.
struct Product {
  Matrix matrix;
  int first_panel, panels;
  const uint8_t* const* inputs;
  int input_count;
  float* out;
  size_t out_stride;
  const float* add_scaled = nullptr;   // if set, out += *add_scaled * product
  const uint8_t* following = nullptr;  // the weights to prefetch next, if not the next panels
};

constexpr int kAttentionRows = 24;      // the most queries that attend together
constexpr int kAttentionSegment = 256;  // sums are split at multiples of this position, and nowhere else

// Sixteen consecutive numbers of each query, or of its weights.
using Strip = int16_t[kAttentionRows][kLanes];

// Causal attention of some queries of one sequence over one cached head.
struct HeadAttention {
  const Strip* queries;       // [padded width / 16]
  const float* query_scales;  // [rows], which put scores in base 2
  const int* positions;       // [rows], ascending
  int rows;
  CachedHead layout;
  const uint8_t* head;  // this head in block 0
  size_t block_stride;
  const int32_t* blocks;  // the sequence's block table
};

// A query's partial result is its weighted sum of some positions' values, and then this.
struct Softmax {
  float peak, sum;  // the highest score, and the sum of 2^(score - peak)
};
constexpr int partial_size(int padded) { return padded + kLanes; }  // in floats

template <class Float>
constexpr auto& softmax_of(Float* partial, int padded) {
  return *reinterpret_cast<std::conditional_t<std::is_const_v<Float>, const Softmax, Softmax>*>(partial +
                                                                                                padded);
}

struct Kernels {
  const char* name;

  // Packs up to 16 rows of floats as one panel of a quantised matrix.
  void (*quantize_panel)(const Matrix& matrix, const float* rows, int row_count, uint8_t* panel);
  void (*read_row)(const Matrix& matrix, int row, float scale, float* out);
  // Writes columns [first, first + count) of an input as `matrix` multiplies it. `values` starts at
  // `first`, which is a multiple of kLargestBlock; so is `count`, unless it ends the row.
  void (*prepare)(const Matrix& matrix, const float* values, int first, int count, uint8_t* input);
  // `scratch` holds product.matrix.unpacked_bytes().
  void (*multiply)(const Product& product, uint8_t* scratch);

  // Rotates a head by `rotation`, which holds cosines and then sines, and scales it.
  void (*rotate_head)(const float* head, const float* rotation, int width, float scale, float* out);
  // These two take a rotated head with room for its padding, and change it.
  void (*cache_head)(const CachedHead& layout, float* key, const float* value, int slot, uint8_t* head);
  float (*encode_query)(const CachedHead& layout, float* query, int row,
                        Strip* codes);  // returns their scale
  // Writes the partial over the segment at `start` of each query that reaches it.
  void (*attend_segment)(const HeadAttention& attention, int start, float* partials);
  // Adds those to the partials over all earlier segments.
  void (*merge_segment)(const HeadAttention& attention, int start, const float* partials, float* merged);

  void (*rms_norm)(const float* values, const float* weight, int count, float epsilon, float* out);
  // out = silu(gate) * up, where `gate_up` alternates 16 gates and 16 ups.
  void (*swiglu)(const float* gate_up, int count, float* out);
  // sums += weight * values, in fixed point. `sums` is padded to a multiple of 16.
  void (*add_fixed_point)(const float* values, float weight, int count, double* sums);
  float (*largest)(const float* values, int count);
  // out = exp((values - peak) * scale); returns their sum.
  float (*exponentiate)(const float* values, int count, float peak, float scale, float* out);
};

}  // namespace expertmesh
