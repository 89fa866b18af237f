// Plain evaluation of a program, in 64 bits, and random graphs to try it on.
#pragma once

#include <cmath>
#include <random>
#include <vector>

#include "problem/programs.h"

namespace tilewise::plain {

// A bool is an integer.
struct Value {
  i64 integer = 0;
  double real = 0;
};

struct Point {
  double score = 0;
  std::array<int, 4> indices = {};  // Batch, head, query, key.
};

inline double apply_real(Op op, double a, double b) {
  switch (op) {
    case Op::kNegate:
      return -a;
    case Op::kAbs:
      return std::abs(a);
    case Op::kFloor:
      return std::floor(a);
    case Op::kExp:
      return std::exp(a);
    case Op::kExp2:
      return std::exp2(a);
    case Op::kLog:
      return std::log(a);
    case Op::kLog2:
      return std::log2(a);
    case Op::kLog1p:
      return std::log1p(a);
    case Op::kSqrt:
      return std::sqrt(a);
    case Op::kTanh:
      return std::tanh(a);
    case Op::kSigmoid:
      return 1 / (1 + std::exp(-a));
    case Op::kSin:
      return std::sin(a);
    case Op::kCos:
      return std::cos(a);
    case Op::kAtan:
      return std::atan(a);
    case Op::kErf:
      return std::erf(a);
    case Op::kAdd:
      return a + b;
    case Op::kSubtract:
      return a - b;
    case Op::kMultiply:
      return a * b;
    case Op::kDivide:
      return a / b;
    case Op::kPower:
      return std::pow(a, b);
    case Op::kMinimum:
      return minimum(a, b);
    default:
      return maximum(a, b);
  }
}

inline i64 apply_integer(Op op, i64 a, i64 b) {
  switch (op) {
    case Op::kNot:
      return ~a;
    case Op::kNegate:
      return wrapping_subtract(0, a);
    case Op::kAbs:
      return a < 0 ? wrapping_subtract(0, a) : a;
    case Op::kAdd:
      return wrapping_add(a, b);
    case Op::kSubtract:
      return wrapping_subtract(a, b);
    case Op::kMultiply:
      return wrapping_multiply(a, b);
    case Op::kFloorDivide:
      return floor_divide(a, b);
    case Op::kRemainder:
      return floor_remainder(a, b);
    case Op::kMinimum:
      return minimum(a, b);
    case Op::kMaximum:
      return maximum(a, b);
    case Op::kAnd:
      return a & b;
    case Op::kOr:
      return a | b;
    case Op::kXor:
      return a ^ b;
    case Op::kShiftLeft:
      return shift_left(a, b);
    default:
      return shift_right(a, b);
  }
}

template <class T>
bool compare(Op op, T a, T b) {
  if (op == Op::kLess) return a < b;
  return op == Op::kLessEqual ? a <= b : (a == b) == (op == Op::kEqual);
}

// Real tensors are float64, and integer ones int32.
inline Value gather(const Step& step, const std::vector<Value>& values, const Captures& captures) {
  const Capture& tensor = captures.tensors[step.integer];
  i64 offset = 0;
  for (int axis = 0; axis < step.arity; ++axis) {
    offset += tensor.place(axis, values[step.operands[axis]].integer) * tensor.strides[axis];
  }
  if (step.type == ValueType::kReal)
    return {.real = static_cast<const double*>(tensor.data)[offset]};
  return {static_cast<const int*>(tensor.data)[offset]};
}

inline Value operate(const Step& step, bool on_reals, const std::vector<Value>& values) {
  const Value a = values[step.operands[0]];
  const Value b = values[step.operands[1]];
  if (step.op == Op::kWhere) return a.integer != 0 ? b : values[step.operands[2]];
  if (step.op == Op::kToBool) return {(on_reals ? a.real != 0 : a.integer != 0) ? 1 : 0};
  if (step.op == Op::kToInteger) return {on_reals ? to_integer(a.real) : a.integer};
  if (step.op == Op::kToReal) return {.real = static_cast<double>(a.integer)};
  if (Op::kLess <= step.op && step.op <= Op::kNotEqual) {
    return {(on_reals ? compare(step.op, a.real, b.real) : compare(step.op, a.integer, b.integer))
                ? 1
                : 0};
  }
  if (on_reals) return {.real = apply_real(step.op, a.real, b.real)};
  const i64 result = apply_integer(step.op, a.integer, b.integer);
  return {step.type == ValueType::kBool ? result & 1 : result};
}

// Every step's value.
inline std::vector<Value> run(const Program& program, const Point& point,
                              const Captures& captures) {
  std::vector<Value> values;
  for (const Step& step : program.steps) {
    Value value{step.integer, step.op == Op::kScore ? point.score : step.real};
    if (Op::kBatch <= step.op && step.op <= Op::kKey) {
      value.integer = point.indices[static_cast<int>(step.op) - static_cast<int>(Op::kBatch)];
    }
    if (step.op == Op::kRealScalar) value.real = captures.doubles[step.integer];
    if (step.op == Op::kIntegerScalar) value.integer = captures.integers[step.integer];
    if (step.op == Op::kGather) value = gather(step, values, captures);
    if (step.op > Op::kGather) {
      value = operate(step, program.steps[step.operands[0]].type == ValueType::kReal, values);
    }
    values.push_back(value);
  }
  return values;
}

// Integer operations on the indices, a scalar, constants, and an int32 vector. The last is the
// score.
inline Graph random_integer_graph(std::mt19937& random) {
  constexpr std::array kOps{
      Op::kNot,         Op::kNegate,    Op::kAbs,        Op::kAdd,     Op::kSubtract, Op::kMultiply,
      Op::kFloorDivide, Op::kRemainder, Op::kMinimum,    Op::kMaximum, Op::kAnd,      Op::kOr,
      Op::kXor,         Op::kShiftLeft, Op::kShiftRight, Op::kLess,    Op::kWhere,    Op::kGather};
  Graph graph{.tensors = {{DType::kInt32, 1}}};
  for (const Op leaf : {Op::kBatch, Op::kHead, Op::kQuery, Op::kKey, Op::kIntegerScalar})
    graph.add(leaf);
  for (const i64 constant : {-1LL, 0LL, 3LL, 64LL, -(1LL << 31), 1LL << 62})
    graph.integer(constant);
  for (int i = 0; i < 5; ++i) {
    const Op op = kOps[random() % kOps.size()];
    std::vector<int> operands(op < Op::kAdd ? 1 : 2 + (op == Op::kWhere ? 1 : 0));
    for (int& operand : operands) operand = static_cast<int>(random() % graph.nodes.size());
    if (i > 0) operands[random() % operands.size()] = graph.score;
    graph.score = graph.add(Op::kToInteger, {graph.add(op, operands)});
  }
  return graph;
}

}  // namespace tilewise::plain
