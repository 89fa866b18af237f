// dQ's sum over key tiles, in a fixed order (rules/key_tile.h).
//
// The first tile stores its float32 share, and the last rounds the total and writes it. So no
// kernel has to clear the sums or to convert them, and they live only in the L2 cache. There is a
// sum at every step, so the producer's warps do the waiting and the adding. A piece is one
// warpgroup's share of a block, 64 of its columns or else 64 of its rows, and its staging slot goes
// round three hands:
//
// - Admission says where the pieces go. On the last turn it awaits that, and fetches the sum.
// - Staging is the consumer's part: it writes its piece, or on the last turn the result.
// - A Sender adds both pieces to the sum in their turn, and passes the turn on. That can take
//   longer than a step, so two threads take every other one.
#pragma once

#include "kernels/hopper/key_tile_producer.cuh"

namespace tilewise::hopper {

template <KeyTileSpec kSpec>
struct QueryPieces {
  static constexpr int kCount = kSpec.kWarpgroups;
  static constexpr int kColumns = kSpec.piece_columns();
  static constexpr bool kSideBySide = kSpec.block_queries == kSlabRows;
  static constexpr int kSenders = 2;
  static constexpr int kNoMore = -1;  // As a rank.

  static constexpr int row_panel(int group) { return kSideBySide ? 0 : group; }
  static constexpr int column_panel(int group) { return kSideBySide ? group : 0; }

  struct alignas(1024) Staged {
    union Part {
      StoredFragment<kColumns> share;
      PanelRow result[kWarpRows];
    } warps[kWarpgroupWarps];
  };

  // One step's.
  struct Order {
    BoxOrigin origin;  // In dQ. Set for a last turn.
    Staged* sums;
    int* turns;
    Turn turn;
    ptx::Barrier admitted[kCount], delivered[kCount];
  };

  struct Signals {
    Order orders[kSenders];
    ptx::Barrier sent[kCount];

    TILEWISE_DEVICE void init() {
      unrolled<kCount>([&](int group) {
        for (Order& order : orders) {
          order.admitted[group].init(1);
          order.delivered[group].init(kWarpgroupWarps);
        }
        sent[group].init(1);
      });
    }
  };

  Signals& signals;
  Staged* staged;
  u32 step = 0;  // Counts on from tile to tile.

  TILEWISE_DEVICE Order& order() const { return signals.orders[step % kSenders]; }
  TILEWISE_DEVICE u32 parity() const { return step / kSenders % 2; }
};

// A consumer warp's part.
template <KeyTileSpec kSpec>
class Staging : QueryPieces<kSpec> {
 public:
  using Pieces = QueryPieces<kSpec>;
  using Piece = Fragment<Pieces::kColumns>;

  TILEWISE_DEVICE Staging(const Pieces& pieces, int group, int warp)
      : Pieces(pieces), group_(group), warp_(warp) {}

  TILEWISE_DEVICE const Turn& wait_until_admitted() const {
    this->order().admitted[group_].wait(this->parity());
    return this->order().turn;
  }

  TILEWISE_DEVICE void stage_share(const Piece& dq) const { own().share.store(dq); }

  TILEWISE_DEVICE void stage_result(Piece& dq, float scale) const {
    const int lane = ptx::lane_here();
    if (warp_any(!this->order().turn.first())) {
      own().share.add_to(dq);
      const auto* const sum = reinterpret_cast<char*>(&this->order().sums[group_].warps[warp_]);
      if (ptx::kLineBytes * lane < sizeof(own())) ptx::discard_line(sum + ptx::kLineBytes * lane);
    }
    __syncwarp();
    WarpRows{own().result, lane}.write<kSpec.variant.dtype>(dq, {scale, scale}, 0);
  }

  TILEWISE_DEVICE void deliver() {
    arrive_as_warp(this->order().delivered[group_]);
    ++this->step;
  }

 private:
  TILEWISE_DEVICE auto& own() const { return this->staged[group_].warps[warp_]; }

  const int group_;
  const int warp_;
};

template <KeyTileSpec kSpec>
class Sender : QueryPieces<kSpec> {
 public:
  using Pieces = QueryPieces<kSpec>;

  TILEWISE_DEVICE Sender(const Pieces& pieces, const TensorMap& grad_q)
      : Pieces(pieces), grad_q_(grad_q) {}

