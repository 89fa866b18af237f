// The backward pass for heads up to 128 wide: FlashAttention-3, Algorithm 3, as a persistent
// kernel.
//
// A thread block holds 128 keys, 64 for each warpgroup, and streams the queries that see them.
// Blocks are computed transposed, keys by queries. P^T and dS^T are then left operands, and go from
// registers straight into dV and dK. Only dQ needs dS in shared memory.
#pragma once

#include "kernels/common/gradients.cuh"
#include "kernels/hopper/ordered_sums.cuh"
#include "kernels/hopper/products.cuh"

namespace tilewise::hopper {

template <KeyTileSpec kSpec>
struct BackwardOwn {
  using Piece = QueryPiece<kSpec>;
  static constexpr int kFollowers = kSpec.kWarpgroups;

  struct Tiles {
    Tile<kSpec.tile_keys(), kSpec.block_queries> ds[2];
    typename Piece::Staged dq[kSpec.kWarpgroups][1];
  };

  struct Signals {
    PipeBarriers<2> ds;
    typename Piece::Signals dq[kSpec.kWarpgroups];

    TILEWISE_DEVICE void init() {
      ds.init(/*readers=*/1, /*writers=*/kSpec.kWarpgroups * kWarpgroupWarps);
      for (auto& piece : dq) piece.barriers.init(kWarpgroupWarps);
    }
  };
};

template <KeyTileSpec kSpec>
using BackwardShared = KeyTileShared<kSpec, BackwardOwn<kSpec>>;

template <KeyTileSpec kSpec>
class Backward {
 public:
  using Shared = BackwardShared<kSpec>;

  TILEWISE_DEVICE Backward(const BackwardParameters& parameters, Shared& shared,
                           Consumer<kSpec.kWarpgroups> self)
      : p_(parameters), shared_(shared), self_(self) {}

  TILEWISE_DEVICE void run() {
    follow(shared_.work(), [&](const KeyTile& tile) {
      gradients_.hooks.set_rows(tile.visibility, tile.sequence.index, tile.heads.begin,
                                tile.keys.begin + first_key());
      k_.hold(keys_.wait(), self_.group * kSlabRows, self_.warp);
      v_.hold(values_.wait(), self_.group * kSlabRows, self_.warp);
      for_each_uniform_step<kSpec>(tile, [&](const Step& step) {
        gradients_.hooks.set_head(tile.sequence.index, step.head);
        add_block(step);
      });
      // Both warpgroups are past the products that read the next slot of dS.
      const WarpRows scratch = ds_.slot().warp_rows(0, first_key());
      finish_key_gradient<kSpec>(dv_, 1, first_key(), p_, tile, scratch);
      finish_key_gradient<kSpec>(dk_, 0, first_key(), p_, tile, scratch);
    });
  }

 private:
  static constexpr Variant kVariant = kSpec.variant;
  static constexpr DType kType = kVariant.dtype;
  static constexpr int kQueries = kSpec.block_queries;
  using Piece = QueryPiece<kSpec>;

