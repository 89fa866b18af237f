// The GPU kernels' schedules, replayed on the CPU: every visible pair is computed exactly once, and
// every ordered sum goes in the order of the tickets.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <tuple>
#include <vector>

#include "kernels/parameters.h"
#include "rules/key_tile.h"
#include "rules/query_tile.h"

namespace tilewise {
namespace {

struct Shape {
  std::vector<Sequence> sequences;
  bool uniform = false;
  int key_heads = 1;
  int group = 1;
  MaskRule mask;
};

class Chooser {
 public:
  explicit Chooser(int seed) : random_(seed) {}

  int operator()(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }
  int one_of(std::initializer_list<int> values) {
    return values.begin()[(*this)(0, static_cast<int>(values.size()) - 1)];
  }
  int length() { return one_of({(*this)(0, 450), 64 * (*this)(1, 6) + (*this)(-1, 1)}); }
  int reach() { return one_of({kUnbounded, kUnbounded, 0, (*this)(1, 200)}); }

  Shape shape() {
    Shape shape{{},
                one_of({0, 1}) == 1,
                (*this)(1, 2),
                one_of({1, 1, 2, 3, 4}),
                {reach(), reach(), one_of({0, 0, 0, (*this)(1, 200)}), one_of({0, 1}) == 1,
                 one_of({0, 0, (*this)(0, 200)}), one_of({0, 0, (*this)(0, 200)})}};
    Sequence sequence;
    for (int index = 0, batch = (*this)(1, 3); index < batch; ++index) {
      if (index == 0 || !shape.uniform) sequence = {index, {0, length()}, {0, length()}};
      sequence.index = index;
      shape.sequences.push_back(sequence);
    }
    return shape;
  }

  // `table` holds what the order points to.
  WorkOrder order(const Shape& shape, Tiling tiling, std::vector<ScheduledSequence>& table) {
    tiling.section_rows = one_of({1, 500, 100000});
    tiling.closing_rows = one_of({300, kMaxTokens});
    tiling.closing_tickets = one_of({0, 3, 12});
    const int batch = static_cast<int>(shape.sequences.size());
    const Sequence& first = shape.sequences.front();
    WorkOrder order = WorkOrder::of(tiling, batch, first.queries.length, first.keys.length);
    if (shape.uniform) return order;
    int tickets = 0;
    for (const Sequence& sequence : shape.sequences) {
      table.push_back(
          {sequence, Sections::of(tiling, sequence, tiling.units, (*this)(0, 9)), tickets});
      tickets += tiling.tickets(sequence);
    }
    table.push_back({.first_ticket = tickets});
    static constexpr int kSound = 0;
    order.table = table.data();
    order.faulty = &kSound;
    return order;
  }

 private:
  std::mt19937 random_;
};

// How many visible keys each query of each head has met.
class Tally {
 public:
  explicit Tally(const Shape& shape) : shape_(shape) {}

  // A full block must hide nothing from any row that exists.
  void add(const Visibility& visibility, int sequence, int head, Interval queries, Interval keys,
           bool partial) {
    for (int query = queries.begin; query < lesser(queries.end, visibility.queries); ++query) {
      const Interval seen = visibility.keys_of(query).within(keys);
      ASSERT_TRUE(partial || seen.size() == keys.size());
      if (!seen.empty()) met_[{sequence, head, query}].emplace(seen.begin, seen.end);
    }
  }

  // The pieces of each row must follow one another, with no gap and no overlap.
  void expect_complete() {
    for (const Sequence& sequence : shape_.sequences) {
      const auto visibility =
          Visibility::of(shape_.mask, sequence.queries.length, sequence.keys.length);
      for (int head = 0; head < shape_.key_heads * shape_.group; ++head) {
        for (int query = 0; query < visibility.queries; ++query) {
          Interval rest = visibility.keys_of(query);
          for (const auto& [begin, end] : met_[{sequence.index, head, query}]) {
            ASSERT_EQ(begin, rest.begin);
            rest.begin = end;
          }
          ASSERT_TRUE(rest.empty());
        }
      }
    }
  }

