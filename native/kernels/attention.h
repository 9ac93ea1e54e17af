// Attention over the paged cache. Keys and values are float16 panels, so both products are the float tile.
#pragma once

#include "kernels/product.h"
#include "kernels/rowwise.h"

namespace expertmesh::EXPERTMESH_TIER {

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

inline void cache_head(const float* key, const float* value, int width, int slot, Half* head) {
  // Cached numbers are finite, so a position with zero weight adds exactly nothing.
  constexpr float kLargestHalf = 65504;
  const int padded = round_up(width, kLanes);
  Half* keys = head + slot / kLanes * padded * kLanes + slot % kLanes;
  Half* values = head + kBlockPositions * padded + slot * kLanes;
  for (int i = 0; i < width; i += kLanes) {
    Half narrowed[kLanes];
    store(narrowed, clamp(load(key + i, width - i), -kLargestHalf, kLargestHalf));
    for (int lane = 0; lane < kLanes; ++lane) keys[(i + lane) * kLanes] = narrowed[lane];
    store(values + i * kBlockPositions, clamp(load(value + i, width - i), -kLargestHalf, kLargestHalf));
  }
}

// Each segment of positions gets its own softmax, and segments are merged in order. A query's result
// therefore depends on its position alone, not on the queries computed with it.
class SegmentedAttention {
 public:
  explicit SegmentedAttention(const HeadAttention& task)
      : task_(task),
        padded_(round_up(task.head_width, kLanes)),
        end_(task.positions[task.rows - 1] + 1),
        scores_(task.scratch),
        partial_(scores_ + kAttentionRows * kAttentionSegment),
        merged_(partial_ + kAttentionRows * padded_) {}

  void run() {
    for (start_ = 0; start_ < end_; start_ += kAttentionSegment) {
      length_ = smaller(kAttentionSegment, end_ - start_);
      while (task_.positions[first_row_] < start_) ++first_row_;
      for (int offset = 0; offset < length_; offset += kLanes)
        for_each_row_tile([&](auto count, int row) { score<count()>(row, offset); });
      for (int row = first_row_; row < task_.rows; ++row) weigh(row);
      for (int dimension = 0; dimension < padded_; dimension += kLanes)
        for_each_row_tile([&](auto count, int row) { gather<count()>(row, dimension); });
      for (int row = first_row_; row < task_.rows; ++row) merge(row);
    }
    for (int row = 0; row < task_.rows; ++row)
      for (int i = 0; i < padded_; i += kLanes)
        store(task_.out[row] + i, load(merged_ + row * padded_ + i) / splat(total_[row].sum),
              task_.head_width - i);
  }

 private:
  struct Softmax {
    float peak, sum;
  };

  template <class Tile>
  EXPERTMESH_INLINE void for_each_row_tile(Tile tile) {
    for_each_tile<kFloatTile>(task_.rows - first_row_,
                              [&](auto count, int first) { tile(count, first_row_ + first); });
  }

  const Half* keys_at(int position) const {
    return task_.head + task_.blocks[position / kBlockPositions] * task_.block_stride;
  }

  // Scores 16 positions, and prefetches as much of their block's values.
  template <int Count>
  void score(int row, int offset) {
    const float* queries[Count];
    Floats sums[Count];
    EXPERTMESH_UNROLL
    for (int i = 0; i < Count; ++i) queries[i] = task_.queries + (row + i) * padded_, sums[i] = splat(0);
    const Half* keys = keys_at(start_ + offset) + offset % kBlockPositions * padded_;
    add_products(sums, keys, queries, task_.head_width, keys + kBlockPositions * padded_);
    EXPERTMESH_UNROLL
    for (int i = 0; i < Count; ++i) store(scores_ + (row + i) * kAttentionSegment + offset, sums[i]);
  }

  void weigh(int row) {
    float* scores = scores_ + row * kAttentionSegment;
    const int visible = smaller(length_, task_.positions[row] + 1 - start_);
    const float peak = largest(scores, visible);
    segment_[row] = {peak,
                     map_and_sum(scores, visible, scores, [&](Floats x) { return exp2(x - splat(peak)); })};
    for (int i = visible; i < length_; ++i) scores[i] = 0;
  }

  // Sums 16 dimensions of the values by weight, and prefetches as much of the keys that come next: those of
  // the next segment, or of the next head.
  template <int Count>
  void gather(int row, int dimension) {
    Floats sums[Count];
    EXPERTMESH_UNROLL
    for (int i = 0; i < Count; ++i) sums[i] = splat(0);
    for (int offset = 0; offset < length_; offset += kBlockPositions) {
      const float* weights[Count];
      EXPERTMESH_UNROLL
      for (int i = 0; i < Count; ++i) weights[i] = scores_ + (row + i) * kAttentionSegment + offset;
      const Half* values = keys_at(start_ + offset) + (padded_ + dimension) * kBlockPositions;
      const int later = start_ + offset + kAttentionSegment;
      add_products(sums, values, weights, smaller(kBlockPositions, length_ - offset),
                   (later < end_ ? keys_at(later) : keys_at(offset) + cached_head_size(padded_)) +
                       dimension * kBlockPositions);
    }
    EXPERTMESH_UNROLL
    for (int i = 0; i < Count; ++i) store(partial_ + (row + i) * padded_ + dimension, sums[i]);
  }

  void merge(int row) {
    float *merged = merged_ + row * padded_, *partial = partial_ + row * padded_;
    Softmax &total = total_[row], &segment = segment_[row];
    if (start_ == 0) {
      total = segment;
      std::memcpy(merged, partial, padded_ * sizeof(float));
      return;
    }
    const bool higher = segment.peak > total.peak;
    const float decay = first(exp2(splat(higher ? total.peak - segment.peak : segment.peak - total.peak)));
    const float old_share = higher ? decay : 1, new_share = higher ? 1 : decay;
    total = {higher ? segment.peak : total.peak, total.sum * old_share + segment.sum * new_share};
    for (int i = 0; i < padded_; i += kLanes)
      store(merged + i, fma(load(merged + i), splat(old_share), load(partial + i) * splat(new_share)));
  }

  const HeadAttention& task_;
  const int padded_, end_;
  float* const scores_;   // [rows][segment]
  float* const partial_;  // [rows][padded], of this segment
  float* const merged_;   // [rows][padded], of all segments so far
  Softmax segment_[kAttentionRows], total_[kAttentionRows];
  int start_ = 0, length_ = 0;
  int first_row_ = 0;  // earlier rows lie before this segment
};

inline void attend(const HeadAttention& attention) { SegmentedAttention(attention).run(); }

}  // namespace expertmesh::EXPERTMESH_TIER
