// Every small mask, against the formula written out in 64 bits.
#include <gtest/gtest.h>

#include <ostream>
#include <vector>

#include "rules/blocks.h"
#include "rules/visibility.h"

namespace tilewise {
namespace {

struct Mask {
  MaskRule rule;
  int queries;
  int keys;

  Visibility visibility() const { return Visibility::of(rule, queries, keys); }

  bool sees(i64 query, i64 key) const {
    if (query < 0 || query >= queries || key < 0 || key >= keys) return false;
    const i64 p = query + rule.query_offset + (rule.bottom_right ? keys - queries : 0);
    const i64 j = key + rule.key_offset;
    if (rule.left != kUnbounded && j < p - rule.left) return false;
    if (rule.right != kUnbounded && j > p + rule.right) return false;
    const i64 lift = i64{rule.chunk} << 30;  // Whole chunks, so that division rounds down.
    return rule.chunk == 0 || (p + lift) / rule.chunk == (j + lift) / rule.chunk;
  }
};

std::ostream& operator<<(std::ostream& out, const Mask& mask) {
  const MaskRule& rule = mask.rule;
  return out << mask.queries << " queries, " << mask.keys << " keys, window " << rule.left << " "
             << rule.right << ", chunk " << rule.chunk << ", bottom_right " << rule.bottom_right
             << ", offsets " << rule.query_offset << " " << rule.key_offset;
}

using Values = std::vector<int>;

std::vector<Mask> all_masks(const Values& lengths, const Values& reaches, const Values& chunks,
                            const Values& offsets) {
  std::vector<Mask> masks{{}};
  const auto vary = [&](const Values& values, void (*set)(Mask&, int)) {
    std::vector<Mask> product;
    for (Mask mask : masks) {
      for (const int value : values) {
        set(mask, value);
        product.push_back(mask);
      }
    }
    masks = product;
  };
  vary(lengths, [](Mask& mask, int value) { mask.queries = value; });
  vary(lengths, [](Mask& mask, int value) { mask.keys = value; });
  vary(reaches, [](Mask& mask, int value) { mask.rule.left = value; });
  vary(reaches, [](Mask& mask, int value) { mask.rule.right = value; });
  vary(chunks, [](Mask& mask, int value) { mask.rule.chunk = value; });
  vary({0, 1}, [](Mask& mask, int value) { mask.rule.bottom_right = value != 0; });
  vary(offsets, [](Mask& mask, int value) { mask.rule.query_offset = value; });
  vary(offsets, [](Mask& mask, int value) { mask.rule.key_offset = value; });
  return masks;
}

std::vector<Mask> small_masks() {
  return all_masks({0, 1, 2, 3, 4, 5, 6, 9}, {0, 1, 2, 5, kUnbounded}, {0, 1, 3, 4}, {0, 2, 7});
}

// Whether `blocks` holds exactly the blocks in which a row of `tile` sees something, from last to
// first, with `partial` set exactly where a pair is hidden. `sees` takes a row, then a column.
template <class Sees>
bool covers_exactly(const Blocks& blocks, Interval tile, int columns, int alignment, Sees sees) {
  const auto count_pairs = [&](int begin, int end) {
    int pairs = 0;
    for (int row = tile.begin; row < tile.end; ++row) {
      for (int column = begin; column < end; ++column) pairs += sees(row, column);
    }
    return pairs;
  };
  int covered = 0;
  int expected_begin = blocks.origin + (blocks.count - 1) * blocks.size;
  for (const Block block : blocks) {
    const int pairs = count_pairs(block.begin, block.begin + blocks.size);
    if (block.begin != expected_begin || block.begin < 0 || block.begin % alignment != 0 ||
        pairs == 0 || block.partial != (pairs < tile.size() * blocks.size)) {
      return false;
    }
    covered += pairs;
    expected_begin -= blocks.size;
  }
  return covered == count_pairs(0, columns);
}

TEST(Visibility, MatchesTheFormulaInBothDirections) {
  for (const Mask& mask : small_masks()) {
    const Visibility visibility = mask.visibility();
    for (int query = 0; query < mask.queries; ++query) {
      for (int key = -1; key <= mask.keys; ++key) {
        ASSERT_EQ(visibility.keys_of(query).contains(key), mask.sees(query, key)) << mask;
      }
    }
    for (int key = 0; key < mask.keys; ++key) {
      for (int query = -1; query <= mask.queries; ++query) {
        ASSERT_EQ(visibility.queries_of(key).contains(query), mask.sees(query, key)) << mask;
      }
    }
  }
}

TEST(Visibility, HoldsAtTheLimitsOfEveryValue) {
  const auto ends = [](int count) { return Values{0, count / 2, count - 1}; };
  for (const Mask& mask :
       all_masks({1, kMaxTokens}, {0, kMaxTokens - 1, 2 * kMaxTokens, kUnbounded - 1, kUnbounded},
                 {0, 1, kMaxTokens, kUnbounded}, {0, kMaxTokens})) {
    const Visibility visibility = mask.visibility();
    for (const int query : ends(mask.queries)) {
      for (const int key : ends(mask.keys)) {
        ASSERT_EQ(visibility.keys_of(query).contains(key), mask.sees(query, key)) << mask;
        ASSERT_EQ(visibility.queries_of(key).contains(query), mask.sees(query, key)) << mask;
      }
      const Interval seen = visibility.keys_of(query);
      const Blocks blocks = key_blocks(visibility, {query, query + 1}, 128, 1);
      ASSERT_EQ(blocks.count, ceil_div(seen.size(), 128)) << mask;
      ASSERT_FALSE(mask.sees(query, seen.begin - 1) || mask.sees(query, seen.end)) << mask;
    }
  }
}

TEST(Visibility, CausalAlignsEitherCorner) {
  const Visibility last = Visibility::of({.right = 0}, 2, 5);
  EXPECT_EQ(last.keys_of(0).size(), 4);
  EXPECT_EQ(last.keys_of(1).size(), 5);
  EXPECT_EQ(Visibility::of({.right = 0, .bottom_right = false}, 2, 5).keys_of(1).size(), 2);
  EXPECT_TRUE(Visibility::of({.right = 0}, 5, 2).keys_of(2).empty());
  EXPECT_EQ(Visibility::of({.left = 3, .right = 0}, 16, 16).keys_of(9).size(), 4);
}

TEST(Blocks, KeyBlocksCoverWhatATileSeesAndNoMore) {
  for (const Mask& mask : small_masks()) {
    const auto sees = [&](int query, int key) { return mask.sees(query, key); };
    for (const int height : {1, 4}) {
      for (int first = 0; first < mask.queries + height; first += height) {
        const Interval tile{first, first + height};
        for (const auto& [size, alignment] : {std::pair{1, 1}, {3, 1}, {4, 2}, {4, 4}}) {
          ASSERT_TRUE(covers_exactly(key_blocks(mask.visibility(), tile, size, alignment),
                                     tile.within({0, mask.queries}), mask.keys, alignment, sees))
              << mask << ", tile " << first << "+" << height << ", size " << size;
        }
      }
    }
  }
}

TEST(Blocks, QueryBlocksCoverWhatSeesATileAndNoMore) {
  for (const Mask& mask : small_masks()) {
    const auto seen_by = [&](int key, int query) { return mask.sees(query, key); };
    for (const int width : {1, 4}) {
      for (int first = 0; first < mask.keys + width; first += width) {
        const Interval tile{first, first + width};
        for (const int size : {1, 3, 4}) {
          ASSERT_TRUE(covers_exactly(query_blocks(mask.visibility(), tile, size),
                                     tile.within({0, mask.keys}), mask.queries, size, seen_by))
              << mask << ", tile " << first << "+" << width << ", size " << size;
        }
      }
    }
  }
}

}  // namespace
}  // namespace tilewise