 private:
  const Shape& shape_;
  std::map<std::tuple<int, int, int>, std::multimap<int, int>> met_;
};

// The parts of a cut slab must agree on where they meet and on how many they are.
class Meetings {
 public:
  // Returns whether the slab's rows are now complete.
  bool arrive(const QuerySlab& slab, int sequence) {
    if (slab.part.count == 1) return true;
    const std::tuple owner{sequence, slab.head, slab.first_row, slab.part.count};
    auto& [first_owner, arrived] = places_.try_emplace(slab.place, owner, 0).first->second;
    EXPECT_EQ(owner, first_owner);
    EXPECT_GE(slab.place, 0);
    EXPECT_EQ(slab.part.index, arrived);
    return ++arrived == slab.part.count;
  }

 private:
  std::map<int, std::pair<std::tuple<int, int, int, int>, int>> places_;
};

template <int kSlabs>
void check_query_tiles(Chooser& choose) {
  Shape shape = choose.shape();
  const TileCut parts{choose(0, 3), choose.one_of({1, 1, 2, 5})};
  for (Sequence& sequence : shape.sequences) sequence.keys.length *= parts.parts;
  std::vector<ScheduledSequence> table;
  WorkOrder order = choose.order(shape,
                                 {.slabs_per_tile = choose.one_of({kSlabs, choose(1, kSlabs)}),
                                  .heads_per_unit = Divisor::of(shape.group),
                                  .units = shape.key_heads},
                                 table);
  order.cut = parts;
  const KeyCut cut{choose.one_of({48, 64, 128}), choose.one_of({1, 16}), parts.parts > 1};

  Tally tally(shape);
  Meetings meetings;
  int written = 0;
  for (int ticket = 0; ticket < order.tickets(); ++ticket) {
    QueryTile<kSlabs> tile;
    for (int slab = 0; slab < kSlabs; ++slab)
      tile.set(order, shape.mask, cut, ticket, slab, ticket);
    ASSERT_FALSE(tile.is_end());
    for (const QuerySlab& slab : tile.slabs) {
      const Interval rows{slab.first_row, slab.first_row + kSlabRows};
      ASSERT_EQ(slab.head / shape.group, tile.key_head);
      ASSERT_EQ(slab.blocks.origin, tile.blocks().origin);
      ASSERT_EQ(slab.blocks.count, tile.blocks().count);
      ASSERT_EQ(slab.blocks.origin % cut.alignment, 0);
      if (slab.skipped < slab.blocks.count && meetings.arrive(slab, tile.sequence.index))
        written += rows.within({0, tile.visibility.queries}).size();
      for (int step = slab.skipped; step < slab.blocks.count; ++step) {
        const Block block = slab.blocks[step];
        tally.add(tile.visibility, tile.sequence.index, slab.head, rows,
                  {block.begin, lesser(block.begin + cut.size, slab.keys_end)}, block.partial);
        if (block.partial) continue;
        const int last = slab.blocks.last_unmasked_step();
        ASSERT_TRUE(step <= last && last < slab.blocks.count && !slab.blocks[last].partial);
      }
    }
  }
  tally.expect_complete();
  for (const Sequence& sequence : shape.sequences)
    written -= sequence.queries.length * shape.key_heads * shape.group;
  EXPECT_EQ(written, 0);
}

TEST(QueryTiles, CoverEveryVisiblePairAndWriteEveryRowOnce) {
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Chooser choose(seed);
    ASSERT_NO_FATAL_FAILURE(check_query_tiles<1>(choose));
    ASSERT_NO_FATAL_FAILURE(check_query_tiles<2>(choose));
    ASSERT_NO_FATAL_FAILURE(check_query_tiles<3>(choose));
  }
}

// Turns must come as 0, 1, 2 and so on, and only the final one may be the last.
class OrderedSumCheck {
 public:
  void take(std::tuple<int, int, int> sum, Turn turn) {
    Turn& next = next_.try_emplace(sum, Turn{0, false}).first->second;
    ASSERT_FALSE(next.last);
    ASSERT_EQ(turn.rank, next.rank);
    next = {turn.rank + 1, turn.last};
  }

  void expect_finished(bool finished) const {
    for (const auto& [sum, next] : next_) ASSERT_EQ(next.last, finished);
  }

