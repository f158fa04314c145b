#include "dispatch.h"

namespace lockstep {

Kernels portable_kernels(Format);
Kernels avx2_kernels(Format);
Kernels avx512_kernels(Format);
Kernels avx512_bf16_kernels(Format);

std::vector<InstructionSet> supported_instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  // Every processor with AVX2 and FMA also has F16C.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512bf16")) {
    sets.push_back({"avx512_bf16", avx512_bf16_kernels});
  }
  if (avx512) sets.push_back({"avx512", avx512_kernels});
  if (avx2) sets.push_back({"avx2", avx2_kernels});
#endif
  sets.push_back({"portable", portable_kernels});
  return sets;
}

}  // namespace lockstep
