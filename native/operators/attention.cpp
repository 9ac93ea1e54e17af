#include <cmath>
#include <numbers>

#include "operators/operators.h"

namespace expertmesh {
namespace {

template <class Element>
void prefetch(const Element* start, int count) {
  for (int i = 0; i < count; i += kCacheLine / sizeof(Element)) __builtin_prefetch(start + i);
}

// Consecutive tokens of one sequence.
struct Run {
  int first, count;
};

// Splits the batch into runs, and checks every block that they will touch.
std::vector<Run> find_runs(const PagedAttention& attention) {
  std::vector<Run> runs;
  for (int token = 0; token < attention.qkv.rows; ++token) {
    const bool continues = token > 0 && attention.table_starts[token] == attention.table_starts[token - 1] &&
                           attention.positions[token] - int64_t{1} == attention.positions[token - 1];
    if (continues)
      ++runs.back().count;
    else
      runs.push_back({token, 1});
  }
  for (const Run& run : runs) {
    const int64_t start = attention.table_starts[run.first], size = attention.tables.size();
    const int last = attention.positions[run.first + run.count - 1];
    check_index(start, size, "table start");
    check_index(attention.positions[run.first], (size - start) * kBlockPositions, "position");
    check_index(last, (size - start) * kBlockPositions, "position");
    for (int i = 0; i <= last / kBlockPositions; ++i)
      check_index(attention.tables[start + i], attention.blocks, "block");
  }
  return runs;
}

// A task takes the positions of a run that lie side by side in the cache, so no two write one cache line.
void cache_tokens(Context& context, const PagedAttention& attention, const std::vector<Run>& runs) {
  std::vector<Run> tasks;
  for (const Run& run : runs)
    for (int token = run.first; token < run.first + run.count; ++token)
      if (token == run.first || attention.positions[token] % kBlockPositions == 0)
        tasks.push_back({token, 1});
      else
        ++tasks.back().count;
  const int width = attention.head.width;
  context.pool.run(int(tasks.size()), [&](int task, int thread) {
    const auto [first, tokens] = tasks[task];
    const int position = attention.positions[first];
    const int block = attention.tables[attention.table_starts[first] + position / kBlockPositions];
    float* rotated = context.locals[thread].values.as<float>();
    for (int head = 0; head < attention.kv_heads; ++head) {
      uint8_t* cached = attention.cache + block * attention.block_stride + head * attention.head.bytes();
      // A new page that is first read is mapped along with its neighbours; one first written, alone.
      if (position % kBlockPositions == 0) static_cast<void>(*static_cast<volatile uint8_t*>(cached));
      for (int i = 0; i < tokens; ++i) {
        const float* key = attention.qkv[first + i] + (attention.heads + head) * width;
        const float* value = key + attention.kv_heads * width;
        prefetch(key + width, width), prefetch(value + width, width);  // the next head's, and its place
        if (tokens == kBlockPositions)
          prefetch(cached + attention.head.bytes() + i * attention.head.bytes() / tokens,
                   attention.head.bytes() / tokens);
        context.kernels.rotate_head(key, attention.rotation[first + i], width, 1, rotated);
        context.kernels.cache_head(attention.head, rotated, value, position % kBlockPositions + i, cached);
      }
    }
  });
}

// Some of the queries of a run that share a cached head. They are numbered token by token.
struct Queries {
  int first_token, kv_head, first, count;
  int segments;  // that the last of them reaches
};

// Each segment of positions gets its own softmax, and segments are merged in order. A query's result
// therefore depends on its position alone, not on the queries or the threads that it is computed with.
class QueryAttention {
 public:
  QueryAttention(Context& context, const PagedAttention& attention, const Queries& queries,
                 Context::Local& local)
      : kernels_(context.kernels), attention_(attention), queries_(queries), local_(local) {
    for (int row = 0; row < queries.count; ++row) positions_[row] = attention.positions[token(row)];
    task_ = {.queries = local.unpacked.as<Strip>(),
             .query_scales = scales_,
             .positions = positions_,
             .rows = queries.count,
             .layout = attention.head,
             .head = attention.cache + queries.kv_head * attention.head.bytes(),
             .block_stride = attention.block_stride,
             .blocks = &attention.tables[attention.table_starts[queries.first_token]]};
  }

  void encode() {
    const CachedHead& head = attention_.head;
    float* rotated = local_.values.as<float>();
    for (int row = 0; row < queries_.count; ++row)
      prefetch(attention_.qkv[token(row)] + column(row), head.width);
    for (int row = 0; row < queries_.count; ++row) {
      kernels_.rotate_head(attention_.qkv[token(row)] + column(row), attention_.rotation[token(row)],
                           head.width, attention_.scale * std::numbers::log2e_v<float>, rotated);
      scales_[row] = kernels_.encode_query(head, rotated, row, local_.unpacked.as<Strip>());
      prefetch((*attention_.out)[token(row)] + column(row), head.width);
    }
  }

  void attend(int segment, float* partials) const {
    kernels_.attend_segment(task_, segment * kAttentionSegment, partials);
  }

