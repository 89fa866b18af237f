// Sums over thread blocks, in a fixed order (rules/key_tile.h).
//
// The first contributor stores its float32 share and the last rounds the total and writes it. So no
// kernel has to clear the sums or to convert them, and they live mostly in the L2 cache.
#pragma once

#include "kernels/hopper/key_tile_producer.cuh"

namespace tilewise::hopper {

// A warp's rows of dK or dV, at the end of a tile. `place` is 0 for dK and 1 for dV.
template <KeyTileSpec kSpec, int kColumns>
TILEWISE_DEVICE void finish_key_gradient(Fragment<kColumns>& share, int place, int first_key,
                                         const BackwardParameters& p, const KeyTile& tile,
                                         WarpRows scratch) {
  constexpr int kKeyColumns = slice_columns(kSpec.variant.head_dim);
  constexpr int kAllColumns = kKeyColumns + slice_columns(kSpec.variant.value_dim);
  const bool first = warp_any(tile.turn.first());
  const bool last = warp_any(tile.turn.last);
  if (!(first && last)) {
    const i64 row = p.key_places.row(tile.sequence.index, tile.sequence.keys, tile.key_head,
                                     tile.keys.begin + first_key);
    auto& sum = *reinterpret_cast<StoredFragment<kColumns>*>(p.key_sums.sums + row * kAllColumns +
                                                             place * kWarpRows * kKeyColumns);
    int* const turns = p.key_sums.turns + row / kWarpRows * 2 + place;
    if (first) {
      sum.store(share);
    } else {
      ptx::wait_until_equal(turns, tile.turn.rank);
      __syncwarp();
      if (last) {
        sum.add_to(share);
      } else {
        unrolled<Fragment<kColumns>::kVectors>(
            [&](int i) { ptx::add_to_global(&sum.vectors[i][ptx::lane()], share.vector(i)); });
      }
    }
    __syncwarp();
    if (ptx::lane() == 0)
      ptx::store_release(turns, last ? 0 : tile.turn.rank + 1);  // 0: for the next slice.
    if (!last) return;
  }
  const float scale = place == 0 ? p.scale : p.scores.keep_scale;
  const int dim = place == 0 ? kSpec.variant.head_dim : kSpec.variant.value_dim;
  store_rows<kSpec.variant.dtype>(
      share, {scale, scale}, scratch,
      Destination::of(place == 0 ? p.grad_k : p.grad_v, tile.sequence.index, tile.sequence.keys,
                      tile.key_head, tile.keys.begin + first_key,
                      slice_first_panel(dim, p.slice) * kPanelColumns));
}

// dQ is summed once for each step, so a warp of the producer does the waiting and the adding. A
// piece is one warpgroup's share of a block: its second 64 columns, or else its second 64 rows.
template <KeyTileSpec kSpec>
struct QueryPiece {
  static constexpr int kColumns = kSpec.piece_columns();
  static constexpr bool kSideBySide = kSpec.block_queries == kSlabRows;

  static constexpr int row_panel(int group) { return kSideBySide ? 0 : group; }
  static constexpr int column_panel(int group) { return kSideBySide ? group : 0; }

  // A warp's part also serves as its scratch rows.
  struct alignas(128) Staged {
    StoredFragment<kSpec.staged_columns()> warps[kWarpgroupWarps];
  };

  struct Instructions {
    Destination destination;
    int first;
    int last;
  };

  // A slot is full when the consumer may use it, holding the sum so far if this turn is the last.
  struct Signals {
    Instructions instructions;
    PipeBarriers<1> barriers;
  };

  // The consumer's side.
  static TILEWISE_DEVICE void deliver(Fragment<kColumns>& dq, Pipe<Staged, 1>& pipe,
                                      const Instructions& instructions, float scale, int warp) {
    auto& own = reinterpret_cast<StoredFragment<kColumns>&>(pipe.wait().warps[warp]);
    if (warp_any(instructions.last)) {
      if (warp_any(!instructions.first)) own.add_to(dq);
      store_rows<kSpec.variant.dtype>(dq, {scale, scale},
                                      {reinterpret_cast<PanelRow*>(&own), ptx::lane_here()},
                                      instructions.destination.from_row(warp * kWarpRows));
    } else {
      own.store(dq);
      ptx::publish_shared_to_async();
    }
    pipe.release();
  }

  // The producer's side, for one step.
  static TILEWISE_DEVICE void relay(const BackwardParameters& p, const KeyTile& tile, Block block,
                                    int head, int group, Pipe<Staged, 1>& pipe,
                                    Instructions& instructions) {
    const Turn turn = tile.query_turn(block.begin);
    const i64 row = statistics_row(p, tile, head, block.begin);
    int* const turns = p.query_sums.turns + row / kWarpRows + group;
    Staged* const sum =
        reinterpret_cast<Staged*>(p.query_sums.sums) + row / kSpec.block_queries * 2 + group;
    Staged& staged = pipe.slot();
    instructions.first = turn.first();
    instructions.last = turn.last;
    if (turn.last) {
      instructions.destination = Destination::of(
          p.grad_q, tile.sequence.index, tile.sequence.queries, head,
          block.begin + row_panel(group) * kSlabRows, column_panel(group) * kPanelColumns);
    }

    if (turn.last && !turn.first()) {
      wait_for_turn(turns, turn);
      pipe.full().arrive_expecting(sizeof(staged));
      ptx::load_bytes(&staged, sum, sizeof(staged), pipe.full());
    } else {
      pipe.full().arrive();
      if (!turn.first()) wait_for_turn(turns, turn);
    }
    pipe.advance();
    pipe.wait_until_empty();
    if (turn.last) return;

    if (turn.first()) {
      ptx::store_bytes(sum, &staged, sizeof(staged));
    } else {
      ptx::add_floats(reinterpret_cast<float*>(sum), &staged, sizeof(staged));
    }
    ptx::wait_until_stores_land();
    if constexpr (kSpec.tune & 8) {
      *(volatile int*)turns = turn.rank + 1;
    } else {
      ptx::order_global_with_async();
      ptx::store_release(turns, turn.rank + 1);
    }
  }

 private:
  static TILEWISE_DEVICE void wait_for_turn(const int* turns, Turn turn) {
    if constexpr (kSpec.tune & 16) return;
    ptx::wait_until_equal(turns, turn.rank);
    if constexpr (!(kSpec.tune & 8)) ptx::order_global_with_async();
  }
};

}  // namespace tilewise::hopper
