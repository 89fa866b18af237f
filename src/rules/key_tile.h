// The work of a kernel that holds keys and streams queries, and the order of its sums.
//
// Several tiles add to one block of dQ, and to one tile of dK and dV if its work is split. They add
// in the order of their tickets. So the bits are the same on every run, and nothing can deadlock:
// a tile only waits for tiles that were taken before it, and those are running.
#pragma once

#include "rules/blocks.h"
#include "rules/cells.h"
#include "rules/work_order.h"

namespace tilewise {

// A contributor's place in an ordered sum. The first stores, the last rounds and writes the result.
struct Turn {
  int rank = 0;
  bool last = true;

  constexpr bool first() const { return rank == 0; }
};

// A turn takes about as long as a step to be passed on. In a small problem nothing hides that, so
// the contributors are dealt out to several chains with sums of their own. No turn is then
// the last: another kernel adds the chains up.
struct Chains {
  static constexpr int kMostBits = 4;
  int bits = 0;

  constexpr int count() const { return 1 << bits; }
  constexpr u64 place(u64 single, int chain) const { return (single << bits) + chain; }

  // Turns a place among all the contributors into one within a chain, and returns which.
  constexpr int join(Turn& turn) const {
    const int chain = turn.rank & (count() - 1);
    turn = {turn.rank >> bits, turn.last && bits == 0};
    return chain;
  }
};

// How a key tile's work is shared out, and in what order it goes.
struct KeySplit {
  int group_size = 1;  // Query heads for each key head.
  // Parts go to different thread blocks, to fill the device.
  int head_parts = 1;  // Divides group_size.
  int query_parts = 1;
  Chains query_chains = {};  // For dQ.
  Chains key_chains = {};    // For dK and dV.

  // A tile must trail the one before it by about a step, or it waits for its turns. Causal tiles
  // get that lead for nothing if they go last to first, each from its own diagonal up. That order
  // ends with the longest tile, so the closing section keeps the usual one.
  bool reverses = false;
  // Otherwise the heads are the inner loop, which keeps tiles of unequal length in step.
  bool head_by_head = false;

  constexpr int parts() const { return head_parts * query_parts; }
};

// Scratch arrays start each sequence on a whole block, so that no block holds two sequences.
struct PaddedRows {
  Layout layout = {};
  int block = 1;  // A power of two.

  constexpr int block_begin(int row) const { return row & -block; }
  constexpr i64 begin(int sequence, int first_row) const {
    if (!layout.packed()) return i64{sequence} * block_begin(layout.tokens + block - 1);
    return block_begin(first_row) + i64{sequence} * block;
  }
  constexpr i64 total(int batch) const { return begin(batch, layout.tokens); }

  // The last sequence that begins at or before this padded row; the first, if none does.
  // `search` does what BinarySearch does.
  template <class Search>
  constexpr int sequence_at(i64 row, int batch, Search search) const {
    if (!layout.packed()) return static_cast<int>(row / begin(1, 0));
    return search(batch,
                  [&](int i) { return begin(i, static_cast<int>(layout.offsets[i])) <= row; });
  }
};

// Where a sequence's sums of dQ begin, in blocks of queries. Only one with several tiles of keys
// has any. So in a packed batch of short sequences, each tile of keys pays for a block of padding.
struct QuerySumPlaces {
  bool by_keys = false;  // Otherwise each sequence does, as in PaddedRows.
  i64 blocks_per_head = 0;

  static constexpr i64 begin_by_keys(u32 first_query, u32 first_key, u32 block, u32 tile_keys) {
    return first_query / block + first_key / tile_keys;
  }
};

enum class Gradient { kKeys, kValues };

// Where the sums of dK and dV are, and their counts of turns. There is a place for each 16 keys of
// each chain. A warp's keys are stored together: dK's, then dV's.
struct KeySumPlaces {
  static constexpr int kRows = 16;
  int key_columns = 0;
  int value_columns = 0;
  int warp_places = 1;

  constexpr int floats() const { return kRows * (key_columns + value_columns); }
  constexpr u64 sum(u64 place, Gradient of) const {
    return place * floats() + (of == Gradient::kKeys ? 0 : warp_places * kRows * key_columns);
  }
  static constexpr u64 turn(u64 place, Gradient of = Gradient::kKeys) {
    return 2 * place + (of == Gradient::kKeys ? 0 : 1);
  }
};

// A tile's steps: each of its query blocks, for each of its heads. It needs few registers.
struct Steps {
  int size = 1;
  Interval unmasked = {};
  int begin = 0;  // Of the present block.
  int inner_stride = 0;
  int outer_stride = 0;
  int inner_count = 0;
  int inner_left = 0;
  int left = 0;
  bool first = true;

  constexpr Block block() const { return Block::at(begin, size, unmasked); }
  constexpr bool last() const { return left == 1; }
  constexpr bool done() const { return !first && left == 0; }  // A tile has at least one step.

