// The forward pass: FlashAttention-2, Algorithm 1, on mma.sync.
#pragma once

#include "kernels/ampere/products.cuh"
#include "kernels/ampere/query_tiles.cuh"
#include "kernels/ampere/stores.cuh"
#include "kernels/common/results.cuh"
#include "kernels/common/row_parts.cuh"

namespace tilewise::ampere {

template <QueryTileSpec kSpec>
class Forward {
 public:
  TILEWISE_DEVICE Forward(const ForwardParameters& parameters, const Captures* captures)
      : p_(parameters), hooks_{{parameters, captures}, {parameters, captures}} {}

  TILEWISE_DEVICE void run() {
    stream_.run([&](const Work&) { attend(); }, [&](const Work& tile) { finish(tile); });
  }

 private:
  static constexpr Variant kVariant = kSpec.variant;
  static constexpr int kFragments = kSpec.fragments;
  using Stream = QueryTiles<kSpec, /*kBackward=*/false>;
  using Work = typename Stream::Work;
  using Softmax = OnlineSoftmax<kVariant.dtype>;
  using Scores = Fragment<kSpec.block_keys>[kFragments];

  // A block between its two products.
  struct Pending {
    Scores s;
    typename Softmax::Exponent exponents[kFragments];
  };

  TILEWISE_DEVICE void attend() {
    unrolled<kFragments>([&](int f) {
      stream_.set_rows(hooks_[f], f);
      softmax_[f].clear();
    });
    clear(o_);
#pragma unroll 1
    for (int step = 0; step < stream_.steps(); ++step) {
      stream_.wait();
      if (step == 0) q_.hold(stream_.own_rows(p_.q));
      Pending block;
      stream_.take_step(
          step, [&](auto load) { score(block, stream_.block(step), load); }, [&] { block = {}; },
          [&](auto load) { add_values(block, load); });
    }
  }

  template <class Load>
  TILEWISE_DEVICE void score(Pending& to, Block block, Load load) {
    a_bt<kVariant>(to.s, q_, stream_.keys(), load);  // S = Q K^T
    bool stays = !block.partial;
    unrolled<kFragments>([&](int f) {
      hooks_[f].apply(to.s[f], block, stream_.bias(f));
      to.exponents[f] = softmax_[f].quick_exponent();
      stays &= softmax_[f].can_stay(to.s[f]);
    });
    if (warp_any(!stays)) [[unlikely]] {
      unrolled<kFragments>([&](int f) {
        hooks_[f].template mask_of<kSpec.block_keys>(block).hide(to.s[f]);
        to.exponents[f] = softmax_[f].raise(to.s[f], o_[f]);
      });
    }
  }

  // With no branch between them, the exponentials overlap the product.
  template <class Load>
  TILEWISE_DEVICE void add_values(Pending& block, Load load) {
    unrolled<kFragments>([&](int f) { softmax_[f].weigh(block.s[f], block.exponents[f]); });
    drop(block.s);
    add_a_b<kVariant>(o_, block.s, stream_.values(), 0, load);  // O += P V
  }

  TILEWISE_DEVICE void drop(Scores& weights) const {
    if constexpr (kVariant.dropout) {
      unrolled<kFragments>([&](int f) {
        weights[f].each([&](float& x, Place at) {
          x = hooks_[f].dropped(x, at, lane_element(stream_.key_tickets(), at.column()));
        });
      });
    }
  }

  TILEWISE_DEVICE void finish(const Work& tile) {
    const QuerySlab& slab = stream_.slab(tile);
    if (kSpec.in_parts && warp_any(slab.first_row >= tile.sequence.queries.length))
      return;  // Idle.
    SlabResults results;
    results.set(p_, tile.sequence, slab);
    unrolled<kFragments>([&](int f) {
      const int row = stream_.row_in_tile() % kSlabRows + f * kWarpRows;
      PerRow<RowPartial> total = softmax_[f].denominators();
      if (kSpec.in_parts && warp_any(slab.part.count > 1) &&
          merge_parts(o_[f], total, p_.parts, slab, row) == kNoRow) {
        return;
      }
      store<kVariant.dtype>(o_[f], results.finish_statistics<Softmax>(p_, total, row),
                            results.out.from_row(row));
    });
  }

  const ForwardParameters& p_;
  Stream stream_{p_};
  ScoreHooks<kVariant, Rows::kQueries> hooks_[kMostFragments];
  Softmax softmax_[kMostFragments]{Softmax(p_.scores.unit), Softmax(p_.scores.unit)};
  typename Stream::template Held<kVariant.head_dim> q_{stream_.queries(), stream_.row_in_tile(),
                                                       p_.q};
  Fragment<kVariant.value_dim> o_[kFragments];
};

template <QueryTileSpec kSpec>
__global__ void __launch_bounds__(kSpec.threads(), 1)
    forward(const __grid_constant__ Capturing<ForwardParameters, kSpec.variant.has_function()> p) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  Forward<kSpec>(p, captures_of(p)).run();
}

}  // namespace tilewise::ampere
