// The kernels to test: those of every instruction set that this processor has.
#pragma once

#include <string>
#include <vector>

#include "call.h"
#include "cpu/dispatch.h"

namespace tilewise::cpu {
KernelSet amx_model_kernels();
}

namespace tilewise::test {

struct Variant {
  std::string name;
  cpu::KernelSet kernels;
};

inline const std::vector<Variant>& variants() {
  static const auto kAll = [] {
    std::vector<Variant> all;
    for (const auto& set : cpu::instruction_sets()) {
      if (!set.available()) continue;
      all.push_back({std::string(set.name), set.kernels()});
#ifdef __x86_64__
      if (set.name == "avx512_bf16") all.push_back({"amx_model", cpu::amx_model_kernels()});
#endif
    }
    return all;
  }();
  return kAll;
}

inline int random_cases() { return setting("TILEWISE_TEST_CASES", 300); }
inline int first_seed() { return setting("TILEWISE_TEST_SEED", 0); }

}  // namespace tilewise::test
