// The GPU's share of describe_system.
#pragma once

#include <vector>

#include "tilewise/info.h"

namespace tilewise::cuda {

void describe(std::vector<Fact>& facts);

}  // namespace tilewise::cuda