  TILEWISE_DEVICE void add_block(const Step& step) {
    Fragment<kQueries> s, dp;
    const auto& q = queries_.wait();
    if constexpr (kSpec.tune & 2) self_.take_turn();
    start_a_bt<kType>(s, k_, q);  // S^T = K Q^T
    const auto& grad_out = grad_outs_.wait();
    start_a_bt<kType>(dp, v_, grad_out);  // dP^T = V dO^T
    if constexpr (kSpec.tune & 2) self_.pass_turn();

    const ColumnQueries<kVariant.dropout, kQueries> queries{shared_.statistics[queries_.stage()]};
    const bool any_peak = queries.any_peak();
    wait_for</*kStillRunning=*/1>(s);
    gradients_.compute(s, dp, step.block, queries, any_peak, [&] {
      pin(s);
      wait_for<0>(dp);
      if (step.last) values_.release();
    });
    auto weights = s.template narrow<kType>();
    auto ds = dp.template narrow<kType>();

    Fragment<Piece::kColumns> dq;
    if constexpr (kSpec.tune & 4) {
      start_a_b<kType>(dv_, weights, grad_out, !step.first);  // dV += P^T dO
      share(ds);
      start_at_b<kType>(dq, ds_.wait().rows[Piece::row_panel(self_.group)],
                        keys_.slot().rows[Piece::column_panel(self_.group)]);  // dQ = dS K
      start_a_b<kType>(dk_, ds, q, !step.first);                               // dK += dS^T Q
      ds_.advance();
      wait_for<1>(dv_, dq, weights);
      grad_outs_.release();
      if (step.last) keys_.release();
      Piece::deliver(dq, dq_, shared_.signals.dq[self_.group].instructions, p_.scale, self_.warp);
      wait_for<0>(dk_, ds);
      queries_.release();
    } else {
      if constexpr (kSpec.tune & 32) share(ds);
      start_a_b<kType>(dv_, weights, grad_out, !step.first);  // dV += P^T dO
      if constexpr (!(kSpec.tune & 32)) share(ds);
      start_a_b<kType>(dk_, ds, q, !step.first);  // dK += dS^T Q
      start_at_b<kType>(dq, ds_.wait().rows[Piece::row_panel(self_.group)],
                        keys_.slot().rows[Piece::column_panel(self_.group)]);  // dQ = dS K
      ds_.advance();
      wait_for<1>(dv_, dk_, weights, ds);
      queries_.release();
      grad_outs_.release();
      wait_for<0>(dq);
      if (step.last) keys_.release();
      Piece::deliver(dq, dq_, shared_.signals.dq[self_.group].instructions, p_.scale, self_.warp);
    }
  }

  // This slot was last read two steps ago, by products that ended before the last step's dS came.
  TILEWISE_DEVICE void share(const NarrowFragment<kQueries>& ds) {
    auto pipe = ds_;
    pipe.slot().write(ds, first_key());
    ptx::publish_shared_to_async();
    pipe.publish();
  }

  TILEWISE_DEVICE int first_key() const { return self_.group * kSlabRows + self_.first_row(); }

  const BackwardParameters& p_;
  Shared& shared_;
  const Consumer<kSpec.kWarpgroups> self_;
  decltype(shared_.keys()) keys_ = shared_.keys();
  decltype(shared_.values()) values_ = shared_.values();
  decltype(shared_.queries()) queries_ = shared_.queries();
  decltype(shared_.grad_outs()) grad_outs_ = shared_.grad_outs();
  Pipe<Tile<kSpec.tile_keys(), kQueries>, 2> ds_{shared_.tiles.ds, shared_.signals.ds};
  Pipe<typename Piece::Staged, 1> dq_{shared_.tiles.dq[self_.group],
                                      shared_.signals.dq[self_.group].barriers};

  BlockGradients<kVariant, Rows::kKeys> gradients_{p_.scores};
  HeldSlab<kSpec.tile_keys(), kVariant.head_dim, kSpec.register_panels> k_;
  HeldSlab<kSpec.tile_keys(), kVariant.value_dim, 0> v_;
  Fragment<kVariant.head_dim> dk_;
  Fragment<kVariant.value_dim> dv_;
};

template <KeyTileSpec kSpec>
TILEWISE_DEVICE void relay_query_gradients(const BackwardParameters& p,
                                           BackwardShared<kSpec>& shared, int group) {
  if (!ptx::elected()) return;
  Pipe pipe(shared.tiles.dq[group], shared.signals.dq[group].barriers);
  follow_alone(shared.work(), [&](const KeyTile& tile) {
    for_each_step(tile, [&](Block block, int head) {
      QueryPiece<kSpec>::relay(p, tile, block, head, group, pipe,
                               shared.signals.dq[group].instructions);
    });
  });
}

template <KeyTileSpec kSpec>
__global__ void __launch_bounds__(kSpec.threads(), 1)
    backward(const __grid_constant__ BackwardParameters p) {
  using Shared = BackwardShared<kSpec>;
  specialise_warps<Shared, kSpec.kWarpgroups, 24>(
      p,
      [&](Shared& shared, int warp) {
        if (warp < 2) {
          KeyTileProducer<kSpec, Shared>(p, shared).run(warp);
        } else {
          relay_query_gradients<kSpec>(p, shared, warp - 2);
        }
      },
      [&](Shared& shared, auto self) { Backward<kSpec>(p, shared, self).run(); });
}

}  // namespace tilewise::hopper
