// How a part gets from one thread block to the block that merges it, warp by warp.
//
// A flag is up when it holds a value that no data is likely to. Its one reader takes it down again,
// so a workspace of any contents will do, and a graph can be replayed.
#pragma once

#include "kernels/common/fragment.cuh"
#include "kernels/ptx/barrier.cuh"
#include "kernels/serving/parameters.h"

namespace tilewise::serving {

constexpr u64 kHandedOver = 0x7ff6'a1d3'ff9c'5e27;

TILEWISE_DEVICE float* handed_by(const DecodeParameters& p, int distance) {
  return p.handover.parts + i64{p.rule.holder(blockIdx.x, distance)} * p.handover.part_floats;
}

TILEWISE_DEVICE u64* flag_of(const DecodeParameters& p, int distance, int warp) {
  return p.handover.flags + i64{p.rule.holder(blockIdx.x, distance)} * Handover::kFlags + warp;
}

// After the warp has written its share of handed_by(p, 0).
TILEWISE_DEVICE void hand_over(const DecodeParameters& p, int warp) {
  __syncwarp();
  if (ptx::lane() == 0) ptx::store_release(flag_of(p, 0, warp), kHandedOver);
}

// Until the same warp has done so in `count` children, `step` places apart. A lane watches each.
TILEWISE_DEVICE void take_over(const DecodeParameters& p, int step, int count, int warp) {
  const bool watches = ptx::lane_here() < count;
  u64* const flag = flag_of(p, (watches ? ptx::lane_here() + 1 : 1) * step, warp);
  while (warp_any(ptx::load_acquire(flag) != kHandedOver)) {
  }
  __syncwarp();
  if (watches) *flag = 0;
}

TILEWISE_DEVICE Part part_of(const Piece& piece) {
  const Part part = piece.part();
  return {ptx::uniform(part.index), ptx::uniform(part.later)};
}

template <int kBranches>
TILEWISE_DEVICE void wait_for_children(const DecodeParameters& p, Part part, int warp) {
  part.for_each_level<kBranches>([&](int step, int count) { take_over(p, step, count, warp); });
}

}  // namespace tilewise::serving
