// The forward pass: FlashAttention-3, Algorithm 2, as a persistent kernel.
//
// Each step issues S = Q K[j]^T together with O += P V[j-1], and computes the softmax of S while
// the second product runs.
#pragma once

#include "kernels/common/results.cuh"
#include "kernels/common/row_parts.cuh"
#include "kernels/hopper/products.cuh"
#include "kernels/hopper/query_tile_producer.cuh"

namespace tilewise::hopper {

template <int kHeadDim>
struct HeldQueries {
  Tile<kSlabRows, kHeadDim> q;

  using Notes = SlabResults;

  template <class Function>
  TILEWISE_DEVICE void for_each_tile(const ForwardParameters& p, Function function) {
    function(q, p.q);
  }
};

template <QueryTileSpec kSpec, class Scratch = Tile<kSpec.warpgroups * kSlabRows, kPanelColumns>>
using ForwardSharedWith = QueryTileShared<kSpec, HeldQueries<kSpec.variant.head_dim>, Scratch>;

// Where the widest blocks leave no room for scratch rows, the output leaves through Q's place.
template <QueryTileSpec kSpec>
constexpr bool kHasScratch = sizeof(ForwardSharedWith<kSpec>) <= kHopperSharedBytes;
template <QueryTileSpec kSpec>
using ForwardShared =
    Either<kHasScratch<kSpec>, ForwardSharedWith<kSpec>, ForwardSharedWith<kSpec, NoScratch>>;

template <QueryTileSpec kSpec>
class Forward {
 public:
  using Shared = ForwardShared<kSpec>;
  using Self = Consumer<kSpec.warpgroups, kSpec.take_turns>;

  TILEWISE_DEVICE Forward(const ForwardParameters& parameters, const Captures* captures,
                          Shared& shared, Self self)
      : p_(parameters), shared_(shared), self_(self), hooks_(parameters, captures) {}

  TILEWISE_DEVICE void run() {
    follow(shared_.work(), [&](const Work& tile) {
      begin(tile);
      if (blocks_.count == 0) {  // An idle slab.
        if constexpr (!kFreesQAtOnce) queries_.release();
        return;
      }
      first_block(tile.slabs[self_.group]);
      bool settled = true;
      for (int step = 1; step < blocks_.count; ++step) {
        const bool quick = settled && !blocks_[step].partial;
        if (quick && quick_blocks(step)) continue;
        settled = tracked_block(step, /*again=*/quick);
      }
      finish(tile);
    });
  }

 private:
  static constexpr Variant kVariant = kSpec.variant;
  static constexpr DType kType = kVariant.dtype;
  static constexpr int kKeys = kSpec.block_keys;
  // Dropout's tickets and the bias are given back with the keys.
  static constexpr bool kKeepsKeySlot = kVariant.dropout || kVariant.bias_tiles;
  using Softmax = OnlineSoftmax<kType>;
  using Work = typename Shared::Work;
  using Notes = typename HeldQueries<kVariant.head_dim>::Notes;
  using Queries = HeldSlab<kSlabRows, kVariant.head_dim, kSpec.register_panels>;
  static constexpr bool kFreesQAtOnce = Queries::kWhollyInRegisters && kHasScratch<kSpec>;

  TILEWISE_DEVICE void begin(const Work& tile) {
    const QuerySlab& slab = tile.slabs[self_.group];
    blocks_ = uniform_blocks<kSpec>(tile, self_.group);
    auto& q = queries_.wait().q;
    hooks_.set_rows(tile.visibility, tile.sequence.index, slab.head,
                    slab.first_row + self_.first_row(), tile.tickets[self_.group]);
    q_.hold(q, 0, self_.warp);
    if constexpr (kFreesQAtOnce) queries_.release();
    skip_unseen_blocks(tile, self_, keys_, values_, biases_, blocks_);
  }

