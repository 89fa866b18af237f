// What the forward's and the backward's plans share.
#pragma once

#include "cuda/operand.h"
#include "cuda/schedule.h"
#include "cuda/specs.h"
#include "cuda/tilings.h"

namespace tilewise::cuda {

// A plan follows from what the host knows: shapes, strides and options. Lengths stay on the device.
struct Pass {
  Pass(const Problem& problem, const Resources& resources)
      : problem(problem), resources(resources), workspace(resources) {}

  Operand by_queries(const View& view, int columns) {
    return {view, problem.queries, problem.batch, problem.heads, columns, workspace};
  }
  Operand by_keys(const View& view, int columns) {
    return {view, problem.keys, problem.batch, problem.key_heads, columns, workspace};
  }

  // Checks the workspace, and queues the copies of the inputs.
  void begin(const Queue& queue, AttentionParameters& parameters) const {
    workspace.check_size();
    for (const Operand* input : {&q, &k, &v}) input->copy_in(queue);
    parameters.mask = problem.mask;
    parameters.scores = score_parameters(problem, variant);
  }

  const Problem& problem;
  const Resources& resources;
  const Variant variant = variant_of(problem);
  Workspace workspace;
  const Operand q = by_queries(problem.q, problem.head_dim);
  const Operand k = by_keys(problem.k, problem.head_dim);
  const Operand v = by_keys(problem.v, problem.value_dim);
  const Operand out = by_queries(problem.out, problem.value_dim);
  Schedule schedule{problem, workspace};
};

}  // namespace tilewise::cuda
