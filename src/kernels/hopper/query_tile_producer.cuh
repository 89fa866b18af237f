// The data flow of a kernel that holds queries and streams keys and values.
#pragma once

#include "kernels/common/bias_tile.cuh"
#include "kernels/common/tickets.cuh"
#include "kernels/hopper/mapped_rows.cuh"
#include "kernels/hopper/pages.cuh"
#include "kernels/hopper/roles.cuh"
#include "rules/query_tile.h"

namespace tilewise::hopper {

// `Held` has the tiles that each warpgroup keeps, and lists them in for_each_tile. Its `Notes` are
// worked out for each slab by the producer, to spare the consumers. `Scratch` is the kernel's own.
template <QueryTileSpec kSpec, class Held, class Scratch,
          class Values = Tile<kSpec.block_keys, kSpec.variant.value_dim>>
struct QueryTileShared {
  static constexpr int kWorkStages = 4;
  struct Work : QueryTile<kSpec.warpgroups> {
    typename Held::Notes notes[kSpec.warpgroups];  // They come with the held tiles.
    DropoutTickets tickets[kSpec.warpgroups];      // Likewise.
  };
  struct alignas(8) KeyTickets {
    u32 of[kSpec.variant.dropout ? kSpec.block_keys : 1];
  };

  static constexpr int kBiasStages = 2;
  struct BiasSlots {
    Tile<kSlabRows, kSpec.block_keys> slots[kSpec.warpgroups][kBiasStages];
  };

  Held held_slots[kSpec.warpgroups][kSpec.query_stages];
  Tile<kSpec.block_keys, kSpec.variant.head_dim> key_slots[kSpec.key_stages];
  Values value_slots[kSpec.value_stages];
  [[no_unique_address]] Either<kSpec.variant.bias_tiles, BiasSlots, NoBiasTile> bias;
  [[no_unique_address]] Scratch scratch;
  KeyTickets key_tickets[kSpec.key_stages];  // They come and go with the keys.
  Work work_slots[kWorkStages];

  PipeBarriers<kSpec.query_stages> held_barriers[kSpec.warpgroups];
  PipeBarriers<kSpec.key_stages> key_barriers;
  PipeBarriers<kSpec.value_stages> value_barriers;
  PipeBarriers<kWorkStages> work_barriers;
  PipeBarriers<kBiasStages> bias_barriers[kSpec.warpgroups];
  ptx::Barrier tile_is_ending;
  ptx::Barrier first_queries_sent;

  static constexpr int kConsumerWarps = kSpec.warpgroups * kWarpgroupWarps;

  TILEWISE_DEVICE void init(int value_readers = kConsumerWarps) {
    for (auto& barriers : held_barriers) barriers.init(kWarpgroupWarps, 2);
    key_barriers.init(kConsumerWarps, kSpec.variant.dropout ? 2 : 1);
    value_barriers.init(value_readers);
    work_barriers.init(kConsumerWarps + 3);
    tile_is_ending.init(1);
    first_queries_sent.init(kSpec.warpgroups);
    if constexpr (kSpec.variant.bias_tiles) {
      for (auto& barriers : bias_barriers) barriers.init(kWarpgroupWarps);
    }
  }

