#include <pybind11/chrono.h>

#include "bindings/device.h"
#include "runtime/mailbox.h"

namespace expertmesh {

using namespace py::literals;

void bind_mailboxes(py::module_& module, py::class_<Device>& device) {
  module.attr("MAILBOX_BYTES") = sizeof(Mailbox);
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      if (error) std::rethrow_exception(error);
    } catch (const CallFailed& failure) {
      py::set_error(py::module_::import("expertmesh.core.errors").attr("WorkerError"), failure.what());
    }
  });

  py::class_<Caller>(module, "Caller")
      .def(py::init([](Device& device, std::string name, py::array mailbox, py::array doors,
                       std::chrono::nanoseconds timeout) {
             device.retain(doors);
             return Caller(std::move(name), overlay<Mailbox>(mailbox, "mailbox"),
                           overlay<Doors>(doors, "doors"), timeout);
           }),
           "device"_a, "name"_a, "mailbox"_a, "doors"_a, "timeout"_a, py::keep_alive<1, 2>(),
           py::keep_alive<1, 4>());

  device.def(
      "submit",
      [](Device& self, py::list callers, uint32_t subject, uint32_t size, uint32_t epoch) {
        self.launch(
            [=, &self, all = callers.cast<std::vector<Caller*>>()] {
              Caller::submit(all, self.pool, subject, size, epoch);
            },
            py::tuple(callers));
      },
      "callers"_a, "subject"_a, "size"_a, "epoch"_a);
  device.def(
      "wait",
      [](Device& self, py::list callers) {
        self.launch([&self, all = callers.cast<std::vector<Caller*>>()] { Caller::wait(all, self.pool); },
                    py::tuple(callers));
      },
      "callers"_a);

  py::class_<Listener::Call>(module, "Call")
      .def_readonly("mailbox", &Listener::Call::mailbox)
      .def_readonly("subject", &Listener::Call::subject)
      .def_readonly("size", &Listener::Call::size);

  struct BoundListener : Listener {
    BoundListener(Device& device, uint32_t epoch) : Listener(device.pool, epoch), device(device) {}
    Device& device;
  };
  py::class_<BoundListener>(module, "Listener")
      .def(py::init<Device&, uint32_t>(), "device"_a, "epoch"_a, py::keep_alive<1, 2>())
      .def(
          "attach",
          [](BoundListener& self, py::array mailbox, py::array doors) {
            self.device.retain(doors);
            return self.attach(overlay<Mailbox>(mailbox, "mailbox"), overlay<Doors>(doors, "doors"));
          },
          "mailbox"_a, "doors"_a, py::keep_alive<1, 2>())
      .def("next", &Listener::next, py::call_guard<py::gil_scoped_release>())
      .def(
          "answer",
          [](BoundListener& self, const Listener::Call& call, bool done) {
            self.answer(call, done ? Mailbox::kDone : Mailbox::kFailed);
          },
          "call"_a, "done"_a, py::call_guard<py::gil_scoped_release>())
      .def(
          "remember",
          [](BoundListener& self, const Listener::Call& call, std::shared_ptr<Graph> graph) {
            self.remember(call, graph);
          },
          "call"_a, "graph"_a)
      .def("interrupt", &Listener::interrupt);
}

}  // namespace expertmesh
