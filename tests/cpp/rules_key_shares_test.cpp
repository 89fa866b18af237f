#include <gtest/gtest.h>

#include <algorithm>
#include <climits>
#include <map>
#include <random>
#include <tuple>
#include <vector>

#include "rules/key_shares.h"

namespace tilewise {
namespace {

constexpr int kTileRows = 4;
constexpr int kBlockKeys = 2;

struct Batch {
  std::vector<int> queries, keys;
  int group_size = 1;
  int key_heads = 1;
  int width = 1;
  int shares = 1;
  int least_blocks = 1;
  int idle_blocks = 0;
  int merge_blocks = 0;
  bool pool_each = false;
  int most_queries = kMaxTokens;
  MaskRule mask = {};

  ShareRule rule() const {
    return {.batch = static_cast<int>(keys.size()),
            .key_heads = key_heads,
            .most_queries = most_queries,
            .pool_each = pool_each,
            .least_blocks = least_blocks,
            .idle_blocks = idle_blocks,
            .merge_blocks = merge_blocks,
            .group_size = Divisor::of(group_size),
            .width = Divisor::of(width),
            .shares = Divisor::of(shares),
            .mask = mask,
            .queries = {.tokens = kMaxTokens, .lengths = {queries.data(), 1}},
            .keys = {.tokens = kMaxTokens, .lengths = {keys.data(), 1}}};
  }
};

using Plan = std::vector<std::vector<Piece>>;  // By thread block.

Plan plan_of(const ShareRule& rule) {
  Plan plan(rule.thread_blocks());
  for (int block = 0; block < rule.thread_blocks(); ++block) {
    const Seat seat = rule.seat(block);
    i64 total = 0;
    for (int i = seat.pool.begin; i < seat.pool.end; ++i) {
      total += rule.work<kTileRows, kBlockKeys>(i, /*faulty=*/false).cost();
    }
    rule.for_each_piece<kTileRows, kBlockKeys>(rule.share(seat, total), seat.member,
                                               /*faulty=*/false, [&](const Piece& piece) {
                                                 plan[block].push_back(piece);
                                                 return true;
                                               });
  }
  return plan;
}

auto unit_of(const Piece& piece) {
  return std::tuple(piece.sequence, piece.key_head, piece.first_row);
}

// The spans of a piece and of all that the kernels merge into it, in order.
template <int kRadix>
void collect(const ShareRule& rule, const Plan& plan, int block, const Piece& piece,
             std::vector<Interval>& spans) {
  spans.push_back(piece.span);
  piece.part().for_each_level<kRadix>([&](int step, int count) {
    EXPECT_EQ(&piece, &plan[block].back()) << "a block waits only when it has nothing else to do";
    for (int distance = step; distance <= count * step; distance += step) {
      const int holder = rule.holder(block, distance);
      ASSERT_TRUE(0 <= holder && holder < block && !plan[holder].empty());
      const Piece& child = plan[holder].front();
      ASSERT_EQ(unit_of(child), unit_of(piece));
      ASSERT_EQ(child.part().index, piece.part().index + distance);
      collect<kRadix>(rule, plan, holder, child, spans);
    }
  });
}

void expect_each_seen_key_once(const Batch& batch, const Piece& root,
                               const std::vector<Interval>& spans) {
  const ShareRule rule = batch.rule();
  const auto visibility =
      Visibility::of(batch.mask, batch.queries[root.sequence], batch.keys[root.sequence]);
  std::vector<int> reads(visibility.keys);
  for (const Interval span : spans) {
    for (int key = span.begin; key < span.end; ++key) ++reads.at(key);
  }
  std::vector<int> seen(visibility.keys);
  for (int row = 0; row < lesser(rule.rows_from(root), kTileRows); ++row) {
    const Interval keys = visibility.keys_of(rule.query_of(root.first_row + row));
    for (int key = keys.begin; key < keys.end; ++key) seen[key] = 1;
  }
  ASSERT_EQ(reads, seen);
}

template <int kRadix>
void check(const Batch& batch) {
  const ShareRule rule = batch.rule();
  const Plan plan = plan_of(rule);
  std::map<std::tuple<int, int, int>, int> writes;  // By sequence, query and head.
  std::size_t pieces = 0;
  std::size_t merged = 0;
  for (int block = 0; block < rule.thread_blocks(); ++block) {
    for (const Piece& piece : plan[block]) {
      ++pieces;
      ASSERT_EQ(piece.blocks, greater(ceil_div(piece.span.size(), kBlockKeys), 1));
      if (piece.part().index > 0) continue;
      std::vector<Interval> spans;
      collect<kRadix>(rule, plan, block, piece, spans);
      merged += spans.size();
      expect_each_seen_key_once(batch, piece, spans);
      for (int i = 0; i < lesser(rule.rows_from(piece), kTileRows); ++i) {
        const int row = piece.first_row + i;
        ASSERT_LT(rule.query_of(row), batch.queries[piece.sequence]);
        ASSERT_EQ(rule.head_of(piece, row) / batch.group_size, piece.key_head);
        ASSERT_EQ((++writes[{piece.sequence, rule.query_of(row), rule.head_of(piece, row)}]), 1);
      }
    }
  }
  ASSERT_EQ(merged, pieces) << "a flag that nobody takes down would spoil the next call";
  std::size_t rows = 0;
  for (const int count : batch.queries) {
    if (count <= batch.most_queries) rows += i64{count} * batch.group_size * batch.key_heads;
  }
  ASSERT_EQ(writes.size(), rows);
}

Batch random_batch(std::mt19937& random) {
  const auto pick = [&](int low, int high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  Batch batch{.queries = {},
              .keys = {},
              .group_size = pick(1, 5),
              .key_heads = pick(1, 4),
              .width = pick(1, 4),
              .shares = pick(1, 40),
              .least_blocks = pick(1, 3),
              .idle_blocks = pick(0, 2),
              .merge_blocks = pick(0, 1) * pick(1, 20),
              .pool_each = pick(0, 1) == 0,
              .most_queries = pick(2, 8)};
  for (int i = pick(1, 6); i > 0; --i) {
    batch.queries.push_back(pick(0, 6));
    batch.keys.push_back(pick(0, 1 << pick(0, 7)));
  }
  if (pick(0, 1) == 0) batch.mask.right = pick(0, 2);
  if (pick(0, 2) == 0) batch.mask.left = pick(0, 20);
  if (pick(0, 3) == 0) batch.mask.chunk = pick(1, 20);
  batch.mask.bottom_right = pick(0, 3) > 0;
  return batch;
}

TEST(Divisor, AgreesWithDivision) {
  std::mt19937 random(1);
  for (int i = 1; i < 20000; ++i) {
    const int value = i < 5000 ? i : greater(static_cast<int>(random() >> (1 + i % 31)), 1);
    const int last = INT_MAX / value * value;
    for (const int a :
         {0, value - 1, value, last - 1, last, INT_MAX, static_cast<int>(random() / 2)}) {
      ASSERT_EQ(Divisor::of(value).quotient(a), a / value) << a << " / " << value;
      ASSERT_EQ(Divisor::of(value).remainder(a), a % value);
    }
  }
}

TEST(KeyShares, CoverEverySmallBatch) {
  constexpr int kLengths = 8;
  for (int code = 0; code < kLengths * kLengths * kLengths; ++code) {
    for (int shares = 1; shares <= 9; ++shares) {
      for (const int width : {1, 2}) {
        check<2>({.queries = {1, 1, 1},
                  .keys = {code % kLengths, code / kLengths % kLengths, code / kLengths / kLengths},
                  .key_heads = 2,
                  .width = width,
                  .shares = shares});
        ASSERT_FALSE(HasFailure()) << code << ", " << shares << ", " << width;
      }
    }
  }
}

TEST(KeyShares, MergeEveryNumberOfParts) {
  for (int parts = 1; parts <= 300; ++parts) {
    const Batch batch{.queries = {1}, .keys = {parts * kBlockKeys}, .shares = parts};
    check<4>(batch);
    check<Part::kRadix>(batch);
    ASSERT_FALSE(HasFailure()) << parts;
  }
}

TEST(KeyShares, CoverRandomBatches) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 3000; ++trial) {
    check<4>(random_batch(random));
    ASSERT_FALSE(HasFailure()) << trial;
  }
}

TEST(KeyShares, AreEvenWhateverTheLengths) {
  const Batch batch{.queries = {1, 1, 1, 1, 1},
                    .keys = {2, 40000, 6, 300, 2},
                    .key_heads = 8,
                    .width = 4,
                    .shares = 33};
  const int even = ceil_div(40310 / kBlockKeys * 8, 132);
  for (const std::vector<Piece>& pieces : plan_of(batch.rule())) {
    int blocks = 0;
    for (const Piece& piece : pieces) blocks += piece.blocks;
    EXPECT_LE(blocks, even);
  }
}

TEST(KeyShares, AWholePieceIsTheOneThatAPlanGives) {
  const auto fields = [](const Piece& piece) {
    return std::tuple(unit_of(piece), piece.entry, piece.span.begin, piece.span.end, piece.blocks,
                      piece.part().index, piece.part().later);
  };
  std::mt19937 random(5);
  for (int trial = 0; trial < 200; ++trial) {
    const Batch drawn = random_batch(random);
    const int queries = drawn.queries[0] + 1;
    const int units = drawn.key_heads * ceil_div(queries * drawn.group_size, kTileRows);
    const Batch batch{.queries = std::vector(drawn.keys.size(), queries),
                      .keys = drawn.keys,
                      .group_size = drawn.group_size,
                      .key_heads = drawn.key_heads,
                      .width = units,
                      .pool_each = true,
                      .mask = drawn.mask};
    const ShareRule rule = batch.rule();
    const Plan plan = plan_of(rule);
    for (int block = 0; block < rule.thread_blocks(); ++block) {
      const Piece whole =
          rule.whole_piece<kTileRows, kBlockKeys>(block / units, block % units, /*faulty=*/false);
      ASSERT_EQ(plan[block].size(), 1);
      ASSERT_EQ(fields(whole), fields(plan[block][0]));
    }
  }
}

TEST(KeyShares, HoldWholeSequencesWhereThatIsQuicker) {
  const auto cut_pieces = [](int merge_blocks) {
    const Batch batch{.queries = std::vector(8, 1),
                      .keys = std::vector(8, 10 * kBlockKeys),
                      .shares = 5,
                      .merge_blocks = merge_blocks};
    int count = 0;
    for (const std::vector<Piece>& pieces : plan_of(batch.rule())) {
      for (const Piece& piece : pieces) count += piece.blocks < 10 ? 1 : 0;
    }
    return count;
  };
  EXPECT_EQ(cut_pieces(3), 8);  // An even share has 16 blocks, and two sequences have 20.
  EXPECT_EQ(cut_pieces(4), 0);
}

TEST(KeyShares, OfOwnPoolsIgnoreBatchMates) {
  const auto cuts = [](const Batch& batch, int sequence) {
    std::vector<std::tuple<int, int, int, int, int>> found;
    for (const std::vector<Piece>& pieces : plan_of(batch.rule())) {
      for (const Piece& piece : pieces) {
        if (piece.sequence != sequence) continue;
        found.emplace_back(piece.key_head, piece.first_row, piece.span.begin, piece.span.end,
                           piece.part().index);
      }
    }
    return found;
  };
  std::mt19937 random(3);
  for (int trial = 0; trial < 500; ++trial) {
    Batch batch = random_batch(random);
    batch.pool_each = true;
    Batch alone = batch;
    alone.queries = {batch.queries.back()};
    alone.keys = {batch.keys.back()};
    ASSERT_EQ(cuts(batch, static_cast<int>(batch.keys.size()) - 1), cuts(alone, 0));
  }
}

TEST(KeyShares, CountBeyond32Bits) {
  const Batch batch{
      .queries = std::vector(40, 1), .keys = std::vector(40, kMaxTokens), .shares = 7};
  i64 keys = 0;
  for (const std::vector<Piece>& pieces : plan_of(batch.rule())) {
    for (const Piece& piece : pieces) keys += piece.span.size();
  }
  EXPECT_EQ(keys, i64{40} * kMaxTokens);
}

}  // namespace
}  // namespace tilewise