  TILEWISE_DEVICE auto held(int group) { return Pipe(held_slots[group], held_barriers[group]); }
  TILEWISE_DEVICE auto biases(int group) {
    if constexpr (kSpec.variant.bias_tiles) {
      return Pipe(bias.slots[group], bias_barriers[group]);
    } else {
      return NoPipe{};
    }
  }
  TILEWISE_DEVICE auto keys() { return Pipe(key_slots, key_barriers); }
  TILEWISE_DEVICE auto values() { return Pipe(value_slots, value_barriers); }
  TILEWISE_DEVICE auto work() { return Pipe(work_slots, work_barriers); }
};

struct NoScratch {};

template <QueryTileSpec kSpec>
TILEWISE_DEVICE auto uniform_blocks(const QueryTile<kSpec.warpgroups>& tile, int slab) {
  if constexpr (kSpec.variant.masks) {
    return uniform(tile.listed);
  } else {
    return uniform(tile.slabs[slab].blocks, kSpec.block_keys);
  }
}

// A warpgroup passes over the first blocks of a tile if only the other slabs see them.
template <int kSlabs, class Self, class Keys, class Values, class Biases, class TileBlocks>
TILEWISE_DEVICE void skip_unseen_blocks(const QueryTile<kSlabs>& tile, const Self& self, Keys& keys,
                                        Values& values, Biases& biases, TileBlocks& blocks) {
#pragma unroll 1
  for (int left = ptx::uniform(tile.slabs[self.group].skipped); left > 0; --left) {
    keys.wait();
    keys.release();
    self.take_turn();
    self.pass_turn();
    values.wait();
    values.release();
    biases.wait();
    biases.release();
    --blocks.count;
  }
}

// Each job has a warp of its own, so that none waits behind another.
template <QueryTileSpec kSpec, class Parameters, class Shared>
class QueryTileProducer {
 public:
  TILEWISE_DEVICE QueryTileProducer(const Parameters& parameters, Shared& shared)
      : p_(parameters), shared_(shared) {}

  TILEWISE_DEVICE void run(int warp) {
    // Every multiprocessor asks for all its stages at once. The first product should not wait
    // behind them.
    const auto let_queries_pass = [&] { shared_.first_queries_sent.wait(0); };
    if (warp == 0) stream</*kOfKeys=*/true>(p_.k, shared_.keys(), let_queries_pass);
    if (warp == 1 && has_work(shared_.work())) let_queries_pass();
    if (warp == 1) stream</*kOfKeys=*/false>(p_.v, shared_.values(), [] {});
    if (warp == 2) stream_held();
    if (warp == 3) schedule(alignment());
  }

 protected:
  using Work = typename Shared::Work;

  // The next tile is taken when this many blocks are left to load: soon enough to hide the wait
  // for its first loads, and late enough to keep the thread blocks' shares even.
  static constexpr int kLookahead = 3;

  // Where a block may begin: at a box of pages, or on 16 bytes of the bias.
  TILEWISE_DEVICE int alignment() const {
    return kSpec.paged ? p_.box_keys : kSpec.variant.bias_tiles ? 8 : 1;
  }

  // A lane works out each slab.
  TILEWISE_DEVICE void schedule(int alignment) {
    auto work = shared_.work();
    Tickets tickets(p_);
    int taken = 0;
    int line = 0;
    for (int ticket = tickets.first_by_block(); ticket != Tickets::kNone; ++taken) {
      const u32 parity = taken % 2;
      line = line_of(p_.order, kSpec.in_parts ? p_.order.cut.part(ticket).tile : ticket, line);
      Work& tile = work.wait_until_empty();
      if (ptx::lane() < kSpec.warpgroups) {
        tile.set(p_.order.only(line), p_.mask, {kSpec.block_keys, alignment, kSpec.in_parts},
                 ticket, ptx::lane(), kSpec.take_turns ? 0 : taken);
      }
      if constexpr (kSpec.variant.masks) {
        __syncwarp();
        if (ptx::lane() < kSpec.warpgroups) tile.follow_list(p_.lists, ptx::lane());
      }
      work.publish();
      if (ptx::lane() == 0) {
        if (tile.blocks().count > kLookahead) shared_.tile_is_ending.doze(parity);
        ticket = tickets.next_after_blocks();
      }
      ticket = ptx::uniform(ticket);
      shared_.tile_is_ending.doze(parity);
    }
    work.wait_until_empty().set_end();
    work.publish();
  }

