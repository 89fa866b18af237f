// Spreads a block mask's lists into a grid of states, and reports bad ones.
#pragma once

#include "kernels/common/faults.cuh"

namespace tilewise::support {

// A warp for each row of blocks.
__global__ void __launch_bounds__(kMaskThreads, 1)
    expand_blocks(const __grid_constant__ ExpandParameters p) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const Grid<BlockState>& states = p.states;
  const i64 job = ptx::warp_in_grid();
  if (job >= states.sharing.parts() * states.rows) return;
  const auto at = grid_row(states, job);

  if (const LayoutFault fault =
          p.rule.fault(at.batch, at.head, at.row, ptx::lane(), kWarpThreads)) {
    report_one_of_many(p.report, fault, at.batch);
  }
  BlockState* const own = states.row(at.batch, at.head, at.row);
  for (int block = ptx::lane(); block < states.columns; block += kWarpThreads)
    own[block] = BlockState::kHidden;
  const auto mark_all = [&](BlockState wanted) {
    __syncwarp();
    const auto mark = [&](int block, BlockState state) {
      if (state == wanted) own[block] = state;
    };
    p.rule.for_each_block(at.batch, at.head, at.row, mark, ptx::lane(), kWarpThreads);
  };
  mark_all(BlockState::kPartial);
  mark_all(BlockState::kFull);
}

}  // namespace tilewise::support
