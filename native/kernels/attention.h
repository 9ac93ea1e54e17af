// Attention over the paged cache, in whole numbers: 16-bit products run at twice the rate of floats.
#pragma once

#include "kernels/cache.h"
#include "kernels/rowwise.h"

namespace expertmesh::EXPERTMESH_TIER {

// One segment of positions, which has a softmax of its own. The first tile of rows to pass over it prefetches
// the next one, a line from each block in turn: memory delivers that faster than block after block.
template <class Code>
class SegmentAttention {
 public:
  SegmentAttention(const HeadAttention& task, int start, float* partials)
      : task_(task),
        layout_(task.layout),
        padded_(layout_.padded()),
        start_(start),
        length_(smaller(kAttentionSegment, task.positions[task.rows - 1] + 1 - start)),
        partials_(partials) {
    const int blocks = task.positions[task.rows - 1] / kBlockPositions + 1;
    auto head_in = [&](int block) {
      return task.head + task.blocks[smaller(block, blocks - 1)] * task.block_stride;
    };
    for (int i = 0, block = start / kBlockPositions; i < kBlocks; ++i, ++block) {
      heads_[i] = head_in(block);
      following_[i] = block + kBlocks < blocks ? head_in(block + kBlocks) : head_in(i) + layout_.bytes();
    }
    while (task.positions[first_row_] < start) ++first_row_;
  }

  void run() {
    while (fetched_ < layout_.keys_at()) prefetch(kCacheLine);
    for (int offset = 0; offset < length_; offset += kLanes) {
      store(value_scales_ + offset, load(scales(offset) + kBlockPositions));
      for_each_row_tile([&](auto count, auto prefetch, int row) { score<count(), prefetch()>(row, offset); });
    }
    // Each pass goes through all the rows, so that one row's latencies overlap with the next one's work.
    for (int row = first_row_; row < task_.rows; ++row) peaks_[row] = largest(scores_[row], visible(row));
    for (int row = first_row_; row < task_.rows; ++row) weigh(row);
    for (int row = first_row_; row < task_.rows; ++row) encode_weights(row);
    for (int dimension = 0; dimension < padded_; dimension += kLanes)
      for_each_row_tile(
          [&](auto count, auto prefetch, int row) { gather<count(), prefetch()>(row, dimension); });
  }

 private:
  static constexpr int kBlocks = kAttentionSegment / kBlockPositions;
  static constexpr int kStrip = kLanes * kLanes;  // codes

  int visible(int row) const { return smaller(length_, task_.positions[row] + 1 - start_); }
  float* partial(int row) const { return partials_ + row * partial_size(padded_); }
  const BFloat* scales(int offset) const {
    return reinterpret_cast<const BFloat*>(heads_[offset / kBlockPositions]) + offset % kBlockPositions;
  }
  const Code* codes(int offset, int at) const {
    return reinterpret_cast<const Code*>(heads_[offset / kBlockPositions] + at);
  }

  EXPERTMESH_INLINE void prefetch(int bytes) {
    for (const uint8_t* head : following_) __builtin_prefetch(head + fetched_);
    fetched_ += bytes;
  }

  template <class Tile>
  EXPERTMESH_INLINE void for_each_row_tile(Tile tile) {
    for_each_tile<kPairTile>(task_.rows - first_row_, [&](auto count, int first) {
      if (first == 0)
        tile(count, std::true_type{}, first_row_);
      else
        tile(count, std::false_type{}, first_row_ + first);
    });
  }

  // sums[i] += the products of 16 by 16 codes with strip[i].
  template <bool Prefetch, int Count>
  EXPERTMESH_INLINE void add_strip(Words (&sums)[Count], const Code* codes, const int16_t (*strip)[kLanes]) {
    static_assert(kBlocks == kLanes / 2);
    EXPERTMESH_UNROLL
    for (int pair = 0; pair < kLanes / 2; ++pair) {
      if constexpr (Prefetch) __builtin_prefetch(following_[pair] + fetched_);
      Words pairs = load_pairs(codes + 2 * kLanes * pair);
      hold(pairs);
      EXPERTMESH_UNROLL
      for (int i = 0; i < Count; ++i) {
        sums[i] = add_dot_halves(sums[i], pairs, broadcast_word(&strip[i][2 * pair]));
        hold(sums[i]);
      }
    }
    if constexpr (Prefetch) fetched_ += kStrip * sizeof(Code) / kBlocks * 7 / 8;  // `weigh` fetches the rest
  }

