// The public calls once their arguments have been validated, so that a binding does that only once.
#pragma once

#include <cstddef>

#include "problem/problem.h"

namespace tilewise {

std::size_t workspace_bytes(const Problem& problem);
std::size_t workspace_bytes(const BackwardProblem& problem);
inline std::size_t workspace_bytes(const MergeProblem& /*problem*/) { return 0; }

void run(const Problem& problem, const Resources& resources);
void run(const BackwardProblem& problem, const Resources& resources);
void run(const MergeProblem& problem, const Resources& resources);

}  // namespace tilewise
