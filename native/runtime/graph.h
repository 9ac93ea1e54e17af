// A recorded sequence of operations, replayed without the interpreter.
#pragma once

#include <functional>
#include <memory>
#include <vector>

namespace expertmesh {

struct Graph {
  std::vector<std::function<void()>> operations;
  std::vector<std::shared_ptr<void>> operands;  // owners of the memory that the operations touch

  void replay() const {
    for (const auto& operation : operations) operation();
  }
};

}  // namespace expertmesh
