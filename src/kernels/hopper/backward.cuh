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
  using KeyRows = Tile<kSpec.tile_keys(), kSpec.variant.head_dim>;
  using ValueRows = Tile<kSpec.tile_keys(), kSpec.variant.value_dim>;
  using ScoreRows = Tile<kSpec.tile_keys(), kSpec.block_queries>;

  struct Tiles {
    ScoreRows ds[2];
    typename QueryPieces<kSpec>::Staged dq[kSpec.kWarpgroups];
  };

  struct Signals {
    PipeBarriers<2> ds;
    PipeBarriers<1> results;  // dK and dV.
    typename QueryPieces<kSpec>::Signals dq;

    TILEWISE_DEVICE void init() {
      ds.init(/*readers=*/1, /*writers=*/kSpec.kWarpgroups * kWarpgroupWarps);
      results.init(/*readers=*/1, /*writers=*/kSpec.kWarpgroups * kWarpgroupWarps);
      dq.init();
    }
  };
};

template <KeyTileSpec kSpec>
struct BackwardShared : KeyTileShared<kSpec, BackwardOwn<kSpec>> {
  using Own = BackwardOwn<kSpec>;
  static constexpr int kScoreBytes = sizeof(typename Own::ScoreRows);
  static_assert(sizeof(typename Own::ValueRows) <= (1 + kSpec.dk_takes_keys_place()) * kScoreBytes);
  static_assert(kSpec.dk_takes_keys_place() || sizeof(typename Own::KeyRows) <= kScoreBytes);

  TILEWISE_DEVICE QueryPieces<kSpec> pieces() { return {this->signals.dq, this->tiles.dq}; }

