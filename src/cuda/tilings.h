// The planner's cost model: how a problem's work is cut, and in what order it goes.
#pragma once

#include "kernels/parameters.h"
#include "problem/problem.h"

namespace tilewise::cuda {

int usable_multiprocessors(const Problem& problem);

Tiling query_tiling(const Problem& problem, const QueryTileSpec& spec);

KeySplit key_split(const Problem& problem, const KeyTileSpec& spec);
Tiling key_tiling(const Problem& problem, const KeyTileSpec& spec, const KeySplit& split);

}  // namespace tilewise::cuda
