// How the decode kernels share out keys, so that every thread block reads as many as any other.
//
// A sequence's rows are its queries times a group's heads, and a unit is one tile of them for one
// key head. A team of `width` thread blocks takes that many units side by side, in a round. Team
// mates read the same tokens at the same time, which is what the memory and the L2 cache like.
//
// The rounds of all the sequences in a pool are laid end to end, and that line of key blocks is cut
// into equal shares, one for each team (Stream-K: Osama et al., 2023). A piece is what one thread
// block does in one round. The pool is the whole batch, unless a sequence's cuts must not depend on
// the others: then each sequence is a pool.
#pragma once

#include "rules/divisor.h"
#include "rules/rows.h"
#include "rules/visibility.h"

namespace tilewise {

// The pieces of one unit are its parts. They merge up a tree whose root is part 0.
struct Part {
  static constexpr int kRadix = 16;

  int index = 0;
  int later = 0;  // How many parts follow.

  // Calls `visit(step, count)` for each level: this part's children are `step`, 2 `step` and so on
  // up to `count` `step` places after it.
  template <int kBranches = kRadix, class Visit>
  constexpr void for_each_level(Visit visit) const {
    u32 rest = later;
    for (u32 step = 1, place = index; rest > 0 && place % kBranches == 0; step *= kBranches) {
      visit(static_cast<int>(step), static_cast<int>(lesser<u32>(rest, kBranches - 1)));
      rest /= kBranches;
      place /= kBranches;
    }
  }
};

struct Piece {
  int sequence = 0;
  Extent queries = {};
  Extent keys = {};
  int entry = 0;  // Of the keys.
  int key_head = 0;
  int first_row = 0;
  Interval span = {};  // The keys to read, counted within the sequence. It may be empty.
  int blocks = 0;      // At least 1, except in the mark for the end of a share.
  int blocks_before = 0, blocks_after = 0;  // Of this round, in other shares.
  int share_blocks = 1;

  constexpr Part part() const {
    return {ceil_div(blocks_before, share_blocks), ceil_div(blocks_after, share_blocks)};
  }
};

struct SequenceWork {
  Extent queries = {};
  Extent keys = {};
  Interval seen = {};
  int blocks = 0;  // In each round.
  int tiles = 0;
  int rounds = 0;

  constexpr i64 cost() const { return i64{rounds} * blocks; }
};

// Later shares go to lower block numbers. A part then waits only for thread blocks that started
// before its own, and for the first thing that they do.
struct Seat {
  Interval pool;
  int share = 0;
  int member = 0;
};

// A share's place on the line, and a sequence that begins no later.
struct Share {
  i64 begin = 0;
  i64 end = 0;
  i64 size = 1;  // Of a share that the line's end does not cut short.
  int sequence = 0;
  i64 sequence_begin = 0;
};

struct ShareRule {
  int batch = 0;
  int key_heads = 1;
  int most_queries = kMaxTokens;  // Longer sequences are left to another kernel.
  bool pool_each = false;
  int least_blocks = 1;  // In a share.
  int idle_blocks = 0;   // Added to each round, for the time that its start and end take.
  int merge_blocks = 0;  // The time that shares lose by merging with their neighbours.
  Divisor group_size = {};
  Divisor width = {};
  Divisor shares = {};
  MaskRule mask;
  Layout queries, keys;

  constexpr i64 thread_blocks() const {
    return i64{pool_each ? batch : lesser(batch, 1)} * shares.value * width.value;
  }

  constexpr Seat seat(int thread_block) const {
    const int team = width.quotient(thread_block);
    const int pool = shares.quotient(team);
    return {{pool, pool_each ? pool + 1 : batch},
            (pool + 1) * shares.value - 1 - team,
            thread_block - team * width.value};
  }

  // The thread block that has the part `distance` places after this block's last one.
  constexpr int holder(int thread_block, int distance) const {
    return thread_block - distance * width.value;
  }

  constexpr Share share(const Seat& seat, i64 total) const {
    constexpr i64 kShort = 1 << 30;
    const i64 even = total < kShort ? shares.quotient(static_cast<int>(total) + shares.value - 1)
                                    : ceil_div<i64>(total, shares.value);
    i64 size = greater<i64>(even, least_blocks);
    // If the sequences are alike, slightly larger shares may hold whole ones.
    if (merge_blocks > 0 && 0 < total && total < kShort) {
      const int each = quotient(static_cast<int>(total), seat.pool.size());
      const bool alike = each * seat.pool.size() == total;
      const int whole = alike ? round_up(static_cast<int>(size), each) : 0;
      if (alike && whole <= size + merge_blocks) size = whole;
    }
    return {seat.share * size, lesser((seat.share + 1) * size, total), size, seat.pool.begin, 0};
  }

