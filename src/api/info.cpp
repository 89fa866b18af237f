#include "tilewise/info.h"

#include "cpu/cpu.h"
#include "cuda/describe.h"

namespace tilewise {

const char* version() { return TILEWISE_VERSION; }

std::vector<Fact> describe_system() {
  std::vector<Fact> facts;
  cpu::describe(facts);
  cuda::describe(facts);
  return facts;
}

}  // namespace tilewise
