#include "problem/ranges.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace tilewise {
namespace {

constexpr Range kAny;
constexpr Range kInt32{INT_MIN, INT_MAX};

// What may wrap around may be anything.
Range spanning(std::initializer_list<double> values) {
  const auto [low, high] = std::minmax(values);
  return low < -0x1p52 || high > 0x1p52 ? kAny : Range{low, high};
}

double magnitude(Range range) { return std::max(-range.low, range.high); }

Range of_leaf(const Step& step) {
  switch (step.op) {
    case Op::kBatch:
    case Op::kHead:
      return {0, 0x1p30};
    case Op::kQuery:
    case Op::kKey:
      return {0, 0x1p29};
    case Op::kInteger:
      return spanning({static_cast<double>(step.integer)});
    default:
      return {-Captures::kMaxInteger, Captures::kMaxInteger};
  }
}

Range of_operation(Op op, Range a, Range b, Range c) {
  switch (op) {
    case Op::kNot:
      return spanning({-a.low - 1, -a.high - 1});
    case Op::kNegate:
      return spanning({-a.low, -a.high});
    case Op::kAbs:
      return spanning({0, magnitude(a)});
    case Op::kAdd:
      return spanning({a.low + b.low, a.high + b.high});
    case Op::kSubtract:
      return spanning({a.low - b.high, a.high - b.low});
    case Op::kMultiply:
      return spanning({a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high});
    case Op::kFloorDivide:
      if (b.low < 1) return spanning({-magnitude(a), magnitude(a)});
      if (magnitude(a) > 0x1p52) return kAny;
      return spanning({0, std::floor(a.low / b.low), std::ceil(a.high / b.low)});
    case Op::kRemainder:
      return b.low >= 1 ? spanning({0, b.high - 1}) : spanning({a.low, a.high, b.low, b.high, 0});
    case Op::kMinimum:
      return {std::min(a.low, b.low), std::min(a.high, b.high)};
    case Op::kMaximum:
      return {std::max(a.low, b.low), std::max(a.high, b.high)};
    case Op::kAnd:
    case Op::kOr:
    case Op::kXor:
      return a.is_narrow() && b.is_narrow() ? kInt32 : kAny;
    case Op::kShiftRight:
      return spanning({0, a.low, a.high});
    case Op::kWhere:
      return {std::min(b.low, c.low), std::max(b.high, c.high)};
    default:
      return kAny;
  }
}

}  // namespace

std::vector<Range> integer_ranges(const Program& program, const Programs& programs) {
  std::vector<Range> ranges(program.steps.size());
  for (std::size_t place = 0; place < ranges.size(); ++place) {
    const Step& step = program.steps[place];
    const auto operand = [&](int i) { return ranges[step.operands[i]]; };
    if (step.type != ValueType::kInteger) {
      ranges[place] = step.type == ValueType::kBool ? Range{0, 1} : kAny;
    } else if (step.op < Op::kGather) {
      ranges[place] = of_leaf(step);
    } else if (step.op == Op::kGather) {
      ranges[place] = programs.tensors[step.integer].dtype == DType::kInt32 ? kInt32 : kAny;
    } else if (step.op == Op::kToInteger) {
      ranges[place] = operand(0);
    } else {
      ranges[place] = of_operation(step.op, operand(0), operand(1), operand(2));
    }
  }
  return ranges;
}

}  // namespace tilewise
