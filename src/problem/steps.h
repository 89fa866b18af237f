// The steps of make_problem, in order.
#pragma once

#include "problem/problem.h"

namespace tilewise {

// The device, the element type, all sizes, and where the sequences lie.
void read_inputs(const Inputs& inputs, const Options& options, Problem& problem);

// Everything that changes scores or weights.
void read_options(const Options& options, Problem& problem);

}  // namespace tilewise
