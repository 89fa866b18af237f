// The GPU back end.
#pragma once

#include <cstddef>

#include "problem/problem.h"

namespace tilewise::cuda {

std::size_t forward_workspace_bytes(const Problem& problem);
void forward(const Problem& problem, const Resources& resources);

std::size_t backward_workspace_bytes(const BackwardProblem& problem);
void backward(const BackwardProblem& problem, const Resources& resources);

void merge(const MergeProblem& problem, const Resources& resources);

// For callers whose arrays name no stream.
void wait_for_default_stream(int device);

// Throws the fault that a finished kernel has reported, if any. Never starts CUDA.
void throw_reported_fault();

}  // namespace tilewise::cuda
