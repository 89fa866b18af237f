// What the host can tell of a problem's work, from shapes and options alone.
#pragma once

#include "cuda/runtime.h"
#include "kernels/spec.h"
#include "problem/problem.h"

namespace tilewise::cuda {

inline int usable_multiprocessors(const Problem& problem) {
  return greater(device_info(problem.device.index).multiprocessors - problem.spare_multiprocessors,
                 1);
}

// No sequence of a packed batch has more than one tile that is not full, or one slab.
inline i64 most_tiles(const Problem& problem, const Tiling& tiling) {
  const Layout& layout = tiling.by_keys ? problem.keys : problem.queries;
  const int batch = problem.batch;
  const i64 slabs = ceil_div(layout.tokens, kSlabRows) + (layout.packed() ? batch - 1 : 0);
  const i64 tiles = ceil_div<i64>(slabs * tiling.heads_per_unit.value, tiling.slabs_per_tile);
  return batch == 0 ? 0 : tiling.units * (layout.packed() ? tiles + batch - 1 : tiles * batch);
}

// Tiles grow from first to last.
inline bool is_triangular(const MaskRule& mask) {
  return mask.right < kUnbounded && mask.left == kUnbounded;
}

// Most masks that are given as data are, and the order that suits them does the others no harm.
inline bool may_be_triangular(const Problem& problem, const Variant& variant) {
  const bool only_padding =
      !problem.block_mask && !variant.mask_function && problem.mask_tensor.query_stride == 0;
  return is_triangular(problem.mask) || (variant.masks && !only_padding);
}

// Whether tiles differ in length.
inline bool is_uneven(const Problem& problem, const Variant& variant) {
  return problem.mask.hides_keys() || variant.masks;
}

// A head's bias is larger than its keys, so that is what should stay in the cache.
inline bool shares_bias(const Problem& problem) {
  return problem.bias && problem.bias.batch_stride == 0 && problem.bias.query_stride != 0;
}

// The streamed rows of one head that fill this share of the L2 cache. Each half of the cache keeps
// its own copy of what it reads, and other tensors pass through it, so useful shares are small.
inline int rows_in_cache(const Problem& problem, double share) {
  const int row_bytes = size_of(problem.dtype) * (problem.head_dim + problem.value_dim);
  return static_cast<int>(share * device_info(problem.device.index).l2_bytes / row_bytes);
}
constexpr double kSectionShare = 0.08;

// For a packed batch the host knows no more.
inline int mean_length(const Problem& problem, const Layout& layout) {
  return layout.packed() ? ceil_div(layout.tokens, greater(problem.batch, 1)) : layout.tokens;
}

// How far apart the keys of one query can lie.
inline i64 reach(const MaskRule& mask) {
  return lesser<i64>(i64{mask.left} + mask.right, mask.chunk > 0 ? mask.chunk : kUnbounded);
}

}  // namespace tilewise::cuda