  // A sequence with no keys still has a block, since its rows must be written. In a faulty batch,
  // none has any.
  template <int kTileRows, int kBlockKeys>
  constexpr SequenceWork work(int sequence, bool faulty) const {
    SequenceWork w;
    w.queries = queries.extent(sequence);
    if (!faulty) w.keys = keys.extent(sequence);
    if (w.queries.length > most_queries) return w;
    w.seen = Visibility::of(mask, w.queries.length, w.keys.length).keys_of_any({0, kMaxTokens});
    w.blocks = block_count<kBlockKeys>(w.seen) + idle_blocks;
    w.tiles = static_cast<int>(ceil_div<u32>(w.queries.length * group_size.value, kTileRows));
    w.rounds = width.quotient(w.tiles * key_heads + width.value - 1);
    return w;
  }

  // Calls `visit(piece)` for each piece of a thread block, in order, while it returns true.
  template <int kTileRows, int kBlockKeys, class Visit>
  constexpr bool for_each_piece(Share share, int member, bool faulty, Visit visit) const {
    for (i64 at = share.begin; at < share.end; ++share.sequence) {
      const SequenceWork w = work<kTileRows, kBlockKeys>(share.sequence, faulty);
      const i64 skipped = at - share.sequence_begin;
      share.sequence_begin += w.cost();
      if (skipped >= w.cost()) continue;
      int round = skipped < w.blocks ? 0 : static_cast<int>(skipped / w.blocks);
      int first = static_cast<int>(skipped - i64{round} * w.blocks);
      for (; round < w.rounds && at < share.end; ++round, first = 0) {
        const int count = static_cast<int>(lesser<i64>(w.blocks - first, share.end - at));
        at += count;
        const int unit = round * width.value + member;
        if (unit >= w.tiles * key_heads) continue;
        Piece piece = cut<kTileRows, kBlockKeys>(w, unit, {first, first + count});
        piece.sequence = share.sequence;
        piece.entry = faulty ? 0 : keys.entry(share.sequence);
        piece.share_blocks = static_cast<int>(lesser<i64>(share.size, kMaxTokens));
        if (!visit(piece)) return false;
      }
    }
    return true;
  }

  // The only piece of a thread block, where each sequence is a pool of one share and one round.
  template <int kTileRows, int kBlockKeys>
  constexpr Piece whole_piece(int sequence, int unit, bool faulty) const {
    const SequenceWork w = work<kTileRows, kBlockKeys>(sequence, faulty);
    Piece piece = cut<kTileRows, kBlockKeys>(w, unit, {0, w.blocks});
    piece.sequence = sequence;
    piece.entry = faulty ? 0 : keys.entry(sequence);
    return piece;
  }

  // A row's query, and its head among the group's.
  constexpr int query_of(int row) const { return group_size.quotient(row); }
  constexpr int head_of(const Piece& piece, int row) const {
    return piece.key_head * group_size.value + group_size.remainder(row);
  }
  constexpr int rows_from(const Piece& piece) const {
    return piece.queries.length * group_size.value - piece.first_row;
  }

 private:
  template <int kBlockKeys>
  static constexpr int block_count(Interval keys) {
    return static_cast<int>(ceil_div<u32>(greater(keys.size(), 1), kBlockKeys));
  }

  template <int kTileRows, int kBlockKeys>
  constexpr Piece cut(const SequenceWork& w, int unit, Interval blocks) const {
    Piece piece{.queries = w.queries, .keys = w.keys, .key_head = unit};
    piece.span = w.seen.within(
        {w.seen.begin + blocks.begin * kBlockKeys, w.seen.begin + blocks.end * kBlockKeys});
    if (w.tiles > 1) {
      piece.key_head = unit / w.tiles;
      piece.first_row = unit % w.tiles * kTileRows;
      const Interval own{query_of(piece.first_row), query_of(piece.first_row + kTileRows - 1) + 1};
      piece.span =
          piece.span.within(Visibility::of(mask, w.queries.length, w.keys.length).keys_of_any(own));
    }
    piece.blocks = block_count<kBlockKeys>(piece.span);
    piece.blocks_before = blocks.begin;
    piece.blocks_after = w.blocks - blocks.end;
    return piece;
  }
};

}  // namespace tilewise
