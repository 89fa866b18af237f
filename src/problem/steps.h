// The steps of make_problem, in order.
#pragma once

#include "problem/problem.h"

namespace tilewise {

// The device, the element type, all sizes, and where the sequences lie.
void read_inputs(const Inputs& inputs, const Options& options, Problem& problem);

// Paging, appending, rotary and descales.
void read_cache(const Inputs& inputs, const Options& options, Problem& problem);

// The name of something in the call that has no backward, or null.
const char* forward_only_feature(const Inputs& inputs, const Options& options);

// Everything that changes scores or weights.
void read_options(const Options& options, Problem& problem);

}  // namespace tilewise
