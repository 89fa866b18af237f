// The forward pass: FlashAttention-3, Algorithm 2, as a persistent kernel.
//
// Each step issues S = Q K[j]^T together with O += P V[j-1], and computes the softmax of S while
// the second product runs. The overlap carries on across tiles: a tile's first scores are issued
// with the previous tile's last values.
#pragma once

#include "kernels/common/softmax.cuh"
#include "kernels/hopper/products.cuh"
#include "kernels/hopper/query_tile_producer.cuh"

namespace tilewise::hopper {

template <int kHeadDim>
struct HeldQueries {
  Tile<kSlabRows, kHeadDim> q;

  template <class Function>
  TILEWISE_DEVICE void for_each_tile(const ForwardParameters& p, Function function) {
    function(q, p.q);
  }
};

// Output passes through a panel of Q that has moved to registers, or else through one of its own.
template <int kWarpgroups, bool kNeeded>
struct OutputScratch {
  Tile<kSlabRows, kPanelColumns> of[kWarpgroups];
};
template <int kWarpgroups>
struct OutputScratch<kWarpgroups, false> {};

template <QueryTileSpec kSpec>
using ForwardShared = QueryTileShared<kSpec, HeldQueries<kSpec.variant.head_dim>,
                                      OutputScratch<kSpec.warpgroups, kSpec.register_panels == 0>>;

template <QueryTileSpec kSpec>
class Forward {
 public:
  using Shared = ForwardShared<kSpec>;

  TILEWISE_DEVICE Forward(const ForwardParameters& parameters, Shared& shared,
                          Consumer<kSpec.warpgroups> self)
      : p_(parameters), shared_(shared), self_(self) {}

  TILEWISE_DEVICE void run() {
    if (!has_work(work_)) return;
    begin_tile();
    start_scores(keys_.wait());
    wait_for<0>(s_);
    weigh_first_block();
    weights_ = s_.template narrow<kType>();
    release_queries_after_first_block();

    while (true) {
      for (int step = 1; step < blocks_.count; ++step) {
        next_block(blocks_[step], step == blocks_.count - 1);
      }
      const auto finished = work_;
      work_.advance();
      if (!has_work(work_)) return finish_last_tile(finished.slot());
      next_tile(finished);
    }
  }

 private:
  static constexpr Variant kVariant = kSpec.variant;
  static constexpr DType kType = kVariant.dtype;
  using Work = typename Shared::Work;
  using WorkPipe = Pipe<Work, Shared::kWorkStages>;
  using Queries = HeldSlab<kSlabRows, kVariant.head_dim, kSpec.register_panels>;

  TILEWISE_DEVICE void next_block(Block block, bool last) {
    start_both_products();

    wait_for</*kStillRunning=*/1>(s_);
    for (bool again = false;; again = true) {  // All this runs while P V does.
      hooks_.apply(s_, block);
      const bool in_range = softmax_.try_block(s_, again);
      if (!self_.any_in_warpgroup(!in_range) || again) [[likely]]
        break;
      start_a_bt<kType>(s_, q_, keys_.slot(), /*repeat=*/true);
      wait_for<0>(s_);
    }
    softmax_.accept_block();
    keys_.release();
    if (last && !Queries::kWhollyInRegisters) queries_.release();
    drop_weights();

    finish_values();
    softmax_.rescale(o_);
    weights_ = s_.template narrow<kType>();  // No sooner: the tensor cores were reading them.
  }

  TILEWISE_DEVICE void next_tile(WorkPipe finished) {
    begin_tile();
    start_both_products();
    const PerRow<float> normalizer = finish_statistics(finished.slot());

    wait_for</*kStillRunning=*/1>(s_);
    weigh_first_block();

    finish_values();
    weights_ = s_.template narrow<kType>();
    store_output(finished.slot(), normalizer);
    finished.release();
    release_queries_after_first_block();
  }

  TILEWISE_DEVICE void finish_last_tile(const Work& tile) {
    start_values();
    const PerRow<float> normalizer = finish_statistics(tile);
    finish_values();
    store_output(tile, normalizer);
  }

  TILEWISE_DEVICE void begin_tile() {
    const Work& tile = work_.slot();
    blocks_ = uniform(slab().blocks, kSpec.block_keys);
    hooks_.set_rows(tile.visibility, tile.sequence.index, slab().head,
                    slab().first_row + self_.first_row());
    q_.hold(queries_.wait().q, 0, self_.warp);
  }

  TILEWISE_DEVICE void start_both_products() {
    const auto& k = keys_.wait();
    if constexpr (!(kSpec.tune & 2)) self_.take_turn();
    start_scores(k);
    if constexpr (!(kSpec.tune & 2) && (kSpec.tune & 4)) self_.pass_turn();
    start_values();
    if constexpr (!(kSpec.tune & 6)) self_.pass_turn();
  }

