#include <pybind11/chrono.h>

#include "bindings/device.h"

using namespace expertmesh;
using namespace py::literals;

static std::vector<std::string> names_of(const std::vector<const Kernels*>& tiers) {
  std::vector<std::string> names;
  for (const Kernels* tier : tiers) names.push_back(tier->name);
  return names;
}

PYBIND11_MODULE(_native, module) {
  module.attr("BLOCK_POSITIONS") = kBlockPositions;
  module.attr("PANEL_ROWS") = kLanes;
  module.attr("DOORS_BYTES") = sizeof(Doors);
  module.def("tiers", [] { return names_of(supported_tiers()); });
  module.def("inexact_tiers", [] { return names_of(inexact_tiers()); });

  py::class_<Graph, std::shared_ptr<Graph>>(module, "Graph")
      .def("__call__", &Graph::replay, py::call_guard<py::gil_scoped_release>());

  py::class_<Device> device(module, "Device");
  device
      .def(py::init<const std::vector<int>&, const std::string&, py::array, std::chrono::nanoseconds>(),
           "cpus"_a, "tier"_a, "doors"_a, "patience"_a)
      .def("record", &Device::record, "body"_a, py::keep_alive<0, 1>());
  bind_operators(module, device);
  bind_mailboxes(module, device);
}