 private:
  std::map<std::tuple<int, int, int>, Turn> next_;
};

void check_key_tiles(Chooser& choose) {
  const Shape shape = choose.shape();
  const KeySplit split{shape.group,
                       choose.one_of({1, shape.group, shape.group == 4 ? 2 : 1}),
                       choose.one_of({1, 1, 2, 5}),
                       {choose.one_of({0, 0, 1})},
                       {choose.one_of({0, 0, 2})},
                       choose(0, 1) == 1,
                       choose(0, 1) == 1};
  const int slabs = choose(1, 2);
  const int block_queries = choose.one_of({32, 64, 128});
  std::vector<ScheduledSequence> table;
  const WorkOrder order = choose.order(shape,
                                       {.by_keys = true,
                                        .slabs_per_tile = slabs,
                                        .units = shape.key_heads * split.parts(),
                                        .units_per_key_head = Divisor::of(split.parts())},
                                       table);

  Tally tally(shape);
  OrderedSumCheck dq;
  OrderedSumCheck dk;
  for (int ticket = 0; ticket < order.tickets(); ++ticket) {
    KeyTile tile;
    tile.set(order, shape.mask, split, block_queries, slabs * kSlabRows, ticket);
    if (tile.blocks.count == 0) continue;
    dk.take({tile.sequence.index, tile.key_head, tile.keys.begin + tile.chain}, tile.turn);
    for (Steps step = tile.steps(block_queries); !step.done(); step.advance()) {
      const int head = tile.head(step);
      ASSERT_EQ(head / shape.group, tile.key_head);
      tally.add(tile.visibility, tile.sequence.index, head,
                {step.begin, step.begin + block_queries}, tile.keys, step.block().partial);
      Turn turn = tile.query_turn(step.begin, block_queries, slabs * kSlabRows);
      const int chain = split.query_chains.join(turn);
      dq.take({tile.sequence.index, head, step.begin + chain}, turn);
    }
  }
  tally.expect_complete();
  dq.expect_finished(split.query_chains.count() == 1);
  dk.expect_finished(split.parts() == 1 || split.key_chains.count() == 1);
}

TEST(KeyTiles, CoverEveryVisiblePairAndTakeTurnsInTicketOrder) {
  for (int seed = 0; seed < 1500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Chooser choose(seed);
    check_key_tiles(choose);
  }
}

TEST(PaddedRows, GiveEachSequenceBlocksOfItsOwn) {
  constexpr int kBlock = 4;
  constexpr int kTokens = 9;
  for (int code = 0; code < 10'000; ++code) {
    const int offsets[] = {code / 1000, code / 100 % 10, code / 10 % 10, code % 10};
    if (!std::is_sorted(offsets, offsets + 4)) continue;
    const PaddedRows rows{{.tokens = kTokens, .offsets = {offsets, 1}}, kBlock};
    for (int sequence = 0; sequence < 3; ++sequence) {
      const i64 begin = rows.begin(sequence, offsets[sequence]);
      const i64 end = begin + round_up(offsets[sequence + 1] - offsets[sequence], kBlock);
      ASSERT_EQ(begin % kBlock, 0);
      ASSERT_LE(end, rows.total(3));
      for (i64 row = begin; row < end; ++row)
        ASSERT_EQ(rows.sequence_at(row, 3, BinarySearch{}), sequence);
    }
  }
}

TEST(MappedTensor, SlidesItsWindowToTheSequencesEnd) {
  const MappedTensor tensor{.map = {}, .batch_step = i64{3} << 31, .row_step = 48, .window = 1000};
  for (const Extent extent : {Extent{0, 0}, Extent{0, 7}, Extent{993, 7}, Extent{0, 1000}}) {
    for (const int entry : {0, 5}) {
      for (int row = 0; row <= extent.length; ++row) {
        const BoxOrigin at = tensor.origin(entry, extent, 0, row);
        const u64 bytes = 16 * (at.row * tensor.row_step + at.low +
                                (static_cast<u64>(at.high) << MappedTensor::kDigitBits));
        ASSERT_EQ(bytes, 16 * (entry * tensor.batch_step + (extent.begin + row) * tensor.row_step));
        ASSERT_EQ(at.row < tensor.window, row < extent.length);
        ASSERT_TRUE(at.row >= 0 && at.low >= 0 && at.high >= 0);
      }
    }
  }
}

}  // namespace
}  // namespace tilewise
