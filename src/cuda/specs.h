// The planner's choices: which kernel a problem gets.
#pragma once

#include "kernels/parameters.h"
#include "problem/problem.h"

namespace tilewise::cuda {

// Throws UnsupportedError for what the GPU kernels do not cover.
Variant variant_of(const Problem& problem);
ScoreParameters score_parameters(const Problem& problem, const Variant& variant);

// These depend on the variant alone, so that new lengths compile nothing.
QueryTileSpec forward_spec(const Variant& variant, bool paged);
QueryTileSpec backward_queries_spec(const Variant& variant);
KeyTileSpec backward_spec(const Variant& variant);

// How many keys each load brings: a block, or the most that never straddle two pages.
int box_keys(const Layout& keys, const QueryTileSpec& spec);

}  // namespace tilewise::cuda
