// The backward for heads up to 128 wide: FlashAttention-3, Algorithm 3, as a persistent kernel.
//
// A thread block holds 128 keys, 64 for each warpgroup, and streams the queries that see them.
// Blocks are computed transposed, keys by queries. P^T and dS^T are then left operands, and go from
// registers straight into dV and dK. Only dQ needs dS in shared memory, and from both warpgroups.
// It trails by one step, so that neither has to wait for the other.
#pragma once

#include "kernels/hopper/key_sums.cuh"
#include "kernels/hopper/query_sums.cuh"
#include "kernels/hopper/streamed_queries.cuh"

namespace tilewise::hopper {

template <KeyTileSpec kSpec>
struct BackwardOwn {
  struct Tiles {
    Tile<kSpec.tile_keys(), kSpec.block_queries> ds[2];
    typename QueryPiece<kSpec>::Staged dq[kSpec.kWarpgroups];
  };

  struct Signals {
    PipeBarriers<2> ds;
    typename QueryPiece<kSpec>::Slot dq[kSpec.kWarpgroups];
    ptx::Barrier first_landed;

    TILEWISE_DEVICE void init() {
      first_landed.init(1);
      ds.init(/*readers=*/1, /*writers=*/kSpec.kWarpgroups * kWarpgroupWarps);
      for (auto& slot : dq) slot.init();
    }
  };
};

template <KeyTileSpec kSpec>
using BackwardShared = KeyTileShared<kSpec, BackwardOwn<kSpec>>;

template <KeyTileSpec kSpec>
TILEWISE_DEVICE QueryPiece<kSpec> piece_of(BackwardShared<kSpec>& shared, int group) {
  return {shared.signals.dq[group], shared.tiles.dq[group]};
}

template <KeyTileSpec kSpec>
class Backward {
 public:
  using Shared = BackwardShared<kSpec>;
  // Under softcap the elements take longer than the products, and turns would only add waits.
  using Self = Consumer<kSpec.kWarpgroups, /*kTakesTurns=*/!kSpec.variant.softcap>;

  TILEWISE_DEVICE Backward(const BackwardParameters& parameters, const Captures* captures,
                           Shared& shared, Self self)
      : p_(parameters), shared_(shared), self_(self), gradients_(parameters, captures) {}

  TILEWISE_DEVICE void run() {
    follow(shared_.work(), [&](const KeyTile& tile) { add_tile(tile); });
  }

 private:
  static constexpr Variant kVariant = kSpec.variant;
  static constexpr DType kType = kVariant.dtype;
  static constexpr int kQueries = kSpec.block_queries;
  using Piece = QueryPiece<kSpec>;

  TILEWISE_DEVICE void add_tile(const KeyTile& tile) {
    gradients_.hooks.set_rows(tile.visibility, tile.sequence.index, tile.heads.begin,
                              tile.keys.begin + first_key(), key_tickets<kSpec>(p_, tile));
    const Interval finished = uniform(tile.finished_queries);
    v_.hold(values_.slot(), self_.group * kSlabRows, self_.warp);
    k_.hold(keys_.wait(), self_.group * kSlabRows, self_.warp);
    for (Steps step = uniform(steps_of<kSpec>(tile)); !step.done(); step.advance()) {
      add_block(tile, step);
      last_turn_ = finished.contains(Interval{step.begin, step.begin + kQueries});
    }
    finish_last_dq();

    // Both warpgroups are past the products that read this slot.
    const WarpRows scratch = ds_.slot().warp_rows(0, first_key());
    finish_key_gradient<kSpec, Gradient::kValues>(dv_, first_key(), p_, tile, scratch);
    finish_key_gradient<kSpec, Gradient::kKeys>(dk_, first_key(), p_, tile, scratch);
  }

  TILEWISE_DEVICE void add_block(const KeyTile& tile, const Steps& step) {
    Fragment<kQueries> s, dp;
    const auto& q = stream_.queries.wait();
    const auto& grad_out = stream_.grad_outs.wait();
    self_.take_turn();
    stream_.start_scores(s, k_);
    if (step.first) values_.wait();
    stream_.start_dp(dp, v_);
    self_.pass_turn();
    const Block block = stream_.block(step);
    gradients_.hooks.set_head(tile.sequence.index, tile.head(step));

    wait_for</*kStillRunning=*/1>(s);
    gradients_.compute(s, dp, block, bias(), stream_.statistics(tile, step, block), [&] {
      pin(s);
      // Long over, but its branch stops the assembler from waiting for dP before the exponentials.
      stream_.grad_outs.wait();
      wait_for<0>(dp, s);
    });
    auto weights = s.template narrow<kType>();
    auto ds = dp.template narrow<kType>();
    pin(weights, ds);
    if (step.last()) values_.release();

    const auto start_dv_and_dk = [&](bool accumulate) {
      start_a_b<kType>(dv_, weights, grad_out, accumulate);  // dV += P^T dO
      // This slot's last readers ended before they published the dS that was last waited for.
      ds_.slot().write(ds, first_key());
      start_a_b<kType>(dk_, ds, q, accumulate);  // dK += dS^T Q
    };
    const auto finish_dv_and_dk = [&] {
      wait_for<0>(dv_, dk_, weights, ds);
      stream_.grad_outs.release();
      stream_.queries.release();
    };
    if (step.first) {
      start_dv_and_dk(/*accumulate=*/false);
      publish(/*with_dq=*/false);
      return finish_dv_and_dk();
    }
    Fragment<Piece::kColumns> dq;
    start_previous_dq(dq);
    start_dv_and_dk(/*accumulate=*/true);
    wait_for_staging();
    wait_for</*kStillRunning=*/2>(dq);
    if (!last_turn_) piece_.stage(dq, self_.warp);
    publish(/*with_dq=*/!last_turn_);
    finish_dv_and_dk();
    if (last_turn_) [[unlikely]]
      piece_.finish(dq, p_.scale, self_.warp);
  }

