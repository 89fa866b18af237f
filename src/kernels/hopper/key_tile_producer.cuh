// The data flow of a kernel that holds keys and values, and streams queries and their gradients.
#pragma once

#include "kernels/common/bias_tile.cuh"
#include "kernels/common/key_steps.cuh"
#include "kernels/common/tickets.cuh"
#include "kernels/hopper/mapped_rows.cuh"
#include "kernels/hopper/roles.cuh"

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

TILEWISE_DEVICE MappedRows key_rows(const MappedTensor& tensor, const KeyTile& tile) {
  return {tensor, tile.sequence.index, tile.sequence.keys, tile.key_head, tile.keys.begin};
}

// One thread takes the tiles and loads them. It may start while prepare_backward still runs: that
// has waited for all earlier kernels, and of its own results only the statistics are read here.
template <KeyTileSpec kSpec, class Shared>
class KeyTileProducer {
 public:
  TILEWISE_DEVICE KeyTileProducer(const BackwardParameters& parameters, Shared& shared)
      : p_(parameters), shared_(shared) {}

  // The next ticket is drawn as late as can be: tiles with later tickets may have to wait for it.
  // `retire(n)` is called for the n-th tile after all the loads that need not wait for its end,
  // and before its keys' slot is filled again.
  template <class Retire>
  TILEWISE_DEVICE void run(Retire retire) {
    const auto retire_previous = [&] {
      if (taken_ > 0) retire(taken_ - 1);
    };
    ptx::prefetch_map(p_.grad_out.map);
    Tickets tickets(p_);
    while (true) {
      KeyTile& tile = shared_.work().after(taken_).wait_until_empty();
      const int ticket = tickets.next_in_order();
      if (ticket == Tickets::kNone) break;
      tile.set(p_.order, p_.mask, p_.split, kSpec.block_queries, kSpec.tile_keys(), ticket);
      if constexpr (kSpec.variant.masks) tile.follow_list(p_.lists);
      if (tile.blocks.count == 0) continue;  // Nothing sees it, and prepare_backward has zeroed it.
      shared_.work().after(taken_).publish_alone();
      load(tile, retire_previous);
      ++taken_;
    }
    shared_.work().after(taken_).slot().set_end();
    shared_.work().after(taken_).publish_alone();
    retire_previous();
  }

 private:
  // Loads go in the order in which their slots come free. The consumers cannot end their first step
  // until the tile before is retired, so no load ahead of that may wait for them to.
  template <class Retire>
  TILEWISE_DEVICE void load(const KeyTile& tile, Retire retire_previous) {
    static_assert(kSpec.query_stages > 1);
    constexpr bool kSpareKeySlot = kSpec.key_stages > 1;
    constexpr bool kKeysWaitForDk = !kSpareKeySlot && kSpec.dk_takes_keys_place();
    const auto feed = [&](const MappedTensor& tensor, auto pipe) {
      key_rows(tensor, tile).feed(pipe, ptx::Keep::kBriefly);
    };
    if constexpr (kSpareKeySlot) feed(p_.k, shared_.keys().after(taken_));
    bool retired = kKeysWaitForDk;
#pragma unroll 1
    for (Steps step = steps_of<kSpec>(tile); !step.done(); step.advance()) {
      const int head = tile.head(step);
      const Block block = block_of<kSpec>(tile, step);
      load_queries(tile, head, block, step.first);
      if (step.first) {
        if constexpr (kKeysWaitForDk) retire_previous();
        if constexpr (!kSpareKeySlot) feed(p_.k, shared_.keys().after(taken_));
        feed(p_.v, shared_.values().after(taken_));
      }
      if (!retired && (!step.first || step.last())) {  // The second step's queries go ahead of it.
        retire_previous();
        retired = true;
      }
      if constexpr (kSpec.variant.bias_tiles) load_biases(tile, head, block.begin);
    }
  }

  TILEWISE_DEVICE void load_queries(const KeyTile& tile, int head, Block block, bool first) {
    const auto source = [&](const MappedTensor& map) {
      return MappedRows(map, tile.sequence.index, tile.sequence.queries, head, block.begin);
    };
    const auto* const records = static_cast<const typename Shared::QueryRecord*>(
        kSpec.folds() ? p_.folded : p_.statistics.data);
    const u64 row =
        p_.statistics.row(tile.sequence.index, tile.sequence.queries, head, block.begin);
    auto grad_outs = shared_.grad_outs().after(steps_);
    auto queries = shared_.queries().after(steps_++);
    auto& slot = queries.wait_until_empty();
    auto& statistics = shared_.statistics[queries.stage()].of;
    if constexpr (kSpec.variant.masks) shared_.listed[queries.stage()] = ListedBlocks::entry(block);
    queries.full().arrive_expecting(sizeof(slot) + sizeof(statistics));
    source(p_.q).load(slot, queries.full(), ptx::Keep::kNormally);
    source(p_.grad_out).feed(grad_outs, ptx::Keep::kNormally);
    if (first) ptx::wait_for_previous_kernel();
    ptx::load_bytes(statistics, records + row / kWarpRows, sizeof(statistics), queries.full());
  }

  TILEWISE_DEVICE void load_biases(const KeyTile& tile, int head, int query) {
    const MappedRows source(p_.bias, tile.sequence.index, tile.sequence.queries, head, query);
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

  const BackwardParameters& p_;
  Shared& shared_;
  u32 biases_loaded_ = 0;
  u32 taken_ = 0;  // Tiles.
  u32 steps_ = 0;
};

}  // namespace tilewise::hopper
