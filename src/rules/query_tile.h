// The work of a kernel that holds queries and streams keys.
#pragma once

#include "rules/blocks.h"
#include "rules/work_order.h"

namespace tilewise {

// One warpgroup's 64 queries.
struct QuerySlab {
  int head = 0;
  int first_row = 0;  // Past the sequence's end, if the tile has too few slabs.
  Blocks blocks = {};
};

// A key head's slabs are ordered by row and then by query head, and a tile takes consecutive ones.
// Grouped heads so share each key block, and a tile's rows span as little of the mask as they can.
template <int kSlabs>
struct QueryTile {
  Sequence sequence = {};
  Visibility visibility = {};
  int key_head = 0;
  QuerySlab slabs[kSlabs] = {};

  // The slabs' blocks differ only in which of them are partial.
  constexpr const Blocks& blocks() const { return slabs[0].blocks; }
  constexpr bool is_end() const { return blocks().count == 0; }
  constexpr void set_end() { slabs[0].blocks.count = 0; }

  constexpr void set(const WorkOrder& order, const MaskRule& mask, int block_keys, int ticket) {
    const TilePlace place = order.find(ticket, sequence);
    const int queries = sequence.queries.length;
    const int group = order.tiling.heads_per_unit;
    visibility = Visibility::of(mask, queries, sequence.keys.length);
    key_head = place.unit;

    const int end = order.tiling.slabs(queries) - place.rank * kSlabs;  // Last rows first.
    const Interval rows{greater(end - kSlabs, 0) / group * kSlabRows,
                        ((end - 1) / group + 1) * kSlabRows};
    Blocks shared = key_blocks(visibility, rows, block_keys, /*alignment=*/1);
    // Rows that see nothing take one block from past the end, and need no path of their own.
    if (shared.count == 0) shared = {.origin = kMaxTokens, .count = 1, .size = block_keys};

    for (int i = 0; i < kSlabs; ++i) {
      const int slab = end - kSlabs + i;
      const int first_row = slab < 0 ? queries : slab / group * kSlabRows;
      shared.unmasked = visibility.keys_of_all({first_row, first_row + kSlabRows});
      slabs[i] = {key_head * group + greater(slab, 0) % group, first_row, shared};
    }
  }
};

}  // namespace tilewise