  TILEWISE_DEVICE void first_block(const QuerySlab& slab) {
    keys_.wait();
    self_.take_turn();
    start_scores();
    self_.pass_turn();
    const auto mask = hooks_.template mask_of<kKeys>(blocks_[0]);
    const int seen_columns = ptx::uniform(slab.keys_end) - blocks_[0].begin;

    wait_for<0>(s_);
    if constexpr (!kKeepsKeySlot) release_keys(0);
    hooks_.apply(s_, blocks_[0], bias());
    mask.hide(s_);
    first_weights(softmax_.start_reference(s_), seen_columns);
    if constexpr (kKeepsKeySlot) release_keys(0);
    has_output_ = false;
  }

  // The first block holds the diagonal, or the sequence's end. What lies beyond is passed over.
  template <int kBegin = 0>
  TILEWISE_DEVICE void first_weights(const typename Softmax::Exponent& exponent, int seen_columns) {
    constexpr int kEnd = lesser(kBegin + 64, kKeys);
    if (kBegin == 0 || kBegin < seen_columns) {
      softmax_.template start_weights<kBegin, kEnd>(s_, exponent);
      keep_weights<kBegin, kEnd>();
    } else {
      unrolled<(kEnd - kBegin) / 4>([&](int i) { weights_.registers[kBegin / 4 + i] = 0; });
    }
    if constexpr (kEnd < kKeys) first_weights<kEnd>(exponent, seen_columns);
  }

  // The papers' step. Returns whether the reference has settled. `again` says that a quick try at
  // this block has failed, after finishing P V.
  TILEWISE_DEVICE bool tracked_block(int step, bool again) {
    if (again) {
      start_scores(/*again=*/true);
      ptx::wgmma_commit();
    } else {
      keys_.wait();
      values_.wait();
      start_both_products();
    }
    const auto mask = hooks_.template mask_of<kKeys>(blocks_[step]);

    wait_for</*kStillRunning=*/1>(s_);
    hooks_.apply(s_, blocks_[step], bias());
    mask.hide(s_);
    const auto tracked = softmax_.track(s_);  // Runs while P V does.
    const bool settled = !self_.any_in_warpgroup(!tracked.settled);

    wait_for</*kStillRunning=*/0>(o_, weights_, s_);
    if (!again) values_.release();
    keep_weights();
    release_keys(step);
    o_.scale_rows(tracked.factor);
    return settled;
  }

  // The inner loop: a run of unmasked blocks under one reference. It leaves `step` at the last
  // block that it took up, and returns whether that one's weights were in range.
  TILEWISE_DEVICE bool quick_blocks(int& step) {
    // Narrow heads wait on the exponentials, so they round their weights beside the last of them.
    constexpr int kEarlyColumns = kVariant.value_dim <= 64 ? kKeys * 5 / 64 * 8 : kKeys;
    const int last = blocks_.last_unmasked_step();
    keys_.wait();
    values_.wait();
    for (;; ++step) {
      start_both_products();
      const bool next_has_come = keys_.next().is_full() & values_.next().is_full();
      const PerRow<float> limits = softmax_.quick_limits();

      wait_for</*kStillRunning=*/1>(s_);
      hooks_.apply(s_, blocks_[step], bias());
      auto exponent = softmax_.quick_exponent();
      softmax_.template try_quickly<0, kEarlyColumns>(s_, exponent);  // Runs while P V does.
      drop<0, kEarlyColumns>();
      pin(s_);
      if (!next_has_come && step < last) [[unlikely]] {
        keys_.next().wait();
        values_.next().wait();
        // A value from this branch stops the assembler from moving the rest above it.
        if constexpr (kEarlyColumns < kKeys) exponent.factor = ptx::uniform(exponent.factor);
      }

      wait_for</*kStillRunning=*/0>(o_, weights_);
      values_.release();
      softmax_.template try_quickly<kEarlyColumns, kKeys>(s_, exponent);
      drop<kEarlyColumns, kKeys>();
      weights_ = s_.template narrow<kType>();
      pin(weights_);
      if (self_.any_in_warpgroup(!softmax_.quick_is_good(limits))) [[unlikely]]
        return false;
      softmax_.accept_quick();
      release_keys(step);
      if (step == last) return true;
    }
  }

