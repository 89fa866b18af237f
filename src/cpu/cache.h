// What happens before attention when k and v are caches: new keys go in, and queries are rotated.
#pragma once

#include "cpu/operands.h"

namespace tilewise::cpu {

void append_to_cache(const Problem& problem, const KernelSet& kernels);

// A rotated copy of q, which lives in `scratch`.
View rotate_queries(const Problem& problem, const KernelSet& kernels, Scratch& scratch);

}  // namespace tilewise::cpu
