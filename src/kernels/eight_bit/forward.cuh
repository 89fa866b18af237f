// The 8-bit forward.
//
// The tensor cores keep only about 14 bits of a sum of e4m3 products. So each block's P V starts
// from zero and is added to the output in float32. It takes the registers that S has left, and a
// warpgroup's steps follow one another: its softmax runs beside the other warpgroups' products.
#pragma once

#include "kernels/common/row_parts.cuh"
#include "kernels/eight_bit/producer.cuh"
#include "kernels/eight_bit/softmax.cuh"
#include "kernels/hopper/products.cuh"

namespace tilewise::eight_bit {

using hopper::pin;
using hopper::wait_for;

template <Spec kSpec>
class Forward {
 public:
  using Self = hopper::Consumer<kSpec.tiles.warpgroups, kSpec.tiles.take_turns>;

  TILEWISE_DEVICE Forward(const ForwardParameters& parameters, Shared<kSpec>& shared, Self self)
      : p_(parameters), shared_(shared), self_(self) {}

  TILEWISE_DEVICE void run() {
    hopper::follow(shared_.work(), [&](const Work& tile) {
      begin(tile);
      const bool idle = blocks_.count == 0;
      if (!idle) attend(tile);
      queries_.release();
      // Its address is passed round the warp, or it would hold a register meanwhile.
      if (!idle) finish(ptx::shared_at<Work>(ptx::uniform(ptx::shared_address(&tile))));
    });
  }

 private:
  static constexpr Variant kVariant = kSpec.tiles.variant;
  static constexpr int kValueDim = kVariant.value_dim;
  static constexpr bool kHasHooks = kVariant.softcap || kVariant.alibi || kVariant.prescale;
  // Other scales, such as a zero or a negative one, are applied before the softmax.
  static constexpr float kSmallestUnit = 0x1p-64f;
  using Work = typename Shared<kSpec>::Work;
  using Notes = typename HeldQueries<kSpec>::Notes;
  using Hooks = ScoreHooks<kVariant, Rows::kQueries>;
  using Dots = Either<kSpec.quantized, IntegerScores, Scores>;

  TILEWISE_DEVICE void begin(const Work& tile) {
    blocks_ = uniform(tile.slabs[self_.group].blocks, kBlockKeys);
    queries_.wait();
    if constexpr (kSpec.quantized) {
      const Notes& notes = tile.notes[self_.group];
      const int row = self_.first_row() + ptx::lane_here() % kWarpRows;
      shared_.scratch.q_scales[self_.group][row] =
          row < notes.out.rows ? __ldcg(notes.q_scales + row) : 0;
      __syncwarp();
    }
    NoPipe no_biases;
    hopper::skip_unseen_blocks(tile, self_, keys_, values_, no_biases, blocks_);
    sums_.clear();
  }

  TILEWISE_DEVICE void attend(const Work& tile) {
    keys_.wait();
    if (kSpec.laid_out() && blocks_.origin == kMaxTokens) {  // No values have come.
      keys_.release();
      self_.take_turn();
      self_.pass_turn();
      values_.wait();
      values_.release();
      return;
    }
    const bool plain = kSpec.quantized || dot_scale(tile)[0] * p_.scores.unit > kSmallestUnit;
    const int last_plain = ptx::uniform(plain ? blocks_.last_unmasked_step() : -1);
    for (int step = 0; step < blocks_.count;) {
      if (kHasHooks || step > last_plain || blocks_[step].partial) {
        attend_block</*kPlain=*/false>(tile, step++);
      } else if constexpr (!kHasHooks) {
#pragma unroll 1
        do {
          attend_block</*kPlain=*/true>(tile, step);
        } while (++step <= last_plain);
      }
    }
  }

  // A plain block is seen whole, and has an ordinary scale. Whatever can wait is done while a
  // product runs.
  template <bool kPlain>
  TILEWISE_DEVICE void attend_block(const Work& tile, int step) {
    Dots dots;
    self_.take_turn();
    start_dots(dots);
    self_.pass_turn();
    Hooks hooks(p_, nullptr);  // Made anew, so that it holds no registers between blocks.
    const QuerySlab& slab = tile.slabs[self_.group];
    hooks.set_rows(tile.visibility, tile.sequence.index, slab.head,
                   slab.first_row + self_.first_row(), tile.tickets[self_.group]);
    const auto mask = mask_of<kPlain>(hooks, step);
    values_.wait();
    const PerRow<float> scale = dot_scale(tile);

    wait_for<0>(dots);
    sums_.begin_block(weigh_block<kPlain>(dots, scale, hooks, mask, step));
    pin(weights_);
    add_values(/*more_keys=*/step + 1 < blocks_.count);
  }

  // What the block's dot products must be multiplied by. Reading it anew spares registers.
  TILEWISE_DEVICE PerRow<float> dot_scale(const Work& tile) const {
    if constexpr (kSpec.quantized) {
      const float* const q =
          shared_.scratch.q_scales[self_.group] + self_.first_row() + ptx::lane_here() / 4;
      const float k = values_.slot().scales.keys;
      return {q[0] * k, q[8] * k};
    } else {
      const float both = tile.notes[self_.group].qk_descale;
      return {both, both};
    }
  }

  template <bool kPlain>
  TILEWISE_DEVICE auto mask_of(const Hooks& hooks, int step) const {
    if constexpr (kPlain) {
      return NoMask{};
    } else {
      // Without hooks, few of these blocks are whole.
      const Block block = blocks_[step];
      return hooks.template mask_of<kBlockKeys>({block.begin, block.partial || !kHasHooks});
    }
  }

