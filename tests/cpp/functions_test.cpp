#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <climits>
#include <functional>

#include "cuda/embedded.h"
#include "cuda/emit.h"
#include "cuda/nvrtc.h"
#include "interpreter.h"
#include "problem/ranges.h"
#include "tilewise/error.h"

namespace tilewise {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

int arity_of(Op op) { return op < Op::kAdd ? 1 : 2 + (op == Op::kWhere ? 1 : 0); }
bool is_bitwise(Op op) { return op == Op::kNot || (Op::kAnd <= op && op <= Op::kShiftRight); }

std::vector<Op> operations() {
  std::vector<Op> all;
  for (int op = static_cast<int>(Op::kToBool); op <= static_cast<int>(Op::kWhere); ++op) {
    all.push_back(static_cast<Op>(op));
  }
  return all;
}

TEST(Functions, DerivativesMatchDifferences) {
  for (const Op op : operations()) {
    if (is_bitwise(op)) continue;
    Graph graph{.tensors = {{DType::kFloat64, 1}}};
    const int score = graph.add(Op::kScore);
    const int read = graph.gather(0, {graph.add(Op::kKey)});
    std::vector operands{graph.add(Op::kMultiply, {score, read}),
                         graph.add(Op::kAdd, {score, read}), score};
    operands.resize(arity_of(op));
    graph.score = graph.add(Op::kMultiply, {graph.add(op, operands), graph.add(Op::kExp, {read})});
    const Programs programs = make_programs(graph);

    for (const double x : {0.37, 4.3}) {
      const auto at = [&](const Program& program, double given, double element) {
        const Captures captures{.tensors = {{.data = &element, .sizes = {1}}}};
        return plain::run(program, {given}, captures);
      };
      const auto value = [&](double given, double element) {
        return at(programs.score, given, element).back().real;
      };
      const double h = 1e-6;
      const double by_score = (value(x + h, 1.4) - value(x - h, 1.4)) / (2 * h);
      const double by_element = (value(x, 1.4 + h) - value(x, 1.4 - h)) / (2 * h);
      ASSERT_EQ(programs.gradients.scatters.size(), 1);
      EXPECT_NEAR(at(programs.slope, x, 1.4)[programs.slope.slope].real, by_score,
                  1e-6 * (1 + std::abs(by_score)))
          << static_cast<int>(op);
      EXPECT_NEAR(at(programs.gradients, x, 1.4)[programs.gradients.scatters[0].derivative].real,
                  by_element, 1e-6 * (1 + std::abs(by_element)))
          << static_cast<int>(op);
    }
  }
}

TEST(Functions, TheBranchNotTakenCannotSpoilTheSlope) {
  Graph graph;
  const int score = graph.add(Op::kScore);
  graph.score = graph.add(Op::kWhere, {graph.add(Op::kLess, {graph.real(0), score}),
                                       graph.add(Op::kSqrt, {score}), score});
  const Program slope = make_programs(graph).slope;
  EXPECT_EQ(plain::run(slope, {-4}, {})[slope.slope].real, 1);
}

TEST(Functions, IntegersStayInTheirRanges) {
  std::mt19937 random(1);
  const std::array elements{INT_MIN, INT_MAX, -1, 5};
  Captures captures{.tensors = {{.data = elements.data(), .strides = {1}, .sizes = {4}}}};
  const auto up_to = [&](int most) {
    return std::array{0, 1, most, static_cast<int>(random() % most)}[random() % 4];
  };
  for (int trial = 0; trial < 3000; ++trial) {
    const Programs programs = make_programs(plain::random_integer_graph(random));
    const std::vector<Range> ranges = integer_ranges(programs.score, programs);
    for (int sample = 0; sample < 20; ++sample) {
      captures.integers[0] = up_to(2 * Captures::kMaxInteger) - Captures::kMaxInteger;
      const plain::Point point{0, {up_to(1 << 30), up_to(1 << 30), up_to(1 << 29), up_to(1 << 29)}};
      const auto values = plain::run(programs.score, point, captures);
      for (std::size_t i = 0; i < values.size(); ++i) {
        const auto value = static_cast<double>(values[i].integer);
        ASSERT_TRUE(ranges[i].low <= value && value <= ranges[i].high) << trial << ", step " << i;
      }
    }
  }
}

TEST(Functions, IntegerDivisionIsPythons) {
  for (int a = -9; a <= 9; ++a) {
    for (int b = -4; b <= 4; ++b) {
      EXPECT_EQ(floor_divide(a, b), b == 0 ? 0 : std::floor(1.0 * a / b));
      EXPECT_EQ(floor_remainder(a, b), a - b * floor_divide(a, b));
    }
  }
  EXPECT_EQ(floor_divide(LLONG_MIN, -1LL), LLONG_MIN);
}

Graph window(const std::function<int(Graph&)>& width) {
  Graph graph;
  const int distance = graph.add(Op::kSubtract, {graph.add(Op::kQuery), graph.add(Op::kKey)});
  graph.mask = graph.add(Op::kLess, {graph.add(Op::kAbs, {distance}), width(graph)});
  return graph;
}

TEST(Functions, TheHashFollowsWhatIsComputed) {
  const auto hash = [](i64 width, bool with_unused_node) {
    return make_programs(window([&](Graph& graph) {
             if (with_unused_node) graph.add(Op::kHead);
             return graph.integer(width);
           }))
        .hash;
  };
  EXPECT_EQ(hash(5, false), hash(5, true));
  EXPECT_NE(hash(5, false), hash(6, false));
}

TEST(Functions, BadGraphsAreNamed) {
  const auto expect = [](const std::function<int(Graph&)>& width, const char* message) {
    EXPECT_THAT([&] { Functions{window(width)}; }, ThrowsMessage<Error>(HasSubstr(message)));
  };
  expect([](Graph&) { return 99; }, "uses node 99");
  expect([](Graph& g) { return g.add(Op::kScore); }, "cannot read the score");
  expect([](Graph& g) { return g.add(Op::kAdd, {0}); }, "needs 2 operands");
  expect([](Graph& g) { return g.gather(0, {0}); }, "reads capture 0");
  expect([](Graph& g) { return g.integer_scalar(16); }, "reads capture 16");
  expect([](Graph& g) { return g.add(Op::kNot, {g.real(1)}); }, "real operand");
  expect([](Graph& g) { return g.add(static_cast<Op>(200)); }, "unknown operation");
}

// Every operation on every type that it takes, and a gather of every element type.
Graph everything() {
  Graph graph;
  const int key = graph.add(Op::kKey);
  const int wide = graph.add(Op::kMultiply, {key, graph.integer_scalar(0)});
  const int flag = graph.mask = graph.add(Op::kLess, {key, graph.add(Op::kQuery)});
  const int real = graph.score = graph.add(Op::kAdd, {graph.add(Op::kScore), graph.real_scalar(0)});
  const auto include = [&](int node) { graph.score = graph.add(Op::kAdd, {graph.score, node}); };
  for (const Op op : operations()) {
    for (const int x : {flag, key, wide, real}) {
      if (x != real || !is_bitwise(op)) include(graph.add(op, std::vector(arity_of(op), x)));
    }
  }
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64,
                            DType::kInt32, DType::kInt64, DType::kBool}) {
    const int place = static_cast<int>(graph.tensors.size());
    std::vector indices{wide, key, graph.integer(-1)};
    indices.resize(place % 4);
    graph.tensors.push_back({dtype, place % 4});
    include(graph.gather(place, indices));
  }
  return graph;
}

