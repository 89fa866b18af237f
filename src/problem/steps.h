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

// Mask and bias tensors, the block mask, and user functions.
void read_masks(const Inputs& inputs, const Options& options, Problem& problem);
void read_mask_gradients(const InputGradients& gradients, const Options& options,
                         BackwardProblem& problem);

// The name of a mask, bias or function in the call, or null.
const char* mask_feature(const Options& options);

// Refuses what 8-bit attention cannot be combined with.
void read_precision(const Inputs& inputs, const Options& options, Problem& problem);

// Reads the lists, so they must be on the CPU.
void check_block_lists(const Problem& problem);

}  // namespace tilewise
