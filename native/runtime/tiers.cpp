#include "runtime/tiers.h"

#include <stdexcept>

namespace expertmesh {
namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}

std::vector<const Kernels*> supported_tiers() {
  std::vector<const Kernels*> tiers;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw"))
    tiers.push_back(&avx512::kKernels);
  // Every CPU with AVX2 and FMA has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) tiers.push_back(&avx2::kKernels);
#elif defined(__aarch64__)
  tiers.push_back(&neon::kKernels);
#endif
  tiers.push_back(&portable::kKernels);
  return tiers;
}

const Kernels& tier_named(const std::string& name) {
  for (const Kernels* tier : supported_tiers())
    if (tier->name == name) return *tier;
  throw std::invalid_argument("this CPU cannot run the kernel tier '" + name + "'");
}

}  // namespace expertmesh
