// What every tier shares: the logical vector width and the 16-bit storage types.
#pragma once

#include <cstddef>
#include <cstdint>

namespace expertmesh {

// A vector has 16 lanes of 32 bits on every tier, whatever its registers hold. Sums are ordered by
// lane, so this is what lets the tiers agree bit for bit.
constexpr int kLanes = 16;
constexpr int kVectorBytes = 4 * kLanes;
constexpr int kCacheLine = 64;

struct Half {
  uint16_t bits;
};

struct BFloat {
  uint16_t bits;
};

constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
constexpr int round_up(int value, int multiple) { return ceil_div(value, multiple) * multiple; }

}  // namespace expertmesh