  TILEWISE_DEVICE void send_from(int first_step) {
    for (this->step = first_step;; this->step += Pieces::kSenders) {
      auto& order = this->order();
      order.admitted[0].doze(this->parity());
      const Turn turn = order.turn;
      int* const turns = order.turns;
      if (turn.rank == Pieces::kNoMore) return;
      if (!turn.last && !turn.first()) ptx::wait_until_equal(turns, turn.rank);
#pragma unroll 1
      for (int group = 0; group < Pieces::kCount; ++group) {
        order.delivered[group].doze(this->parity());
        ptx::publish_shared_to_async();
        turn.last ? store_result(group) : add_share(group, turn);
        ptx::wait_until_stores_read();
        this->signals.sent[group].arrive();
      }
      if (turn.last) continue;
      ptx::wait_until_stores_land();
      ptx::store_release(turns, turn.rank + 1);
    }
  }

 private:
  TILEWISE_DEVICE void add_share(int group, Turn turn) const {
    const auto& piece = this->staged[group];
    auto* const sum = this->order().sums + group;
    ptx::order_global_with_async();
    if (turn.first()) {
      ptx::store_bytes(sum, &piece, sizeof(piece));
    } else {
      ptx::add_floats(reinterpret_cast<float*>(sum), &piece, sizeof(piece));
    }
  }

  TILEWISE_DEVICE void store_result(int group) const {
    BoxOrigin origin = this->order().origin;
    origin.row += Pieces::row_panel(group) * kSlabRows;
    for (const auto& part : this->staged[group].warps) {
      ptx::store_box(part.result, grad_q_, Pieces::column_panel(group) * kPanelColumns, origin);
      origin.row += kWarpRows;
    }
  }

  const TensorMap& grad_q_;
};

template <KeyTileSpec kSpec>
class Admission : QueryPieces<kSpec> {
 public:
  using Pieces = QueryPieces<kSpec>;
  using Staged = typename Pieces::Staged;

  TILEWISE_DEVICE Admission(const Pieces& pieces, const BackwardParameters& parameters)
      : Pieces(pieces), p_(parameters) {}

  TILEWISE_DEVICE void admit_tile(const KeyTile& tile) {
    const i64 first_row = statistics_row(p_, tile);
    const u32 first_sum = first_query_sum<kSpec>(p_, tile, first_row);
#pragma unroll 1
    for (Steps step = steps_of<kSpec>(tile); !step.done(); step.advance()) {
      const int head = tile.head(step);
      const int query = block_of<kSpec>(tile, step).begin;
      const u64 row = first_row + head * p_.statistics.rows_per_head + query;
      admit_step(tile, head, query, row / kWarpRows, query_sum<kSpec>(p_, first_sum, head, query));
    }
  }

  TILEWISE_DEVICE void admit_no_more() {
    unrolled<Pieces::kCount>([&](int group) { wait_until_sent(group); });
    for (auto& order : this->signals.orders) {
      order.turn.rank = Pieces::kNoMore;
      order.admitted[0].arrive();
    }
  }

 private:
  // The order's last readers have finished: their pieces were sent before the step before was
  // admitted.
  TILEWISE_DEVICE void admit_step(const KeyTile& tile, int head, int query, u32 record, u32 block) {
    auto& order = this->order();
    Turn turn = query_turn<kSpec>(p_, tile, query);
    const Chains chains = p_.split.query_chains;
    const int chain = chains.join(turn);
    order.turn = turn;
    order.turns = p_.query_sums.turns + chains.place(record, chain);
    order.sums =
        reinterpret_cast<Staged*>(p_.query_sums.sums) + chains.place(block, chain) * Pieces::kCount;
    if (turn.last)
      order.origin = p_.grad_q_map.origin(tile.sequence.index, tile.sequence.queries, head, query);
    const bool fetches = turn.last && !turn.first();
    if (fetches) {
      ptx::wait_until_equal(order.turns, turn.rank);
      ptx::order_global_with_async();
    }
#pragma unroll 1
    for (int group = 0; group < Pieces::kCount; ++group) {
      wait_until_sent(group);
      ptx::Barrier& admitted = order.admitted[group];
      admitted.arrive_expecting(fetches ? sizeof(Staged) : 0);
      if (fetches)
        ptx::load_bytes(&this->staged[group], order.sums + group, sizeof(Staged), admitted);
    }
    ++this->step;
  }

  TILEWISE_DEVICE void wait_until_sent(int group) const {
    this->signals.sent[group].doze(this->step % 2 ^ 1);
  }

  const BackwardParameters& p_;
};

}  // namespace tilewise::hopper
