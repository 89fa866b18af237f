// The data flow of a kernel that holds queries and streams keys and values.
//
// A thread block stays on its multiprocessor, and has one team of warps or several. Each team takes
// tiles of its own and waits for no other, so one has the tensor cores while another waits or is in
// its softmax. A team's warps split the tile's rows (FlashAttention-2, section 3.3), and all load.
#pragma once

#include "kernels/ampere/loads.cuh"
#include "kernels/common/hooks.cuh"
#include "kernels/common/tickets.cuh"
#include "kernels/common/uniform.cuh"
#include "rules/query_tile.h"

namespace tilewise::ampere {

// The backward also holds dO, and needs the values before the keys.
template <QueryTileSpec kSpec, bool kBackward>
class QueryTiles {
 public:
  static constexpr Variant kVariant = kSpec.variant;
  static constexpr DType kType = kVariant.dtype;
  static constexpr int kRows = kSpec.warpgroups * kSlabRows;
  static constexpr int kKeys = kSpec.block_keys;
  static constexpr int kOwnRows = kSpec.fragments * kWarpRows;

  template <int kColumns>
  using Held = HeldRows<kType, kRows, kColumns, kSpec.fragments, kSpec.home>;

  struct Work : QueryTile<kSpec.warpgroups> {
    Source keys, values;
    DropoutTickets tickets;
  };

  using Parameters = Either<kBackward, BackwardParameters, ForwardParameters>;

  TILEWISE_DEVICE explicit QueryTiles(const Parameters& parameters) : p_(parameters) {}

  // Calls `attend(tile)` and `finish(tile)` for each tile. The next one loads during `finish`.
  template <class Attend, class Finish>
  TILEWISE_DEVICE void run(Attend attend, Finish finish) {
    for (bool first = true;; first = false, slot_ ^= 1) {
      if (warp_ == 0) schedule(first);
      meet();
      const bool more = warp_any(!tile().is_end());
      if (more) start_loads();
      // The vote shows the assembler for sm_80 that the warp stays together.
      if (warp_any(!first)) finish(records().work[slot_ ^ 1]);
      if (!more) return;
      begin();
      attend(tile());
    }
  }

  TILEWISE_DEVICE int steps() const { return blocks_.count; }
  TILEWISE_DEVICE Block block(int step) const { return blocks_[step]; }

  // A step has two products, `first(load)` and `second(load)`, which each call `load()` early on.
  // With one stage, each of K and V loads while the other is used. With two, both load a step
  // ahead, and one wait is enough. A warp that does not see the block only loads, and calls
  // `skip()`.
  template <class First, class Skip, class Second>
  TILEWISE_DEVICE void take_step(int step, First first, Skip skip, Second second) {
    const auto load_early = [&] {
      if constexpr (kSpec.key_stages == 1) return load</*kFirst=*/false>(block(step), 0, true);
      load_next</*kFirst=*/true>(step);
      load_next</*kFirst=*/false>(step);
    };
    const auto load_late = [&] {
      if constexpr (kSpec.key_stages == 1) load_next</*kFirst=*/true>(step);
      if constexpr (kLoadsBias) load_bias(next_block(step), step + 1 < steps());
    };
    const bool seen = block(step).begin < seen_.end && block(step).begin + kKeys > seen_.begin;
    if (seen) {
      first(load_early);
    } else {
      load_early();
      skip();
    }
    if constexpr (kSpec.key_stages == 1) wait();
    if (seen) {
      second(load_late);
    } else {
      load_late();
    }
  }

  // Comes before each step.
  TILEWISE_DEVICE void wait() {
    ptx::wait_for_copies();
    meet();
    if (kSpec.key_stages > 1) stage_ ^= 1;
  }

  TILEWISE_DEVICE auto& queries() const { return shared().q[team_]; }
  TILEWISE_DEVICE auto& grad_outs() const { return shared().grad_out[team_]; }
  TILEWISE_DEVICE auto& keys() const { return shared().k[team_][stage_]; }
  TILEWISE_DEVICE auto& values() const { return shared().v[team_][stage_]; }
  TILEWISE_DEVICE const u32* key_tickets() const { return records().key_tickets[stage_]; }

