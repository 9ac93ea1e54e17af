// The threaded operators. Their callers check shapes; they check the indexes that they read, which can
// change between the replays of a graph.
#pragma once

#include <optional>
#include <span>

#include "operators/context.h"

namespace expertmesh {

// Packs `rows`, which has the shape of `matrix`, into `out`.
void quantize(Context& context, const Matrix& matrix, const float* rows, uint8_t* out);
void embed(Context& context, const Matrix& table, const int32_t* tokens, float scale, Table<float> out);
void rms_norm(Context& context, Table<const float> values, const float* weight, float epsilon,
              Table<float> out);
// `out` has the products with each matrix side by side. With `add_scaled`, they are scaled and added to it.
void linear(Context& context, Table<const float> values, std::span<const Matrix> matrices,
            std::optional<float> add_scaled, Table<float> out);
void take_rows(Table<const float> values, const int32_t* rows, Table<float> out);

// out[token] = the cosines, then the sines, of positions[token] * frequencies.
void rotary(Context& context, const int32_t* positions, const float* frequencies, Table<float> out);

struct PagedAttention {
  Table<const float> qkv;       // [tokens][(heads + 2 * kv_heads) * head.width]
  Table<const float> rotation;  // [tokens][head.width]
  const int32_t* positions;     // [tokens]
  const int32_t* table_starts;  // [tokens]: where the token's sequence starts in `tables`
  std::span<const int32_t> tables;
  uint8_t* cache;  // this layer in block 0
  int blocks;
  size_t block_stride;
  int heads, kv_heads;
  CachedHead head;
  float scale;
  std::optional<Table<float>> out;  // [tokens][heads * head.width]
};
// Caches the tokens' keys and values, then attends if there is an `out`. A sequence's tokens are in order.
void attend(Context& context, const PagedAttention& attention);

// Picks each token's best experts, and weighs them by a softmax over their logits.
void route(Context& context, Table<const float> logits, Table<int32_t> experts, Table<float> weights);

struct Expert {
  Matrix gate_up;  // 16 rows of the gate, then 16 of the up projection, and so on
  Matrix down;
};
using ExpertBank = std::vector<std::optional<Expert>>;  // all that are present have one shape and format

// out[token] = the weighted sum of its experts' outputs, in fixed point. Negative experts are skipped.
void mix_experts(Context& context, const ExpertBank& bank, Table<const float> values,
                 Table<const int32_t> experts, Table<const float> weights, Table<double> out);
// out = experts, with -1 in place of those that are not `kept`.
void select_experts(Table<const int32_t> experts, std::span<const bool> kept, Table<int32_t> out);
// hidden += scale * the sum of fixed-point partials.
void add_partials(Context& context, std::span<const Table<const double>> partials, float scale,
                  Table<float> hidden);

struct Draw {
  float temperature;  // 0 takes the most likely token
  int top_k;          // 0 keeps all
  float top_p;
  double uniform;    // in (0, 1)
  int forced;        // a token to report in place of drawing one, or -1
  int alternatives;  // how many of the most likely tokens to report, or -1 for no log probabilities
};
struct Sample {
  int token;  // -1 if the logits are not finite
  float logprob;
  std::vector<std::pair<int, float>> alternatives;
};
std::vector<Sample> sample(Context& context, Table<const float> logits, std::span<const Draw> draws);

// Throws unless 0 <= index < limit.
void check_index(int64_t index, int64_t limit, const char* what);

}  // namespace expertmesh
