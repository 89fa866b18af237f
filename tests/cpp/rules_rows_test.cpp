#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <limits>
#include <vector>

#include "rules/rows.h"

namespace tilewise {
namespace {

constexpr int kTokens = 3;
constexpr int kBatch = 2;

bool has_fault(const Layout& layout) { return layout.fault(0) || layout.fault(1); }

// Whether the sequences and their padding share out the rows, each exactly once.
bool partitions_rows(const Layout& layout) {
  std::array<int, std::size_t{kBatch} * kTokens> claims{};
  const auto claim = [&](int sequence, Interval rows) {
    for (int row = rows.begin; row < rows.end; ++row) {
      ++claims.at(layout.packed() ? row : sequence * kTokens + row);
    }
  };
  claim(0, layout.padding_before_first());
  for (int sequence = 0; sequence < kBatch; ++sequence) {
    const Extent extent = layout.extent(sequence);
    claim(sequence, {extent.begin, extent.begin + extent.length});
    claim(sequence, layout.padding_after(sequence, kBatch));
  }
  const int rows = layout.packed() ? kTokens : kBatch * kTokens;
  return std::ranges::count(claims, 1) == rows && std::ranges::max(claims) == 1;
}

// Every tuple of indices: those in range, those just outside, and those that wrap in 32 bits.
std::vector<std::vector<i64>> all_tuples(int size) {
  if (size == 0) return {{}};
  std::vector<std::vector<i64>> tuples;
  for (const auto& shorter : all_tuples(size - 1)) {
    for (const i64 last : {-1LL, 0LL, 1LL, 2LL, 3LL, 4LL, (1LL << 32) + 1,
                           std::numeric_limits<i64>::min(), std::numeric_limits<i64>::max()}) {
      tuples.push_back(shorter);
      tuples.back().push_back(last);
    }
  }
  return tuples;
}

Indices indices(const std::vector<i64>& values) { return {values.data(), 1, DType::kInt64}; }

TEST(Layout, DenseLengthsAreValidExactlyWhenTheyFit) {
  EXPECT_TRUE(partitions_rows({.tokens = kTokens}));
  for (const auto& lengths : all_tuples(kBatch)) {
    const Layout layout{.tokens = kTokens, .lengths = indices(lengths)};
    const bool valid = std::ranges::min(lengths) >= 0 && std::ranges::max(lengths) <= kTokens;
    ASSERT_EQ(has_fault(layout), !valid);
    ASSERT_TRUE(!valid || (partitions_rows(layout) && layout.extent(1).length == lengths[1]));
  }
}

TEST(Layout, PackedSequencesAreValidExactlyWhenTheyRiseAndFit) {
  const auto all_lengths = all_tuples(kBatch);
  for (const auto& offsets : all_tuples(kBatch + 1)) {
    Layout layout{.tokens = kTokens, .offsets = indices(offsets)};
    const bool rises = offsets[0] >= 0 && std::ranges::is_sorted(offsets) && offsets[2] <= kTokens;
    ASSERT_EQ(has_fault(layout), !rises);
    ASSERT_TRUE(!rises || (partitions_rows(layout) && layout.extent(1).begin == offsets[1] &&
                           layout.extent(1).length == offsets[2] - offsets[1]));
    for (const auto& lengths : all_lengths) {
      layout.lengths = indices(lengths);
      const bool valid = rises && std::ranges::min(lengths) >= 0 &&
                         lengths[0] <= offsets[1] - offsets[0] &&
                         lengths[1] <= offsets[2] - offsets[1];
      ASSERT_EQ(has_fault(layout), !valid);
      ASSERT_TRUE(!valid || (partitions_rows(layout) && layout.extent(1).length == lengths[1]));
    }
  }
}

TEST(Indices, FollowTheirStrideAndType) {
  const std::array<int, 5> narrow{1, 2, 3, 4, -5};
  EXPECT_EQ((Indices{narrow.data(), 2, DType::kInt32}[2]), -5);
  EXPECT_EQ((Indices{&narrow[4], -1, DType::kInt32}[3]), 2);
}

TEST(View, OffsetsHaveSixtyFourBits) {
  const View view{.batch_stride = 1LL << 31, .token_stride = 1 << 12, .head_stride = -128};
  EXPECT_EQ(view.offset(3, 1 << 20, 2), (3LL << 31) + (1LL << 32) - 256);
}

}  // namespace
}  // namespace tilewise
