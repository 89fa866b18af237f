#include "tilewise/info.h"

#include "cuda/describe.h"

namespace tilewise {

const char* version() { return TILEWISE_VERSION; }

std::vector<Fact> describe_system() {
  std::vector<Fact> facts;
  cuda::describe(facts);
  return facts;
}

}  // namespace tilewise
