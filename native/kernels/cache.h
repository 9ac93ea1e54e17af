// From floats to the whole numbers that attention multiplies: queries, and cached keys and values.
#pragma once

#include <bit>

#include "kernels/hadamard.h"
#include "kernels/kernels.h"

namespace expertmesh::EXPERTMESH_TIER {

// Sums of products must fit in 32 bits. A score is at most the product of two lengths, and a weighted
// value at most the largest value times the sum of the weights.
constexpr float kLongest = 46000;
constexpr float kLargestValue = 8191;
constexpr float kMostWeight = (1 << 18) - kAttentionSegment;
// Rounding adds at most a half to each weight, and to each of a head's numbers: 32 to the widest's length.
static_assert(kWidestHead <= 64 * 64 && (kLongest + 32) * (kLongest + 32) < 0x1p31f);
static_assert(kLargestValue * (kMostWeight + kAttentionSegment / 2) < 0x1p31f);

// Keeps scales, and so scores and results, finite.
EXPERTMESH_INLINE Floats saturate(Floats values) { return clamp(values, -0x1p48f, 0x1p48f); }

template <class Code>
constexpr float kLargestCode = std::numeric_limits<Code>::max();

// Calls `body` with a zero of the type that the cache holds.
template <class Body>
EXPERTMESH_INLINE void with_code(const CachedHead& layout, Body body) {
  if (layout.bits == 8) return body(int8_t{});
  body(int16_t{});
}

inline void rotate_head(const float* head, const float* rotation, int width, float scale, float* out) {
  const int half = width / 2;
  for (int i = 0; i < half; i += kLanes) {
    const int left = half - i;
    const Floats x = load(head + i, left), y = load(head + half + i, left);
    const Floats cosine = load(rotation + i, left), sine = load(rotation + half + i, left);
    store(out + i, (x * cosine - y * sine) * splat(scale), left);
    store(out + half + i, (y * cosine + x * sine) * splat(scale), left);
  }
}

// Pads a query or a key. Eight bits cannot spare the range for a key's few large dimensions, so for them
// both are also spread by a transform that multiplies their product by its size, which is returned.
inline int spread_head(const CachedHead& layout, float* head) {
  for (int i = layout.width; i < layout.padded(); ++i) head[i] = 0;
  if (layout.bits > 8) return 1;
  const int size = block_dividing(layout.padded());
  for (float* block = head; block < head + layout.padded(); block += size)
    rotate_block(block, size, size, block);
  return size;
}

// The least bfloat16 by which `values` can be divided to be no larger and no longer than this.
inline float scale_for(const float* values, int count, float largest, float longest) {
  constexpr float kFinest = 0x1p-24f;  // a softmax weight times this is still a normal number
  Floats peak = splat(0), squares = splat(0);
  for (int i = 0; i < count; i += kLanes) {
    const Floats part = saturate(load(values + i, count - i));
    peak = max(abs(part), peak), squares = fma(part, part, squares);
  }
  const Floats fitting =
      max(splat(max_of(peak) / largest), splat(__builtin_sqrtf(sum_of(squares)) / longest));
  return first(round_up_to_bfloat(max(fitting, splat(kFinest))));
}

template <class Code>
EXPERTMESH_INLINE void encode(Floats values, float scale, Code* out) {
  store(out, saturate(values) * splat(1 / scale));
}

inline float encode_query(const CachedHead& layout, float* query, int row, Strip* codes) {
  const int gain = spread_head(layout, query);
  const float scale = scale_for(query, layout.padded(), kLargestCode<int16_t>, kLongest);
  Floats sum = splat(0);
  for (int i = 0; i < layout.padded(); i += kLanes) {
    encode(load(query + i), scale, codes[i / kLanes][row]);
    sum = sum + load(query + i);
  }
  return scale / gain + sum_of(sum) * 0;  // no code can hold a NaN, so the scale does
}

template <class Code>
void cache_codes(const CachedHead& layout, float* key, const float* value, int slot, uint8_t* head) {
  constexpr float kLargest = smaller(kLargestCode<Code>, kLargestValue);
  const int padded = layout.padded();
  spread_head(layout, key);
  const float key_scale = scale_for(key, padded, kLargestCode<Code>, kLongest);
  const float value_scale = scale_for(value, layout.width, kLargest, kInfinity);
  auto* scales = reinterpret_cast<BFloat*>(head);
  scales[slot] = {uint16_t(std::bit_cast<uint32_t>(key_scale) >> 16)};
  scales[kBlockPositions + slot] = {uint16_t(std::bit_cast<uint32_t>(value_scale) >> 16)};

  Code* keys =
      reinterpret_cast<Code*>(head + layout.keys_at()) + slot / kLanes * padded * kLanes + slot % kLanes * 2;
  Code* values = reinterpret_cast<Code*>(head + layout.values_at()) + slot / 2 * 2 * kLanes + slot % 2;
  for (int i = 0; i < padded; i += kLanes) {
    Code codes[kLanes];
    encode(load(key + i), key_scale, codes);
    for (int lane = 0; lane < kLanes; lane += 2)
      std::memcpy(keys + (i + lane) * kLanes, codes + lane, 2 * sizeof(Code));
    encode(load(value + i, layout.width - i), value_scale, codes);
    for (int lane = 0; lane < kLanes; ++lane) values[i * kBlockPositions + 2 * lane] = codes[lane];
  }
}

inline void cache_head(const CachedHead& layout, float* key, const float* value, int slot, uint8_t* head) {
  with_code(layout, [&](auto code) { cache_codes<decltype(code)>(layout, key, value, slot, head); });
}

}  // namespace expertmesh::EXPERTMESH_TIER
