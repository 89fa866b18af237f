// A call, validated and normalised. Back ends see nothing else, and check nothing again.
#pragma once

#include "rules/dropout.h"
#include "rules/rows.h"
#include "rules/visibility.h"
#include "tilewise/attention.h"

namespace tilewise {

constexpr int kMaxHeadDim = 512;

struct Problem {
  Device device;
  DType dtype = DType::kFloat32;
  int batch = 0;  // Sequences. Any count here may be 0, except key_heads and head_dim.
  int heads = 0;  // A multiple of key_heads.
  int key_heads = 1;
  int head_dim = 1;   // Of q and k.
  int value_dim = 1;  // Of v and out.
  Layout queries;
  Layout keys;

  View q, k, v, out;
  View lse, lse_residual;  // Optional, but the backward has lse.

  double scale = 1;  // Finite; may be zero or negative.
  MaskRule mask;
  double softcap = 0;
  View alibi_slopes;  // Optional; by batch and head.
  View sinks;         // Optional; by head.
  DropoutRule dropout;
  Indices dropout_state;  // The seed and the offset, where there is dropout.
  int spare_multiprocessors = 0;

  int group_size() const { return heads / key_heads; }
};

struct BackwardProblem : Problem {
  View grad_out;
  View grad_lse;  // Optional.
  View grad_q, grad_k, grad_v;
  View grad_sinks, delta;  // Optional.
};

// These throw ValueError or TypeError. Offsets and lengths are checked too, if they are on the CPU.
Problem make_problem(const Inputs& inputs, const Outputs& outputs, const Options& options);
BackwardProblem make_backward_problem(const Inputs& inputs, const Outputs& outputs,
                                      const OutputGradients& output_gradients,
                                      const InputGradients& gradients, const Options& options);

// The ValueError for bad offsets or lengths, wherever they were found.
[[noreturn]] void throw_layout_fault(const LayoutFault& fault, int sequence, bool of_keys);

}  // namespace tilewise