  constexpr void advance() {
    first = false;
    --left;
    begin += inner_stride;
    if (--inner_left == 0) {
      inner_left = inner_count;
      begin += outer_stride;
    }
  }
};

struct KeyTile {
  Sequence sequence = {};
  Visibility visibility = {};
  int key_head = 0;
  Interval keys = {};   // May run past the sequence's end.
  Interval heads = {};  // Each query block is visited once for each of these.
  Blocks blocks = {};
  const int* listed = nullptr;  // If set, `blocks` counts through these entries.
  bool head_by_head = false;
  Interval finished_queries = {};  // They see no tile of a later turn.
  Turn turn = {};                  // For dK and dV. A tile with no blocks takes no turn.
  int chain = 0;

  constexpr bool is_end() const { return blocks.count == 0; }
  constexpr void set_end() { blocks.count = 0; }

  constexpr void set(const WorkOrder& order, const MaskRule& mask, const KeySplit& split,
                     int block_queries, int tile_keys, int ticket) {
    const TilePlace place = order.find(ticket, sequence);
    visibility = Visibility::of(mask, sequence.queries.length, sequence.keys.length);
    const bool reversed = split.reverses && !place.closing;
    const int index = reversed ? ceil_div(visibility.keys, tile_keys) - 1 - place.rank : place.rank;
    keys = {index * tile_keys, (index + 1) * tile_keys};

    blocks = query_blocks(visibility, keys, block_queries);
    blocks.rising = reversed;
    head_by_head = split.head_by_head;
    if (keys.end > visibility.keys) blocks.unmasked = {};

    // The queries whose lowest keys are here, and those whose highest are.
    const Interval lowest{index == 0 ? 0 : visibility.queries_of(keys.begin - 1).end, kUnbounded};
    Interval highest{0, visibility.queries_of(keys.end).begin};
    if (keys.end >= visibility.keys || highest.end == visibility.queries) highest.end = kUnbounded;
    finished_queries = split.query_chains.count() > 1 ? Interval{} : reversed ? lowest : highest;

    key_head = order.tiling.units_per_key_head.quotient(place.unit);
    heads = {key_head * split.group_size, (key_head + 1) * split.group_size};
    turn = {};
    chain = 0;
    if (split.parts() > 1 && blocks.count > 0) {
      keep_part(place.unit - key_head * split.parts(), split, block_queries);
    }
  }

  // After set(): the blocks come from a list instead, which holds them last to first. Needs a
  // split by heads alone.
  constexpr void follow_list(const BlockLists& lists) {
    const auto list = ListedBlocks::from(
        lists.grid.row(sequence.index, key_head, quotient(keys.begin, lists.tile_rows)));
    listed = list.entries;
    blocks = {.count = list.count, .rising = !blocks.rising};
  }

  constexpr Turn listed_turn(const BlockLists& ranks, int first_query, int block_queries,
                             int tile_keys) const {
    const auto list =
        ListedBlocks::from(ranks.grid.row(sequence.index, key_head, first_query / block_queries));
    const int below = list.entries[keys.begin / tile_keys];
    const int rank = blocks.rising ? below : list.count - 1 - below;
    return {rank, rank == list.count - 1};
  }

  constexpr Steps steps(int block_queries) const {
    const int stride = blocks.rising ? block_queries : -block_queries;
    const int inner = head_by_head ? blocks.count : heads.size();
    return {.size = block_queries,
            .unmasked = blocks.unmasked,
            .begin = blocks[0].begin,
            .inner_stride = head_by_head ? stride : 0,
            .outer_stride = head_by_head ? -stride * inner : stride,
            .inner_count = inner,
            .inner_left = inner,
            .left = blocks.count * heads.size()};
  }

  constexpr int head(const Steps& step) const {
    return heads.end -
           (head_by_head ? quotient(step.left - 1, step.inner_count) + 1 : step.inner_left);
  }

  // For dQ of one of this tile's blocks.
  constexpr Turn query_turn(int first_query, int block_queries, int tile_keys) const {
    const Interval rows{first_query, first_query + block_queries};
    const Interval seen = visibility.keys_of_any(rows);
    const int earlier_keys = blocks.rising ? seen.end - keys.end : keys.begin - seen.begin;
    return {ceil_div(greater(earlier_keys, 0), tile_keys), finished_queries.contains(rows)};
  }

 private:
  // Every tile cuts the queries at the same places, so a sum into dQ stays within one unit.
  constexpr void keep_part(int part, const KeySplit& split, int block_queries) {
    const int query_part = quotient(part, split.head_parts);
    const int head_part = part - query_part * split.head_parts;
    const int head_count = quotient(split.group_size, split.head_parts);
    heads.begin += head_part * head_count;
    heads.end = heads.begin + head_count;

    const int per_part = ceil_div(ceil_div(visibility.queries, block_queries), split.query_parts);
    const int first_block = blocks.origin / block_queries;
    const Interval all{first_block, first_block + blocks.count};
    const Interval own = all.within({query_part * per_part, (query_part + 1) * per_part});
    blocks.origin = own.begin * block_queries;
    blocks.count = own.size();
    turn = {(query_part - quotient(all.begin, per_part)) * split.head_parts + head_part,
            own.end == all.end && head_part == split.head_parts - 1};
    chain = split.key_chains.join(turn);
  }
};

}  // namespace tilewise