  // The warp is free for `more` work after each load.
  template <bool kOfKeys, class BlockPipe, class More>
  TILEWISE_DEVICE void stream(const MappedTensor& tensor, BlockPipe pipe, More more) {
    [[maybe_unused]] auto biases = shared_.biases(0);
    follow(shared_.work(), [&](const Work& tile) {
      const auto blocks = uniform_blocks<kSpec>(tile, 0);
      const MappedRows first(tensor, tile.sequence.entry, tile.sequence.keys, tile.key_head, 0);
      PagedSource pages(p_, tensor, tile.sequence, tile.key_head);
      if constexpr (kSpec.paged) pages.start(blocks);
      DropoutTickets tickets;
      if constexpr (kOfKeys && kSpec.variant.dropout)
        tickets = dropout_tickets(p_.scores, tile.sequence.index, 0);
#pragma unroll 1
      for (int step = 0; step < blocks.count; ++step, pipe.advance()) {
        if (kOfKeys && step == greater(blocks.count - kLookahead, 0))
          arrive_as_warp(shared_.tile_is_ending);
        if constexpr (!kOfKeys && kSpec.variant.bias_tiles) load_biases(tile, blocks[step], biases);
        if constexpr (kSpec.paged) {
          auto& slot = pipe.wait_until_empty();
          if (ptx::elected()) pipe.full().arrive_expecting(sizeof(slot));
          pages.load(slot, pipe.full());
        } else {
          auto& slot = pipe.wait_until_empty();
          if (ptx::elected()) {
            pipe.full().arrive_expecting(sizeof(slot));
            first.from_row(blocks[step].begin).load(slot, pipe.full(), ptx::Keep::kNormally);
          }
        }
        if constexpr (kOfKeys && kSpec.variant.dropout) {
          write_key_tickets(tickets, tile.visibility.key_position(blocks[step].begin),
                            shared_.key_tickets[pipe.stage()].of);
          arrive_as_warp(pipe.full());
        }
        more();
      }
    });
  }

  template <class BiasPipe>
  TILEWISE_DEVICE void load_biases(const Work& tile, Block block, BiasPipe& position) {
#pragma unroll 1
    for (int group = 0; group < kSpec.warpgroups; ++group) {
      const auto pipe = shared_.biases(group).at(position);
      const MappedRows source(p_.bias, tile.sequence.index, tile.sequence.queries,
                              tile.slabs[group].head, tile.slabs[group].first_row);
      auto& slot = pipe.wait_until_empty();
      if (ptx::elected()) {
        const bool idle = tile.is_idle(group);
        pipe.full().arrive_expecting(idle ? 0 : sizeof(slot));
        if (!idle) source.load(slot, pipe.full(), ptx::Keep::kNormally, 0, block.begin);
      }
    }
    position.advance();
  }

  static TILEWISE_DEVICE void write_key_tickets(const DropoutTickets& tickets, int first_position,
                                                u32* to) {
    unrolled<ceil_div(kSpec.block_keys, kWarpThreads)>([&](int part) {
      const int i = part * kWarpThreads + ptx::lane();
      if (i < kSpec.block_keys) to[i] = tickets.key(first_position + i);
    });
  }

  // A lane serves each warpgroup.
  TILEWISE_DEVICE void stream_held() {
    const int group = lesser(ptx::lane(), kSpec.warpgroups - 1);
    auto pipe = shared_.held(group);
    bool first = true;
    follow(shared_.work(), [&](Work& tile) {
      if (ptx::lane() == group) {
        const QuerySlab& slab = tile.slabs[group];
        auto& slot = pipe.wait_until_empty();
        // Rows out of bounds take as long to load as any.
        const bool idle = tile.is_idle(group);
        pipe.full().arrive_expecting(idle ? 0 : sizeof(slot));
        slot.for_each_tile(p_, [&](auto& to, const MappedTensor& tensor) {
          if (idle) return;
          MappedRows(tensor, tile.sequence.index, tile.sequence.queries, slab.head, slab.first_row)
              .load(to, pipe.full(), ptx::Keep::kBriefly);
        });
        if (first) shared_.first_queries_sent.arrive();
        first = false;
        tile.notes[group].set(p_, tile.sequence, slab);
        if constexpr (kSpec.variant.dropout)
          tile.tickets[group] = dropout_tickets(p_.scores, tile.sequence.index, slab.head);
        pipe.publish_alone();
      }
    });
  }

  const Parameters& p_;
  Shared& shared_;
};

}  // namespace tilewise::hopper
