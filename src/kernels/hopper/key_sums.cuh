// dK and dV at the end of a tile. Where a tile's work is split, the parts add up in a fixed order
// (rules/key_tile.h): the first stores its float32 share, and the last rounds the total.
#pragma once

#include "kernels/common/key_steps.cuh"
#include "kernels/common/tile.cuh"

namespace tilewise::hopper {

// Returns whether this is the last turn. `share` is then the total.
template <int kColumns>
TILEWISE_DEVICE bool add_in_turn(Fragment<kColumns>& share, const Turn& turn,
                                 StoredFragment<kColumns>& sum, int* turns) {
  constexpr int kVectors = Fragment<kColumns>::kVectors;
  const bool last = warp_any(turn.last);
  if (warp_any(turn.first())) {
    sum.store(share);
  } else {
    ptx::wait_until_equal(turns, turn.rank);
    __syncwarp();
    unrolled<kVectors>(
        [&](int i) { ptx::add_to_global(&sum.vectors[i][ptx::lane()], share.vector(i)); });
    // Reading the total back takes no registers besides the share's own.
    if (last)
      unrolled<kVectors>([&](int i) { share.set_vector(i, __ldcg(&sum.vectors[i][ptx::lane()])); });
  }
  __syncwarp();
  if (ptx::lane() == 0)
    ptx::store_release(turns, last ? 0 : turn.rank + 1);  // 0: for the next slice.
  __syncwarp();
  return last;
}

// For a warp whose rows start at `first_key` within the tile. Returns whether `share` is now the
// total, to be stored.
template <KeyTileSpec kSpec, Gradient kGradient, int kColumns>
TILEWISE_DEVICE bool add_to_total(Fragment<kColumns>& share, int first_key,
                                  const BackwardParameters& p, const KeyTile& tile) {
  if (!warp_any(!tile.turn.first() || !tile.turn.last)) return true;
  const i64 row = p.key_places.row(tile.sequence.index, tile.sequence.keys, tile.key_head,
                                   tile.keys.begin + first_key);
  const u64 place = p.split.key_chains.place(row / kWarpRows, tile.chain);
  constexpr KeySumPlaces kPlaces = key_sum_places(kSpec);
  float* const sum = p.key_sums.sums + kPlaces.sum(place, kGradient);
  return add_in_turn(share, tile.turn, *reinterpret_cast<StoredFragment<kColumns>*>(sum),
                     p.key_sums.turns + kPlaces.turn(place, kGradient));
}

}  // namespace tilewise::hopper