  // Its slot is dV's place.
  TILEWISE_DEVICE auto results() {
    return Pipe(reinterpret_cast<typename Own::ValueRows*>(this->tiles.ds), this->signals.results);
  }
  TILEWISE_DEVICE auto& dk_place(typename Own::KeyRows& keys) {
    return kSpec.dk_takes_keys_place()
               ? keys
               : reinterpret_cast<typename Own::KeyRows&>(this->tiles.ds[1]);
  }
};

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
  using Pieces = QueryPieces<kSpec>;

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
    finish(tile);
  }

  // The last dQ is staged after dK and dV, since the one before it has only just left.
  TILEWISE_DEVICE void finish(const KeyTile& tile) {
    Fragment<Pieces::kColumns> dq;
    start_previous_dq(dq);
    wait_for<0>(dq);
    auto& dk_place = shared_.dk_place(keys_.slot());
    keys_.release();
    self_.meet();  // Nothing reads K or dS any more.
    if (add_to_total<kSpec, Gradient::kValues>(dv_, first_key(), p_, tile))
      write_total<Gradient::kValues>(dv_, results_.slot());
    if (add_to_total<kSpec, Gradient::kKeys>(dk_, first_key(), p_, tile))
      write_total<Gradient::kKeys>(dk_, dk_place);
    results_.publish();

    wait_for_staging();
    last_turn_ ? staging_.stage_result(dq, p_.scale) : staging_.stage_share(dq);
    staging_.deliver();
  }

  template <Gradient kGradient, class Total, class Slot>
  TILEWISE_DEVICE void write_total(const Total& total, Slot& place) const {
    const float scale = scale_of(kGradient, p_, kVariant.dropout);
    place.write(total.template narrow<kType>({scale, scale}), first_key());
  }

  TILEWISE_DEVICE void add_block(const KeyTile& tile, const Steps& step) {
    Fragment<kQueries> s, dp;
    const auto& q = stream_.queries.wait();
    const auto& grad_out = stream_.grad_outs.wait();
    self_.take_turn();
    stream_.start_scores(s, k_);  // S^T = K Q^T
    if (step.first) values_.wait();
    stream_.start_dp(dp, v_);  // dP^T = V dO^T
    self_.pass_turn();
    const Block block = stream_.block(step);
    gradients_.hooks.set_head(tile.sequence.index, tile.head(step));

    wait_for</*kStillRunning=*/1>(s);
    // P = exp(S - L),  dS = P o (dP - D)
    gradients_.compute(s, dp, block, bias(), stream_.statistics(tile, step, block), [&] {
      pin(s);
      // dO has long come. The branch stops the assembler from waiting for dP before computing P.
      stream_.grad_outs.wait();
      wait_for<0>(dp, s);
    });
    auto weights = s.template narrow<kType>();
    auto ds = dp.template narrow<kType>();
    pin(weights, ds);
    if (step.last()) values_.release();

    const auto start_dv_and_dk = [&](bool accumulate) {
      start_a_b<kType>(dv_, weights, grad_out, accumulate);  // dV += P^T dO
      if (!accumulate) results_.wait_until_empty();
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
    Fragment<Pieces::kColumns> dq;
    start_previous_dq(dq);
    start_dv_and_dk(/*accumulate=*/true);
    wait_for_staging();
    wait_for</*kStillRunning=*/2>(dq);
    if (!last_turn_) staging_.stage_share(dq);
    publish(/*with_dq=*/!last_turn_);
    finish_dv_and_dk();
    if (last_turn_) [[unlikely]] {
      staging_.stage_result(dq, p_.scale);
      staging_.deliver();
    }
  }

  // dQ = dS K
  TILEWISE_DEVICE void start_previous_dq(Fragment<Pieces::kColumns>& dq) {
    ds_.wait();
    ptx::publish_shared_to_async();
    start_at_b<kType>(dq, ds_.slot().rows[Pieces::row_panel(self_.group)],
                      keys_.slot().rows[Pieces::column_panel(self_.group)]);
    ds_.advance();
  }

  TILEWISE_DEVICE void wait_for_staging() {
    const Turn& turn = staging_.wait_until_admitted();
    if constexpr (kVariant.masks) last_turn_ = warp_any(turn.last);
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
    if (with_dq) staging_.deliver();
  }

  TILEWISE_DEVICE int first_key() const { return self_.group * kSlabRows + self_.first_row(); }

  const BackwardParameters& p_;
  Shared& shared_;
  const Self self_;
  decltype(shared_.keys()) keys_ = shared_.keys();
  decltype(shared_.values()) values_ = shared_.values();
  StreamedQueries<kSpec, Shared> stream_{p_, shared_};
  Pipe<Tile<kSpec.tile_keys(), kQueries>, 2> ds_{shared_.tiles.ds, shared_.signals.ds};
  decltype(shared_.results()) results_ = shared_.results();
  Staging<kSpec> staging_{shared_.pieces(), self_.group, self_.warp};
  u32 bias_parity_ = 0;
  bool last_turn_;  // Of the dQ that is still to come.

  BlockGradients<kVariant, Rows::kKeys> gradients_;
  HeldSlab<kSpec.tile_keys(), kVariant.head_dim> k_;
  HeldSlab<kSpec.tile_keys(), kVariant.value_dim> v_;
  Fragment<kVariant.head_dim> dk_;
  Fragment<kVariant.value_dim> dv_;
};

// dK and dV of the thread block's n-th tile. A multiprocessor writes only 32 bytes a cycle, so the
// consumers go on meanwhile.
template <KeyTileSpec kSpec>
TILEWISE_DEVICE void store_results(const BackwardParameters& p, BackwardShared<kSpec>& shared,
                                   u32 n) {
  const KeyTile& tile = shared.work().after(n).slot();
  auto results = shared.results().after(n);
  const auto& dv = results.doze();
  if (tile.turn.last) {
    ptx::publish_shared_to_async();
    key_rows(p.grad_v_map, tile).store(dv);
    key_rows(p.grad_k_map, tile).store(shared.dk_place(shared.keys().after(n).slot()));
    ptx::wait_until_stores_read();
  }
  results.release_alone();
}

template <KeyTileSpec kSpec>
TILEWISE_DEVICE void produce_for_backward(const BackwardParameters& p,
                                          BackwardShared<kSpec>& shared, int warp) {
  if (!ptx::elected()) return;
  if (warp == 0) {
    return KeyTileProducer<kSpec, BackwardShared<kSpec>>(p, shared).run(
        [&](u32 n) { store_results<kSpec>(p, shared, n); });
  }
  ptx::prefetch_map((warp == 1 ? p.grad_q_map : warp == 2 ? p.grad_k_map : p.grad_v_map).map);
  if (warp > 1) return Sender<kSpec>(shared.pieces(), p.grad_q_map.map).send_from(warp - 2);

  Admission<kSpec> admission(shared.pieces(), p);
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
