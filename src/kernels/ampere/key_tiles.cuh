// The data flow of the kernel that holds keys and streams queries: its memory, its tiles, its loads
// and its turns at dQ.
#pragma once

#include "kernels/ampere/loads.cuh"
#include "kernels/ampere/stores.cuh"
#include "kernels/common/key_steps.cuh"
#include "kernels/common/tickets.cuh"

namespace tilewise::ampere {

// With what every step needs, worked out once. All is of head 0.
struct KeyWork : KeyTile {
  Source queries, grad_outs;
  u64 statistics_row;
  u32 first_sum;
};

// A turn at a block of dQ.
struct QueryTurn {
  Turn turn;
  int* turns;
  float* sum;
  int head;
  int first_query;
};

template <KeyTileSpec kSpec>
struct BackwardShared {
  static constexpr Variant kVariant = kSpec.variant;
  static constexpr DType kType = kVariant.dtype;
  using Bias = Either<kVariant.bias_tiles, Tile<kSpec.block_queries, kSlabRows>, NoTile>;

  Matrix<kType, kSpec.block_queries, kVariant.head_dim> q[kSpec.query_stages];
  Matrix<kType, kSpec.block_queries, kVariant.value_dim> grad_out[kSpec.query_stages];
  Matrix<kType, kSpec.tile_keys(), score_columns(kSpec)> scores;  // P^T, then dS^T in its place.
  HeldTile<kType, kSpec.tile_keys(), kVariant.head_dim, kSpec.key_home> k;
  HeldTile<kType, kSpec.tile_keys(), kVariant.value_dim, kSpec.value_home> v;
  Bias bias[kSpec.query_stages][kSpec.slabs()];
  Statistics<kVariant.dropout> statistics[kSpec.query_stages][kSpec.block_queries / kWarpRows];
  KeyWork work[2];
  QueryTurn query_turns[2];
  Tickets tickets;
};

// Every warp follows the tiles. Four of them feed the rest, and only those call the functions from
// `start` on. Whatever waits on memory is the job of one warp, so that the waits overlap.
template <KeyTileSpec kSpec>
class KeyTiles {
 public:
  using Shared = BackwardShared<kSpec>;
  static_assert(sizeof(Shared) <= shared_bytes(kSpec));

  TILEWISE_DEVICE explicit KeyTiles(const BackwardParameters& parameters) : p_(parameters) {}

  static TILEWISE_DEVICE Shared& shared() {
    extern __shared__ __align__(1024) char memory[];
    return *reinterpret_cast<Shared*>(memory);
  }

  TILEWISE_DEVICE KeyWork& tile() const { return shared().work[slot_]; }
  TILEWISE_DEVICE KeyWork& other_tile() const { return shared().work[slot_ ^ 1]; }
  TILEWISE_DEVICE u32 parity() const { return parity_; }  // Of the step.
  TILEWISE_DEVICE u32 stage() const { return parity_ % kSpec.query_stages; }
  TILEWISE_DEVICE const QueryTurn& last_turn() const { return shared().query_turns[parity_ ^ 1]; }
  TILEWISE_DEVICE void next_tile() { slot_ ^= 1; }
  TILEWISE_DEVICE void next_step() { parity_ ^= 1; }

  TILEWISE_DEVICE Source key_rows(const MappedTensor& tensor, int first_row = 0) const {
    return Source::of(tensor, tile().sequence.index, tile().sequence.keys, tile().key_head,
                      tile().keys.begin + first_row);
  }

  // For the step's scores of 16 keys, from the tile's row `key` on.
  TILEWISE_DEVICE auto bias(u32 key) const {
    if constexpr (kSpec.variant.bias_tiles) {
      return CopiedBias<kSpec.variant.dtype, Rows::kKeys, kQueries, kSlabRows>(
          shared().bias[stage()][key / kSlabRows], key % kSlabRows);
    } else {
      return NoBiasTile{};
    }
  }

  // Between steps, and between tiles.
  static constexpr int kMeeting = 1;
  static TILEWISE_DEVICE void meet() {
    ptx::named_wait_apart<kSpec.threads()>(kMeeting);
    // racecheck can miss the first for a warp that has just arrived at another barrier.
    if constexpr (ptx::kSanitizer) ptx::named_wait_apart<kSpec.threads()>(kMeeting);
  }

  template <bool kFeeds>
  TILEWISE_DEVICE void wait_for_queries(Steps step) const {
    if (kSpec.query_stages == 1 && !step.first) {
      meet();
      if constexpr (kFeeds) load_queries(step, 0);
    }
    if constexpr (kFeeds) ptx::wait_for_copies();
    meet();
    if (!kFeeds || kSpec.query_stages == 1 || step.last()) return;
    step.advance();
    load_queries(step, stage() ^ 1);
  }

  TILEWISE_DEVICE void start() const {
    if (warp != kScheduler) return;
    shared().tickets = Tickets(p_);
    take(tile());
  }

  // As late as can be: tiles with later tickets may have to wait for this one.
  TILEWISE_DEVICE void take_next() const {
    if (warp == kScheduler) take(other_tile());
  }

