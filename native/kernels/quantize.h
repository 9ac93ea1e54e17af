// From weights to codes, and back.
#pragma once

#include "kernels/codes.h"
#include "kernels/hadamard.h"

namespace expertmesh::EXPERTMESH_TIER {

constexpr int kGroup = kSpan / 2;

// The column of a block that is member `index` of group `group`.
constexpr int column_of(int group, int index) {
  return group / 2 * kSpan + group % 2 * 2 + index / 2 * 4 + index % 2;
}

// One group of 16 rows, and the search for the step and shift that fit it best.
template <int Bits>
struct GroupFit {
  static constexpr float kTop = (1 << Bits) - 1;
  static constexpr float kMiddle = 1 << (Bits - 1);
  static constexpr float kFarthestCentre = 7.5f * kMiddle;
  Floats values[kGroup];  // in units of the block's scale
  Floats step, shift;

  static Floats zero_of(Floats step, Floats shift) {
    return (step + shift) * splat(kMiddle) - splat(zero_bias(Bits));
  }

  Floats code(int index) const {
    return clamp(round((values[index] + zero_of(step, shift)) / step), 0, kTop);
  }

  Floats error_with(Floats step, Floats shift) const {
    const Floats inverse = splat(1) / step, offset = zero_of(step, shift) * inverse;
    Floats errors[2] = {splat(0), splat(0)};
    EXPERTMESH_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      const Floats exact = fma(values[i], inverse, offset), miss = exact - clamp(round(exact), 0, kTop);
      errors[i % 2] = fma(miss, miss, errors[i % 2]);
    }
    return (errors[0] + errors[1]) * step * step;
  }

  // Tries the neighbours of the grid that just covers [low, high].
  void search(Floats low, Floats high) {
    constexpr int kFirstStep = Bits == 4 ? -4 : Bits == 5 ? -2 : -1;  // narrow codes gain by clipping
    const Floats centre = clamp((high + low) * splat(0.5f), -kFarthestCentre, kFarthestCentre);
    const Floats covering = round(max(high - centre, centre - low) / splat(kTop / 2));
    Floats least = splat(kInfinity);
    step = splat(kLeastStep), shift = splat(0);
    for (int more = kFirstStep; more <= 3; ++more) {
      const Floats trial_step = clamp(covering + splat(more), kLeastStep, kLeastStep + 15);
      const Floats centred =
          round((splat(zero_bias(Bits)) - trial_step * splat(0.5f) - centre) / splat(kMiddle));
      for (int aside = -2; aside <= 2; ++aside) {
        const Floats trial_shift = clamp(centred + splat(aside), 0, 15);
        const Floats error = error_with(trial_step, trial_shift);
        step = where_less(error, least, trial_step, step);
        shift = where_less(error, least, trial_shift, shift);
        least = min(error, least);
      }
    }
  }
};

// Lanes that hold small whole numbers, as words.
EXPERTMESH_INLINE Words to_bytes(Floats a) { return as_words(a + splat(0x1p23f)) & splat_word(255); }

// `columns` is [size][16 rows], already rotated.
template <int Bits>
void quantize_block(const float* columns, int size, uint8_t* out) {
  using Fit = GroupFit<Bits>;
  constexpr float kWidest = kLeastStep + 15, kClipping = Bits == 4 ? 0.95f : 1.0f;
  constexpr float kSlack = Bits > 5 ? Fit::kMiddle : 0;  // a shift moves fine codes by several steps
  Floats low[kLargestBlock / kGroup], high[kLargestBlock / kGroup], scale = splat(0x1p-100f);
  for (int group = 0; group < size / kGroup; ++group) {
    low[group] = splat(kInfinity), high[group] = splat(-kInfinity);
    for (int i = 0; i < kGroup; ++i) {
      const Floats value = load(columns + column_of(group, i) * kLanes);
      low[group] = min(low[group], value), high[group] = max(high[group], value);
    }
    // The widest step must span the group, and with the largest shift must reach its farthest value.
    const Floats to_span = (high[group] - low[group]) / splat(kWidest * Fit::kTop - kSlack);
    const Floats to_reach =
        max(abs(low[group]), abs(high[group])) / splat(kWidest * Fit::kTop / 2 + Fit::kFarthestCentre);
    scale = max(scale, max(to_span, to_reach) * splat(kClipping));
  }
  scale = round_up_to_bfloat(scale);

  uint8_t lanes[kVectorBytes];
  store(lanes, as_words(scale));
  for (int row = 0; row < kLanes; ++row) std::memcpy(out + 2 * row, lanes + 4 * row + 2, 2);

  for (int span = 0; span < size / kSpan; ++span) {
    uint8_t* bytes = out + kScaleBytes + span * span_bytes(Bits);
    Words quads[kQuads];
    for (Words& quad : quads) quad = splat_word(0);
    for (int half = 0; half < 2; ++half) {
      const int group = 2 * span + half;
      Fit fit;
      for (int i = 0; i < kGroup; ++i) fit.values[i] = load(columns + column_of(group, i) * kLanes) / scale;
      fit.search(low[group] / scale, high[group] / scale);
      for (int i = 0; i < kGroup; ++i)
        quads[i / 2] = quads[i / 2] | to_bytes(fit.code(i)) << 8 * (2 * half + i % 2);
      store(lanes, to_bytes(fit.step - splat(kLeastStep)) | to_bytes(fit.shift) << 4);
      for (int row = 0; row < kLanes; ++row) bytes[2 * row + half] = lanes[4 * row];
    }
    PackedSpan<Bits>::write_quads(quads, bytes);
  }
}

