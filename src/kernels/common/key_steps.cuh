// The steps of a tile of keys, and where their statistics and sums are.
#pragma once

#include "kernels/common/hooks.cuh"
#include "kernels/common/uniform.cuh"

namespace tilewise {

// Of the sequence's first query, in head 0.
TILEWISE_DEVICE i64 statistics_row(const BackwardParameters& p, const KeyTile& tile) {
  return p.statistics.row(tile.sequence.index, tile.sequence.queries, 0, 0);
}

template <KeyTileSpec kSpec>
TILEWISE_DEVICE Steps steps_of(const KeyTile& tile) {
  return tile.steps(kSpec.variant.masks ? 1 : kSpec.block_queries);
}

template <KeyTileSpec kSpec>
TILEWISE_DEVICE Block block_of(const KeyTile& tile, const Steps& step) {
  if constexpr (kSpec.variant.masks) return ListedBlocks::block(__ldg(tile.listed + step.begin));
  return step.block();
}

template <KeyTileSpec kSpec>
TILEWISE_DEVICE DropoutTickets key_tickets(const BackwardParameters& p, const KeyTile& tile) {
  if constexpr (kSpec.variant.dropout) return dropout_tickets(p.scores, tile.sequence.index, 0);
  return {};
}

// The present block, the same in all lanes.
template <KeyTileSpec kSpec>
TILEWISE_DEVICE Block uniform_block(const KeyTile& tile, const Steps& step) {
  const Block block = block_of<kSpec>(tile, step);
  return kSpec.variant.masks ? ListedBlocks::block(ptx::uniform(ListedBlocks::entry(block)))
                             : block;
}

// The block of dQ's sums at which the sequence begins, in head 0.
template <KeyTileSpec kSpec>
TILEWISE_DEVICE u32 first_query_sum(const BackwardParameters& p, const KeyTile& tile,
                                    i64 first_statistics_row) {
  return p.query_sum_places.by_keys
             ? QuerySumPlaces::begin_by_keys(tile.sequence.queries.begin, tile.sequence.keys.begin,
                                             kSpec.block_queries, kSpec.tile_keys())
             : first_statistics_row / kSpec.block_queries;
}

// The block that these queries add to, given where their sequence begins.
template <KeyTileSpec kSpec>
TILEWISE_DEVICE u64 query_sum(const BackwardParameters& p, u32 first, int head, int query) {
  return head * p.query_sum_places.blocks_per_head + first + query / kSpec.block_queries;
}

template <KeyTileSpec kSpec>
TILEWISE_DEVICE Turn query_turn(const BackwardParameters& p, const KeyTile& tile, int query) {
  return kSpec.variant.masks
             ? tile.listed_turn(p.ranks, query, kSpec.block_queries, kSpec.tile_keys())
             : tile.query_turn(query, kSpec.block_queries, kSpec.tile_keys());
}

}  // namespace tilewise
