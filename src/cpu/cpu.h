// The CPU back end.
#pragma once

#include "problem/problem.h"

namespace tilewise::cpu {

void forward(const Problem& problem);
void backward(const BackwardProblem& problem);

}  // namespace tilewise::cpu