  // Writes the output from partials_of(segment). Those of the first segment become the sum.
  template <class Partials>
  void merge(Partials partials_of) const {
    float* merged = partials_of(0);
    for (int segment = 1; segment < queries_.segments; ++segment)
      kernels_.merge_segment(task_, segment * kAttentionSegment, partials_of(segment), merged);
    const int width = attention_.head.width, padded = attention_.head.padded();
    for (int row = 0; row < queries_.count; ++row, merged += partial_size(padded)) {
      const float inverse = 1 / softmax_of(merged, padded).sum;
      std::transform(merged, merged + width, (*attention_.out)[token(row)] + column(row),
                     [&](float sum) { return sum * inverse; });
    }
  }

 private:
  int group() const { return attention_.heads / attention_.kv_heads; }
  int token(int row) const { return queries_.first_token + (queries_.first + row) / group(); }
  int column(int row) const {
    return (queries_.kv_head * group() + (queries_.first + row) % group()) * attention_.head.width;
  }

  const Kernels& kernels_;
  const PagedAttention& attention_;
  const Queries queries_;
  Context::Local& local_;
  int positions_[kAttentionRows];
  float scales_[kAttentionRows];
  HeadAttention task_;
};

// Whether threads that took whole tasks would be an eighth slower than with equal shares, and the partials
// of every segment fit in little memory.
bool worth_splitting(const std::vector<Queries>& tasks, const CachedHead& head, int threads) {
  constexpr int64_t kMostPartialBytes = 16 << 20;
  int64_t total = 0, longest = 1;
  int rows = 0;
  for (const Queries& task : tasks)
    total += task.segments, longest = std::max<int64_t>(longest, task.segments),
                            rows = std::max(rows, task.count);
  const int64_t round = longest * threads;
  const bool uneven = threads > 1 && longest > 2 && 8 * ((total + round - 1) / round) * round > 9 * total;
  return uneven && total * rows * partial_size(head.padded()) * int64_t{sizeof(float)} <= kMostPartialBytes;
}

// A task takes some queries through all their segments.
void attend_by_queries(Context& context, const PagedAttention& attention, const std::vector<Queries>& tasks) {
  const size_t size = kAttentionRows * partial_size(attention.head.padded());
  context.reserve(&Context::Local::results, 2 * size * sizeof(float));
  context.pool.run(int(tasks.size()), [&](int task, int thread) {
    QueryAttention queries(context, attention, tasks[task], context.locals[thread]);
    queries.encode();
    queries.merge([&](int segment) {
      float* partials = context.locals[thread].results.as<float>() + (segment ? size : 0);
      queries.attend(segment, partials);
      return partials;
    });
  });
}

// A task takes one segment, for when there are too few queries to keep the threads evenly busy.
void attend_by_segments(Context& context, const PagedAttention& attention, const std::vector<Queries>& all) {
  std::vector<int> starts{0};  // of each one's tasks
  int rows = 0;
  for (const Queries& queries : all) {
    starts.push_back(starts.back() + queries.segments);
    rows = std::max(rows, queries.count);
  }
  const size_t size = rows * partial_size(attention.head.padded());
  context.shared.reserve(starts.back() * size * sizeof(float));
  float* const partials = context.shared.as<float>();
  context.pool.run(starts.back(), [&](int task, int thread) {
    const auto index = std::ranges::upper_bound(starts, task) - starts.begin() - 1;
    QueryAttention queries(context, attention, all[index], context.locals[thread]);
    queries.encode();
    queries.attend(task - starts[index], partials + task * size);
  });
  context.pool.run(int(all.size()), [&](int index, int thread) {
    QueryAttention(context, attention, all[index], context.locals[thread]).merge([&](int segment) {
      return partials + (starts[index] + segment) * size;
    });
  });
}

}  // namespace

void rotary(Context& context, const int32_t* positions, const float* frequencies, Table<float> out) {
  const int half = out.columns / 2;
  context.for_each_row(out.rows, [&](int token, int) {
    for (int i = 0; i < half; ++i) {
      const double angle = float(positions[token]) * frequencies[i];  // rounded to a float, as in training
      out[token][i] = float(std::cos(angle));
      out[token][half + i] = float(std::sin(angle));
    }
  });
}

void attend(Context& context, const PagedAttention& attention) {
  const int padded = attention.head.padded(), group = attention.heads / attention.kv_heads;
  context.reserve(&Context::Local::values, padded * sizeof(float));
  context.reserve(&Context::Local::unpacked, padded / kLanes * sizeof(Strip));

  const std::vector<Run> runs = find_runs(attention);
  cache_tokens(context, attention, runs);
  if (!attention.out) return;

  // Tasks on one head are neighbours, so that its keys and values stay cached.
  std::vector<Queries> tasks;
  for (const Run& run : runs)
    for (int head = 0; head < attention.kv_heads; ++head)
      for (int end = run.count * group; end > 0; end -= kAttentionRows)
        tasks.push_back(
            {.first_token = run.first,
             .kv_head = head,
             .first = std::max(0, end - kAttentionRows),
             .count = std::min(end, kAttentionRows),
             .segments = attention.positions[run.first + (end - 1) / group] / kAttentionSegment + 1});
  if (worth_splitting(tasks, attention.head, context.pool.threads()))
    return attend_by_segments(context, attention, tasks);
  attend_by_queries(context, attention, tasks);
}

}  // namespace expertmesh
