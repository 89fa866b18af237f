// The CPU back end.
#pragma once

#include <string_view>
#include <vector>

#include "problem/problem.h"
#include "tilewise/info.h"

namespace tilewise::cpu {

void forward(const Problem& problem);
void backward(const BackwardProblem& problem);
void merge(const MergeProblem& problem);

// During a long call, the calling thread runs `check` about every 50 ms. If that throws, the call
// ends with the same exception, and its results are void.
void set_interrupt_check(void (*check)());

// The instruction set in use: "portable", "neon", "avx2", "avx512", "avx512_bf16" or "amx". It is
// the best that the processor has, or at most the one that TILEWISE_CPU_ISA names.
std::string_view instruction_set();

// Adds what `tilewise info` says of the CPU.
void describe(std::vector<Fact>& facts);

}  // namespace tilewise::cpu