  // Q K^T, before any scale.
  TILEWISE_DEVICE void start_dots(Dots& dots) {
    const auto keys = ptx::Descriptor::of(&keys_.slot(), 0);
    auto queries = ptx::Descriptor::of(&queries_.slot(), 0);
    ptx::pin(queries.low);  // Or every step's descriptor is hoisted.
    ptx::wgmma_begin();
    unrolled<kVariant.head_dim / kDimStep>([&](int step) {
      ptx::wgmma_8bit(dots.registers, queries + hopper::column_step_bytes<kSlabRows>(step),
                      keys + hopper::column_step_bytes<kBlockKeys>(step), step > 0);
    });
    ptx::wgmma_commit();
  }

  template <bool kPlain, class Mask>
  TILEWISE_DEVICE PerRow<float> weigh_block(Dots& dots, PerRow<float> scale, const Hooks& hooks,
                                            const Mask& mask, int step) {
    const float unit = p_.scores.unit;
    if constexpr (kHasHooks) {
      Scores s;
      s.each([&](float& x, Place at) { x = static_cast<float>(dots[at]) * scale[at.row()]; });
      hooks.apply(s, blocks_[step], NoBiasTile{});
      return weigh(s, unit, mask, weights_);
    } else if constexpr (kSpec.quantized) {
      return weigh(dots, {scale[0] * unit, scale[1] * unit}, mask, weights_);
    } else {
      if (!kPlain && warp_any(!(scale[0] * unit > kSmallestUnit))) [[unlikely]] {
        dots.scale_rows(scale);
        scale[0] = 1;
      }
      return weigh(dots, scale[0] * unit, mask, weights_);
    }
  }

  // O += P V, for as many columns at a time as S has. The last ones come with the sums of P.
  template <int kFirst = 0>
  TILEWISE_DEVICE void add_values(bool more_keys) {
    constexpr int kColumns = lesser(kBlockKeys, kValueDim - kFirst);
    constexpr bool kIsLast = kFirst + kColumns == kValueDim;
    Fragment<kColumns> product;
    Fragment<kSumRows> weight_sums;
    const ValueBlock<kValueDim>& values = values_.slot();
    const auto first = ptx::Descriptor::of(&values.rows[kFirst], 0);
    ptx::wgmma_begin();
    unrolled<kBlockKeys / kDimStep>([&](int step) {
      using Wgmma = ptx::WgmmaFloat8<kColumns>;
      const u32* const a = weights_.sixteen_columns(step);
      const ptx::Descriptor b = first + step * kDimStep;
      if constexpr (kIsLast) {
        Wgmma::run_wider(product.registers, weight_sums.registers, a, b, step > 0);
      } else {
        Wgmma::run(product.registers, a, b, step > 0);
      }
    });
    ptx::wgmma_commit();
    if constexpr (kFirst == 0) keys_.release();
    if (kIsLast && more_keys && !kHasHooks) keys_.wait();
    const float value_step = kSpec.quantized ? values.scales.values : 1;

    wait_for<0>(product, weights_);
    if constexpr (kIsLast) {
      pin(weight_sums);
      values_.release();
      sums_.add_weights(weight_sums);
    }
    sums_.add(product, kFirst, value_step);
    pin(sums_.output);
    if (kIsLast && more_keys && kHasHooks) keys_.wait();  // Sooner, they would spill.
    if constexpr (!kIsLast) add_values<kFirst + kColumns>(more_keys);
  }

  TILEWISE_DEVICE void finish(const Work& tile) {
    const Notes& notes = tile.notes[self_.group];
    const QuerySlab& slab = tile.slabs[self_.group];
    PerRow<RowPartial> total = sums_.denominators();
    int first_row = ptx::uniform(self_.first_row());  // Or sums with it are hoisted.
    if (kSpec.tiles.in_parts && warp_any(slab.part.count > 1))
      first_row = merge_parts(sums_.output, total, p_.parts, slab, first_row);
    PerRow<float> normalizer =
        notes.template finish_statistics<RunningSums<kValueDim>>(p_, total, first_row);
    if constexpr (!kSpec.quantized) for_both_rows([&](int r) { normalizer[r] *= notes.v_descale; });
    const WarpRows scratch =
        shared_.scratch.rows.warp_rows(0, self_.group * kSlabRows + self_.first_row());
    store_rows<kVariant.dtype>(sums_.output, normalizer, scratch, notes.out.from_row(first_row));
  }

  const ForwardParameters& p_;
  Shared<kSpec>& shared_;
  const Self self_;
  decltype(shared_.held(0)) queries_ = shared_.held(self_.group);
  decltype(shared_.keys()) keys_ = shared_.keys();
  decltype(shared_.value_blocks()) values_ = shared_.value_blocks();

  RunningSums<kValueDim> sums_;
  Blocks blocks_;
  Weights weights_;  // P
};

template <Spec kSpec>
__global__ void __launch_bounds__(kSpec.tiles.threads(), 1)
    forward(const __grid_constant__ ForwardParameters p) {
  hopper::specialise_warps<Shared<kSpec>, typename Forward<kSpec>::Self,
                           kSpec.tiles.warpgroups == 3 ? 32 : 40>(
      p, [&](Shared<kSpec>& shared, int warp) { Producer<kSpec>(p, shared).run(warp); },
      [&](Shared<kSpec>& shared, auto self) { Forward<kSpec>(p, shared, self).run(); });
}

}  // namespace tilewise::eight_bit