  TILEWISE_DEVICE void finish_last_dq() {
    Fragment<Piece::kColumns> dq;
    start_previous_dq(dq);
    wait_for<0>(dq);
    keys_.release();
    wait_for_staging();
    if (last_turn_) return piece_.finish(dq, p_.scale, self_.warp);
    piece_.stage(dq, self_.warp);
    arrive_as_warp(piece_.slot.delivered);
  }

  // dQ = dS K
  TILEWISE_DEVICE void start_previous_dq(Fragment<Piece::kColumns>& dq) {
    ds_.wait();
    ptx::publish_shared_to_async();
    start_at_b<kType>(dq, ds_.slot().rows[Piece::row_panel(self_.group)],
                      keys_.slot().rows[Piece::column_panel(self_.group)]);
    ds_.advance();
  }

  TILEWISE_DEVICE void wait_for_staging() {
    piece_.slot.admitted.wait(staging_parity_);
    staging_parity_ ^= 1;
    if constexpr (kVariant.masks) last_turn_ = warp_any(piece_.slot.turn.last);
  }

  TILEWISE_DEVICE auto bias() {
    if constexpr (kVariant.bias_tiles) {
      const int slot = self_.group % kSpec.bias_slots();
      shared_.bias_full[self_.group].wait(bias_parity_);
      bias_parity_ ^= 1;
      return BiasTile<kType, Rows::kKeys, kQueries, kSlabRows>(
          shared_.bias.slots[slot], self_.first_row(), &shared_.bias_empty[slot]);
    } else {
      return NoBiasTile{};
    }
  }

  // The readers fence. Here that would wait for all these writes, and hold up the next step.
  TILEWISE_DEVICE void publish(bool with_dq) {
    arrive_as_warp(ds_.full());
    if (with_dq) arrive_as_warp(piece_.slot.delivered);
  }

  TILEWISE_DEVICE int first_key() const { return self_.group * kSlabRows + self_.first_row(); }

  const BackwardParameters& p_;
  Shared& shared_;
  const Self self_;
  decltype(shared_.keys()) keys_ = shared_.keys();
  decltype(shared_.values()) values_ = shared_.values();
  StreamedQueries<kSpec, Shared> stream_{p_, shared_};
  Pipe<Tile<kSpec.tile_keys(), kQueries>, 2> ds_{shared_.tiles.ds, shared_.signals.ds};
  const Piece piece_ = piece_of<kSpec>(shared_, self_.group);
  u32 staging_parity_ = 0;
  u32 bias_parity_ = 0;
  bool last_turn_;  // Of the dQ that is still to come.

  BlockGradients<kVariant, Rows::kKeys> gradients_;
  HeldSlab<kSpec.tile_keys(), kVariant.head_dim> k_;
  HeldSlab<kSpec.tile_keys(), kVariant.value_dim> v_;
  Fragment<kVariant.head_dim> dk_;
  Fragment<kVariant.value_dim> dv_;
};

template <KeyTileSpec kSpec>
TILEWISE_DEVICE void produce_for_backward(const BackwardParameters& p,
                                          BackwardShared<kSpec>& shared, int warp) {
  if (!ptx::elected()) return;
  if (warp == 0) return KeyTileProducer<kSpec, BackwardShared<kSpec>>(p, shared).run();
  if (warp > 1)
    return piece_of<kSpec>(shared, warp - 2).send_all(warp - 2, shared.signals.first_landed);

  Admission<kSpec> admission(p, shared.signals.dq, shared.tiles.dq);
  follow_alone(shared.work(), [&](const KeyTile& tile) { admission.admit_tile(tile); });
  admission.admit_no_more();
}

template <KeyTileSpec kSpec>
__global__ void __launch_bounds__(kSpec.threads(), 1) backward(
    const __grid_constant__ Capturing<BackwardParameters, kSpec.variant.has_function()> p) {
  using Shared = BackwardShared<kSpec>;
  specialise_warps<Shared, typename Backward<kSpec>::Self, 24, Start::kLoaderFirst>(
      p, [&](Shared& shared, int warp) { produce_for_backward<kSpec>(p, shared, warp); },
      [&](Shared& shared, auto self) { Backward<kSpec>(p, captures_of(p), shared, self).run(); });
}

}  // namespace tilewise::hopper
