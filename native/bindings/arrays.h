// Checked views of NumPy arrays. Nothing here converts or copies: a graph must see later writes.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>
#include <string>

#include "operators/context.h"

namespace expertmesh {

namespace py = pybind11;

constexpr int kAny = -1;

inline void require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

template <class Element>
Element* elements(py::array array, const char* name, std::initializer_list<py::ssize_t> shape) {
  using Plain = std::remove_const_t<Element>;
  bool fits =
      py::isinstance<py::array_t<Plain, py::array::c_style>>(array) && array.ndim() == std::ssize(shape);
  for (int axis = 0; fits && axis < array.ndim(); ++axis)
    fits = shape.begin()[axis] == kAny || shape.begin()[axis] == array.shape(axis);
  if (!fits) {
    py::list wanted;
    for (py::ssize_t size : shape) wanted.append(size == kAny ? py::object(py::ellipsis()) : py::int_(size));
    throw std::invalid_argument(
        py::str("{} must be a contiguous {} array of shape {}, not {} of shape {}")
            .format(name, py::dtype::of<Plain>(), wanted, array.dtype(), array.attr("shape")));
  }
  if constexpr (std::is_const_v<Element>)
    return static_cast<Element*>(array.data());
  else
    return static_cast<Element*>(array.mutable_data());
}

template <class Element>
Table<Element> table(const py::array& array, const char* name, int rows = kAny, int columns = kAny) {
  Element* data = elements<Element>(array, name, {rows, columns});
  return {data, int(array.shape(0)), int(array.shape(1))};
}

template <class Element>
std::span<Element> list(const py::array& array, const char* name, py::ssize_t size = kAny) {
  return {elements<Element>(array, name, {size}), size_t(array.size())};
}

// A structure that lives in an array of bytes.
template <class Structure>
Structure& overlay(const py::array& bytes, const char* name) {
  uint8_t* data = list<uint8_t>(bytes, name, sizeof(Structure)).data();
  require(reinterpret_cast<uintptr_t>(data) % alignof(Structure) == 0, "shared structures must be aligned");
  return *reinterpret_cast<Structure*>(data);
}

}  // namespace expertmesh
