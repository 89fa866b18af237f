// The backward pass: FlashAttention-2, Algorithm 2, on mma.sync.
//
// A thread block holds a tile of keys, and streams the queries that see them. Blocks are computed
// transposed, keys by queries, so P^T and dS^T go from registers straight into dV and dK. A warp
// with 32 keys reads half as much shared memory for each as one with 16, but its registers hold
// only one of dV and dK. So a step's jobs are shared out among groups of four warps:
//
//   values:   S^T = K Q^T      P^T          dV += P^T dO
//   keys:     dP^T = V dO^T          dS^T   dK += dS^T Q
//   queries:  dQ = dS K of the step before, added to its sum in a fixed order
//   feeding:  loads, tiles and turns
//
// The last two have a group of their own if registers allow. Otherwise the first two take them on.
#pragma once

#include "kernels/ampere/key_tiles.cuh"
#include "kernels/ampere/products.cuh"
#include "kernels/common/gradients.cuh"

namespace tilewise::ampere {

struct Jobs {
  bool values = false;
  bool keys = false;
  bool queries = false;
  bool feeding = false;
};

template <KeyTileSpec kSpec, Jobs kJobs>
class Backward {
 public:
  TILEWISE_DEVICE Backward(const BackwardParameters& parameters, const Captures* captures)
      : p_(parameters), gradients_{{parameters, captures}, {parameters, captures}} {}

  // A tile's loads overlap the end of the one before. Its last dQ still needs K.
  TILEWISE_DEVICE void run() {
    if constexpr (kJobs.feeding) stream_.start();
    for (bool first = true;; first = false, stream_.next_tile()) {
      stream_.meet();
      const bool more = warp_any(!stream_.tile().is_end());
      if (kJobs.feeding && more) stream_.load_all_but_keys();
      if (!first) {
        if constexpr (kJobs.queries) add_dq(stream_.other_tile());
        if constexpr (kJobs.values || kJobs.keys) finish(stream_.other_tile());
        if constexpr (kTakesTurns) wait_for_dq();
        if constexpr (ptx::kSanitizer) stream_.meet();  // racecheck can miss that barrier.
      }
      if (kJobs.feeding && more) stream_.load_keys();
      if (kTakesTurns && !first) stream_.pass_turn();
      if (!more) return;
      add_tile(stream_.tile());
    }
  }

 private:
  static constexpr Variant kVariant = kSpec.variant;
  static constexpr DType kType = kVariant.dtype;
  static constexpr int kFragments = kSpec.fragments;
  static constexpr int kQueries = kSpec.block_queries;
  static constexpr int kKeys = kSpec.tile_keys();
  static constexpr bool kTakesTurns = kJobs.feeding && kSpec.fused();
  static constexpr int kDim = kJobs.keys ? kVariant.head_dim : kVariant.value_dim;  // Of its sum.
  static constexpr Gradient kGradient = kJobs.keys ? Gradient::kKeys : Gradient::kValues;
  using Scores = Fragment<kQueries>[kFragments];
  enum Barrier { kAdded = KeyTiles<kSpec>::kMeeting + 1, kWeights };

  TILEWISE_DEVICE void add_tile(const KeyTile& tile) {
    unrolled<kFragments>([&](int f) {
      gradients_[f].hooks.set_rows(tile.visibility, tile.sequence.index, tile.heads.begin,
                                   tile.keys.begin + first_key() + f * kWarpRows,
                                   key_tickets<kSpec>(p_, tile));
    });
    clear(sum_);
    for (Steps step = uniform(steps_of<kSpec>(tile)); !step.done(); step.advance()) {
      stream_.template wait_for_queries<kJobs.feeding>(step);
      if (step.first) {
        if constexpr (kJobs.values) k_.hold(stream_.key_rows(p_.k, first_key()));
        if constexpr (kJobs.keys) v_.hold(stream_.key_rows(p_.v, first_key()));
      } else if constexpr (kJobs.queries) {
        add_dq(tile);
      }
      if constexpr (kJobs.values) add_dv(tile, step);
      if constexpr (kJobs.keys) add_dk();
      if (kTakesTurns && !step.first) {
        wait_for_dq();
        stream_.pass_turn();
      }
      if constexpr (kTakesTurns) stream_.wait_for_turn(step);
      if (kJobs.feeding && step.last()) stream_.take_next();
      stream_.next_step();
    }
  }

