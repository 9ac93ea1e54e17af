#include <cmath>
#include <numbers>

#include "operators/operators.h"

namespace expertmesh {
namespace {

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

void cache_tokens(Context& context, const PagedAttention& attention) {
  constexpr int kTokensPerTask = 64;
  const int width = attention.head_width, tokens = attention.qkv.rows;
  const int chunks = ceil_div(tokens, kTokensPerTask);
  context.pool.run(chunks * attention.kv_heads, [&](int task, int thread) {
    const int head = task / chunks, first = task % chunks * kTokensPerTask;
    float* rotated = context.locals[thread].values.as<float>();
    for (int token = first; token < std::min(tokens, first + kTokensPerTask); ++token) {
      const float* key = attention.qkv[token] + (attention.heads + head) * width;
      const int position = attention.positions[token];
      const int block = attention.tables[attention.table_starts[token] + position / kBlockPositions];
      context.kernels.rotate_head(key, attention.rotation[token], width, 1, rotated);
      context.kernels.cache_head(
          rotated, key + attention.kv_heads * width, width, position % kBlockPositions,
          attention.cache + block * attention.block_stride + head * cached_head_size(width));
    }
  });
}

// Some of the queries of a run that share a cached head. They are numbered token by token.
struct Queries {
  int first_token, kv_head, first, count;
};

void attend_queries(Context& context, const PagedAttention& attention, const Queries& task,
                    Context::Local& local) {
  const int width = attention.head_width, group = attention.heads / attention.kv_heads;
  float* queries = local.values.as<float>();
  int positions[kAttentionRows];
  float* out[kAttentionRows];
  for (int row = 0; row < task.count; ++row) {
    const int token = task.first_token + (task.first + row) / group;
    const int column = (task.kv_head * group + (task.first + row) % group) * width;
    context.kernels.rotate_head(attention.qkv[token] + column, attention.rotation[token], width,
                                attention.scale * std::numbers::log2e_v<float>,
                                queries + row * round_up(width, kLanes));
    positions[row] = attention.positions[token];
    out[row] = (*attention.out)[token] + column;
  }
  context.kernels.attend({.queries = queries,
                          .positions = positions,
                          .out = out,
                          .rows = task.count,
                          .head_width = width,
                          .head = attention.cache + task.kv_head * cached_head_size(width),
                          .block_stride = attention.block_stride,
                          .blocks = &attention.tables[attention.table_starts[task.first_token]],
                          .scratch = local.results.as<float>()});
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
  const int padded = round_up(attention.head_width, kLanes), group = attention.heads / attention.kv_heads;
  context.reserve(&Context::Local::values, kAttentionRows * padded * sizeof(float));
  context.reserve(&Context::Local::results,
                  kAttentionRows * (kAttentionSegment + 2 * padded) * sizeof(float));

  const std::vector<Run> runs = find_runs(attention);
  cache_tokens(context, attention);
  if (!attention.out) return;

  // Tasks on one head are neighbours, so that its keys and values stay cached.
  std::vector<Queries> tasks;
  for (const Run& run : runs)
    for (int head = 0; head < attention.kv_heads; ++head)
      for (int end = run.count * group; end > 0; end -= kAttentionRows)
        tasks.push_back({run.first, head, std::max(0, end - kAttentionRows), std::min(end, kAttentionRows)});
  context.pool.run(int(tasks.size()), [&](int task, int thread) {
    attend_queries(context, attention, tasks[task], context.locals[thread]);
  });
}

}  // namespace expertmesh
