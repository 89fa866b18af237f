// Lists the blocks that each tile must visit, from the cells' states.
#pragma once

#include "kernels/common/fragment.cuh"
#include "kernels/parameters.h"

namespace tilewise::support {

// Calls `keep(place, block)` for the blocks that `wanted(coverage)` picks, where `place` counts
// them from `first_place`. Returns the place after the last.
template <class Wanted, class Keep>
TILEWISE_DEVICE int pick_blocks(const Grid<unsigned char>& cells, const BlockLists& lists, i64 job,
                                bool falling, int first_place, Wanted wanted, Keep keep) {
  const auto [batch, head, tile] = grid_row(lists.grid, job);
  const Interval heads = cells.sharing.heads > 1
                             ? Interval{head * lists.group, (head + 1) * lists.group}
                             : Interval{0, 1};
  const Interval held{tile * lists.tile_rows, (tile + 1) * lists.tile_rows};
  const int count = lists.grid.columns - ListedBlocks::kHeader;
  for (int start = 0; start < count; start += kWarpThreads) {
    const int index = lesser(start + ptx::lane(), count - 1);
    const int begin = (falling ? count - 1 - index : index) * lists.block_rows;
    const Interval streamed{begin, begin + lists.block_rows};
    const Coverage found = Coverage::of(cells, batch, heads, lists.by_keys ? streamed : held,
                                        lists.by_keys ? held : streamed);
    const bool picked = start + ptx::lane() < count && wanted(found);
    const u32 lanes = __ballot_sync(ptx::kWholeWarp, picked);
    if (picked)
      keep(first_place + __popc(lanes & ((1u << ptx::lane()) - 1)), Block{begin, !found.all});
    first_place += __popc(lanes);
  }
  return first_place;
}

TILEWISE_DEVICE void write_list(const Grid<unsigned char>& cells, const BlockLists& lists,
                                i64 job) {
  int* const list = lists.grid.data + job * lists.grid.columns;
  int* const entries = list + ListedBlocks::kHeader;
  const auto pick = [&](int first_place, auto wanted) {
    return pick_blocks(
        cells, lists, job, /*falling=*/true, first_place, wanted,
        [&](int place, Block block) { entries[place] = ListedBlocks::entry(block); });
  };
  int partial = 0;
  int count = 0;
  if (lists.by_keys) {  // Tiles that share a sum must go the same way.
    count = pick(0, [](Coverage found) { return found.any; });
  } else {
    partial = pick(0, [](Coverage found) { return found.any && !found.all; });
    count = pick(partial, [](Coverage found) { return found.all; });
    if (count == 0) {  // As in rules/query_tile.h, a tile takes at least one step.
      constexpr int kPastEveryKey = kMaxTokens;
      entries[0] = kPastEveryKey;
      partial = count = 1;
    }
  }
  list[0] = count;
  list[1] = partial;
}

// For a block of queries: how many tiles of keys add to its dQ, and each one's rank among them.
TILEWISE_DEVICE void write_ranks(const Grid<unsigned char>& cells, const BlockLists& ranks,
                                 i64 job) {
  int* const list = ranks.grid.data + job * ranks.grid.columns;
  list[0] = pick_blocks(
      cells, ranks, job, /*falling=*/false, 0, [](Coverage found) { return found.any; },
      [&](int rank, Block block) {
        list[ListedBlocks::kHeader + block.begin / ranks.block_rows] = rank;
      });
}

// A warp for each list.
__global__ void __launch_bounds__(kMaskThreads)
    list_blocks(const __grid_constant__ ListParameters p) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  i64 job = ptx::warp_in_grid();
  for (const BlockLists& lists : p.lists) {
    if (job >= 0 && job < lists.count()) write_list(p.cells, lists, job);
    job -= lists.count();
  }
  if (job >= 0 && job < p.ranks.count()) write_ranks(p.cells, p.ranks, job);
}

}  // namespace tilewise::support