  TILEWISE_DEVICE void start_scores(const Tile<kSpec.block_keys, kVariant.head_dim>& k) {
    start_a_bt<kType>(s_, q_, k);
  }

  TILEWISE_DEVICE void start_values() {
    start_a_b<kType>(o_, weights_, values_.wait(), /*accumulate=*/has_output_);
    has_output_ = true;
  }

  TILEWISE_DEVICE void finish_values() {
    pin(s_);
    wait_for<0>(o_, weights_);
    values_.release();
  }

  TILEWISE_DEVICE void weigh_first_block() {
    keys_.release();
    hooks_.apply(s_, blocks_[0]);
    softmax_.start(s_);
    drop_weights();
    has_output_ = false;
  }

  TILEWISE_DEVICE void drop_weights() {
    if constexpr (kVariant.dropout) {
      const u32* tickets = key_tickets_.wait().of;
      s_.each([&](float& x, Place at) {
        x = hooks_.dropped(x, at, lane_element(tickets, at.column()));
      });
      key_tickets_.release();
    }
  }

  TILEWISE_DEVICE void release_queries_after_first_block() {
    if (Queries::kWhollyInRegisters || blocks_.count == 1) queries_.release();
  }

  // Stores the log-sum-exp, and returns what the output must be multiplied by.
  TILEWISE_DEVICE PerRow<float> finish_statistics(const Work& tile) {
    const QuerySlab& rows = tile.slabs[self_.group];
    PerRow<RowPartial> total{softmax_.denominator(0), softmax_.denominator(1)};
    PerRow<float> factor{1, 1};
    if (p_.sinks) {
      const auto sink = RowPartial::sink(read_float(p_.sinks, 0, rows.head));
      for_both_rows([&](int r) { factor[r] = total[r].merge(sink).own; });
    }
    // Two lanes of each quad store one row each.
    const int r = ptx::lane() % 4;
    const int row = rows.first_row + self_.first_row() + lane_row() + 8 * r;
    if (p_.lse && r < 2 && row < tile.sequence.queries.length) {
      const LogSumExp<float> lse =
          (r == 0 ? RowPartial{total[0]} : RowPartial{total[1]}).log_sum_exp();
      const int token = tile.sequence.queries.begin + row;
      *p_.lse.row<float>(tile.sequence.index, token, rows.head) = lse.rounded;
      if (p_.lse_residual) {
        *p_.lse_residual.row<float>(tile.sequence.index, token, rows.head) = lse.residual;
      }
    }
    const float scale = softmax_.kWeightScale * p_.scores.keep_scale;
    for_both_rows([&](int r) { factor[r] *= scale * total[r].normalizer(); });
    return factor;
  }

  TILEWISE_DEVICE void store_output(const Work& tile, PerRow<float> normalizer) {
    const QuerySlab& rows = tile.slabs[self_.group];
    store_rows<kType>(o_, normalizer, scratch(),
                      Destination::of(p_.out, tile.sequence.index, tile.sequence.queries, rows.head,
                                      rows.first_row + self_.first_row()));
  }

  TILEWISE_DEVICE WarpRows scratch() {
    if constexpr (kSpec.register_panels > 0) {
      return queries_.slot().q.warp_rows(0, self_.first_row());
    } else {
      return shared_.scratch.of[self_.group].warp_rows(0, self_.first_row());
    }
  }

  TILEWISE_DEVICE const QuerySlab& slab() const { return work_.slot().slabs[self_.group]; }

  const ForwardParameters& p_;
  Shared& shared_;
  const Consumer<kSpec.warpgroups> self_;
  WorkPipe work_ = shared_.work();
  decltype(shared_.held(0)) queries_ = shared_.held(self_.group);
  decltype(shared_.keys()) keys_ = shared_.keys();
  decltype(shared_.values()) values_ = shared_.values();
  decltype(shared_.key_tickets()) key_tickets_ = shared_.key_tickets();

  ScoreHooks<kVariant, Rows::kQueries> hooks_{p_.scores};
  OnlineSoftmax<kType> softmax_{p_.scores.unit};
  Blocks blocks_;
  Queries q_;
  Fragment<kSpec.block_keys> s_;
  NarrowFragment<kSpec.block_keys> weights_;  // P
  Fragment<kVariant.value_dim> o_;
  bool has_output_;
};

template <QueryTileSpec kSpec>
__global__ void __launch_bounds__(kSpec.threads(), 1)
    forward(const __grid_constant__ ForwardParameters p) {
  using Shared = ForwardShared<kSpec>;
  specialise_warps<Shared, kSpec.warpgroups, kSpec.warpgroups == 2 ? 24 : 32>(
      p,
      [&](Shared& shared, int warp) {
        QueryTileProducer<kSpec, ForwardParameters, Shared>(p, shared).run(warp);
      },
      [&](Shared& shared, auto self) { Forward<kSpec>(p, shared, self).run(); });
}

}  // namespace tilewise::hopper