  TILEWISE_DEVICE void load_keys() const { load_held(shared().k, p_.k); }
  TILEWISE_DEVICE void load_all_but_keys() const {
    load_held(shared().v, p_.v);
    load_queries(steps_of<kSpec>(tile()), stage());
  }

  // For the dQ of this step, which is computed during the next.
  TILEWISE_DEVICE void wait_for_turn(const Steps& step) const {
    if (warp != kWaiter) return;
    const int head = tile().head(step);
    const int query = block_of<kSpec>(tile(), step).begin;
    const Turn turn = query_turn<kSpec>(p_, tile(), query);
    const u64 block = query_sum<kSpec>(p_, tile().first_sum, head, query);
    int* const turns = p_.query_sums.turns + record(head, query);
    float* const sum =
        p_.query_sums.sums + block * QueryPieces::kCount * QueryPieces::of(kSpec).floats();
    shared().query_turns[parity_] = {turn, turns, sum, head, query};
    if (warp_any(!turn.first())) wait_for_rank(turns, turn.rank);
  }

  // Once all of the last step's dQ has been added.
  TILEWISE_DEVICE void pass_turn() const {
    const QueryTurn& taken = last_turn();
    if (warp == kPasser && ptx::lane() == 0 && !taken.turn.last)
      ptx::store_release(taken.turns, taken.turn.rank + 1);
    __syncwarp();
  }

  const u32 warp = ptx::uniform(threadIdx.x / kWarpThreads) % QueryPieces::kCount;  // Of its four.

 private:
  static constexpr int kQueries = kSpec.block_queries;
  using Loader = Copier<kSpec.variant.dtype, kWarpgroupThreads>;
  enum Job { kPasser, kWaiter, kScheduler };

  TILEWISE_DEVICE void take(KeyWork& next) const {
    do {
      __syncwarp();
      const int ticket = ptx::uniform(ptx::lane() == 0 ? shared().tickets.next_in_order() : 0);
      if (ticket == Tickets::kNone) return next.set_end();
      if (ptx::lane() == 0) {
        next.set(p_.order, p_.mask, p_.split, kQueries, kSpec.tile_keys(), ticket);
        if constexpr (kSpec.variant.masks) next.follow_list(p_.lists);
      }
      __syncwarp();
    } while (warp_any(next.blocks.count == 0));  // Unseen, and so zeroed by prepare_backward.
    next.queries = Source::of(p_.q, next.sequence.index, next.sequence.queries, 0);
    next.grad_outs = Source::of(p_.grad_out, next.sequence.index, next.sequence.queries, 0);
    const i64 first_row = statistics_row(p_, next);
    next.statistics_row = first_row;
    next.first_sum = first_query_sum<kSpec>(p_, next, first_row);
  }

  template <int kStored>
  TILEWISE_DEVICE void load_held(Tile<kSpec.tile_keys(), kStored>& to,
                                 const MappedTensor& tensor) const {
    Loader(tensor).template rows<kSpec.tile_keys()>(to, key_rows(tensor));
  }
  static TILEWISE_DEVICE void load_held(NoTile& /*to*/, const MappedTensor& /*tensor*/) {}

  TILEWISE_DEVICE void load_queries(const Steps& step, u32 to_stage) const {
    const int head = tile().head(step);
    const int query = block_of<kSpec>(tile(), step).begin;
    const auto load = [&](auto& to, const MappedTensor& tensor, const Source& from) {
      Loader(tensor).template rows<kQueries>(to, from.from_row(tensor, 0, head), query);
    };
    load(shared().q[to_stage], p_.q, tile().queries);
    load(shared().grad_out[to_stage], p_.grad_out, tile().grad_outs);
    if constexpr (kSpec.variant.bias_tiles) {
      const Source rows = Source::of(p_.bias, tile().sequence.index, tile().sequence.queries, head);
      unrolled<kSpec.slabs()>([&](int slab) {
        Loader(p_.bias, /*active=*/true, tile().keys.begin + slab * kSlabRows)
            .template rows<kQueries>(shared().bias[to_stage][slab], rows, query);
      });
    }

    auto& records = shared().statistics[to_stage];
    static_assert(sizeof(records) <= kWarpgroupThreads * sizeof(uint4));
    const auto* const from =
        static_cast<const Statistics<kSpec.variant.dropout>*>(p_.statistics.data) +
        record(head, query);
    const u32 i = ptx::thread_here() % kWarpgroupThreads;
    ptx::copy_chunk(reinterpret_cast<uint4*>(records) + i, reinterpret_cast<const uint4*>(from) + i,
                    /*wanted=*/true, /*active=*/i < sizeof(records) / sizeof(uint4));
  }

  TILEWISE_DEVICE u64 record(u32 head, u32 query) const {
    return (tile().statistics_row + head * p_.statistics.rows_per_head + query) / kWarpRows;
  }

  const BackwardParameters& p_;
  u32 slot_ = 0;
  u32 parity_ = 0;
};

}  // namespace tilewise::ampere
