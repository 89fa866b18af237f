// User functions on whole tiles, against their plain evaluation one pair at a time.
#include "cpu/interpreter.h"

#include <gtest/gtest.h>

#include "../interpreter.h"
#include "variants.h"

namespace tilewise::test {
namespace {

constexpr Interval kKeys{1000, 1021};
constexpr int kLanes = 40;

// Calls check(value, plain value) for each pair of a tile, whose scores are score(0), score(1), ...
template <class Real, class Score, class Check>
void compare(const Graph& graph, const cpu::Kernels<Real>& kernels, Score score, Check check) {
  const Programs programs = make_programs(graph);
  const std::array tensor{5, -7, INT_MAX, 0, INT_MIN, 1 << 30};
  Problem problem;
  problem.heads = 6;
  problem.key_heads = 2;
  problem.queries.tokens = problem.keys.tokens = 2000;
  problem.functions = &programs;
  problem.captures = std::make_shared<Captures>(
      Captures{.tensors = {{tensor.data(), nullptr, {1}, {6}}}, .integers = {-37}});

  cpu::Scratch scratch;
  cpu::Panel<Real> panel;
  panel.assign(problem, cpu::Group::of(problem, 3, 1), {3008, kLanes});
  const auto tile = cpu::panel_matrix<Real>(scratch, kKeys.size());
  for (int i = 0; i < kKeys.size() * cpu::kPanelRows; ++i) tile.data[i] = score(i);
  cpu::Interpreter<Real> function(problem, programs.score, kernels, scratch);
  function.store_scores(function.step(programs.score.value));
  function.run(panel, kKeys, kLanes, tile);

  panel.group.for_each_row(panel.rows, [&](int lane, int token, int head) {
    for (int key = 0; key < kKeys.size(); key += 4) {
      const plain::Point point{static_cast<Real>(score(key * cpu::kPanelRows + lane)),
                               {3, head, token, kKeys.begin + key}};
      check(tile[key][lane],
            plain::run(programs.score, point, *problem.captures)[programs.score.value].real);
    }
  });
}

TEST(CpuInterpreter, RandomIntegerFunctions) {
  std::mt19937 random(first_seed());
  for (int i = 0; i < random_cases() && !HasFailure(); ++i) {
    const Variant& variant = variants()[i % variants().size()];
    compare(
        plain::random_integer_graph(random), variant.kernels.float64, [](int) { return 0; },
        [&](double got, double wanted) { ASSERT_EQ(got, wanted) << variant.name << ' ' << i; });
  }
}

// Both signs over many magnitudes, and the special values.
double awkward_score(int i) {
  constexpr std::array kSpecial{0.0, 1.0, -1.0, HUGE_VAL, -HUGE_VAL, double{NAN}, 1e-30, 1e30};
  return i < 8 ? kSpecial[i] : std::sin(i) * std::ldexp(1, i % 19 - 13);
}

template <class Real>
void expect_accurate(Op op, const Variant& variant, const cpu::Kernels<Real>& kernels) {
  Graph graph;
  const int score = graph.add(Op::kScore);
  graph.score = op < Op::kAdd ? graph.add(op, {score}) : graph.add(op, {score, graph.real(3)});
  compare(graph, kernels, awkward_score, [&](Real got, double wanted) {
    // An exponential's argument is rounded, in base 2.
    const bool grows = op == Op::kExp || op == Op::kSigmoid;
    const double places = 4 + (grows ? std::abs(std::log(wanted)) : 0);
    const double bound = places * std::numeric_limits<Real>::epsilon() * std::abs(wanted);
    EXPECT_TRUE(got == static_cast<Real>(wanted) || std::abs(got - wanted) <= bound ||
                (std::isnan(got) && std::isnan(wanted)))
        << variant.name << " op " << static_cast<int>(op) << ": " << got << " for " << wanted;
  });
}

TEST(CpuInterpreter, EachRealOperation) {
  for (const Variant& variant : variants()) {
    for (auto op = static_cast<int>(Op::kToBool); op <= static_cast<int>(Op::kNotEqual); ++op) {
      if (Op(op) == Op::kNot || Op(op) == Op::kFloorDivide || Op(op) == Op::kRemainder) continue;
      expect_accurate(Op(op), variant, variant.kernels.plain);
      expect_accurate(Op(op), variant, variant.kernels.float64);
    }
  }
}

}  // namespace
}  // namespace tilewise::test
