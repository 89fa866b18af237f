// The data flow of a kernel that holds keys and values, and streams queries and their gradients.
#pragma once

#include "kernels/common/bias_tile.cuh"
#include "kernels/common/key_steps.cuh"
#include "kernels/common/tickets.cuh"
#include "kernels/hopper/roles.cuh"
#include "kernels/hopper/source.cuh"

namespace tilewise::hopper {

// `Own` is what else the kernel keeps in shared memory: its `Tiles` and its `Signals`.
template <KeyTileSpec kSpec, class Own>
struct KeyTileShared {
  static constexpr int kWorkStages = 2;
  static constexpr Variant kVariant = kSpec.variant;
  using QueryRecord = Either<kSpec.folds(), FoldedStatistics, Statistics<kVariant.dropout>>;
  struct alignas(128) QueryRecords {
    QueryRecord of[kSpec.block_queries / kWarpRows];
  };
  struct BiasSlots {
    Tile<kSpec.block_queries, kSlabRows> slots[kSpec.bias_slots()];
  };

  Tile<kSpec.tile_keys(), kVariant.head_dim> key_slots[kSpec.key_stages];
  Tile<kSpec.tile_keys(), kVariant.value_dim> value_slots[1];
  Tile<kSpec.block_queries, kVariant.head_dim> query_slots[kSpec.query_stages];
  Tile<kSpec.block_queries, kVariant.value_dim> grad_out_slots[kSpec.query_stages];
  [[no_unique_address]] Either<kVariant.bias_tiles, BiasSlots, NoBiasTile> bias;
  typename Own::Tiles tiles;
  QueryRecords statistics[kSpec.query_stages];  // They come and go with the queries.
  int listed[kSpec.query_stages];               // Likewise: their entry in the list of blocks.
  KeyTile work_slots[kWorkStages];
  typename Own::Signals signals;

  PipeBarriers<kSpec.key_stages> key_barriers;
  PipeBarriers<1> value_barriers;
  PipeBarriers<kSpec.query_stages> query_barriers;
  PipeBarriers<kSpec.query_stages> grad_out_barriers;
  PipeBarriers<kWorkStages> work_barriers;
  ptx::Barrier bias_full[kSpec.kWarpgroups];
  ptx::Barrier bias_empty[kSpec.bias_slots()];

  TILEWISE_DEVICE void init() {
    constexpr int kConsumerWarps = kSpec.kWarpgroups * kWarpgroupWarps;
    key_barriers.init(kSpec.slabs() * kWarpgroupWarps);
    value_barriers.init(kSpec.slabs() * kWarpgroupWarps);
    query_barriers.init(kConsumerWarps);
    grad_out_barriers.init(kConsumerWarps);
    work_barriers.init(kConsumerWarps + kSpec.fused());
    signals.init();
    if constexpr (kVariant.bias_tiles) {
      for (ptx::Barrier& barrier : bias_full) barrier.init(1);
      for (ptx::Barrier& barrier : bias_empty) barrier.init(kWarpgroupWarps);
    }
  }

  TILEWISE_DEVICE auto keys() { return Pipe(key_slots, key_barriers); }
  TILEWISE_DEVICE auto values() { return Pipe(value_slots, value_barriers); }
  TILEWISE_DEVICE auto queries() { return Pipe(query_slots, query_barriers); }
  TILEWISE_DEVICE auto grad_outs() { return Pipe(grad_out_slots, grad_out_barriers); }
  TILEWISE_DEVICE auto work() { return Pipe(work_slots, work_barriers); }
};

// One thread takes the tiles and loads them. It may start while prepare_backward still runs: that
// has waited for all earlier kernels, and of its own results only the statistics are read here.
template <KeyTileSpec kSpec, class Shared>
class KeyTileProducer {
 public:
  TILEWISE_DEVICE KeyTileProducer(const BackwardParameters& parameters, Shared& shared)
      : p_(parameters), shared_(shared) {}