inline void quantize_panel(const Matrix& matrix, const float* rows, int row_count, uint8_t* panel) {
  const int size = matrix.block();
  for (int block = 0; block < matrix.blocks(); ++block) {
    float columns[kLargestBlock * kLanes] = {}, rotated[kLargestBlock];
    for (int row = 0; row < row_count; ++row) {
      rotate_block(rows + size_t(row) * matrix.columns + block * size, matrix.columns - block * size, size,
                   rotated);
      // Dividing the weights by the size makes up for both unnormalised transforms.
      for (int i = 0; i < size; ++i) columns[i * kLanes + row] = rotated[i] / size;
    }
    with_bits(matrix, [&](auto bits) {
      quantize_block<bits()>(columns, size, panel + block * matrix.block_bytes());
    });
  }
}

EXPERTMESH_INLINE float lane_of(Floats a, int lane) {
  float lanes[kLanes];
  store(lanes, a);
  return lanes[lane];
}

EXPERTMESH_INLINE uint32_t lane_of(Words a, int lane) {
  uint32_t lanes[kLanes];
  store(reinterpret_cast<uint8_t*>(lanes), a);
  return lanes[lane];
}

template <int Bits>
void dequantize_block(const uint8_t* block, int size, int row, float* out) {
  const float scale = lane_of(load(reinterpret_cast<const BFloat*>(block)), row);
  for (int start = 0; start < size; start += kSpan) {
    const PackedSpan<Bits> span{block + kScaleBytes + start / kSpan * span_bytes(Bits)};
    const uint32_t steps = lane_of(span.steps(), row), zeros = lane_of(span.zeros(), row);
    EXPERTMESH_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      const uint32_t codes = lane_of(span.quad(quad), row);
      for (int i = 0; i < 4; ++i)
        out[start + 4 * quad + i] =
            scale * (int16_t(steps >> i / 2 * 16) * uint8_t(codes >> 8 * i) - int16_t(zeros >> i / 2 * 16));
    }
  }
  hadamard([&](int i) { return load(out + i); }, size, out);
  for (int i = 0; i < size; ++i) out[i] *= kSigns.values[i];
}

// Calls `body` with a panel of a float matrix as a pointer to its element type.
template <class Body>
EXPERTMESH_INLINE void with_float_panel(const Matrix& matrix, int index, Body body) {
  const uint8_t* panel = matrix.panel(index);
  if (matrix.format == Format::bf16) return body(reinterpret_cast<const BFloat*>(panel));
  if (matrix.format == Format::f16) return body(reinterpret_cast<const Half*>(panel));
  body(reinterpret_cast<const float*>(panel));
}

inline void read_row(const Matrix& matrix, int row, float scale, float* out) {
  if (!matrix.quantized()) {
    return with_float_panel(matrix, row / kLanes, [&](auto* panel) {
      for (int i = 0; i < matrix.columns; ++i)
        out[i] = lane_of(load(panel + i * kLanes), row % kLanes) * scale;
    });
  }
  const int size = matrix.block();
  for (int start = 0; start < matrix.columns; start += size) {
    const uint8_t* block = matrix.panel(row / kLanes) + start / size * matrix.block_bytes();
    float values[kLargestBlock];
    with_bits(matrix, [&](auto bits) { dequantize_block<bits()>(block, size, row % kLanes, values); });
    for (int i = 0; i < smaller(size, matrix.columns - start); ++i) out[start + i] = values[i] * scale;
  }
}

}  // namespace expertmesh::EXPERTMESH_TIER
