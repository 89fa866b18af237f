#include "cpu/dispatch.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "cpu/cpu.h"
#include "cpu/threads.h"
#include "tilewise/error.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace tilewise::cpu {
namespace {

bool always() { return true; }

#ifdef __x86_64__
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
}

bool has_avx512_bf16() { return has_avx512() && __builtin_cpu_supports("avx512bf16"); }

// On Intel's cores, one vdpbf16ps takes longer than the two multiply-adds that it replaces.
bool gains_from_avx512_bf16() { return !__builtin_cpu_is("intel"); }

// Linux lends the tile registers only to processes that ask, and may refuse.
bool has_amx() {
#ifdef __linux__
  constexpr unsigned kBf16AndTile = 1U << 22 | 1U << 24;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned unused = 0;
  unsigned features = 0;
  return has_avx512_bf16() && __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & kBf16AndTile) == kBf16AndTile &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

constexpr InstructionSet kInstructionSets[] = {
    {"portable", always, portable_kernels},
#if defined(__x86_64__)
    {"avx2", has_avx2, avx2_kernels},
    {"avx512", has_avx512, avx512_kernels},
    {"avx512_bf16", has_avx512_bf16, avx512_bf16_kernels, gains_from_avx512_bf16},
    {"amx", has_amx, amx_kernels},
#elif defined(__aarch64__)
    {"neon", always, neon_kernels},
#endif
};

const InstructionSet& chosen_set() {
  static const InstructionSet& set = []() -> const InstructionSet& {
    const char* limit = std::getenv("TILEWISE_CPU_ISA");  // NOLINT(concurrency-mt-unsafe)
    return choose_instruction_set(limit != nullptr ? limit : "");
  }();
  return set;
}

const KernelSet& chosen_kernels() {
  static const KernelSet kernels = chosen_set().kernels();
  return kernels;
}

}  // namespace

std::span<const InstructionSet> instruction_sets() { return kInstructionSets; }

const InstructionSet& choose_instruction_set(std::string_view limit) {
  const auto sets = instruction_sets();
  auto set = limit.empty() ? sets.end() - 1 : std::ranges::find(sets, limit, &InstructionSet::name);
  if (set == sets.end()) {
    std::string names;
    for (const auto& known : sets) names += (names.empty() ? "" : ", ") + std::string(known.name);
    throw ValueError("TILEWISE_CPU_ISA must be one of " + names + ", but it is '" +
                     std::string(limit) + "'.");
  }
  const auto wanted = [&] { return set->name == limit || set->gains == nullptr || set->gains(); };
  while (!wanted() || !set->available()) --set;
  return *set;
}

std::string_view instruction_set() { return chosen_set().name; }

void describe(std::vector<Fact>& facts) {
  try {
    const int threads = max_threads();
    facts.push_back({"CPU", std::string(instruction_set()) + " kernels on " +
                                std::to_string(threads) + (threads == 1 ? " thread" : " threads")});
  } catch (const ValueError& error) {
    facts.push_back({"CPU", error.what()});
  }
}

void forward(const Problem& problem) { forward(problem, chosen_kernels()); }

void backward(const BackwardProblem& problem) { backward(problem, chosen_kernels()); }

void merge(const MergeProblem& problem) { merge(problem, chosen_kernels()); }

}  // namespace tilewise::cpu
