// From floats to the inputs that a matrix multiplies.
#pragma once

#include "kernels/hadamard.h"
#include "kernels/span.h"

namespace expertmesh::EXPERTMESH_TIER {

// Each lane gets the sum of its group's lanes: 0, 1, 4, 5 and so on, or the others.
EXPERTMESH_INLINE Floats sum_by_group(Floats a) {
  a = a + exchange<8>(a), a = a + exchange<4>(a);
  return a + exchange<1>(a);
}

// The most that a group's values of one sign add up to in half a span.
template <int Size>
EXPERTMESH_INLINE float largest_sum(const float* rotated) {
  Floats twice = splat(0);
  for (int i = 0; i < Size; i += kSpan / 2) {
    const Floats a = load(rotated + i), b = load(rotated + i + kLanes);
    twice = max(twice, sum_by_group(abs(a) + abs(b)) + abs(sum_by_group(a + b)));
  }
  return max_of(twice) / 2;
}

template <int Size>
void quantize_input_block(const float* rotated, bool limit_sums, uint8_t* out) {
  Floats reach[2] = {splat(0x1p-100f), splat(0)};
  EXPERTMESH_UNROLL
  for (int i = 0; i < Size / kLanes; ++i) {
    const Floats values = load(rotated + i * kLanes);
    reach[i % 2] = max(reach[i % 2], max(abs(values), abs(values + exchange<1>(values))));
  }
  float scale = max_of(max(reach[0], reach[1])) / kPairLimit;
  if (limit_sums) scale = larger(scale, largest_sum<Size>(rotated) / kSumLimit);
  auto& trailer = *reinterpret_cast<InputTrailer*>(out + Size);
  // The rotation spreads a NaN or an infinity to every value. No code can hold it, so the scale does.
  trailer.scale = scale + rotated[0] * 0;
  const Floats inverse = splat(1 / scale);
  for (int span = 0; span < Size / kSpan; ++span) {
    Floats sums = splat(0);
    EXPERTMESH_UNROLL
    for (int i = span * kSpan; i < (span + 1) * kSpan; i += kLanes) {
      const Floats codes = round(load(rotated + i) * inverse);
      store(reinterpret_cast<int8_t*>(out) + i, in_operand_order(codes));
      sums = sums - codes;
    }
    sums = sum_by_group(sums);
    trailer.negated_sums[span][0] = int16_t(__builtin_lrintf(first(sums)));
    trailer.negated_sums[span][1] = int16_t(__builtin_lrintf(first(exchange<2>(sums))));
  }
}

template <int Size>
void prepare_blocks(const Matrix& matrix, const float* values, int first, int count, uint8_t* input) {
  for (int start = 0; start < count; start += Size) {
    uint8_t* block = input + (first + start) / Size * (Size + sizeof(InputTrailer));
    for (int i = 0; i <= Size; i += kCacheLine) __builtin_prefetch(block + i, 1);
    alignas(kVectorBytes) float rotated[Size];
    rotate_block(values + start, count - start, Size, rotated);
    quantize_input_block<Size>(rotated, matrix.limits_sums(), block);
  }
}

inline void prepare(const Matrix& matrix, const float* values, int first, int count, uint8_t* input) {
  if (!matrix.quantized())
    std::memcpy(input + first * sizeof(float), values, count * sizeof(float));
  else if (matrix.block() == 256)
    prepare_blocks<256>(matrix, values, first, count, input);
  else if (matrix.block() == 128)
    prepare_blocks<128>(matrix, values, first, count, input);
  else
    prepare_blocks<64>(matrix, values, first, count, input);
}

}  // namespace expertmesh::EXPERTMESH_TIER