void expect_compiles(const std::string& functions) {
  const std::string source = functions + R"(
    using F = tilewise::UserFunctions;
    __global__ void use(const __grid_constant__ tilewise::Captures c, float* x, int4 i) {
      if (F::visible(c, i.x, i.y, i.z, i.w)) x[0] = F::score(c, x[0], i.x, i.y, i.z, i.w);
      x[1] = F::slope(c, x[1], i.x, i.y, i.z, i.w);
      F::add_gradients(c, x[2], x[3], i.x, i.y, i.z, i.w);
    })";
  std::vector<const char*> texts;
  std::vector<const char*> names;
  for (const cuda::EmbeddedFile& file : cuda::embedded_files()) {
    texts.push_back(file.text);
    names.push_back(file.name);
  }
  const cuda::Nvrtc& nvrtc = cuda::nvrtc();
  nvrtcProgram program = nullptr;
  nvrtc.create_program(&program, source.c_str(), "functions.cu", static_cast<int>(texts.size()),
                       texts.data(), names.data());
  const std::array options{"-arch=sm_90a", "-std=c++20", "-default-device"};
  const nvrtcResult status = nvrtc.compile_program(program, options.size(), options.data());
  std::size_t size = 0;
  nvrtc.get_log_size(program, &size);
  std::string log(size, ' ');
  nvrtc.get_log(program, log.data());
  nvrtc.destroy_program(&program);
  EXPECT_EQ(status, NVRTC_SUCCESS) << log;
}

TEST(Emit, EverythingCompiles) {
  expect_compiles(cuda::emit_user_functions(make_programs(everything()), false));
  expect_compiles(cuda::emit_user_functions(make_programs(everything()), true));
  expect_compiles(cuda::emit_user_functions(make_programs({}), false));
}

TEST(Emit, AWindowNeedsNo64BitIntegers) {
  const Graph graph = window([](Graph& g) { return g.integer_scalar(0); });
  EXPECT_THAT(cuda::emit_user_functions(make_programs(graph), false),
              testing::Not(HasSubstr("i64")));
}

}  // namespace
}  // namespace tilewise
