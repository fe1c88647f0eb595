#include "runtime/cpu.h"

#include <algorithm>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace ropeway {

#define ROPEWAY_DECLARE_KERNELS(isa) \
  namespace isa {                    \
  extern const Kernels kKernels;     \
  }
ROPEWAY_DECLARE_KERNELS(avx512_bf16)
ROPEWAY_DECLARE_KERNELS(avx512_vnni)
ROPEWAY_DECLARE_KERNELS(avx512)
ROPEWAY_DECLARE_KERNELS(avx2)
ROPEWAY_DECLARE_KERNELS(neon)
ROPEWAY_DECLARE_KERNELS(portable)

const char* kernel_version() { return KERNEL_VERSION; }

#if defined(__x86_64__)
[[maybe_unused]] static bool has_avx512() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl");
}
#endif

static bool is_amd() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

#if defined(ROPEWAY_BUILT_avx512_bf16)
// Should a processor's bfloat16 dot product round in a way of its own, attention goes without it.
static Kernels checked_avx512_bf16() {
  Kernels kernels = avx512_bf16::kKernels;
#if defined(ROPEWAY_BUILT_avx512_vnni)
  if (!kernels.adds_pairs_in_order()) {
    std::ranges::copy(avx512_vnni::kKernels.attention, kernels.attention);
  }
#endif
  return kernels;
}
#endif

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported;
#if defined(ROPEWAY_BUILT_avx512_bf16)
  unsigned eax = 0, ebx, ecx, edx;  // Older compilers have no name for this feature.
  __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);
  if (has_avx512() && __builtin_cpu_supports("avx512vnni") &&
      __builtin_cpu_supports("avx512vbmi") && eax & bit_AVX512BF16) {
    static const Kernels checked = checked_avx512_bf16();
    supported.push_back(&checked);
  }
#endif
#if defined(ROPEWAY_BUILT_avx512_vnni)
  if (has_avx512() && __builtin_cpu_supports("avx512vnni")) {
    // Intel's bfloat16 dot product has well under half the speed of its float32 one.
    supported.insert(is_amd() ? supported.end() : supported.begin(), &avx512_vnni::kKernels);
  }
#endif
#if defined(ROPEWAY_BUILT_avx512)
  if (has_avx512()) supported.push_back(&avx512::kKernels);
#endif
#if defined(ROPEWAY_BUILT_avx2)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    supported.push_back(&avx2::kKernels);
  }
#endif
#if defined(ROPEWAY_BUILT_neon) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) supported.push_back(&neon::kKernels);
#elif defined(ROPEWAY_BUILT_neon) && defined(__APPLE__)
  supported.push_back(&neon::kKernels);
#endif
  supported.push_back(&portable::kKernels);
  return supported;
}

static const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : supported_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run the instruction set " + name);
}

Cpu::Cpu(const std::string& instruction_set, int thread_count, std::vector<Node> nodes)
    : kernels(kernels_named(instruction_set)),
      has_spare_adders(is_amd()),
      pool(thread_count, std::move(nodes)) {}

}  // namespace ropeway
