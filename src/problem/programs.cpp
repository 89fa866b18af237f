// From the caller's graph to programs: validation, types, and derivatives.
#include "problem/programs.h"

#include <algorithm>
#include <bit>

#include "problem/builder.h"
#include "problem/message.h"

namespace tilewise {
namespace {

using enum ValueType;

constexpr std::size_t kMaxNodes = 4096;

// In the order of Op.
constexpr std::array kOperations =
    std::to_array<std::string_view>({"score",      "batch",        "head",
                                     "query",      "key",          "real",
                                     "integer",    "real_scalar",  "integer_scalar",
                                     "gather",     "to_bool",      "to_integer",
                                     "to_real",    "not",          "negate",
                                     "abs",        "floor",        "exp",
                                     "exp2",       "log",          "log2",
                                     "log1p",      "sqrt",         "tanh",
                                     "sigmoid",    "sin",          "cos",
                                     "atan",       "erf",          "add",
                                     "subtract",   "multiply",     "divide",
                                     "power",      "floor_divide", "remainder",
                                     "minimum",    "maximum",      "less",
                                     "less_equal", "equal",        "not_equal",
                                     "and",        "or",           "xor",
                                     "shift_left", "shift_right",  "where"});
static_assert(kOperations.size() == static_cast<std::size_t>(Op::kWhere) + 1);

ValueType type_of(DType dtype) {
  if (dtype == DType::kBool) return kBool;
  return dtype == DType::kInt32 || dtype == DType::kInt64 ? kInteger : kReal;
}

void check_tensors(const std::vector<TensorKind>& tensors) {
  if (tensors.size() > Captures::kMaxTensors) {
    refuse("functions can capture at most ", Captures::kMaxTensors, " tensors, but capture ",
           tensors.size(), ".");
  }
  for (const TensorKind& tensor : tensors) {
    if (tensor.dtype == DType::kFloat8E4M3 || size_of(tensor.dtype) == 0) {
      refuse<TypeError>("a captured tensor cannot be ", tensor.dtype, ".");
    }
    if (tensor.rank < 0 || tensor.rank > Capture::kMaxRank) {
      refuse("a captured tensor has at most ", Capture::kMaxRank, " axes, not ", tensor.rank, ".");
    }
  }
}

// Turns each node into steps, with explicit conversions.
class Lowering {
 public:
  Lowering(const Graph& graph, StepBuilder& steps) : graph_(graph), steps_(steps) {
    for (const Node& node : graph.nodes) {
      check(node);
      places_.push_back(lower(node));
    }
  }

  int root(const char* name, int node) const {
    if (node < 0 || node >= std::ssize(places_)) {
      refuse("the graph has ", places_.size(), " nodes, but its ", name, " is node ", node, ".");
    }
    return places_[node];
  }

 private:
  void check(const Node& node) const {
    const auto place = std::ssize(places_);
    if (node.op > Op::kWhere) refuse("node ", place, " has an unknown operation.");
    const bool is_scalar = node.op == Op::kRealScalar || node.op == Op::kIntegerScalar;
    const i64 captures = is_scalar ? Captures::kMaxScalars : std::ssize(graph_.tensors);
    if ((is_scalar || node.op == Op::kGather) && (node.integer < 0 || node.integer >= captures)) {
      refuse("node ", place, " reads capture ", node.integer, ", but there are ", captures, ".");
    }
    if (std::ssize(node.operands) != arity(node)) {
      refuse("node ", place, " needs ", arity(node), " operands, but has ", node.operands.size(),
             ".");
    }
    for (const int operand : node.operands) {
      if (operand < 0 || operand >= place) {
        refuse("operands must be earlier nodes, but node ", place, " uses node ", operand, ".");
      }
    }
  }

  int arity(const Node& node) const {
    if (node.op == Op::kGather) return graph_.tensors[node.integer].rank;
    if (node.op < Op::kGather) return 0;
    if (node.op < Op::kAdd) return 1;
    return node.op < Op::kWhere ? 2 : 3;
  }

  int lower(const Node& node) {
    const Op op = node.op;
    if (op < Op::kGather) return leaf(node);
    if (op == Op::kGather) return gather(node);
    const auto operand = [&](int i, ValueType type) {
      return steps_.convert(places_[node.operands[i]], type);
    };
    const ValueType type = operand_type(node);
    if (op <= Op::kToReal || (op == Op::kFloor && type != kReal)) return operand(0, type);
    if (op == Op::kWhere) {
      return steps_.apply(op, {operand(0, kBool), operand(1, type), operand(2, type)});
    }
    const int a = operand(0, type);
    if (op < Op::kAdd) return steps_.apply(op, {a});
    const int b = operand(1, type);
    if (type != kReal || (op != Op::kFloorDivide && op != Op::kRemainder)) {
      return steps_.apply(op, {a, b});
    }
    const int quotient = steps_.apply(Op::kFloor, {steps_.apply(Op::kDivide, {a, b})});
    if (op == Op::kFloorDivide) return quotient;
    return steps_.apply(Op::kSubtract, {a, steps_.apply(Op::kMultiply, {b, quotient})});
  }

