// From floats to codes, for weights and for inputs, and back.
#pragma once

#include <bit>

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
  scale = as_floats((as_words(scale) + splat_word(0xffff)) & splat_word(0xffff0000));  // up to a bfloat16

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

template <int Bits>
void dequantize_block(const uint8_t* block, int size, int row, float* out) {
  const float scale = lane_of(load(reinterpret_cast<const BFloat*>(block)), row);
  for (int start = 0; start < size; start += kSpan) {
    uint8_t span[UnpackedSpan::kBytes];
    UnpackedSpan::write(PackedSpan<Bits>{block + kScaleBytes + start / kSpan * span_bytes(Bits)}, span);
    int16_t steps[2], zeros[2];
    std::memcpy(steps, span + 4 * row, 4);
    std::memcpy(zeros, span + kVectorBytes + 4 * row, 4);
    for (int i = 0; i < kSpan; ++i) {
      const int code = span[(2 + i / 4) * kVectorBytes + 4 * row + i % 4], group = i % 4 / 2;
      out[start + i] = scale * (steps[group] * code - zeros[group]);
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

inline void quantize_input_block(const float* rotated, int size, uint8_t* out) {
  Floats reach = splat(0x1p-100f);
  for (int i = 0; i < size; i += kLanes) {
    const Floats values = load(rotated + i);
    reach = max(reach, max(abs(values), abs(values + exchange<1>(values))));
  }
  const float scale = max_of(reach) / kPairLimit;
  auto& trailer = *reinterpret_cast<InputTrailer*>(out + size);
  // The rotation spreads a NaN or an infinity to every value. No code can hold it, so the scale does.
  trailer.scale = scale + rotated[0] * 0;
  const Floats inverse = splat(1 / scale);
  for (int span = 0; span < size / kSpan; ++span) {
    Floats sums = splat(0);
    for (int i = span * kSpan; i < (span + 1) * kSpan; i += kLanes) {
      const Floats codes = clamp(round(load(rotated + i) * inverse), -kPairLimit, kPairLimit);
      store(reinterpret_cast<int8_t*>(out) + i, codes);
      sums = sums - codes;
    }
    sums = sums + exchange<8>(sums), sums = sums + exchange<4>(sums), sums = sums + exchange<1>(sums);
    trailer.negated_sums[span][0] = int16_t(first(sums));
    trailer.negated_sums[span][1] = int16_t(first(exchange<2>(sums)));
  }
}

inline void prepare(const Matrix& matrix, const float* values, int first, int count, uint8_t* input) {
  if (!matrix.quantized()) {
    std::memcpy(input + first * sizeof(float), values, count * sizeof(float));
    return;
  }
  const int size = matrix.block();
  for (int start = 0; start < count; start += size) {
    uint8_t* block = input + (first + start) / size * (size + sizeof(InputTrailer));
    for (int i = 0; i <= size; i += kCacheLine) __builtin_prefetch(block + i, 1);
    alignas(kVectorBytes) float rotated[kLargestBlock];
    rotate_block(values + start, count - start, size, rotated);
    quantize_input_block(rotated, size, block);
  }
}

}  // namespace expertmesh::EXPERTMESH_TIER
