// The data flow of a kernel that holds keys and values, and streams queries and their gradients.
#pragma once

#include "kernels/common/tickets.cuh"
#include "kernels/hopper/roles.cuh"

namespace tilewise::hopper {

// `Own` is what else the kernel keeps in shared memory: its `Tiles`, its `Signals`, and how many
// more warps follow the work queue.
template <KeyTileSpec kSpec, class Own>
struct KeyTileShared {
  static constexpr int kWorkStages = 2;
  static constexpr Variant kVariant = kSpec.variant;
  using QueryRecords = Statistics<kVariant.dropout>[kSpec.block_queries / kWarpRows];

  Tile<kSpec.tile_keys(), kVariant.head_dim> key_slots[kSpec.key_stages];
  Tile<kSpec.tile_keys(), kVariant.value_dim> value_slots[1];
  Tile<kSpec.block_queries, kVariant.head_dim> query_slots[kSpec.query_stages];
  Tile<kSpec.block_queries, kVariant.value_dim> grad_out_slots[kSpec.grad_out_stages()];
  typename Own::Tiles tiles;
  QueryRecords statistics[kSpec.query_stages];  // They come and go with the queries.
  KeyTile work_slots[kWorkStages];
  typename Own::Signals signals;

  PipeBarriers<kSpec.key_stages> key_barriers;
  PipeBarriers<1> value_barriers;
  PipeBarriers<kSpec.query_stages> query_barriers;
  PipeBarriers<kSpec.grad_out_stages()> grad_out_barriers;
  PipeBarriers<kWorkStages> work_barriers;

  TILEWISE_DEVICE void init() {
    constexpr int kConsumerWarps = kSpec.kWarpgroups * kWarpgroupWarps;
    key_barriers.init(kSpec.slabs() * kWarpgroupWarps);
    value_barriers.init(kSpec.slabs() * kWarpgroupWarps);
    query_barriers.init(kConsumerWarps);
    grad_out_barriers.init(kConsumerWarps);
    work_barriers.init(kConsumerWarps + 1 + Own::kFollowers);
    signals.init();
  }

  TILEWISE_DEVICE auto keys() { return Pipe(key_slots, key_barriers); }
  TILEWISE_DEVICE auto values() { return Pipe(value_slots, value_barriers); }
  TILEWISE_DEVICE auto queries() { return Pipe(query_slots, query_barriers); }
  TILEWISE_DEVICE auto grad_outs() { return Pipe(grad_out_slots, grad_out_barriers); }
  TILEWISE_DEVICE auto work() { return Pipe(work_slots, work_barriers); }
};

// Calls `function(block, head)` for each step of a tile.
template <class Function>
TILEWISE_DEVICE void for_each_step(const KeyTile& tile, Function function) {
#pragma unroll 1
  for (int step = 0; step < tile.blocks.count; ++step) {
#pragma unroll 1
    for (int head = tile.heads.begin; head < tile.heads.end; ++head)
      function(tile.blocks[step], head);
  }
}

struct Step {
  Block block;
  int head;
  bool first;
  bool last;
};

// The same steps, for a consumer.
template <KeyTileSpec kSpec, class Function>
TILEWISE_DEVICE void for_each_uniform_step(const KeyTile& tile, Function function) {
  const Blocks blocks = uniform(tile.blocks, kSpec.block_queries);
  const Interval heads{ptx::uniform(tile.heads.begin), ptx::uniform(tile.heads.end)};
  int index = 0;
  int head = heads.begin;
  bool first = true;
  do {
    Step step{blocks[index], head, first};
    if (++head == heads.end) {
      head = heads.begin;
      ++index;
    }
    step.last = index == blocks.count;
    function(step);
    first = false;
  } while (index < blocks.count);
}

TILEWISE_DEVICE i64 statistics_row(const BackwardParameters& p, const KeyTile& tile, int head,
                                   int query) {
  return p.statistics.row(tile.sequence.index, tile.sequence.queries, head, query);
}

template <KeyTileSpec kSpec, class Shared>
class KeyTileProducer {
 public:
  TILEWISE_DEVICE KeyTileProducer(const BackwardParameters& parameters, Shared& shared)
      : p_(parameters), shared_(shared) {}

  // For the first two warps.
  TILEWISE_DEVICE void run(int warp) {
    if (!ptx::elected()) return;
    if (warp == 0) schedule_and_stream_queries();
    if (warp == 1) stream_keys();
  }

 private:
  // The next ticket is drawn as late as can be: tiles with later tickets may have to wait for it.
  TILEWISE_DEVICE void schedule_and_stream_queries() {
    auto work = shared_.work();
    auto queries = shared_.queries();
    auto grad_outs = shared_.grad_outs();
    Tickets tickets(p_);
    while (true) {
      KeyTile& tile = work.wait_until_empty();
      const int ticket = tickets.next_in_order();
      if (ticket == Tickets::kNone) break;
      tile.set(p_.order, p_.mask, p_.split, kSpec.block_queries, ticket);
      if (tile.blocks.count == 0)
        continue;  // No query sees it: support/prepare_backward.cuh has zeroed it.
      work.publish_alone();
      for_each_step(tile, [&](Block block, int head) {
        feed_queries(tile, block, head, queries);
        source(p_.grad_out, tile, block, head).feed(grad_outs, ptx::Keep::kNormally);
      });
    }
    work.slot().set_end();
    work.publish_alone();
  }

  template <class QueryPipe>
  TILEWISE_DEVICE void feed_queries(const KeyTile& tile, Block block, int head, QueryPipe& pipe) {
    const Source q = source(p_.q, tile, block, head);
    if constexpr (!(kSpec.tune & 1)) {
      q.prefetch(pipe.slot());
      source(p_.grad_out, tile, block, head).prefetch(shared_.grad_out_slots[0]);
    }
    const auto* records =
        static_cast<const Statistics<kSpec.variant.dropout>*>(p_.statistics.data) +
        statistics_row(p_, tile, head, block.begin) / kWarpRows;
    auto& slot = pipe.wait_until_empty();
    auto& statistics = shared_.statistics[pipe.stage()];
    pipe.full().arrive_expecting(sizeof(slot) + sizeof(statistics));
    q.load(slot, pipe.full(), ptx::Keep::kNormally);
    ptx::load_bytes(statistics, records, sizeof(statistics), pipe.full());
    pipe.advance();
  }

  TILEWISE_DEVICE Source source(const TensorMap& map, const KeyTile& tile, Block block, int head) {
    return {map, p_.query_rows, tile.sequence.index, tile.sequence.queries, head, block.begin};
  }

  // Their slots are in use until the last moment, so they are first brought as far as L2.
  TILEWISE_DEVICE void stream_keys() {
    auto keys = shared_.keys();
    auto values = shared_.values();
    follow_alone(shared_.work(), [&](const KeyTile& tile) {
      const auto source = [&](const TensorMap& map) {
        return Source(map, p_.key_rows, tile.sequence.index, tile.sequence.keys, tile.key_head,
                      tile.keys.begin);
      };
      source(p_.v).prefetch(values.slot());
      if constexpr (kSpec.key_stages > 1) {
        source(p_.k).feed(keys, ptx::Keep::kBriefly);
        source(p_.v).feed(values, ptx::Keep::kBriefly);
      } else {
        source(p_.k).prefetch(keys.slot());
        source(p_.v).feed(values, ptx::Keep::kBriefly);
        source(p_.k).feed(keys, ptx::Keep::kBriefly);
      }
    });
  }

  const BackwardParameters& p_;
  Shared& shared_;
};

}  // namespace tilewise::hopper
