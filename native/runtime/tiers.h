// The choice among the builds of the kernels.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace expertmesh {

#define EXPERTMESH_DECLARE_TIER(name) \
  namespace name {                    \
  extern const Kernels kKernels;      \
  }
EXPERTMESH_DECLARE_TIER(portable)
EXPERTMESH_DECLARE_TIER(avx2)
EXPERTMESH_DECLARE_TIER(avx512)
EXPERTMESH_DECLARE_TIER(avx512_bf16)
EXPERTMESH_DECLARE_TIER(neon)
EXPERTMESH_DECLARE_TIER(neon_dot)
#undef EXPERTMESH_DECLARE_TIER

// The tiers that this CPU runs and that agree to the last bit, best first.
std::vector<const Kernels*> supported_tiers();
// Those that it runs but that round otherwise, and so are used only when named.
std::vector<const Kernels*> inexact_tiers();
const Kernels& tier_named(const std::string& name);

}  // namespace expertmesh