  TILEWISE_DEVICE void add_dv(const KeyTile& tile, const Steps& step) {
    const Block block = uniform_block<kSpec>(tile, step);
    Scores s;
    a_bt<kVariant, Rows::kKeys>(s, k_, shared().q[stream_.stage()]);  // S^T = K Q^T
    unrolled<kFragments>([&](int f) {
      gradients_[f].hooks.set_head(tile.sequence.index, tile.head(step));
      weigh(s[f], f, block);
      ptx::named_arrive<2 * kWarpThreads>(weights_barrier(f));
    });
    add_a_b<kVariant>(sum_, s, shared().grad_out[stream_.stage()], first_column());  // dV += P^T dO
  }

  // The warp that has these keys' dK takes over through shared memory.
  TILEWISE_DEVICE void weigh(Fragment<kQueries>& s, int f, Block block) const {
    Fragment<kQueries> sloped;
    gradients_[f].weigh_for_handover(s, sloped, block, stream_.bias(first_key() + f * kWarpRows),
                                     queries());
    const SharedRows<kType, kKeys> scores(shared().scores, first_key());
    unrolled<kQueries / 16>(
        [&](int i) { scores.write(f, first_square(stream_.parity()) + i, sloped, i); });
  }

  TILEWISE_DEVICE void add_dk() {
    constexpr bool kRolls = kType == DType::kFloat32;  // It then reads dS back.
    Scores dp;
    a_bt<kVariant, Rows::kKeys>(dp, v_, shared().grad_out[stream_.stage()]);  // dP^T = V dO^T
    const SharedRows<kType, kKeys> scores(shared().scores, first_key());
    const u32 first = first_square(stream_.parity());
    unrolled<kFragments>([&](int f) {
      ptx::named_wait<2 * kWarpThreads>(weights_barrier(f));
      unrolled<kQueries / 16>([&](int i) {
        scores.read_result(f, first + i).each([&](float weight, Place within) {
          const Place at{8 * i + within.index};
          dp[f][at] =
              weight * gradients_[f].centred(dp[f][at], at, queries());  // dS = P o (dP - D)
        });
      });
      __syncwarp();
      if constexpr (kSpec.fused() || kRolls)
        unrolled<kQueries / 16>([&](int i) { scores.write(f, first + i, dp[f], i); });
    });

    const SharedRows<kType, kQueries> q(shared().q[stream_.stage()]);
    const u32 across = first_column() / 16;
    add_product<kVariant, kQueries, kRolls>(  // dK += dS^T Q
        sum_,
        [&](int f, int i) {
          if constexpr (kRolls) return Square<kType>::of(scores.read_result(f, first + i), 0);
          return Square<kType>::of(dp[f], i);
        },
        [&](int i, int n) { return q.template read_transposed<Side::kRight>(i, across + n); });
  }

  // Of the step before, which belongs to `owner`. Squares are counted down and across.
  TILEWISE_DEVICE void add_dq(const KeyTile& owner) const {
    constexpr QueryPieces kPieces = QueryPieces::of(kSpec);
    const u32 down = stream_.warp / kPieces.across * kPieces.fragments;
    const u32 across = stream_.warp % kPieces.across * (kPieces.columns / 16);
    const SharedRows<kType, kKeys> ds(shared().scores);
    const SharedRows<kType, kKeys> k(shared().k);
    const u32 first = first_square(stream_.parity() ^ 1) + down;
    Fragment<kPieces.columns> dq[kPieces.fragments] = {};
    add_product<kVariant, kKeys, /*kRolls=*/kType == DType::kFloat32>(  // dQ = dS K
        dq, [&](int f, int i) { return ds.template read_transposed<Side::kLeft>(i, first + f); },
        [&](int i, int n) { return k.template read_transposed<Side::kRight>(i, across + n); });

    const QueryTurn taken = stream_.last_turn();
    const bool last = take_turn(dq, taken.sum + stream_.warp * kPieces.floats(), taken.turn);
    if constexpr (!kJobs.feeding) ptx::named_arrive<2 * kWarpgroupThreads>(kAdded);
    if (!last) return;
    store<kType>(dq, p_.scale,
                 destination<kType>(p_.grad_q, owner.sequence.index, owner.sequence.queries,
                                    taken.head, taken.first_query + down * kWarpRows, across * 16));
  }