  // The next ticket is drawn as late as can be: tiles with later tickets may have to wait for it.
  TILEWISE_DEVICE void run() {
    auto work = shared_.work();
    ptx::prefetch_map(p_.grad_out.map);
    Tickets tickets(p_);
    while (true) {
      KeyTile& tile = work.wait_until_empty();
      const int ticket = tickets.next_in_order();
      if (ticket == Tickets::kNone) break;
      tile.set(p_.order, p_.mask, p_.split, kSpec.block_queries, kSpec.tile_keys(), ticket);
      if constexpr (kSpec.variant.masks) tile.follow_list(p_.lists);
      if (tile.blocks.count == 0) continue;  // Nothing sees it, and prepare_backward has zeroed it.
      work.publish_alone();
      load(tile);
    }
    work.slot().set_end();
    work.publish_alone();
  }

 private:
  // Loads go in the order in which their slots come free.
  TILEWISE_DEVICE void load(const KeyTile& tile) {
    constexpr bool kSpareKeySlot = kSpec.key_stages > 1;
    if constexpr (kSpareKeySlot) key_source(p_.k, tile).feed(keys_, ptx::Keep::kBriefly);
    const i64 first_row = statistics_row(p_, tile);
#pragma unroll 1
    for (Steps step = steps_of<kSpec>(tile); !step.done(); step.advance()) {
      const int head = tile.head(step);
      const Block block = block_of<kSpec>(tile, step);
      const int query = block.begin;
      load_queries(tile, head, block, first_row + head * p_.statistics.rows_per_head + query,
                   step.first);
      if (step.first) {
        if constexpr (!kSpareKeySlot) key_source(p_.k, tile).feed(keys_, ptx::Keep::kBriefly);
        key_source(p_.v, tile).feed(values_, ptx::Keep::kBriefly);
      }
      if constexpr (kSpec.variant.bias_tiles) load_biases(tile, head, query);
    }
  }

  TILEWISE_DEVICE void load_queries(const KeyTile& tile, int head, Block block, u64 row,
                                    bool first) {
    const auto source = [&](const MappedTensor& map) {
      return Source(map, tile.sequence.index, tile.sequence.queries, head, block.begin);
    };
    const auto* const records = static_cast<const typename Shared::QueryRecord*>(
        kSpec.folds() ? p_.folded : p_.statistics.data);
    auto& slot = queries_.wait_until_empty();
    auto& statistics = shared_.statistics[queries_.stage()].of;
    if constexpr (kSpec.variant.masks)
      shared_.listed[queries_.stage()] = ListedBlocks::entry(block);
    queries_.full().arrive_expecting(sizeof(slot) + sizeof(statistics));
    source(p_.q).load(slot, queries_.full(), ptx::Keep::kNormally);
    source(p_.grad_out).feed(grad_outs_, ptx::Keep::kNormally);
    if (first) ptx::wait_for_previous_kernel();
    ptx::load_bytes(statistics, records + row / kWarpRows, sizeof(statistics), queries_.full());
    queries_.advance();
  }

  TILEWISE_DEVICE void load_biases(const KeyTile& tile, int head, int query) {
    const Source source(p_.bias, tile.sequence.index, tile.sequence.queries, head, query);
#pragma unroll 1
    for (int group = 0; group < kSpec.kWarpgroups; ++group, ++biases_loaded_) {
      auto& slot = shared_.bias.slots[group % kSpec.bias_slots()];
      shared_.bias_empty[group % kSpec.bias_slots()].doze(biases_loaded_ / kSpec.bias_slots() % 2 ^
                                                          1);
      shared_.bias_full[group].arrive_expecting(sizeof(slot));
      source.load(slot, shared_.bias_full[group], ptx::Keep::kNormally, 0,
                  tile.keys.begin + group * kSlabRows);
    }
  }

  TILEWISE_DEVICE Source key_source(const MappedTensor& map, const KeyTile& tile) {
    return {map, tile.sequence.index, tile.sequence.keys, tile.key_head, tile.keys.begin};
  }

  const BackwardParameters& p_;
  Shared& shared_;
  u32 biases_loaded_ = 0;
  decltype(shared_.keys()) keys_ = shared_.keys();
  decltype(shared_.values()) values_ = shared_.values();
  decltype(shared_.queries()) queries_ = shared_.queries();
  decltype(shared_.grad_outs()) grad_outs_ = shared_.grad_outs();
};

}  // namespace tilewise::hopper
