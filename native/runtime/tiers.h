// Choosing kernels for the CPU at hand.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace expertmesh {

// The tiers that this CPU can run, best first.
std::vector<const Kernels*> supported_tiers();
const Kernels& tier_named(const std::string& name);

}  // namespace expertmesh
