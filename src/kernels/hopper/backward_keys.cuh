// dK and dV for heads wider than 128, where one warpgroup's registers cannot hold both.
//
// A thread block holds 64 keys. One warpgroup computes P^T and sums dV. It hands P^T to the other,
// which computes dS^T and sums dK. dQ is left to backward_queries.cuh: with so few keys in a block,
// adding to it here would take longer than computing the scores again there.
#pragma once

#include "kernels/hopper/key_sums.cuh"
#include "kernels/hopper/streamed_queries.cuh"

namespace tilewise::hopper {

template <KeyTileSpec kSpec>
struct BackwardKeysOwn {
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
  using Self = Consumer<kSpec.kWarpgroups, /*kTakesTurns=*/false>;

  TILEWISE_DEVICE BackwardKeys(const BackwardParameters& parameters, const Captures* captures,
                               Shared& shared, Self self)
      : p_(parameters), shared_(shared), self_(self), gradients_(parameters, captures) {}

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

  // What a sum this wide leaves room for. Hooks need the registers themselves, and ptxas 13.0
  // mixes the left operands up where both products have one shape.
  static constexpr int register_panels(int summed_columns) {
    const bool plain = kSpec.folds() && !kVariant.masks && !kVariant.bias && !kVariant.alibi;
    const int columns = slice_columns(summed_columns);
    return plain && columns > kQueries ? (144 - columns / 2) / 16 : 0;
  }

  template <class KeyPipe>
  TILEWISE_DEVICE void sum_dv(const KeyTile& tile, KeyPipe& keys) {
    set_rows(tile);
    HeldSlab<kSlabRows, kVariant.head_dim, register_panels(kVariant.value_dim)> k;
    k.hold(keys.wait(), 0, self_.warp);
    Fragment<slice_columns(kVariant.value_dim)> dv{};
    for (Steps step = uniform(steps_of<kSpec>(tile)); !step.done(); step.advance()) {
      Fragment<kQueries> s, sloped;
      stream_.queries.wait();
      stream_.start_scores(s, k);  // S^T = K Q^T
      const Block block = stream_.block(step);
      gradients_.hooks.set_head(tile.sequence.index, tile.head(step));
      wait_for<0>(s);
      if (step.last()) keys.release();

      gradients_.weigh_for_handover(s, sloped, block, NoBiasTile{},
                                    stream_.statistics(tile, step, block));
      weights_.wait_until_empty().warps[self_.warp].fragment.store(sloped);
      weights_.publish();
      auto weights = s.template narrow<kType>();
      stream_.queries.release();

      pin(weights);
      start_a_b<kType>(dv, weights, stream_.grad_outs.wait(), !step.first,
                       slice_first_panel(kVariant.value_dim, p_.slice));  // dV += P^T dO
      wait_for<0>(dv, weights);
      stream_.grad_outs.release();
    }
    finish<Gradient::kValues>(dv, tile, weights_.wait_until_empty());
  }

  template <class ValuePipe>
  TILEWISE_DEVICE void sum_dk(const KeyTile& tile, ValuePipe& values) {
    set_rows(tile);
    HeldSlab<kSlabRows, kVariant.value_dim, register_panels(kVariant.head_dim)> v;
    v.hold(values.wait(), 0, self_.warp);
    Fragment<slice_columns(kVariant.head_dim)> dk{};
    for (Steps step = uniform(steps_of<kSpec>(tile)); !step.done(); step.advance()) {
      Fragment<kQueries> dp;
      const auto& q = stream_.queries.wait();
      stream_.grad_outs.wait();
      stream_.start_dp(dp, v);  // dP^T = V dO^T
      wait_for<0>(dp);
      stream_.grad_outs.release();
      if (step.last()) values.release();

      const auto queries = stream_.statistics(tile, step, stream_.block(step));
      const auto& weights = weights_.wait().warps[self_.warp].fragment;
      // dS = P o (dP - D)
      dp.each([&](float& x, Place at) { x = weights[at] * gradients_.centred(x, at, queries); });
      auto ds = dp.template narrow<kType>();
      if (!step.last()) weights_.release();

      pin(ds);
      start_a_b<kType>(dk, ds, q, !step.first,
                       slice_first_panel(kVariant.head_dim, p_.slice));  // dK += dS^T Q
      wait_for<0>(dk, ds);
      stream_.queries.release();
    }
    finish<Gradient::kKeys>(dk, tile, weights_.slot());
    weights_.release();
  }

  TILEWISE_DEVICE void set_rows(const KeyTile& tile) {
    gradients_.hooks.set_rows(tile.visibility, tile.sequence.index, tile.heads.begin,
                              tile.keys.begin + self_.first_row(), key_tickets<kSpec>(p_, tile));
  }

  template <Gradient kGradient, int kColumns>
  TILEWISE_DEVICE void finish(Fragment<kColumns>& share, const KeyTile& tile, Weights& free) const {
    constexpr bool kOfKeys = kGradient == Gradient::kKeys;
    if (!add_to_total<kSpec, kGradient>(share, self_.first_row(), p_, tile)) return;
    const float scale = scale_of(kGradient, p_, kVariant.dropout);
    const int first_panel =
        slice_first_panel(kOfKeys ? kVariant.head_dim : kVariant.value_dim, p_.slice);
    store_rows<kType>(
        share, {scale, scale}, {free.warps[self_.warp].scratch, ptx::lane_here()},
        Destination::of(kOfKeys ? p_.grad_k : p_.grad_v, tile.sequence.index, tile.sequence.keys,
                        tile.key_head, tile.keys.begin + self_.first_row(),
                        first_panel * kPanelColumns));
  }

  const BackwardParameters& p_;
  Shared& shared_;
  const Self self_;
  StreamedQueries<kSpec, Shared> stream_{p_, shared_};
  Pipe<Weights, 2> weights_{shared_.tiles.weights, shared_.signals.weights};
  BlockGradients<kVariant, Rows::kKeys> gradients_;
};

template <KeyTileSpec kSpec>
__global__ void __launch_bounds__(kSpec.threads(), 1) backward_keys(
    const __grid_constant__ Capturing<BackwardParameters, kSpec.variant.has_function()> p) {
  using Shared = BackwardKeysShared<kSpec>;
  specialise_warps<Shared, typename BackwardKeys<kSpec>::Self, 40>(
      p,
      [&](Shared& shared, int warp) {
        if (warp == 0 && ptx::elected())
          KeyTileProducer<kSpec, Shared>(p, shared).run([](u32 /*tile*/) {});
      },
      [&](Shared& shared, auto self) {
        BackwardKeys<kSpec>(p, captures_of(p), shared, self).run();
      });
}

}  // namespace tilewise::hopper
