// Operators that treat every token alike.
#include <cstring>
#include <stdexcept>
#include <string>

#include "operators/operators.h"

namespace expertmesh {

void check_index(int64_t index, int64_t limit, const char* what) {
  if (index < 0 || index >= limit)
    throw std::out_of_range(std::string(what) + " " + std::to_string(index) + " is not in [0, " +
                            std::to_string(limit) + ")");
}

void quantize(Context& context, const Matrix& matrix, const float* rows, uint8_t* out) {
  context.pool.run(matrix.panels(), [&](int panel, int) {
    context.kernels.quantize_panel(matrix, rows + size_t(panel) * kLanes * matrix.columns,
                                   std::min(kLanes, matrix.rows - panel * kLanes),
                                   out + panel * matrix.panel_bytes());
  });
}

void embed(Context& context, const Matrix& table, const int32_t* tokens, float scale, Table<float> out) {
  for (int row = 0; row < out.rows; ++row) check_index(tokens[row], table.rows, "token");
  context.for_each_row(out.rows,
                       [&](int row, int) { context.kernels.read_row(table, tokens[row], scale, out[row]); });
}

void rms_norm(Context& context, Table<const float> values, const float* weight, float epsilon,
              Table<float> out) {
  context.for_each_row(out.rows, [&](int row, int) {
    context.kernels.rms_norm(values[row], weight, out.columns, epsilon, out[row]);
  });
}

void linear(Context& context, Table<const float> values, std::span<const Matrix> matrices,
            std::optional<float> add_scaled, Table<float> out) {
  if (values.rows == 0) return;
  const uint8_t* const* inputs = context.prepare(matrices[0], values);
  context.reserve(&Context::Local::unpacked, matrices[0].unpacked_bytes());

  // Each task takes a share of what is left: long runs of weights at first, and short ones to end together.
  constexpr int kMostPanels = 64;
  const int passes = ceil_div(values.rows, Context::inputs_per_pass(matrices[0]));
  const int pass_inputs = ceil_div(values.rows, passes);
  int panels_left = 0;
  for (const Matrix& matrix : matrices) panels_left += matrix.panels() * ceil_div(values.rows, pass_inputs);
  std::vector<Product> tasks;
  for (int first = 0; first < values.rows; first += pass_inputs) {
    float* columns = out[first];
    for (const Matrix& matrix : matrices) {
      for (int panel = 0; panel < matrix.panels();) {
        const int share = std::clamp(panels_left / (2 * context.pool.threads()), 1, kMostPanels);
        const int panels = std::min(share, matrix.panels() - panel);
        tasks.push_back({.matrix = matrix,
                         .first_panel = panel,
                         .panels = panels,
                         .inputs = inputs + first,
                         .input_count = std::min(pass_inputs, values.rows - first),
                         .out = columns + panel * kLanes,
                         .out_stride = size_t(out.columns),
                         .add_scaled = add_scaled ? &*add_scaled : nullptr});
        panel += panels, panels_left -= panels;
      }
      columns += matrix.rows;
    }
  }
  context.pool.run(int(tasks.size()), [&](int task, int thread) {
    context.kernels.multiply(tasks[task], context.locals[thread].unpacked.as<uint8_t>());
  });
}

void take_rows(Table<const float> values, const int32_t* rows, Table<float> out) {
  for (int row = 0; row < out.rows; ++row) {
    check_index(rows[row], values.rows, "row");
    std::memmove(out[row], values[rows[row]], out.columns * sizeof(float));
  }
}

}  // namespace expertmesh
