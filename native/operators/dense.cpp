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

// For matrices that all share their inputs.
static void multiply_side_by_side(Context& context, Table<const float> values,
                                  std::span<const Matrix> matrices, std::optional<float> add_scaled,
                                  Table<float> out) {
  const uint8_t* const* inputs = context.prepare(matrices[0], values);
  context.reserve(&Context::Local::unpacked, matrices[0].unpacked_bytes());

  const int pass_inputs = Context::inputs_per_pass(matrices[0], values.rows);
  int panels = 0;
  for (const Matrix& matrix : matrices) panels += matrix.panels();
  const int unit = matrices[0].quantized() ? 2 : 1;  // quantised panels are read in pairs
  const int task_panels = unit * std::clamp(panels / (8 * unit * context.pool.threads()), 1, 16);
  int pass_tasks = 0;
  for (const Matrix& matrix : matrices) pass_tasks += ceil_div(matrix.panels(), task_panels);

  context.pool.run(pass_tasks * ceil_div(values.rows, pass_inputs), [&](int task, int thread) {
    const int first_input = task / pass_tasks * pass_inputs;
    const Matrix* matrix = matrices.data();
    float* columns = out[first_input];
    int panel = task % pass_tasks * task_panels;
    for (; panel >= matrix->panels(); ++matrix)
      panel -= round_up(matrix->panels(), task_panels), columns += matrix->rows;
    context.kernels.multiply({.matrix = *matrix,
                              .first_panel = panel,
                              .panels = std::min(task_panels, matrix->panels() - panel),
                              .inputs = inputs + first_input,
                              .input_count = std::min(pass_inputs, values.rows - first_input),
                              .out = columns + panel * kLanes,
                              .out_stride = size_t(out.columns),
                              .add_scaled = add_scaled ? &*add_scaled : nullptr},
                             context.locals[thread].unpacked.as<uint8_t>());
  });
}

void linear(Context& context, Table<const float> values, std::span<const Matrix> matrices,
            std::optional<float> add_scaled, Table<float> out) {
  while (values.rows > 0 && !matrices.empty()) {
    size_t count = 0;
    while (count < matrices.size() && matrices[count].shares_inputs(matrices[0])) ++count;
    multiply_side_by_side(context, values, matrices.first(count), add_scaled, out);
    for (; count > 0; --count, matrices = matrices.subspan(1)) out.data += matrices[0].rows;
  }
}

void take_rows(Table<const float> values, const int32_t* rows, Table<float> out) {
  for (int row = 0; row < out.rows; ++row) {
    check_index(rows[row], values.rows, "row");
    std::memmove(out[row], values[rows[row]], out.columns * sizeof(float));
  }
}

}  // namespace expertmesh
