// What the CPU back end cannot run.
#pragma once

#include "problem/message.h"
#include "problem/problem.h"

namespace tilewise::cpu {

inline void refuse_if(bool used, const char* feature) {
  if (used) refuse<UnsupportedError>("the CPU back end does not support ", feature, ".");
}

inline void refuse_unbuilt(const Problem& problem) {
  refuse_if(static_cast<bool>(problem.mask_tensor), "a mask tensor");
  refuse_if(static_cast<bool>(problem.bias), "a bias");
  refuse_if(static_cast<bool>(problem.block_mask), "a block mask");
  refuse_if(problem.has_mask_function(), "a mask function");
  refuse_if(problem.has_score_function(), "a score function");
}

}  // namespace tilewise::cpu
