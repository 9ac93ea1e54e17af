#include "operators/operators.h"

#include <pybind11/native_enum.h>

#include <cstring>

#include "bindings/device.h"

namespace expertmesh {
namespace {

using namespace py::literals;
using Array = const py::array&;

Matrix shaped(Format format, int rows, int columns) {
  require(rows > 0 && columns > 0 && rows < 1 << 28 && columns < 1 << 24, "a matrix is empty or too large");
  return {nullptr, format, rows, columns};
}

CachedHead cached_head(int width, int bits) {
  require(width > 0 && width % 2 == 0 && width <= kWidestHead,
          "the head width must be even, and at most 4096");
  require(bits == 16 || bits == 8, "the cache holds 16 or 8 bits");
  return {width, bits};
}

struct OwnedMatrix {
  OwnedMatrix(py::array bytes, Format format, int rows, int columns)
      : bytes(bytes), matrix(shaped(format, rows, columns)) {
    matrix.data = list<const uint8_t>(bytes, "bytes", matrix.bytes()).data();
    require(reinterpret_cast<uintptr_t>(matrix.data) % alignof(float) == 0, "a matrix must be aligned");
  }
  py::array bytes;
  Matrix matrix;
};

struct OwnedBank {
  explicit OwnedBank(const std::vector<std::optional<std::pair<OwnedMatrix, OwnedMatrix>>>& pairs)
      : owners(pairs) {
    auto alike = [](const Matrix& a, const Matrix& b) {
      return a.format == b.format && a.rows == b.rows && a.columns == b.columns;
    };
    std::optional<Expert> first;
    for (const auto& pair : pairs) {
      const auto& expert = bank.emplace_back(
          pair ? std::optional(Expert{pair->first.matrix, pair->second.matrix}) : std::nullopt);
      if (!expert) continue;
      if (!first) first = expert, width = expert->down.rows;
      require(alike(expert->gate_up, first->gate_up) && alike(expert->down, first->down),
              "a bank's experts must be alike");
      require(expert->gate_up.rows == 2 * round_up(expert->down.columns, kLanes) &&
                  expert->gate_up.columns == width,
              "an expert's gate_up does not fit its down");
    }
  }
  std::vector<std::optional<std::pair<OwnedMatrix, OwnedMatrix>>> owners;
  ExpertBank bank;
  int width = kAny;
};

py::array bind_quantize(Device& self, Array rows, Format format) {
  const auto source = table<const float>(rows, "rows");
  const Matrix matrix = shaped(format, source.rows, source.columns);
  require(matrix.quantized(), "only the q formats are quantised");
  py::array_t<uint8_t> packed(matrix.bytes());
  uint8_t* out = packed.mutable_data();
  py::gil_scoped_release release;
  quantize(self.context, matrix, source.data, out);
  return packed;
}

void bind_embed(Device& self, const OwnedMatrix& matrix, Array tokens, float scale, Array out) {
  const auto rows = table<float>(out, "out", kAny, matrix.matrix.columns);
  const auto ids = list<const int32_t>(tokens, "tokens", rows.rows);
  self.launch([=, &self, matrix = matrix.matrix] { embed(self.context, matrix, ids.data(), scale, rows); },
              matrix.bytes, tokens, out);
}

void bind_rms_norm(Device& self, Array values, Array weight, float epsilon, Array out) {
  const auto from = table<const float>(values, "values");
  const auto gain = list<const float>(weight, "weight", from.columns);
  const auto to = table<float>(out, "out", from.rows, from.columns);
  self.launch([=, &self] { rms_norm(self.context, from, gain.data(), epsilon, to); }, values, weight, out);
}

void bind_linear(Device& self, Array values, const std::vector<OwnedMatrix>& owners, Array out,
                 std::optional<float> add_scaled) {
  require(!owners.empty(), "linear needs a matrix");
  std::vector<Matrix> matrices;
  int rows = 0;
  for (const OwnedMatrix& owner : owners) {
    rows += matrices.emplace_back(owner.matrix).rows;
    require(owner.matrix.columns == matrices[0].columns, "matrices that share an input must have one width");
  }
  const auto from = table<const float>(values, "values", kAny, matrices[0].columns);
  const auto to = table<float>(out, "out", from.rows, rows);
  self.launch([=, &self] { linear(self.context, from, matrices, add_scaled, to); }, values, owners, out);
}

void bind_take_rows(Device& self, Array values, Array rows, Array out) {
  const auto from = table<const float>(values, "values");
  const auto to = table<float>(out, "out", kAny, from.columns);
  const auto indexes = list<const int32_t>(rows, "rows", to.rows);
  self.launch([=] { take_rows(from, indexes.data(), to); }, values, rows, out);
}

void bind_copy(Device& self, Array values, Array out) {
  const auto from = table<const float>(values, "values");
  const auto to = table<float>(out, "out", from.rows, from.columns);
  self.launch(
      [=, &self] {
        self.context.for_each_row(to.rows,
                                  [&](int row, int) { std::copy_n(from[row], to.columns, to[row]); });
      },
      values, out);
}

void bind_rotary(Device& self, Array positions, Array frequencies, Array out) {
  const auto from = list<const int32_t>(positions, "positions");
  const auto rates = list<const float>(frequencies, "frequencies");
  const auto to = table<float>(out, "out", from.size(), 2 * rates.size());
  self.launch([=, &self] { rotary(self.context, from.data(), rates.data(), to); }, positions, frequencies,
              out);
}

void bind_attend(Device& self, Array qkv, Array rotation, Array positions, Array table_starts, Array tables,
                 py::array cache, int cache_bits, int heads, int kv_heads, float scale,
                 const std::optional<py::array>& out) {
  const auto angles = table<const float>(rotation, "rotation");
  const int tokens = angles.rows, width = angles.columns;
  require(kv_heads > 0 && heads >= 0 && heads % kv_heads == 0, "heads must be a multiple of kv_heads");
  const CachedHead head = cached_head(width, cache_bits);
  require(py::isinstance<py::array_t<uint8_t>>(cache) && cache.ndim() == 2 && cache.strides(1) == 1 &&
              cache.strides(0) > 0 && cache.shape(1) == kv_heads * head.bytes(),
          "cache must be uint8 of shape [blocks, kv_heads * cached_head_bytes]");
  require((reinterpret_cast<uintptr_t>(cache.data()) | cache.strides(0)) % alignof(int16_t) == 0,
          "the cache must be aligned");
  const PagedAttention attention{
      .qkv = table<const float>(qkv, "qkv", tokens, (heads + 2 * kv_heads) * width),
      .rotation = angles,
      .positions = list<const int32_t>(positions, "positions", tokens).data(),
      .table_starts = list<const int32_t>(table_starts, "table_starts", tokens).data(),
      .tables = list<const int32_t>(tables, "tables"),
      .cache = static_cast<uint8_t*>(cache.mutable_data()),
      .blocks = int(cache.shape(0)),
      .block_stride = size_t(cache.strides(0)),
      .heads = heads,
      .kv_heads = kv_heads,
      .head = head,
      .scale = scale,
      .out = out ? std::optional(table<float>(*out, "out", tokens, heads * width)) : std::nullopt};
  self.launch([=, &self] { attend(self.context, attention); }, qkv, rotation, positions, table_starts, tables,
              cache, out);
}

void bind_route(Device& self, Array logits, Array experts, Array weights) {
  const auto from = table<const float>(logits, "logits");
  const auto chosen = table<int32_t>(experts, "experts", from.rows);
  const auto shares = table<float>(weights, "weights", from.rows, chosen.columns);
  require(chosen.columns > 0 && chosen.columns <= from.columns, "cannot choose that many experts");
  self.launch([=, &self] { route(self.context, from, chosen, shares); }, logits, experts, weights);
}

void bind_select_experts(Device& self, Array experts, Array kept, Array out) {
  const auto from = table<const int32_t>(experts, "experts");
  const auto mask = list<const bool>(kept, "kept");
  const auto to = table<int32_t>(out, "out", from.rows, from.columns);
  self.launch([=] { select_experts(from, mask, to); }, experts, kept, out);
}

void bind_mix_experts(Device& self, const OwnedBank& bank, Array values, Array experts, Array weights,
                      Array out) {
  const auto from = table<const float>(values, "values", kAny, bank.width);
  const auto chosen = table<const int32_t>(experts, "experts", from.rows);
  const auto shares = table<const float>(weights, "weights", from.rows, chosen.columns);
  const auto to = table<double>(out, "out", from.rows, from.columns);
  self.launch([=, &self, &bank] { mix_experts(self.context, bank.bank, from, chosen, shares, to); },
              py::cast(&bank), values, experts, weights, out);
}

void bind_add_partials(Device& self, const std::vector<py::array>& partials, float scale, Array hidden) {
  require(!partials.empty(), "add_partials needs a partial");
  const auto to = table<float>(hidden, "hidden");
  std::vector<Table<const double>> from;
  for (Array partial : partials) from.push_back(table<const double>(partial, "partial", to.rows, to.columns));
  self.launch([=, &self] { add_partials(self.context, from, scale, to); }, partials, hidden);
}

std::vector<Sample> bind_sample(Device& self, Array logits, const std::vector<Draw>& draws) {
  const auto rows = table<const float>(logits, "logits", draws.size());
  py::gil_scoped_release release;
  return sample(self.context, rows, draws);
}

}  // namespace

void bind_operators(py::module_& module, py::class_<Device>& device) {
  py::native_enum<Format>(module, "Format", "enum.Enum")
      .value("f32", Format::f32)
      .value("f16", Format::f16)
      .value("bf16", Format::bf16)
      .value("q4", Format::q4)
      .value("q5", Format::q5)
      .value("q6", Format::q6)
      .value("q8", Format::q8)
      .finalize();
  module.def(
      "packed_bytes",
      [](Format format, int rows, int columns) { return shaped(format, rows, columns).bytes(); }, "format"_a,
      "rows"_a, "columns"_a);
  module.def(
      "cached_head_bytes", [](int width, int bits) { return cached_head(width, bits).bytes(); }, "width"_a,
      "bits"_a);
  py::class_<OwnedMatrix>(module, "Matrix")
      .def(py::init<py::array, Format, int, int>(), "bytes"_a, "format"_a, "rows"_a, "columns"_a);
  py::class_<OwnedBank>(module, "ExpertBank")
      .def(py::init<const decltype(OwnedBank::owners)&>(), "experts"_a);
  py::class_<Draw>(module, "Draw")
      .def(py::init<float, int, float, double, int, int>(), "temperature"_a, "top_k"_a, "top_p"_a,
           "uniform"_a, "forced"_a, "alternatives"_a);
  py::class_<Sample>(module, "Sample")
      .def_readonly("token", &Sample::token)
      .def_readonly("logprob", &Sample::logprob)
      .def_readonly("alternatives", &Sample::alternatives);

  device.def("quantize", bind_quantize, "rows"_a, "format"_a)
      .def("embed", bind_embed, "table"_a, "tokens"_a, "scale"_a, "out"_a)
      .def("rms_norm", bind_rms_norm, "values"_a, "weight"_a, "epsilon"_a, "out"_a)
      .def("linear", bind_linear, "values"_a, "matrices"_a, "out"_a, "add_scaled"_a = py::none())
      .def("take_rows", bind_take_rows, "values"_a, "rows"_a, "out"_a)
      .def("copy", bind_copy, "values"_a, "out"_a)
      .def("rotary", bind_rotary, "positions"_a, "frequencies"_a, "out"_a)
      .def("attend", bind_attend, "qkv"_a, "rotation"_a, "positions"_a, "table_starts"_a, "tables"_a,
           "cache"_a, "cache_bits"_a, "heads"_a, "kv_heads"_a, "scale"_a, "out"_a)
      .def("route", bind_route, "logits"_a, "experts"_a, "weights"_a)
      .def("select_experts", bind_select_experts, "experts"_a, "kept"_a, "out"_a)
      .def("mix_experts", bind_mix_experts, "bank"_a, "values"_a, "experts"_a, "weights"_a, "out"_a)
      .def("add_partials", bind_add_partials, "partials"_a, "scale"_a, "hidden"_a)
      .def("sample", bind_sample, "logits"_a, "draws"_a);
}

}  // namespace expertmesh
