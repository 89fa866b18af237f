#include <gtest/gtest.h>

#include <array>
#include <climits>
#include <map>

#include "rules/masks.h"
#include "rules/rotary.h"

namespace tilewise {
namespace {

template <std::size_t kSize>
Indices indices_of(const std::array<i64, kSize>& values) {
  return {values.data(), 1, DType::kInt64};
}

// Two sequences, in pages of 4 slots. The second uses the table's first row.
class PagedCache : public testing::Test {
 protected:
  std::array<i64, 2> lengths{7, 3};
  std::array<i64, 2> padding{5, 0};
  std::array<i64, 2> entries{1, 0};
  std::array<i64, 3> new_offsets{0, 2, 3};
  std::array<i64, 6> table{4, -1, -1, -1, 2, 0};
  const Layout keys{.tokens = 12,
                    .lengths = indices_of(lengths),
                    .left_padding = indices_of(padding),
                    .entries = indices_of(entries),
                    .entry_count = 2,
                    .pages = {indices_of(table), 3, 4, 5},
                    .appended = {3, indices_of(new_offsets)}};

  LayoutFault::Kind fault_with(i64& field, i64 value) {
    std::swap(field, value);
    const LayoutFault fault = keys.fault(0);
    field = value;
    return fault.kind;
  }
};

TEST_F(PagedCache, FindsEachRow) {
  EXPECT_FALSE(keys.fault(0) || keys.fault(1));
  EXPECT_EQ(keys.extent(0).begin, 5);
  EXPECT_EQ(keys.extent(0).length, 4);
  EXPECT_EQ(keys.append_extent(1).begin, 3);
  EXPECT_EQ(keys.append_extent(1).length, 1);
  EXPECT_EQ(keys.slot(0, 7).entry, 2);
  EXPECT_EQ(keys.slot(0, 7).token, 3);
  EXPECT_EQ(keys.slot(0, 8).entry, 0);
  EXPECT_EQ(keys.slot(1, 3).entry, 4);
}

TEST_F(PagedCache, NamesEachFault) {
  EXPECT_EQ(fault_with(lengths[0], 10), LayoutFault::kNone);
  EXPECT_EQ(fault_with(lengths[0], 11), LayoutFault::kAppendOutside);
  EXPECT_EQ(fault_with(lengths[0], LLONG_MAX), LayoutFault::kLengthOutside);
  EXPECT_EQ(fault_with(padding[0], 10), LayoutFault::kPaddingOutside);
  EXPECT_EQ(fault_with(padding[0], 3), LayoutFault::kPageOutside);
  EXPECT_EQ(fault_with(entries[0], 2), LayoutFault::kEntryOutside);
  EXPECT_EQ(fault_with(table[5], 5), LayoutFault::kPageOutside);
  EXPECT_EQ(fault_with(table[5], 1LL << 32), LayoutFault::kPageOutside);
  EXPECT_EQ(fault_with(new_offsets[1], 4), LayoutFault::kNewOffsetOutside);
  EXPECT_EQ(fault_with(new_offsets[0], 3), LayoutFault::kNewOffsetsFall);
}

TEST_F(PagedCache, RotaryTablesMustCoverQueriesAndNewKeys) {
  RotaryRule rotary{.pairs = 2, .table_rows = 9};
  EXPECT_FALSE(rotary.fault({.tokens = 2}, keys, 0));
  EXPECT_EQ(rotary.fault({.tokens = 3}, keys, 0).value, 9);
  rotary.queries_advance = false;
  EXPECT_FALSE(rotary.fault({.tokens = 3}, keys, 0));
  rotary.table_rows = 8;
  EXPECT_TRUE(rotary.fault({.tokens = 1}, keys, 0));
}

TEST(BlockLists, SkipAndReportWhatIsOutside) {
  std::array counts{2, 3, 9};
  std::array blocks{3, 0, 77, 1, 4, -1, 2, 2, 2};
  const BlockMaskRule mask{
      .block_queries = 8,
      .block_keys = 8,
      .query_blocks = 3,
      .key_blocks = 4,
      .full = {
          {counts.data(), DType::kInt32, 0, 0, 1}, {blocks.data(), DType::kInt32, 0, 0, 3, 1}, 3}};
  const auto visits = [&](int row) {
    std::map<int, int> found;
    mask.for_each_block(0, 0, row, [&](int block, BlockState) { ++found[block]; });
    return found;
  };
  EXPECT_EQ(visits(0), (std::map<int, int>{{0, 1}, {3, 1}}));
  EXPECT_EQ(visits(1), (std::map<int, int>{{1, 1}}));
  EXPECT_EQ(visits(2), (std::map<int, int>{{2, 3}}));
  EXPECT_FALSE(mask.fault(0, 0, 0));
  EXPECT_EQ(mask.fault(0, 0, 1).kind, LayoutFault::kBlockOutside);
  EXPECT_EQ(mask.fault(0, 0, 2).kind, LayoutFault::kBlockCountOutside);
}

}  // namespace
}  // namespace tilewise