  static TILEWISE_DEVICE void wait_for_dq() {
    ptx::named_wait<(kJobs.queries ? 1 : 2) * kWarpgroupThreads>(kAdded);
  }

  // Stores dK or dV, or takes a turn at its sum if the tile's work is split.
  TILEWISE_DEVICE void finish(const KeyTile& done) {
    const Sequence& sequence = done.sequence;
    const int key = done.keys.begin + first_key();
    if (warp_any(!done.turn.first() || !done.turn.last)) {
      const i64 row = p_.key_places.row(sequence.index, sequence.keys, done.key_head, key);
      constexpr KeySumPlaces kPlaces = key_sum_places(kSpec);
      int* const turns = p_.key_sums.turns + kPlaces.turn(row / kWarpRows, kGradient);
      if (warp_any(!done.turn.first())) wait_for_rank(turns, done.turn.rank);
      const bool last =
          take_turn(sum_, p_.key_sums.sums + kPlaces.sum(row / kWarpRows, kGradient), done.turn);
      __syncwarp();
      // Zero is for the next slice.
      if (ptx::lane() == 0) ptx::store_release(turns, last ? 0 : done.turn.rank + 1);
      __syncwarp();
      if (!last) return;
    }
    store<kType>(sum_, scale_of(kGradient, p_),
                 destination<kType>(kJobs.keys ? p_.grad_k : p_.grad_v, sequence.index,
                                    sequence.keys, done.key_head, key, first_column()));
  }

  static TILEWISE_DEVICE auto& shared() { return KeyTiles<kSpec>::shared(); }
  TILEWISE_DEVICE ColumnQueries<kVariant.dropout, kQueries> queries() const {
    return {shared().statistics[stream_.stage()]};
  }
  TILEWISE_DEVICE u32 first_key() const { return stream_.warp * kFragments * kWarpRows; }
  TILEWISE_DEVICE int first_column() const {
    return slice_first_panel(kDim, p_.slice) * kPanelColumns;
  }
  // P is handed over a fragment at a time, so that dS can begin sooner.
  TILEWISE_DEVICE int weights_barrier(int f) const {
    return kWeights + kFragments * stream_.warp + f;
  }
  // Of a step's scores.
  static TILEWISE_DEVICE u32 first_square(u32 parity) {
    return kSpec.fused() ? parity % 2 * (kQueries / 16) : 0;
  }

  const BackwardParameters& p_;
  KeyTiles<kSpec> stream_{p_};
  BlockGradients<kVariant, Rows::kKeys> gradients_[kMostFragments];
  HeldRows<kType, kKeys, kVariant.head_dim, kFragments, kSpec.key_home> k_{shared().k, first_key(),
                                                                           p_.k};
  HeldRows<kType, kKeys, kVariant.value_dim, kFragments, kSpec.value_home> v_{shared().v,
                                                                              first_key(), p_.v};
  Fragment<slice_columns(kDim)> sum_[kFragments];  // dK or dV
};

template <KeyTileSpec kSpec>
__global__ void __launch_bounds__(kSpec.threads(), 1) backward(
    const __grid_constant__ Capturing<BackwardParameters, kSpec.variant.has_function()> p) {
  constexpr bool kThree = kSpec.groups == 3;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const u32 group = ptx::uniform(threadIdx.x / kWarpgroupThreads);
  if (group == 0) {
    Backward<kSpec, Jobs{.values = true, .feeding = !kThree}>(p, captures_of(p)).run();
  } else if (!kThree || group == 1) {
    Backward<kSpec, Jobs{.keys = true, .queries = !kThree && kSpec.fused()}>(p, captures_of(p))
        .run();
  } else if constexpr (kThree) {
    Backward<kSpec, Jobs{.queries = kSpec.fused(), .feeding = true}>(p, captures_of(p)).run();
  }
}

}  // namespace tilewise::ampere