  ValueType operand_type(const Node& node) const {
    const Op op = node.op;
    ValueType widest = kBool;
    for (const int operand : std::span(node.operands).subspan(op == Op::kWhere ? 1 : 0)) {
      widest = std::max(widest, steps_[places_[operand]].type);
    }
    if (op == Op::kToBool) return kBool;
    if (op == Op::kToInteger) return kInteger;
    if (op == Op::kToReal || (Op::kExp <= op && op <= Op::kErf)) return kReal;
    if (op == Op::kDivide || op == Op::kPower) return kReal;
    const bool is_bitwise = op == Op::kNot || (Op::kAnd <= op && op <= Op::kShiftRight);
    if (is_bitwise && widest == kReal) {
      refuse<TypeError>("logic and shifts need bools or integers, but node ", places_.size(),
                        " has a real operand.");
    }
    const bool keeps_bool = op == Op::kWhere || (is_bitwise && op <= Op::kXor);
    return keeps_bool ? widest : std::max(widest, kInteger);
  }

  int leaf(const Node& node) {
    if (node.op == Op::kReal) return steps_.real(node.real);
    const bool is_real = node.op == Op::kScore || node.op == Op::kRealScalar;
    return steps_.add({.op = node.op,
                       .type = is_real ? kReal : kInteger,
                       .integer = node.op >= Op::kInteger ? node.integer : 0});
  }

  int gather(const Node& node) {
    Step step{.op = Op::kGather,
              .type = type_of(graph_.tensors[node.integer].dtype),
              .integer = node.integer};
    for (const int operand : node.operands) {
      if (steps_[places_[operand]].type != kInteger) {
        refuse<TypeError>("a captured tensor must be indexed with integers, but index ", step.arity,
                          " of tensor ", node.integer, " is a bool or a real.");
      }
      step.operands[step.arity++] = places_[operand];
    }
    return steps_.add(step);
  }

  const Graph& graph_;
  StepBuilder& steps_;
  std::vector<int> places_;  // Each node's step.
};

Program mask_program(const StepBuilder& steps, int value) {
  if (steps[value].type != kBool) refuse<TypeError>("the mask function must give a bool.");
  if ((steps[value].varies & kByScore) != 0) refuse("the mask function cannot read the score.");
  return steps.cut({.value = value});
}

void add_score_programs(StepBuilder& steps, int value, Programs& programs) {
  Program results{.value = value};
  programs.score = steps.cut(results);
  results.slope = steps.derivative(value, steps.add({.op = Op::kScore}));
  if (results.slope == Graph::kNone) results.slope = steps.real(0);
  programs.slope = steps.cut(results);
  for (int place = 0; place <= value; ++place) {
    if (steps[place].op != Op::kGather || steps[place].type != kReal) continue;
    const int derivative = steps.derivative(value, place);
    if (derivative != Graph::kNone) results.scatters.push_back({place, derivative});
  }
  programs.gradients = steps.cut(results);
}

// Counts the scalars, and hashes. The derivatives follow from the rest.
void summarize(Programs& programs) {
  const auto mix = [&](auto word) {  // SplitMix64's finaliser.
    u64 x = (programs.hash ^ static_cast<u64>(word)) + 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    programs.hash = x ^ x >> 31;
  };
  for (const Program* program : {&programs.mask, &programs.score}) {
    mix(program->steps.size());
    for (const Step& step : program->steps) {
      mix(step.op);
      mix(step.integer);
      mix(std::bit_cast<u64>(step.real));
      for (const int operand : step.inputs()) mix(operand);
      const int count = static_cast<int>(step.integer % Captures::kMaxScalars) + 1;
      if (step.op == Op::kRealScalar) programs.reals = std::max(programs.reals, count);
      if (step.op == Op::kIntegerScalar) programs.integers = std::max(programs.integers, count);
    }
  }
  for (const TensorKind& tensor : programs.tensors) {
    mix(tensor.dtype);
    mix(tensor.rank);
  }
}

}  // namespace

Op op_named(std::string_view name) {
  const auto* const found = std::ranges::find(kOperations, name);
  if (found == kOperations.end()) refuse("there is no operation named '", name, "'.");
  return static_cast<Op>(found - kOperations.begin());
}

Programs make_programs(const Graph& graph) {
  if (graph.nodes.size() > kMaxNodes) {
    refuse("functions can have at most ", kMaxNodes, " operations, but have ", graph.nodes.size(),
           ".");
  }
  check_tensors(graph.tensors);
  StepBuilder steps;
  const Lowering lowering(graph, steps);
  Programs programs;
  programs.tensors = graph.tensors;
  if (graph.mask != Graph::kNone) {
    programs.mask = mask_program(steps, lowering.root("mask", graph.mask));
  }
  if (graph.score != Graph::kNone) {
    add_score_programs(steps, steps.convert(lowering.root("score", graph.score), kReal), programs);
  }
  summarize(programs);
  return programs;
}

Functions::Functions(const Graph& graph)
    : programs_(std::make_shared<const Programs>(make_programs(graph))) {}

}  // namespace tilewise
