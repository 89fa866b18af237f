// The data flow of a kernel that holds queries and streams keys and values.
#pragma once

#include "kernels/common/hooks.cuh"
#include "kernels/common/tickets.cuh"
#include "kernels/hopper/roles.cuh"
#include "rules/query_tile.h"

namespace tilewise::hopper {

// `Held` has the tiles that each warpgroup keeps, and lists them in for_each_tile. `Scratch` is the
// kernel's own.
template <QueryTileSpec kSpec, class Held, class Scratch>
struct QueryTileShared {
  static constexpr int kWorkStages = 4;
  static constexpr int kTicketStages = 2;
  using Work = QueryTile<kSpec.warpgroups>;
  struct alignas(8) KeyTickets {
    u32 of[kSpec.variant.dropout ? kSpec.block_keys : 1];
  };

  Held held_slots[kSpec.warpgroups][kSpec.query_stages];
  Tile<kSpec.block_keys, kSpec.variant.head_dim> key_slots[kSpec.key_stages];
  Tile<kSpec.block_keys, kSpec.variant.value_dim> value_slots[kSpec.value_stages];
  Scratch scratch;
  KeyTickets ticket_slots[kTicketStages];
  Work work_slots[kWorkStages];

  PipeBarriers<kSpec.query_stages> held_barriers[kSpec.warpgroups];
  PipeBarriers<kSpec.key_stages> key_barriers;
  PipeBarriers<kSpec.value_stages> value_barriers;
  PipeBarriers<kTicketStages> ticket_barriers;
  PipeBarriers<kWorkStages> work_barriers;

  TILEWISE_DEVICE void init() {
    constexpr int kConsumerWarps = kSpec.warpgroups * kWarpgroupWarps;
    for (auto& barriers : held_barriers) barriers.init(kWarpgroupWarps);
    key_barriers.init(kConsumerWarps);
    value_barriers.init(kConsumerWarps);
    ticket_barriers.init(kConsumerWarps);
    work_barriers.init(kConsumerWarps + (kSpec.variant.dropout ? 3 : 2));
  }

  TILEWISE_DEVICE auto held(int group) { return Pipe(held_slots[group], held_barriers[group]); }
  TILEWISE_DEVICE auto keys() { return Pipe(key_slots, key_barriers); }
  TILEWISE_DEVICE auto values() { return Pipe(value_slots, value_barriers); }
  TILEWISE_DEVICE auto key_tickets() { return Pipe(ticket_slots, ticket_barriers); }
  TILEWISE_DEVICE auto work() { return Pipe(work_slots, work_barriers); }
};

struct NoScratch {};

// Each stream has a warp of its own, so that none waits behind another.
template <QueryTileSpec kSpec, class Parameters, class Shared>
class QueryTileProducer {
 public:
  TILEWISE_DEVICE QueryTileProducer(const Parameters& parameters, Shared& shared)
      : p_(parameters), shared_(shared) {}

  TILEWISE_DEVICE void run(int warp) {
    if (warp == 3) {
      if constexpr (kSpec.variant.dropout) stream_key_tickets();
    } else if (ptx::elected()) {
      if (warp == 0) schedule_and_stream_keys();
      if (warp == 1) stream_values();
      if (warp == 2) stream_held();
    }
  }

 private:
  using Work = typename Shared::Work;

  // The next tile is taken only when this one's last keys are on their way, to keep the load even.
  TILEWISE_DEVICE void schedule_and_stream_keys() {
    auto work = shared_.work();
    auto keys = shared_.keys();
    Tickets tickets(p_);
    for (int ticket = tickets.first_by_block(); ticket != Tickets::kNone;
         ticket = tickets.next_after_blocks()) {
      Work& tile = work.wait_until_empty();
      tile.set(p_.order, p_.mask, kSpec.block_keys, ticket);
      work.publish_alone();
      stream(tile, p_.k, keys);
    }
    work.wait_until_empty().set_end();
    work.publish_alone();
  }

  TILEWISE_DEVICE void stream_values() {
    auto values = shared_.values();
    follow_alone(shared_.work(), [&](const Work& tile) { stream(tile, p_.v, values); });
  }

  template <class BlockPipe>
  TILEWISE_DEVICE void stream(const Work& tile, const TensorMap& map, BlockPipe& pipe) {
#pragma unroll 1
    for (const Block block : tile.blocks()) {
      Source(map, p_.key_rows, tile.sequence.index, tile.sequence.keys, tile.key_head, block.begin)
          .feed(pipe, ptx::Keep::kNormally);
    }
  }

  // A slot may be in use until the last moment, so its rows are first brought as far as L2.
  TILEWISE_DEVICE void stream_held() {
    auto position = shared_.held(0);
    follow_alone(shared_.work(), [&](const Work& tile) {
      const auto for_each_load = [&](int group, auto& slot, auto function) {
        slot.for_each_tile(p_, [&](auto& to, const TensorMap& map) {
          function(to, Source(map, p_.query_rows, tile.sequence.index, tile.sequence.queries,
                              tile.slabs[group].head, tile.slabs[group].first_row));
        });
      };
#pragma unroll 1
      for (int group = 0; group < kSpec.warpgroups; ++group) {
        if (kSpec.tune & 1) break;
        for_each_load(group, position.slot(),
                      [](auto& to, const Source& from) { from.prefetch(to); });
      }
#pragma unroll 1
      for (int group = 0; group < kSpec.warpgroups; ++group) {
        const auto pipe = shared_.held(group).at(position);
        auto& slot = pipe.wait_until_empty();
        pipe.full().arrive_expecting(sizeof(slot));
        for_each_load(group, slot, [&](auto& to, const Source& from) {
          from.load(to, pipe.full(), ptx::Keep::kBriefly);
        });
      }
      position.advance();
    });
  }

  TILEWISE_DEVICE void stream_key_tickets() {
    auto pipe = shared_.key_tickets();
    follow(shared_.work(), [&](const Work& tile) {
      const DropoutTickets tickets = dropout_tickets(p_.scores, tile.sequence.index, 0);
#pragma unroll 1
      for (const Block block : tile.blocks()) {
        auto& slot = pipe.wait_until_empty();
#pragma unroll 1
        for (int i = ptx::lane(); i < kSpec.block_keys; i += kWarpThreads) {
          slot.of[i] = tickets.key(tile.visibility.key_position(block.begin + i));
        }
        pipe.publish();
      }
    });
  }

  const Parameters& p_;
  Shared& shared_;
};

}  // namespace tilewise::hopper
