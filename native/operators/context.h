// What operators run on: kernels, threads and scratch memory.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>

#include "kernels/kernels.h"
#include "runtime/pool.h"

namespace expertmesh {

// A contiguous two-dimensional array that belongs to someone else.
template <class Element>
struct Table {
  Element* data;
  int rows, columns;

  Element* operator[](int row) const { return data + size_t(row) * columns; }
};

// Aligned memory that only grows. Growing loses its content.
class Scratch {
 public:
  void reserve(size_t bytes) {
    if (bytes <= size_) return;
    size_ = 0;
    memory_.reset(std::aligned_alloc(kVectorBytes, (bytes / kVectorBytes + 1) * kVectorBytes));
    if (!memory_) throw std::bad_alloc();
    size_ = bytes;
  }
  template <class Element>
  Element* as() const {
    return static_cast<Element*>(memory_.get());
  }

 private:
  std::unique_ptr<void, decltype(&std::free)> memory_{nullptr, std::free};
  size_t size_ = 0;
};

class Context {
 public:
  struct alignas(64) Local {
    Scratch unpacked, values, results, sums;
  };

  Context(const Kernels& kernels, Pool& pool) : kernels(kernels), pool(pool), locals(pool.threads()) {}

  // Tasks must not throw, so their memory is found before they start.
  void reserve(Scratch Local::* scratch, size_t bytes) {
    for (Local& local : locals) (local.*scratch).reserve(bytes);
  }

  // Calls body(row, thread) for each row, several rows to a task.
  template <class Body>
  void for_each_row(int rows, const Body& body) {
    const int step = std::clamp(rows / (2 * pool.threads()), 4, 16);
    pool.run(ceil_div(rows, step), [&](int task, int thread) {
      for (int row = task * step; row < std::min(rows, (task + 1) * step); ++row) body(row, thread);
    });
  }

  // Prepares each row of `values` as an input of `matrix`. They last until the next call.
  const uint8_t* const* prepare(const Matrix& matrix, Table<const float> values) {
    inputs_.resize(values.rows);
    const size_t stride = input_stride(matrix);
    prepared_.reserve(values.rows * stride);
    for_each_row(values.rows, [&](int row, int) {
      uint8_t* input = prepared_.as<uint8_t>() + row * stride;
      kernels.prepare(matrix, values[row], 0, values.columns, input);
      inputs_[row] = input;
    });
    return inputs_.data();
  }

  // An odd number of cache lines, so that the inputs of a tile do not compete for one cache set.
  static size_t input_stride(const Matrix& matrix) { return (matrix.input_bytes() + 63) / 64 * 64 | 64; }

  // How many of `count` inputs to multiply in one go: even shares that stay in the second-level cache.
  static int inputs_per_pass(const Matrix& matrix, int count) {
    constexpr size_t kCached = 256 << 10;
    const int passes = ceil_div(count, std::max<int>(48, kCached / input_stride(matrix)));
    return std::min(count, round_up(ceil_div(count, passes), 12));  // whole tiles on most tiers
  }

  const Kernels& kernels;
  Pool& pool;
  std::vector<Local> locals;  // by thread
  Scratch shared;

 private:
  Scratch prepared_;
  std::vector<const uint8_t*> inputs_;
};

}  // namespace expertmesh
