// The object through which Python runs operators, at once or into a graph.
#pragma once

#include "bindings/arrays.h"
#include "runtime/graph.h"
#include "runtime/tiers.h"

namespace expertmesh {

// One thread at a time may use a device.
class Device {
 public:
  Device(const std::vector<int>& cpus, const std::string& tier, py::array doors,
         std::chrono::nanoseconds patience)
      : doors_(doors),
        pool(cpus, overlay<Doors>(doors, "doors"), patience),
        context(tier_named(tier), pool) {}

  // Runs `operation` without the GIL or, while recording, keeps it and its operands for later.
  template <class Operation, class... Operands>
  void launch(Operation operation, const Operands&... operands) {
    if (!recording_) {
      py::gil_scoped_release release;
      return operation();
    }
    recording_->operations.emplace_back(std::move(operation));
    recording_->operands.push_back(std::make_shared<py::object>(py::make_tuple(operands...)));
  }

  std::shared_ptr<Graph> record(const py::function& body) {
    require(!recording_, "a graph is already being recorded");
    recording_ = std::make_shared<Graph>();
    try {
      body();
    } catch (...) {
      recording_.reset();
      throw;
    }
    return std::move(recording_);
  }

  // Keeps memory mapped for as long as the pool's threads may touch it.
  void retain(py::object memory) { retained_.push_back(std::move(memory)); }

 private:
  py::array doors_;
  std::vector<py::object> retained_;
  std::shared_ptr<Graph> recording_;

 public:
  Pool pool;
  Context context;
};

void bind_operators(py::module_& module, py::class_<Device>& device);
void bind_mailboxes(py::module_& module, py::class_<Device>& device);

}  // namespace expertmesh