  // Scores 16 positions, in units of each query's scale.
  template <int Count, bool Prefetch>
  __attribute__((noinline)) void score(int row, int offset) {
    Words sums[Count];
    EXPERTMESH_UNROLL
    for (int i = 0; i < Count; ++i) sums[i] = splat_word(0);
    const Code* keys = codes(offset, layout_.keys_at()) + offset % kBlockPositions * padded_;
    for (int strip = 0; strip < padded_ / kLanes; ++strip)
      add_strip<Prefetch>(sums, keys + strip * kStrip, task_.queries[strip] + row);
    const Floats key_scales = load(scales(offset));
    EXPERTMESH_UNROLL
    for (int i = 0; i < Count; ++i) store(scores_[row + i] + offset, to_floats(sums[i]) * key_scales);
  }

  // Turns a row's scores into weights that take in the values' scales.
  void weigh(int row) {
    float* scores = scores_[row];
    const Floats unit = splat(task_.query_scales[row]), peak = splat(peaks_[row]);
    Floats sum = splat(0), total = splat(0), heaviest = splat(0);
    auto add = [&](int at, auto mask) __attribute__((always_inline)) {
      if (row < first_row_ + 2) prefetch(layout_.code_bytes() / 128);
      const Floats share = mask(exp2((load(scores + at) - peak) * unit));
      const Floats weight = mask(share * load(value_scales_ + at));
      store(scores + at, weight);
      sum = sum + share, total = total + weight, heaviest = max(weight, heaviest);
    };
    const int count = visible(row), whole = count / kLanes * kLanes;
    for (int at = 0; at < whole; at += kLanes) add(at, [](Floats all) { return all; });
    if (whole < count) add(whole, [&](Floats some) { return keep_first(some, count - whole); });
    weight_scales_[row] =
        max_of(max(heaviest * splat(1 / kLargestCode<int16_t>), splat(sum_of(total) * (1 / kMostWeight))));
    softmax_of(partial(row), padded_) = {first(peak * unit), sum_of(sum)};
  }

  void encode_weights(int row) {
    const Floats inverse = splat(1 / weight_scales_[row]);
    const int seen = ceil_div(visible(row), kLanes), strips = ceil_div(length_, kLanes);
    for (int strip = 0; strip < seen; ++strip)
      store(weights_[strip][row], load(scores_[row] + strip * kLanes) * inverse);
    for (int strip = seen; strip < strips; ++strip) store(weights_[strip][row], splat(0));
  }

  // Sums 16 dimensions of the values by weight.
  template <int Count, bool Prefetch>
  __attribute__((noinline)) void gather(int row, int dimension) {
    Words sums[Count];
    EXPERTMESH_UNROLL
    for (int i = 0; i < Count; ++i) sums[i] = splat_word(0);
    const int at = layout_.values_at() + dimension * kBlockPositions * sizeof(Code);
    for (unsigned strip = 0, count = ceil_div(length_, kLanes); strip < count; ++strip)
      add_strip<Prefetch>(sums, codes(strip * kLanes, at) + strip % 2 * kStrip, weights_[strip] + row);
    EXPERTMESH_UNROLL
    for (int i = 0; i < Count; ++i)
      store(partial(row + i) + dimension, to_floats(sums[i]) * splat(weight_scales_[row + i]));
  }

  const HeadAttention& task_;
  const CachedHead layout_;
  const int padded_, start_, length_;
  float* const partials_;
  const uint8_t* heads_[kBlocks];
  const uint8_t* following_[kBlocks];  // in the next segment, or else the next head
  ptrdiff_t fetched_ = 0;              // bytes of each of those
  int first_row_ = 0;                  // earlier rows lie before this segment
  float peaks_[kAttentionRows], weight_scales_[kAttentionRows];
  alignas(kVectorBytes) float value_scales_[kAttentionSegment];
  alignas(kVectorBytes) float scores_[kAttentionRows][kAttentionSegment + kLanes];
  alignas(kVectorBytes) Strip weights_[kAttentionSegment / kLanes];
};

inline void attend_segment(const HeadAttention& attention, int start, float* partials) {
  with_code(attention.layout,
            [&](auto code) { SegmentAttention<decltype(code)>(attention, start, partials).run(); });
}

inline void merge_segment(const HeadAttention& attention, int start, const float* partials, float* merged) {
  const int padded = attention.layout.padded(), size = partial_size(padded);
  for (int row = 0; row < attention.rows; ++row, partials += size, merged += size) {
    if (attention.positions[row] < start) continue;
    const Softmax segment = softmax_of(partials, padded);
    Softmax& total = softmax_of(merged, padded);
    const float peak = larger(segment.peak, total.peak);
    const Floats old_share = exp2(splat(total.peak - peak)), new_share = exp2(splat(segment.peak - peak));
    total = {peak, total.sum * first(old_share) + segment.sum * first(new_share)};
    for (int i = 0; i < padded; i += kLanes)
      store(merged + i, fma(load(merged + i), old_share, load(partials + i) * new_share));
  }
}

}  // namespace expertmesh::EXPERTMESH_TIER
