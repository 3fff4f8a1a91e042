#include "instruction_sets.h"

#include <cpuid.h>

#include <stdexcept>

namespace camoquant::cpu {
namespace {

struct NamedInstructionSet {
  const char* name;
  const InstructionSet* kernels;
};

// Some compilers' __builtin_cpu_supports lack F16C and AVX-VNNI.
bool has_f16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
}

bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & bit_AVXVNNI;
}

// Ordered from fastest to slowest.
std::vector<NamedInstructionSet> list_supported_sets() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !has_f16c()) return {};
  std::vector<NamedInstructionSet> candidates;
  const bool has_avx512 =
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx512 && __builtin_cpu_supports("avx512vnni")) candidates.push_back({"avx512-vnni", &avx512_vnni});
  if (has_avx_vnni()) candidates.push_back({"avx-vnni", &avx_vnni});
  if (has_avx512) candidates.push_back({"avx512", &avx512});
  candidates.push_back({"avx2", &avx2});
  return candidates;
}

NamedInstructionSet select_instruction_set() {
  static const std::vector<NamedInstructionSet> candidates = list_supported_sets();
  if (candidates.empty()) throw std::runtime_error("The CPU kernels need a processor with AVX2.");
  const char* requested = std::getenv("CAMOQUANT_CPU_ISA");
  std::string names;
  for (const NamedInstructionSet& candidate : candidates) {
    if (!requested || !*requested || std::string(requested) == candidate.name) return candidate;
    names += (names.empty() ? "" : ", ") + std::string(candidate.name);
  }
  throw std::runtime_error("CAMOQUANT_CPU_ISA is " + std::string(requested) + ", but this processor has " + names +
                           ".");
}

}  // namespace

const InstructionSet& get_instruction_set() { return *select_instruction_set().kernels; }

// Returns whether the kernels can run. `*text` receives the instruction set's name, or else the error message.
CAMOQUANT_API bool camoquant_get_instruction_set(const char** text) {
  thread_local std::string error_message;
  try {
    return *text = select_instruction_set().name, true;
  } catch (const std::runtime_error& error) {
    return *text = (error_message = error.what()).c_str(), false;
  }
}

}  // namespace camoquant::cpu
