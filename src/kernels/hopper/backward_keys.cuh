// dK and dV for heads wider than 128, where one warpgroup's registers cannot hold both.
//
// A thread block holds 64 keys. One warpgroup computes P^T and sums dV. It hands P^T to the other,
// which computes dS^T and sums dK. dQ is left to backward_queries.cuh: with so few keys in a block,
// adding to it here would take longer than computing the scores again there.
#pragma once

#include "kernels/common/gradients.cuh"
#include "kernels/hopper/ordered_sums.cuh"
#include "kernels/hopper/products.cuh"

namespace tilewise::hopper {

template <KeyTileSpec kSpec>
struct BackwardKeysOwn {
  static constexpr int kFollowers = 0;

  // P^T times softcap's derivative. A warp's part also serves as its scratch rows.
  struct Weights {
    union alignas(128) {
      StoredFragment<kSpec.block_queries> fragment;
      PanelRow scratch[kWarpRows];
    } warps[kWarpgroupWarps];
  };

  struct Tiles {
    Weights weights[2];
  };

  struct Signals {
    PipeBarriers<2> weights;
    TILEWISE_DEVICE void init() { weights.init(kWarpgroupWarps, kWarpgroupWarps); }
  };
};

template <KeyTileSpec kSpec>
using BackwardKeysShared = KeyTileShared<kSpec, BackwardKeysOwn<kSpec>>;

template <KeyTileSpec kSpec>
class BackwardKeys {
 public:
  using Shared = BackwardKeysShared<kSpec>;

  TILEWISE_DEVICE BackwardKeys(const BackwardParameters& parameters, Shared& shared,
                               Consumer<kSpec.kWarpgroups> self)
      : p_(parameters), shared_(shared), self_(self) {}

  TILEWISE_DEVICE void run() {
    if (self_.group == 0) {
      auto keys = shared_.keys();
      follow(shared_.work(), [&](const KeyTile& tile) { sum_dv(tile, keys); });
    } else {
      auto values = shared_.values();
      follow(shared_.work(), [&](const KeyTile& tile) { sum_dk(tile, values); });
    }
  }

 private:
  static constexpr Variant kVariant = kSpec.variant;
  static constexpr DType kType = kVariant.dtype;
  static constexpr int kQueries = kSpec.block_queries;
  using Weights = typename BackwardKeysOwn<kSpec>::Weights;
  using Queries = ColumnQueries<kVariant.dropout, kQueries>;

  template <class KeyPipe>
  TILEWISE_DEVICE void sum_dv(const KeyTile& tile, KeyPipe& keys) {
    set_rows(tile);
    HeldSlab<kSlabRows, kVariant.head_dim, kSpec.register_panels> k;
    k.hold(keys.wait(), 0, self_.warp);
    Fragment<slice_columns(kVariant.value_dim)> dv;
    for_each_uniform_step<kSpec>(tile, [&](const Step& step) {
      gradients_.hooks.set_head(tile.sequence.index, step.head);
      Fragment<kQueries> s, shared_weights;
      start_a_bt<kType>(s, k, queries_.wait());  // S^T = K Q^T
      const Queries queries{shared_.statistics[queries_.stage()]};
      const bool any_peak = queries.any_peak();
      wait_for<0>(s);
      if (step.last) keys.release();

      gradients_.recompute_weights(s, step.block, queries, any_peak,
                                   [&](float slope, Place at) { shared_weights[at] = slope; });
      s.each([&](float& weight, Place at) {
        shared_weights[at] = kVariant.softcap ? weight * shared_weights[at] : weight;
        weight = gradients_.dropped(weight, at, queries);
      });
      weights_.wait_until_empty().warps[self_.warp].fragment.store(shared_weights);
      weights_.publish();
      auto weights = s.template narrow<kType>();
      queries_.release();

      start_a_b<kType>(dv, weights, grad_outs_.wait(), !step.first,
                       slice_first_panel(kVariant.value_dim, p_.slice));  // dV += P^T dO
      wait_for<0>(dv, weights);
      grad_outs_.release();
    });
    finish_key_gradient<kSpec>(dv, 1, self_.first_row(), p_, tile,
                               scratch(weights_.wait_until_empty()));
  }

  template <class ValuePipe>
  TILEWISE_DEVICE void sum_dk(const KeyTile& tile, ValuePipe& values) {
    set_rows(tile);
    HeldSlab<kSlabRows, kVariant.value_dim, kSpec.register_panels> v;
    v.hold(values.wait(), 0, self_.warp);
    Fragment<slice_columns(kVariant.head_dim)> dk;
    for_each_uniform_step<kSpec>(tile, [&](const Step& step) {
      Fragment<kQueries> dp;
      start_a_bt<kType>(dp, v, grad_outs_.wait());  // dP^T = V dO^T
      const auto& q = queries_.wait();
      const Queries queries{shared_.statistics[queries_.stage()]};
      wait_for<0>(dp);
      grad_outs_.release();
      if (step.last) values.release();

      const auto& weights = weights_.wait().warps[self_.warp].fragment;
      dp.each([&](float& x, Place at) { x = weights[at] * gradients_.centred(x, at, queries); });
      auto ds = dp.template narrow<kType>();
      if (!step.last) weights_.release();

      start_a_b<kType>(dk, ds, q, !step.first,
                       slice_first_panel(kVariant.head_dim, p_.slice));  // dK += dS^T Q
      wait_for<0>(dk, ds);
      queries_.release();
    });
    finish_key_gradient<kSpec>(dk, 0, self_.first_row(), p_, tile, scratch(weights_.slot()));
    weights_.release();
  }

  TILEWISE_DEVICE void set_rows(const KeyTile& tile) {
    gradients_.hooks.set_rows(tile.visibility, tile.sequence.index, tile.heads.begin,
                              tile.keys.begin + self_.first_row());
  }

  TILEWISE_DEVICE WarpRows scratch(Weights& slot) const {
    return {slot.warps[self_.warp].scratch, ptx::lane_here()};
  }

  const BackwardParameters& p_;
  Shared& shared_;
  const Consumer<kSpec.kWarpgroups> self_;
  decltype(shared_.queries()) queries_ = shared_.queries();
  decltype(shared_.grad_outs()) grad_outs_ = shared_.grad_outs();
  Pipe<Weights, 2> weights_{shared_.tiles.weights, shared_.signals.weights};
  BlockGradients<kVariant, Rows::kKeys> gradients_{p_.scores};
};

template <KeyTileSpec kSpec>
__global__ void __launch_bounds__(kSpec.threads(), 1)
    backward_keys(const __grid_constant__ BackwardParameters p) {
  using Shared = BackwardKeysShared<kSpec>;
  specialise_warps<Shared, kSpec.kWarpgroups, 24>(
      p, [&](Shared& shared, int warp) { KeyTileProducer<kSpec, Shared>(p, shared).run(warp); },
      [&](Shared& shared, auto self) { BackwardKeys<kSpec>(p, shared, self).run(); });
}

}  // namespace tilewise::hopper
