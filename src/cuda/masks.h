// The kernels that turn masks given as data, or as a function, into lists of blocks.
#pragma once

#include "cuda/kernels.h"
#include "cuda/workspace.h"
#include "problem/problem.h"

namespace tilewise::cuda {

// For a variant with no masks it plans nothing, and its lists are empty.
class MaskPlan {
 public:
  MaskPlan(const Problem& problem, const Variant& variant, Workspace& workspace);

  BlockLists plan_query_lists(const QueryTileSpec& spec, Workspace& workspace);
  BlockLists plan_key_lists(const KeyTileSpec& spec, Workspace& workspace);
  BlockLists plan_ranks(const KeyTileSpec& spec, Workspace& workspace);

  const TensorMasks& masks() const { return masks_; }
  void prepare(const Queue& queue) const;

 private:
  BlockLists plan_lists(BlockLists lists, Workspace& workspace) const;
  bool asks_scores() const;
  Sharing cell_sharing() const;

  const Problem& problem_;
  bool active_;
  TensorMasks masks_;
  ListParameters lists_;
  u64* fault_claim_ = nullptr;
};

}  // namespace tilewise::cuda
