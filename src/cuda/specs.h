// The planner's choices: which kernel a problem gets, and how its work is cut.
#pragma once

#include "kernels/parameters.h"
#include "problem/problem.h"

namespace tilewise::cuda {

// Throws UnsupportedError for what the GPU kernels do not cover.
Variant variant_of(const Problem& problem);
ScoreParameters score_parameters(const Problem& problem, const Variant& variant);

// These depend on the variant alone, so that new lengths compile nothing.
QueryTileSpec forward_spec(const Variant& variant);
QueryTileSpec backward_queries_spec(const Variant& variant);
KeyTileSpec backward_spec(const Variant& variant);

int usable_multiprocessors(const Problem& problem);
Tiling query_tiling(const Problem& problem, const QueryTileSpec& spec);
KeySplit key_split(const Problem& problem, const KeyTileSpec& spec);
Tiling key_tiling(const Problem& problem, const KeyTileSpec& spec, const KeySplit& split);

}  // namespace tilewise::cuda
