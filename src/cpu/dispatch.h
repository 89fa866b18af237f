// Which instruction set's kernels a call runs on.
#pragma once

#include <span>
#include <string_view>

#include "cpu/kernels.h"
#include "problem/problem.h"

namespace tilewise::cpu {

struct InstructionSet {
  std::string_view name;
  bool (*available)();
  KernelSet (*kernels)();
  bool (*gains)() = nullptr;  // Whether it is faster than the one before it. Null: always.
};

// Those that this build has, from the least to the most capable.
std::span<const InstructionSet> instruction_sets();

// The best available one, at most `limit` unless that is empty. An unknown name throws ValueError.
const InstructionSet& choose_instruction_set(std::string_view limit);

void forward(const Problem& problem, const KernelSet& kernels);
void backward(const BackwardProblem& problem, const KernelSet& kernels);
void bias_gradient(const BackwardProblem& problem, const KernelSet& kernels);  // Part of backward.
void merge(const MergeProblem& problem, const KernelSet& kernels);

}  // namespace tilewise::cpu