  // For the first product's scores.
  TILEWISE_DEVICE auto bias(int fragment) const {
    if constexpr (kLoadsBias) {
      return CopiedBias<kType, Rows::kQueries, kOwnRows, kKeys>(shared().bias[team_][warp_],
                                                                fragment * kWarpRows);
    } else {
      return NoBiasTile{};
    }
  }

  // Where this warp's rows are: in the tiles, and in the sequence.
  TILEWISE_DEVICE u32 row_in_tile() const { return warp_ * kOwnRows; }
  TILEWISE_DEVICE const QuerySlab& slab(const Work& work) const {
    return work.slabs[row_in_tile() / kSlabRows];
  }
  TILEWISE_DEVICE int first_row(const Work& work) const {
    return slab(work).first_row + row_in_tile() % kSlabRows;
  }
  TILEWISE_DEVICE Source own_rows(const MappedTensor& tensor) const {
    const Sequence& sequence = tile().sequence;
    return Source::of(tensor, sequence.index, sequence.queries, slab(tile()).head,
                      first_row(tile()));
  }

  template <class Hooks>
  TILEWISE_DEVICE void set_rows(Hooks& hooks, int fragment) const {
    const int sequence = tile().sequence.index;
    const int head = slab(tile()).head;
    DropoutTickets tickets;
    if constexpr (kVariant.dropout) tickets = dropout_tickets(p_.scores, sequence, head);
    hooks.set_rows(tile().visibility, sequence, head, first_row(tile()) + fragment * kWarpRows,
                   tickets);
  }

 private:
  static constexpr int kThreads = kSpec.threads() / kSpec.teams;
  static constexpr int kWarps = kThreads / kWarpThreads;
  static constexpr bool kLoadsBias = kVariant.bias_tiles && !kBackward;
  static constexpr int kAlignment = kLoadsBias ? 8 : 1;  // Blocks begin on 16 bytes of the bias.

  struct Records {
    Work work[2];
    Tickets tickets;
    alignas(8) u32 key_tickets[kSpec.key_stages][kVariant.dropout ? kKeys : 2];
  };
  struct Shared {
    Matrix<kType, kKeys, kVariant.head_dim> k[kSpec.teams][kSpec.key_stages];
    Matrix<kType, kKeys, kVariant.value_dim> v[kSpec.teams][kSpec.key_stages];
    HeldTile<kType, kRows, kVariant.head_dim, kSpec.home> q[kSpec.teams];
    Either<kBackward, HeldTile<kType, kRows, kVariant.value_dim, kSpec.home>, NoTile>
        grad_out[kSpec.teams];
    Either<kLoadsBias, Tile<kOwnRows, kKeys>, NoTile> bias[kSpec.teams][kWarps];
    Records records[kSpec.teams];
  };
  static_assert(sizeof(Shared) <= shared_bytes(kSpec, kBackward));

  static TILEWISE_DEVICE Shared& shared() {
    extern __shared__ __align__(1024) char memory[];
    return *reinterpret_cast<Shared*>(memory);
  }
  TILEWISE_DEVICE Records& records() const { return shared().records[team_]; }
  TILEWISE_DEVICE Work& tile() const { return records().work[slot_]; }

  TILEWISE_DEVICE void meet() const { ptx::named_wait<kThreads>(1 + team_); }

  // A lane works out each slab.
  TILEWISE_DEVICE void schedule(bool first) const {
    const int lane = ptx::lane_here();
    int ticket = 0;
    if (lane == 0) {
      Tickets& tickets = records().tickets;
      if (first) tickets = Tickets(p_, kSpec.teams);
      ticket = first ? tickets.first_by_block(team_) : tickets.next_after_blocks();
    }
    ticket = ptx::uniform(ticket);
    Work& work = tile();
    if (ticket == Tickets::kNone) return work.set_end();
    if (lane < kSpec.warpgroups)
      work.set(p_.order, p_.mask, {kKeys, kAlignment, kSpec.in_parts}, ticket, lane, 0);
    if constexpr (kVariant.masks) {
      __syncwarp();
      if (lane < kSpec.warpgroups) work.follow_list(p_.lists, lane);
    }
    if (lane == 0) {
      const int entry = kSpec.paged ? 0 : work.sequence.entry;
      const Extent extent = kSpec.paged ? Extent{} : work.sequence.keys;
      work.keys = Source::of(p_.k, entry, extent, work.key_head);
      work.values = Source::of(p_.v, entry, extent, work.key_head);
      if constexpr (kVariant.dropout)
        work.tickets = dropout_tickets(p_.scores, work.sequence.index, 0);
    }
    __syncwarp();
  }

