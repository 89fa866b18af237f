#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <random>
#include <span>
#include <vector>

#include "rules/partial.h"
#include "rules/scores.h"

namespace tilewise {
namespace {

struct Math {
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();
  static float exp(float x) { return std::exp(x); }
  static float log(float x) { return std::log(x); }
};
using Part = Partial<float, Math>;

// A part of a row whose values are the scores' sines.
struct Row {
  Part part = {};
  float output = 0;

  void add(const Row& other) {
    const Part::Factors factors = part.merge(other.part);
    output = output * factors.own + other.output * factors.other;
  }
};

// Splits at random places, so that some parts are empty.
Row merge_as_a_tree(std::span<const float> scores, std::mt19937& random) {
  if (scores.empty()) return {};
  if (scores.size() == 1) return {{scores[0], 1}, std::sin(scores[0])};
  const std::size_t cut = random() % (scores.size() + 1);
  Row row = merge_as_a_tree(scores.first(cut), random);
  row.add(merge_as_a_tree(scores.subspan(cut), random));
  return row;
}

TEST(Partial, AnyTreeOfMergesGivesTheSoftmax) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    std::normal_distribution<float> draw(trial % 3 == 0 ? -300 : 0, trial % 2 == 0 ? 1 : 60);
    std::vector<float> scores(1 + trial % 20);
    double sum = 0;
    double output = 0;
    for (float& score : scores) {
      score = draw(random);
      sum += std::exp(double{score});
      output += std::exp(double{score}) * std::sin(score);
    }
    const Row row = merge_as_a_tree(scores, random);
    const LogSumExp<float> lse = row.part.log_sum_exp();
    ASSERT_NEAR(row.output * row.part.normalizer(), output / sum, 1e-6);
    ASSERT_NEAR(double{lse.rounded} + lse.residual, std::log(sum), 1e-6);
  }
}

TEST(Partial, AnEmptyRowGivesZeroAndMinusInfinity) {
  for (const Part other : {Part{}, Part::sink(-Math::kInfinity)}) {
    for (auto [row, added] : {std::pair{Row{}, Row{other}}, {Row{other}, Row{}}}) {
      row.add(added);
      EXPECT_EQ(row.output * row.part.normalizer(), 0);
      EXPECT_EQ(row.part.log_sum_exp().rounded, -Math::kInfinity);
      EXPECT_EQ(row.part.log_sum_exp().residual, 0);
    }
  }
}

TEST(Partial, ASinkTakesWeightAndGivesNoValue) {
  Row row{{2, 1}, 10};
  row.add({Part::sink(2)});
  EXPECT_EQ(row.output * row.part.normalizer(), 5);

  Part empty;
  empty.merge(Part::sink(-7));
  EXPECT_EQ(empty.log_sum_exp().rounded, -7);
}

TEST(Partial, TheResidualKeepsTheCountBesideAHugeMaximum) {
  for (const float max : {std::numeric_limits<float>::lowest(), 1e30F}) {
    const LogSumExp<float> lse = Part{max, 3}.log_sum_exp();
    EXPECT_FLOAT_EQ(std::exp((max - lse.rounded) - lse.residual), 1.0F / 3);
  }
}

TEST(Partial, NaNPassesThroughFromEitherSide) {
  const float nan = std::nanf("");
  for (const Part good : {Part{}, Part{1, 1}}) {
    for (const Part bad : {Part{nan, 1}, Part{0, nan}, Part{-Math::kInfinity, nan}}) {
      for (auto [own, other] : {std::pair{good, bad}, {bad, good}}) {
        own.merge(other);
        EXPECT_TRUE(std::isnan(own.normalizer())) << good.max << " with " << bad.max;
        EXPECT_TRUE(std::isnan(own.log_sum_exp().rounded));
      }
    }
  }
}

TEST(Scores, SoftcapsSlopeIsItsDerivative) {
  const auto capped = [](double score) { return softcap(std::tanh(score / 30), 30.0); };
  for (const double score : {-100.0, -1.0, 0.0, 25.0}) {
    const double rise = capped(score + 1e-4).score - capped(score - 1e-4).score;
    EXPECT_NEAR(capped(score).slope, rise / 2e-4, 1e-8);
  }
  EXPECT_EQ(capped(1e9).score, 30);
  EXPECT_EQ(alibi(1.0, 0.25, 8.0), -1);
}

}  // namespace
}  // namespace tilewise