  TILEWISE_DEVICE void finish(const Work& tile) {
    const Notes& notes = tile.notes[self_.group];
    const QuerySlab& slab = tile.slabs[self_.group];
    values_.wait();
    start_values();
    PerRow<RowPartial> total = softmax_.denominators();
    int first_row = self_.first_row();
    if (kSpec.in_parts && warp_any(slab.part.count > 1)) {
      wait_for<0>(o_, weights_);
      first_row = merge_parts(o_, total, p_.parts, slab, first_row);
    }
    const PerRow<float> normalizer =
        notes.template finish_statistics<Softmax>(p_, total, first_row);
    wait_for<0>(o_, weights_);
    values_.release();
    store_rows<kType>(o_, normalizer, scratch_rows(), notes.out.from_row(first_row));
    if constexpr (!kHasScratch<kSpec>) queries_.release();
  }

  TILEWISE_DEVICE WarpRows scratch_rows() const {
    if constexpr (kHasScratch<kSpec>) {
      return shared_.scratch.warp_rows(0, self_.group * kSlabRows + self_.first_row());
    } else {
      return queries_.slot().q.warp_rows(0, self_.first_row());
    }
  }

  TILEWISE_DEVICE void start_both_products() {
    self_.take_turn();
    start_scores();
    start_values();
    self_.pass_turn();
  }

  // S = Q K^T
  TILEWISE_DEVICE void start_scores(bool again = false) {
    start_a_bt<kType>(s_, q_, keys_.slot(), {.again = again});
  }

  // O += P V
  TILEWISE_DEVICE void start_values() {
    pin(o_, weights_);
    start_a_b<kType>(o_, weights_, values_.slot(), /*accumulate=*/has_output_);
    has_output_ = true;
  }

  // No sooner than P V has ended: the tensor cores read the weights from their registers.
  template <int kBegin = 0, int kEnd = kKeys>
  TILEWISE_DEVICE void keep_weights() {
    drop<kBegin, kEnd>();
    s_.template narrow<kType, kBegin, kEnd>(weights_);
  }

  template <int kBegin, int kEnd>
  TILEWISE_DEVICE void drop() {
    if constexpr (kVariant.dropout) {
      const u32* const tickets = shared_.key_tickets[keys_.stage()].of;
      s_.template each<kBegin, kEnd>([&](float& x, Place at) {
        x = hooks_.dropped(x, at, lane_element(tickets, at.column()));
      });
    }
  }

  TILEWISE_DEVICE auto bias() const {
    if constexpr (kVariant.bias_tiles) {
      return BiasTile<kType, Rows::kQueries, kSlabRows, kKeys>(biases_.wait(), self_.first_row());
    } else {
      return NoBiasTile{};
    }
  }

  TILEWISE_DEVICE void release_keys(int step) {
    keys_.release();
    biases_.release();
    if (kHasScratch<kSpec> && !kFreesQAtOnce && step == blocks_.count - 1) queries_.release();
  }

  const ForwardParameters& p_;
  Shared& shared_;
  const Self self_;
  decltype(shared_.held(0)) queries_ = shared_.held(self_.group);
  decltype(shared_.keys()) keys_ = shared_.keys();
  decltype(shared_.values()) values_ = shared_.values();
  decltype(shared_.biases(0)) biases_ = shared_.biases(self_.group);

  ScoreHooks<kVariant, Rows::kQueries> hooks_;
  Softmax softmax_{p_.scores.unit};
  Either<kVariant.masks, ListedBlocks, Blocks> blocks_;
  Queries q_;
  Fragment<kKeys> s_;
  NarrowFragment<kKeys> weights_;  // P
  Fragment<kVariant.value_dim> o_{};
  bool has_output_;
};

template <QueryTileSpec kSpec>
__global__ void __launch_bounds__(kSpec.threads(), 1)
    forward(const __grid_constant__ Capturing<ForwardParameters, kSpec.variant.has_function()> p) {
  using Shared = ForwardShared<kSpec>;
  specialise_warps<Shared, typename Forward<kSpec>::Self, kSpec.warpgroups == 3 ? 32 : 40>(
      p,
      [&](Shared& shared, int warp) {
        QueryTileProducer<kSpec, ForwardParameters, Shared>(p, shared).run(warp);
      },
      [&](Shared& shared, auto self) { Forward<kSpec>(p, captures_of(p), shared, self).run(); });
}

}  // namespace tilewise::hopper
