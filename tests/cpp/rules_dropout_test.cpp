// Each statistic is scaled to be standard normal if the weights are dropped independently.
#include <gtest/gtest.h>

#include <bitset>
#include <cmath>
#include <vector>

#include "rules/dropout.h"

namespace tilewise {
namespace {

constexpr int kSide = 512;
constexpr double kSigmas = 4.5;  // A true normal passes 99.999% of the time.
using Line = std::bitset<kSide>;

struct Draw {
  double rate = 0.5;
  u64 seed = 0;
  u64 offset = 0;
  int sequence = 0;
  int head = 0;
  int head_offset = 0;
  int first_position = 0;
  bool transposed = false;
};

// A set bit is a dropped weight.
std::vector<Line> mask_of(const Draw& draw) {
  const DropoutRule rule = DropoutRule::of(draw.rate, draw.head_offset);
  const DropoutTickets tickets(rule, draw.seed, draw.offset, draw.sequence, draw.head);
  std::vector<Line> lines(kSide);
  for (int i = 0; i < kSide; ++i) {
    for (int j = 0; j < kSide; ++j) {
      (draw.transposed ? lines[j][i] : lines[i][j]) =
          !rule.keeps(tickets.query(draw.first_position + i), tickets.key(draw.first_position + j));
    }
  }
  return lines;
}

double sigmas(double hits, double trials, double chance) {
  return (hits - trials * chance) / std::sqrt(trials * chance * (1 - chance));
}

double count(const std::vector<Line>& lines) {
  double total = 0;
  for (const Line& line : lines) total += static_cast<double>(line.count());
  return total;
}

double correlation(const Line& a, const Line& b, double rate) {
  const auto size = [](const Line& line) { return static_cast<double>(line.count()); };
  return (size(a & b) - rate * (size(a) + size(b)) + rate * rate * kSide) /
         (rate * (1 - rate) * std::sqrt(kSide));
}

TEST(Dropout, TheThresholdIsExactToTwoToTheMinusThirty) {
  for (const double rate : {0.0, 0x1p-16, 0.1, 0.5, 1 - 0x1p-16, 1.0}) {
    EXPECT_NEAR(DropoutRule::of(rate, 0).threshold * 0x1p-32, rate, 0x1p-30);
  }
  EXPECT_FALSE(DropoutRule::of(0, 0));
  EXPECT_DOUBLE_EQ(DropoutRule::of(0.2, 0).keep_scale, 1.25);
  EXPECT_EQ(DropoutRule::of(1, 0).keep_scale, 0);
}

TEST(Dropout, DropsAtItsRate) {
  constexpr int kSeeds = 16;
  for (const double rate : {0x1p-16, 0.01, 0.1, 0.5, 0.9}) {
    double dropped = 0;
    for (u64 seed = 0; seed < kSeeds; ++seed) dropped += count(mask_of({rate, seed}));
    EXPECT_NEAR(sigmas(dropped, kSeeds * kSide * kSide, rate), 0, kSigmas) << rate;
  }
}

TEST(Dropout, EachRowAndColumnIsBinomial) {
  for (const bool transposed : {false, true}) {
    double squares = 0;
    for (const Line& line :
         mask_of({.rate = 0.1, .first_position = -200, .transposed = transposed})) {
      squares += std::pow(sigmas(static_cast<double>(line.count()), kSide, 0.1), 2);
    }
    EXPECT_NEAR((squares - kSide) / std::sqrt(2 * kSide), 0, kSigmas);
  }
}

// The sum of squared correlations over all pairs of lines is also the sum, over every 2 x 2
// rectangle, of the product of its corners. A mask made of products could fail just there.
TEST(Dropout, AllPairsOfLinesAndAllRectanglesAreUncorrelated) {
  constexpr double kPairs = kSide * (kSide - 1.0) / 2;
  for (u64 seed = 0; seed < 4; ++seed) {
    const auto lines = mask_of({.seed = seed, .transposed = seed % 2 == 1});
    double squares = 0;
    double largest = 0;
    for (int a = 0; a < kSide; ++a) {
      for (int b = 0; b < a; ++b) {
        const double z = correlation(lines[a], lines[b], 0.5);
        squares += z * z;
        largest = std::max(largest, std::abs(z));
      }
    }
    EXPECT_NEAR((squares - kPairs) / std::sqrt(2 * kPairs), 0, kSigmas);
    EXPECT_LT(largest, 6.5);
  }
}

TEST(Dropout, NeighbouringSquaresShowEveryPatternAtItsChance) {
  for (const double rate : {0.1, 0.5}) {
    std::vector<double> seen(16);
    for (u64 seed = 0; seed < 8; ++seed) {
      const auto lines = mask_of({rate, seed});
      for (int i = 0; i < kSide; i += 2) {
        for (int j = 0; j < kSide; j += 2) {
          ++seen[lines[i][j] + 2 * lines[i][j + 1] + 4 * lines[i + 1][j] + 8 * lines[i + 1][j + 1]];
        }
      }
    }
    for (int pattern = 0; pattern < 16; ++pattern) {
      const auto dropped = static_cast<double>(std::bitset<4>(pattern).count());
      const double chance = std::pow(rate, dropped) * std::pow(1 - rate, 4 - dropped);
      EXPECT_NEAR(sigmas(seen[pattern], 2 * kSide * kSide, chance), 0, kSigmas) << pattern;
    }
  }
}

TEST(Dropout, EveryPartOfTheStateGivesAnUnrelatedMask) {
  const std::vector<Draw> draws{{},
                                {.seed = 1},
                                {.seed = 1ULL << 32},
                                {.offset = 1},
                                {.offset = 1ULL << 32},
                                {.sequence = 1},
                                {.head = 1},
                                {.first_position = 1},
                                {.transposed = true}};
  std::vector<std::vector<Line>> masks;
  for (const Draw& draw : draws) {
    const auto mask = mask_of(draw);
    for (const auto& earlier : masks) {
      double sum = 0;
      for (int i = 0; i < kSide; ++i) sum += correlation(mask[i], earlier[i], 0.5);
      // A mask and its transpose agree on the diagonal, and hold every other pair twice.
      const bool mirrored = draw.transposed && &earlier == masks.data();
      const double z =
          mirrored ? (sum / std::sqrt(kSide) - 1) / std::sqrt(2) : sum / std::sqrt(kSide);
      EXPECT_NEAR(z, 0, kSigmas);
    }
    masks.push_back(mask);
  }
}

TEST(Dropout, AShardOfHeadsSeesTheWholeProblemsMask) {
  EXPECT_EQ(mask_of({.head = 2, .head_offset = 3}), mask_of({.head = 5}));
}

}  // namespace
}  // namespace tilewise
