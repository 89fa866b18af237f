// The work of a kernel that holds keys and streams queries, and the order of its sums.
//
// Several tiles add to one block of dQ, and to one tile of dK and dV if its work is split. They add
// in the order of their tickets. So the bits are the same on every run, and nothing can deadlock:
// a tile only waits for tiles that were taken before it, and those are running.
#pragma once

#include "rules/blocks.h"
#include "rules/work_order.h"

namespace tilewise {

// A contributor's place in an ordered sum. The first stores, the last rounds and writes the result.
struct Turn {
  int rank = 0;
  bool last = true;

  constexpr bool first() const { return rank == 0; }
};

// Parts of a key tile's work that go to different thread blocks, to fill the device.
struct KeySplit {
  int group_size = 1;  // Query heads for each key head.
  int head_parts = 1;  // Divides group_size.
  int query_parts = 1;

  constexpr int parts() const { return head_parts * query_parts; }
};

// Scratch arrays start each sequence on a whole block, so that no block holds two sequences.
struct PaddedRows {
  Layout layout = {};
  int block = 1;

  constexpr i64 begin(int sequence, i64 first_row) const {
    if (!layout.packed()) return i64{sequence} * round_up(layout.tokens, block);
    return (first_row / block + sequence) * block;
  }
  constexpr i64 total(int batch) const { return begin(batch, layout.tokens); }

  // The last sequence that begins at or before this padded row; the first, if none does.
  constexpr int sequence_at(i64 row, int batch) const {
    if (!layout.packed()) return static_cast<int>(row / round_up(layout.tokens, block));
    return last_where(batch, [&](int i) { return begin(i, layout.offsets[i]) <= row; });
  }
};

struct KeyTile {
  Sequence sequence = {};
  Visibility visibility = {};
  int key_head = 0;
  Interval keys = {};   // May run past the sequence's end.
  Interval heads = {};  // Each query block is visited once for each of these.
  Blocks blocks = {};
  Turn turn = {};  // For dK and dV. A tile with no blocks takes no turn.

  constexpr bool is_end() const { return blocks.count == 0; }
  constexpr void set_end() { blocks.count = 0; }

  constexpr void set(const WorkOrder& order, const MaskRule& mask, const KeySplit& split,
                     int block_queries, int ticket) {
    const TilePlace place = order.find(ticket, sequence);
    const int tile_keys = order.tiling.slabs_per_tile * kSlabRows;
    visibility = Visibility::of(mask, sequence.queries.length, sequence.keys.length);
    keys = {place.rank * tile_keys, (place.rank + 1) * tile_keys};
    key_head = place.unit / split.parts();

    const int part = place.unit % split.parts();
    const int head_part = part % split.head_parts;
    const int head_count = split.group_size / split.head_parts;
    const int first_head = key_head * split.group_size + head_part * head_count;
    heads = {first_head, first_head + head_count};

    blocks = query_blocks(visibility, keys, block_queries);
    if (keys.end > visibility.keys) blocks.unmasked = {};
    if (blocks.count > 0) keep_query_part(part / split.head_parts, head_part, split);
  }

  // For dQ of one of this tile's blocks.
  constexpr Turn query_turn(int first_query) const {
    const Interval seen = visibility.keys_of_any({first_query, first_query + blocks.size});
    return {ceil_div(greater(keys.begin - seen.begin, 0), keys.size()), seen.end <= keys.end};
  }

 private:
  // Every tile cuts the queries at the same places, so a sum into dQ stays within one unit.
  constexpr void keep_query_part(int query_part, int head_part, const KeySplit& split) {
    const int per_part = ceil_div(ceil_div(visibility.queries, blocks.size), split.query_parts);
    const int first_block = blocks.origin / blocks.size;
    const Interval all{first_block, first_block + blocks.count};
    const Interval own = all.within({query_part * per_part, (query_part + 1) * per_part});
    blocks.origin = own.begin * blocks.size;
    blocks.count = own.size();
    const int rank = (query_part - all.begin / per_part) * split.head_parts + head_part;
    turn = {rank, own.end == all.end && head_part == split.head_parts - 1};
  }
};

}  // namespace tilewise
