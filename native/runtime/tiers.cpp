#include "runtime/tiers.h"

#include <sys/auxv.h>

#include <stdexcept>

namespace expertmesh {

std::vector<const Kernels*> supported_tiers() {
  std::vector<const Kernels*> tiers;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni"))
    tiers.push_back(&avx512::kKernels);
  // Every CPU with AVX2 and FMA has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) tiers.push_back(&avx2::kKernels);
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) tiers.push_back(&neon_dot::kKernels);
  tiers.push_back(&neon::kKernels);
#endif
  tiers.push_back(&portable::kKernels);
  return tiers;
}

std::vector<const Kernels*> inexact_tiers() {
#if defined(__x86_64__)
  if (supported_tiers()[0] == &avx512::kKernels && __builtin_cpu_supports("avx512bf16"))
    return {&avx512_bf16::kKernels};
#endif
  return {};
}

const Kernels& tier_named(const std::string& name) {
  for (const auto& tiers : {supported_tiers(), inexact_tiers()})
    for (const Kernels* tier : tiers)
      if (tier->name == name) return *tier;
  throw std::invalid_argument("this CPU cannot run the kernel tier '" + name + "'");
}

}  // namespace expertmesh
