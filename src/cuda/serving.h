// Forward calls over a cache, or with few queries.
#pragma once

#include <cstddef>

#include "problem/problem.h"

namespace tilewise::cuda {

bool is_serving(const Problem& problem);

std::size_t serving_workspace_bytes(const Problem& problem);
void serve(const Problem& problem, const Resources& resources);

// The forward kernel's share: the sequences with at least `least_queries`. Returns null, or where
// the device will say whether the layouts were bad, and the outputs therefore filled with zeros.
std::size_t tiled_workspace_bytes(const Problem& problem);
const int* tiled_forward(const Problem& problem, const Resources& resources, int least_queries);

}  // namespace tilewise::cuda
