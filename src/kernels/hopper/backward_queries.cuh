// dQ for heads wider than 128. Like the forward, it holds queries and streams keys, so dQ is summed
// in registers and written once.
#pragma once

#include "kernels/common/gradients.cuh"
#include "kernels/hopper/products.cuh"
#include "kernels/hopper/query_tile_producer.cuh"

namespace tilewise::hopper {

template <Variant kVariant>
struct HeldQueriesAndGradients {
  Tile<kSlabRows, kVariant.head_dim> q;
  Tile<kSlabRows, kVariant.value_dim> grad_out;

  struct Notes {
    TILEWISE_DEVICE void set(const BackwardParameters&, const Sequence&, const QuerySlab&) {}
  };

  template <class Function>
  TILEWISE_DEVICE void for_each_tile(const BackwardParameters& p, Function function) {
    function(q, p.q);
    function(grad_out, p.grad_out);
  }
};

template <QueryTileSpec kSpec>
using BackwardQueriesShared =
    QueryTileShared<kSpec, HeldQueriesAndGradients<kSpec.variant>, NoScratch>;

template <QueryTileSpec kSpec>
class BackwardQueries {
 public:
  using Shared = BackwardQueriesShared<kSpec>;
  using Self = Consumer<kSpec.warpgroups, kSpec.take_turns>;

  TILEWISE_DEVICE BackwardQueries(const BackwardParameters& parameters, const Captures* captures,
                                  Shared& shared, Self self)
      : p_(parameters), shared_(shared), self_(self), gradients_(parameters, captures) {}

  TILEWISE_DEVICE void run() {
    follow(shared_.work(), [&](const typename Shared::Work& tile) {
      const QuerySlab& slab = tile.slabs[self_.group];
      const int first_row = slab.first_row + self_.first_row();
      queries_ =
          RowQueries::of<kVariant.dropout>(p_.statistics, tile.sequence, slab.head, first_row);
      auto& held = held_.wait();
      gradients_.hooks.set_rows(tile.visibility, tile.sequence.index, slab.head, first_row,
                                tile.tickets[self_.group]);
      q_.hold(held.q, 0, self_.warp);
      grad_out_.hold(held.grad_out, 0, self_.warp);

      auto blocks = uniform_blocks<kSpec>(tile, self_.group);
      NoPipe biases;
      skip_unseen_blocks(tile, self_, keys_, values_, biases, blocks);
      if (blocks.count == 0) return held_.release();  // An idle slab.
      for (int step = 0; step < blocks.count; ++step) add_block(blocks[step], step == 0);

      store_rows<kType>(dq_, {p_.scale, p_.scale}, held.q.warp_rows(0, self_.first_row()),
                        Destination::of(p_.grad_q, tile.sequence.index, tile.sequence.queries,
                                        slab.head, first_row, first_panel() * kPanelColumns));
      held_.release();
    });
  }

 private:
  static constexpr Variant kVariant = kSpec.variant;
  static constexpr DType kType = kVariant.dtype;

  TILEWISE_DEVICE void add_block(Block block, bool first) {
    Fragment<kSpec.block_keys> s, dp;
    const auto& k = keys_.wait();
    self_.take_turn();
    start_a_bt<kType>(s, q_, k);                       // S = Q K^T
    start_a_bt<kType>(dp, grad_out_, values_.wait());  // dP = dO V^T
    self_.pass_turn();

    queries_.key_tickets = shared_.key_tickets[keys_.stage()].of;
    wait_for</*kStillRunning=*/1>(s);
    gradients_.compute(s, dp, block, NoBiasTile{}, queries_, [&] {
      pin(s);
      wait_for<0>(dp);
      values_.release();
    });
    auto ds = dp.template narrow<kType>();

    pin(ds);
    start_a_b<kType>(dq_, ds, k, !first, first_panel());  // dQ += dS K
    wait_for<0>(dq_, ds);
    keys_.release();
  }

  TILEWISE_DEVICE int first_panel() const { return slice_first_panel(kVariant.head_dim, p_.slice); }

  const BackwardParameters& p_;
  Shared& shared_;
  const Self self_;
  decltype(shared_.held(0)) held_ = shared_.held(self_.group);
  decltype(shared_.keys()) keys_ = shared_.keys();
  decltype(shared_.values()) values_ = shared_.values();

  BlockGradients<kVariant, Rows::kQueries> gradients_;
  RowQueries queries_;
  // Not from registers: where both products have one shape, ptxas 13.0 puts dS on top of Q.
  HeldSlab<kSlabRows, kVariant.head_dim> q_;
  HeldSlab<kSlabRows, kVariant.value_dim> grad_out_;
  Fragment<slice_columns(kVariant.head_dim)> dq_{};
};

template <QueryTileSpec kSpec>
__global__ void __launch_bounds__(kSpec.threads(), 1) backward_queries(
    const __grid_constant__ Capturing<BackwardParameters, kSpec.variant.has_function()> p) {
  using Shared = BackwardQueriesShared<kSpec>;
  specialise_warps<Shared, typename BackwardQueries<kSpec>::Self, 40, Start::kBesidePrevious>(
      p,
      [&](Shared& shared, int warp) {
        QueryTileProducer<kSpec, BackwardParameters, Shared>(p, shared).run(warp);
      },
      [&](Shared& shared, auto self) {
        BackwardQueries<kSpec>(p, captures_of(p), shared, self).run();
      });
}

}  // namespace tilewise::hopper
