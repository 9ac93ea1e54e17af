// The single-threaded kernels. They are written once and compiled for each tier by kernels/tier.cpp.
#pragma once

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

constexpr int kAttentionRows = 24;      // the most queries in one call of `attend`
constexpr int kAttentionSegment = 256;  // sums are split at multiples of this position, and nowhere else

// Causal attention of some queries of one sequence over one cached head.
struct HeadAttention {
  const float* queries;  // [rows][padded head width], scaled so that scores are in base 2
  const int* positions;  // [rows], ascending
  float* const* out;     // [rows] -> [head width]
  int rows, head_width;
  const Half* head;  // this head in block 0
  size_t block_stride;
  const int32_t* blocks;  // the sequence's block table
  float* scratch;         // [kAttentionRows][kAttentionSegment + 2 * padded head width]
};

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
  void (*cache_head)(const float* key, const float* value, int width, int slot, Half* head);
  void (*attend)(const HeadAttention& attention);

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