  TILEWISE_DEVICE void start_loads() const {
    if constexpr (kSpec.home != Home::kGlobal) {
      load_held(queries(), p_.q);
      if constexpr (kBackward) load_held(grad_outs(), p_.grad_out);
    }
    const Block first = kVariant.masks ? tile().listed[0] : tile().blocks()[0];
    load</*kFirst=*/true>(first, next_stage(), /*exists=*/true);
    if constexpr (kSpec.key_stages > 1)
      load</*kFirst=*/false>(first, next_stage(), /*exists=*/true);
    if constexpr (kLoadsBias) load_bias(first, /*exists=*/true);
  }

  template <class Tile>
  TILEWISE_DEVICE void load_held(Tile& to, const MappedTensor& tensor) const {
    const Sequence& sequence = tile().sequence;
    unrolled<kSpec.warpgroups>([&](int i) {
      const QuerySlab& own = tile().slabs[i];
      Copier<kType, kThreads>(tensor).template rows<kSlabRows>(
          to, Source::of(tensor, sequence.index, sequence.queries, own.head, own.first_row), 0,
          i * kSlabRows);
    });
  }

  TILEWISE_DEVICE int next_stage() const { return kSpec.key_stages == 1 ? 0 : stage_ ^ 1; }

  TILEWISE_DEVICE Block next_block(int step) const {
    return block(kVariant.masks && step + 1 >= steps() ? step : step + 1);
  }

  template <bool kFirst>
  TILEWISE_DEVICE void load_next(int step) const {
    load<kFirst>(next_block(step), next_stage(), /*exists=*/step + 1 < steps());
  }

  // A warp loads its own rows, so one stage is enough, and it waits for no other.
  TILEWISE_DEVICE void load_bias(Block block, bool exists) const {
    __syncwarp();
    Copier<kType, kWarpThreads>(p_.bias, exists, block.begin)
        .template rows<kOwnRows>(shared().bias[team_][warp_], own_rows(p_.bias));
  }

  // The first product's operand, or the second's. Dropout's tickets come with the second.
  template <bool kFirst>
  TILEWISE_DEVICE void load(Block block, int stage, bool exists) const {
    const Work& work = tile();
    const auto copy = [&](auto& to, const MappedTensor& tensor, const Source& from) {
      const Copier<kType, kThreads> copier(tensor, exists);
      if constexpr (kSpec.paged) {
        if (exists) copier.pages(to, from.first, p_.pages, work.sequence, block.begin);
      } else {
        copier.template rows<kKeys>(to, from, block.begin);
      }
    };
    if constexpr (kFirst == kBackward) {
      copy(shared().v[team_][stage], p_.v, work.values);
    } else {
      copy(shared().k[team_][stage], p_.k, work.keys);
    }
    if (const int i = threadIdx.x % kThreads; !kFirst && kVariant.dropout && i < kKeys) {
      records().key_tickets[stage][i] =
          work.tickets.key(work.visibility.key_position(block.begin + i));
    }
  }

  // A warp skips the blocks that its own rows do not see, and masks only as they need.
  TILEWISE_DEVICE void begin() {
    const Interval rows{first_row(tile()), first_row(tile()) + kOwnRows};
    seen_ = uniform(tile().visibility.keys_of_any(rows));
    if constexpr (kVariant.masks) {
      blocks_ = uniform(tile().listed);
    } else {
      Blocks blocks = tile().blocks();
      blocks.unmasked = tile().visibility.keys_of_all(rows);
      blocks_ = uniform(blocks, kKeys);
    }
  }

  const Parameters& p_;
  const u32 team_ = kSpec.teams == 1 ? 0 : ptx::uniform(threadIdx.x / kThreads);
  // Low rows have less to do under a causal mask. Two teams give theirs to different tensor cores.
  const u32 warp_ = ptx::uniform(threadIdx.x / kWarpThreads % kWarps) ^ team_ % 2 * (kWarps - 1);
  int slot_ = 0;
  int stage_ = 0;
  Either<kVariant.masks, ListedBlocks, Blocks> blocks_;
  Interval seen_;
};

}  // namespace tilewise::ampere
