// Score and mask functions that the caller defines, as expressions over a score and its indices.
//
//   Graph graph;  // A sliding window whose width is given with each call.
//   const int distance = graph.add(Op::kSubtract, {graph.add(Op::kQuery), graph.add(Op::kKey)});
//   graph.mask = graph.add(Op::kLess, {graph.add(Op::kAbs, {distance}), graph.integer_scalar(0)});
//   const Functions functions(graph);
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "tilewise/tensor.h"

namespace tilewise {

// A value is a bool, a 64-bit integer, or a real in the scores' type. Mixed operands are promoted
// in that order, and arithmetic takes a bool as an integer. No operation traps.
enum class Op : std::uint8_t {
  // No operands. The head is the query's; query and key are rows of q and k, counted from 0.
  kScore,
  kBatch,
  kHead,
  kQuery,
  kKey,
  kReal,           // Node::real.
  kInteger,        // Node::integer.
  kRealScalar,     // Captured::reals[Node::integer].
  kIntegerScalar,  // Captured::integers[Node::integer].

  // Captured::tensors[Node::integer], with one integer operand for each axis. A negative index
  // counts from the end, and one that is still outside is clamped.
  kGather,

  // One operand.
  kToBool,
  kToInteger,  // Towards zero; saturates; NaN gives 0.
  kToReal,
  kNot,  // Bitwise, for an integer.
  kNegate,
  kAbs,
  kFloor,
  kExp,
  kExp2,
  kLog,
  kLog2,
  kLog1p,
  kSqrt,
  kTanh,
  kSigmoid,
  kSin,
  kCos,
  kAtan,
  kErf,

  // Two operands.
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,       // Always real.
  kPower,        // Always real.
  kFloorDivide,  // As in Python. An integer divisor of 0 gives 0.
  kRemainder,    // As in Python: a - b * floor_divide(a, b).
  kMinimum,      // NaN passes through.
  kMaximum,
  kLess,
  kLessEqual,
  kEqual,
  kNotEqual,
  kAnd,  // Bitwise, for integers.
  kOr,
  kXor,
  kShiftLeft,  // The count is clamped to [0, 63].
  kShiftRight,

  kWhere,  // A condition, the value if true, and the value if false.
};

struct Node {
  Op op = Op::kScore;
  std::vector<int> operands = {};  // Places of earlier nodes.
  std::int64_t integer = 0;
  double real = 0;
};

// What a graph knows of a captured tensor. Sizes, strides and values come with each call.
struct TensorKind {
  DType dtype = DType::kFloat32;  // Any but float8.
  int rank = 0;
};

// Each method appends a node, and returns its place.
struct Graph {
  static constexpr int kNone = -1;

  std::vector<Node> nodes = {};
  std::vector<TensorKind> tensors = {};
  int score = kNone;  // The node that replaces the score. Minus infinity hides the key.
  int mask = kNone;   // The bool node that is true where the query sees the key. Has no kScore.

  int add(Node node) {
    nodes.push_back(std::move(node));
    return static_cast<int>(nodes.size()) - 1;
  }
  int add(Op op, std::vector<int> operands = {}) { return add({op, std::move(operands)}); }
  int real(double value) { return add({.op = Op::kReal, .real = value}); }
  int integer(std::int64_t value) { return add({.op = Op::kInteger, .integer = value}); }
  int real_scalar(int place) { return add({.op = Op::kRealScalar, .integer = place}); }
  int integer_scalar(int place) { return add({.op = Op::kIntegerScalar, .integer = place}); }
  int gather(int tensor, std::vector<int> indices) {
    return add({Op::kGather, std::move(indices), tensor});
  }
};

// What the functions read, in one call. New values, sizes and strides compile nothing.
struct Captured {
  std::span<const Tensor> tensors = {};  // At most 16, on the inputs' device.
  std::span<const double> reals = {};    // At most 16.
  std::span<const int> integers = {};    // At most 16, each between -2^28 and 2^28.
};

struct Programs;

// A graph, validated and differentiated. Make it once, and use it in many calls, from any thread.
class Functions {
 public:
  Functions() = default;  // None.
  explicit Functions(const Graph& graph);

  const Programs* programs() const { return programs_.get(); }

 private:
  std::shared_ptr<const Programs> programs_;
};

}  // namespace tilewise
