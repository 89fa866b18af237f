// The work of a kernel that holds queries and streams keys.
#pragma once

#include "rules/blocks.h"
#include "rules/cells.h"
#include "rules/work_order.h"

namespace tilewise {

// How a kernel cuts a tile's keys into blocks.
struct KeyCut {
  int size = 1;
  int alignment = 1;
  bool in_parts = false;  // Whether WorkOrder::cut applies.
};

// One warpgroup's 64 queries.
struct QuerySlab {
  int head = 0;
  int first_row = 0;  // Past the sequence's end, if the tile has too few slabs.
  Blocks blocks = {};
  int skipped = 0;   // It sees nothing of this many first blocks. All of them, only if it is idle.
  int keys_end = 0;  // No row sees a key from here on.
  TileCut::Part part = {};
  int place = 0;  // Among the slabs of all the tiles that are cut.
};

// A key head's slabs are ordered by row and then by query head, and a tile takes consecutive ones.
// Grouped heads so share each key block, and a tile's rows span as little of the mask as they can.
template <int kSlabs>
struct QueryTile {
  Sequence sequence = {};
  Visibility visibility = {};
  int key_head = 0;
  QuerySlab slabs[kSlabs] = {};
  ListedBlocks listed = {};

  // The slabs' blocks differ only in which of them are partial.
  constexpr const Blocks& blocks() const { return slabs[0].blocks; }
  constexpr bool is_end() const { return blocks().count == 0; }
  constexpr void set_end() { slabs[0].blocks.count = 0; }
  constexpr bool is_idle(int slab) const {
    return slabs[slab].first_row >= sequence.queries.length;
  }

  // Sets one slab, and with slab 0 all the rest. Different threads can set different slabs.
  // Low rows have less to do, so a caller raises `rotation` from tile to tile to share them out.
  constexpr void set(const WorkOrder& order, const MaskRule& mask, KeyCut cut, int ticket, int slab,
                     int rotation) {
    const int used = order.tiling.slabs_per_tile;
    const int offset = (slab + rotation) % kSlabs;
    QuerySlab& own = slabs[slab];
    if (cut.in_parts) {
      own.part = order.cut.part(ticket);
      own.place = (own.part.tile - order.cut.whole_tiles) * used + offset;
    }

    Sequence found;
    const TilePlace place = order.find(cut.in_parts ? own.part.tile : ticket, found);
    const int queries = found.queries.length;
    const Visibility seen = Visibility::of(mask, queries, found.keys.length);
    if (slab == 0) {
      sequence = found;
      visibility = seen;
      key_head = order.tiling.units_per_key_head.quotient(place.unit);
    }

    const Divisor group = order.tiling.heads_per_unit;
    const auto row_of = [&](int index) { return group.quotient(greater(index, 0)) * kSlabRows; };
    const int first = order.tiling.slabs(queries) - (place.rank + 1) * used;  // Last rows first.
    const int index = first + offset;
    bool idle = index < 0 || offset >= used;
    own.head = place.unit * group.value + (idle ? 0 : group.remainder(greater(index, 0)));

    const Interval rows{row_of(first), row_of(first + used - 1) + kSlabRows};
    Blocks blocks = key_blocks(seen, rows, cut.size, cut.alignment);
    if (cut.in_parts) {
      if (!TileCut::suits(queries, seen.keys)) own.part.count = 1;
      blocks = own.part.take_from(blocks);
      idle |= own.part.index >= own.part.count;
    }
    // Rows that see nothing take one block from past the end, and need no path of their own.
    if (blocks.count == 0) blocks = {.origin = kMaxTokens, .count = 1, .size = cut.size};

    own.first_row = idle ? queries : row_of(index);
    own.blocks = blocks;
    own.blocks.unmasked = seen.keys_of_all({own.first_row, own.first_row + kSlabRows});
    own.keys_end = seen.keys_of(own.first_row + kSlabRows - 1).end;
    const int needed = ceil_div(greater(own.keys_end - blocks.origin, 0), cut.size);
    own.skipped = blocks.count - (idle ? 0 : clamp(needed, 1, blocks.count));
  }

  // After set(): the blocks come from a list instead. Needs aligned tiles of one head.
  constexpr void follow_list(const BlockLists& lists, int slab) {
    QuerySlab& own = slabs[slab];
    const auto list = ListedBlocks::from(
        lists.grid.row(sequence.index, own.head, own.first_row / (kSlabs * kSlabRows)));
    if (slab == 0) listed = list;
    own.blocks.count = list.count;
    own.skipped = is_idle(slab) ? list.count : 0;
  }
};

}  // namespace tilewise
