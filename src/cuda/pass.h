// What the forward's and the backward's plans share.
#pragma once

#include "cuda/ampere_specs.h"
#include "cuda/masks.h"
#include "cuda/operand.h"
#include "cuda/schedule.h"
#include "cuda/specs.h"
#include "cuda/tilings.h"

namespace tilewise::cuda {

// A plan follows from what the host knows: shapes, strides and options. Lengths stay on the device.
struct Pass {
  Pass(const Problem& problem, const Resources& resources, bool score_gradients = false)
      : problem(problem),
        resources(resources),
        variant(variant_of(problem, score_gradients)),
        workspace(resources) {}

  Operand by_queries(const View& view, int columns) {
    return {view, problem.queries, problem.batch, problem.heads, columns, workspace};
  }
  Operand by_keys(const View& view, int columns) {
    return {view, problem.keys, problem.batch, problem.key_heads, columns, workspace};
  }

  // Checks the workspace, and queues the copies of the inputs and the lists of blocks.
  template <class Parameters>
  void begin(const Queue& queue, WithCaptures<Parameters>& parameters) const {
    workspace.check_size();
    for (const Operand* input : {&q, &k, &v}) input->copy_in(queue);
    parameters.mask = problem.mask;
    parameters.scores = score_parameters(problem, variant);
    parameters.masks = masks.masks();
    if (variant.has_function()) parameters.captures = *problem.captures;
    masks.prepare(queue);
  }

  UserText functions() const { return variant.has_function() ? UserText::of(problem) : UserText{}; }

  // Only Hopper's kernels need a map, for boxes of `rows`.
  void describe(const Operand& operand, MappedTensor& tensor, int rows,
                int first_column = 0) const {
    if (hopper) return operand.encode(tensor, rows, first_column);
    operand.locate(tensor, first_column);
  }

  void encode_bias(MappedTensor& tensor, int rows) {
    if (variant.bias_tiles)
      describe(by_queries(as_rows(problem.bias), problem.keys.tokens), tensor, rows);
  }

  const Problem& problem;
  const Resources& resources;
  const Variant variant;
  const bool hopper = takes_hopper_kernels(problem);
  const int shared_bytes = device_info(problem.device.index).shared_bytes;
  Workspace workspace;
  const Operand q = by_queries(problem.q, problem.head_dim);
  const Operand k = by_keys(problem.k, problem.head_dim);
  const Operand v = by_keys(problem.v, problem.value_dim);
  const Operand out = by_queries(problem.out, problem.value_dim);
  Schedule schedule{problem, workspace};
  MaskPlan masks{problem, variant, workspace};
};

}  // namespace tilewise::cuda
