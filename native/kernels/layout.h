// How weights, inputs and the KV cache lie in memory. docs/packed-format.md gives the reasons.
//
// A matrix is a sequence of panels of 16 rows. A panel's rows lie across the lanes of a vector, so an
// output is summed in column order by one lane, however many inputs are multiplied at once.
#pragma once

#include "simd/types.h"

namespace expertmesh {

enum class Format { f32, f16, bf16, q4, q5, q6, q8 };

// Quantised columns come in spans of 64. A span is 16 quads; a quad is a vector with four columns of
// each row. The first two columns of every quad form one group and the last two another, and a group
// has its own integer step and zero point. Up to four spans form a block, which is rotated as a whole
// and has one float scale:
//
//   rotated weight = scale * (step * code - zero)
constexpr int kSpan = 64;
constexpr int kQuads = kSpan / 4;
constexpr int kLargestBlock = 256;
constexpr int kScaleBytes = kLanes * sizeof(BFloat);  // at the start of a block
constexpr int kGroupBytes = kLanes * 2;               // at the start of a span: [row][group]

// The largest power of two, up to kLargestBlock, that divides `width`.
constexpr int block_dividing(int width) { return (width | kLargestBlock) & -(width | kLargestBlock); }

// A group's byte holds step - kLeastStep in its low nibble and a shift in its high one:
//   zero = ((step + shift) << (bits - 1)) - zero_bias(bits)
// so that shifts of 7 and 8 centre the codes on zero.
constexpr int kLeastStep = 16;
constexpr int zero_bias(int bits) { return (15 << (bits - 2)) + 12; }
constexpr int span_bytes(int bits) { return kGroupBytes + bits * kSpan * kLanes / 8; }

// A block of a quantised input is its int8 codes, then this.
struct InputTrailer {
  int16_t negated_sums[kLargestBlock / kSpan][2];  // of the codes, by span and group
  float scale;
  uint8_t padding[12];
};

// Inputs are scaled so that no value, and no sum of values 2i and 2i + 1, exceeds this. Rounded, a pair
// is at most 128: its products with 8-bit weights fit in 16 bits, and so do 16 pairs' with 4-bit weights.
constexpr int kPairLimit = 127;
// For 5 and 6 bits, a group's 16 values in half a span also sum, by sign, to no more than this, which
// rotated inputs seldom reach. Rounded, that allows half a span at 6 bits, and a whole one at 5.
constexpr int kSumLimit = 512;
static_assert((kSumLimit + 16 / 2) * 63 <= 32767 && 2 * (kSumLimit + 16 / 2) * 31 <= 32767);

struct Matrix {
  const uint8_t* data;
  Format format;
  int rows, columns;

  constexpr bool quantized() const { return format >= Format::q4; }
  constexpr int bits() const {
    constexpr int kBits[] = {32, 16, 16, 4, 5, 6, 8};
    return kBits[static_cast<int>(format)];
  }
  constexpr bool limits_sums() const { return format == Format::q5 || format == Format::q6; }
  constexpr int panels() const { return ceil_div(rows, kLanes); }
  constexpr int padded_columns() const { return round_up(columns, kSpan); }
  constexpr int block() const { return block_dividing(padded_columns()); }
  constexpr int blocks() const { return padded_columns() / block(); }
  constexpr size_t block_bytes() const { return kScaleBytes + block() / kSpan * span_bytes(bits()); }
  constexpr size_t panel_bytes() const {
    return quantized() ? blocks() * block_bytes() : size_t(columns) * kLanes * bits() / 8;
  }
  constexpr size_t bytes() const { return panels() * panel_bytes(); }
  constexpr const uint8_t* panel(int index) const { return data + index * panel_bytes(); }
  constexpr bool shares_inputs(const Matrix& other) const {
    return quantized() == other.quantized() && limits_sums() == other.limits_sums();
  }
  // The size of one input once prepared for this matrix.
  constexpr size_t input_bytes() const {
    return quantized() ? blocks() * (block() + sizeof(InputTrailer)) : padded_columns() * sizeof(float);
  }
  // Room for one panel with a byte for each code and whole steps and zeros.
  constexpr size_t unpacked_bytes() const { return quantized() ? size_t(padded_columns()) * 20 : 0; }
};

constexpr int kBlockPositions = 32;  // in a block of the KV cache
constexpr int kWidestHead = 4096;

// One head in a block of the KV cache. Its keys and values are whole numbers of 16 or 8 bits, and each
// position has a bfloat16 scale for its key and another for its value. What is summed lies in pairs:
//   scales [key, value][position]
//   keys   [position / 16][dimension / 2][position % 16][dimension % 2]
//   values [dimension / 16][position / 2][dimension % 16][position % 2]
struct CachedHead {
  int width, bits;

  constexpr int padded() const { return round_up(width, kLanes); }
  constexpr int code_bytes() const { return kBlockPositions * padded() * bits / 8; }  // keys, or values
  constexpr int keys_at() const { return 2 * kBlockPositions * sizeof(BFloat); }
  constexpr int values_at() const { return keys_at() + code_bytes(); }
  constexpr int bytes() const { return values_at() + code_bytes(); }
};

// Expert outputs are rounded to multiples of 1 / kFixedPointOne and summed as whole numbers in doubles.
// That is exact, and so the same in any order, for sums below 2^23.
constexpr float kFixedPointOne = 0x1p30f;

}  // namespace expertmesh
