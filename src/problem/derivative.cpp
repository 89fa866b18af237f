// Symbolic differentiation, in forward mode: kWhere then drops the branch that it did not take,
// where reverse mode would multiply that branch's infinities by zero.
#include <algorithm>
#include <numbers>

#include "problem/builder.h"

namespace tilewise {
namespace {

constexpr int kZero = Graph::kNone;

class Differentiator {
 public:
  explicit Differentiator(StepBuilder& steps) : steps_(steps) {}

  // The derivative of step y, given those of the steps before it.
  int of(int y, const std::vector<int>& known) {
    const Step step = steps_[y];
    const auto is_constant = [&](int operand) { return known[operand] == kZero; };
    if (step.type != ValueType::kReal || std::ranges::all_of(step.inputs(), is_constant)) {
      return kZero;
    }
    const int a = step.operands[0];
    const int b = step.operands[1];
    if (step.op == Op::kWhere) return where(a, known[b], known[step.operands[2]]);
    if (step.arity == 1) return times(known[a], unary_slope(step.op, a, y));
    return binary(step.op, a, b, y, known[a], known[b]);
  }

 private:
  // y = op(x).
  int unary_slope(Op op, int x, int y) {
    switch (op) {
      case Op::kNegate:
        return negate(one_);
      case Op::kAbs:
        return where(less(zero_, x), one_, where(less(x, zero_), negate(one_), zero_));
      case Op::kExp:
        return y;
      case Op::kExp2:
        return times(y, steps_.real(std::numbers::ln2));
      case Op::kLog:
        return over(one_, x);
      case Op::kLog2:
        return over(steps_.real(std::numbers::log2e), x);
      case Op::kLog1p:
        return over(one_, plus(one_, x));
      case Op::kSqrt:
        return over(steps_.real(0.5), y);
      case Op::kTanh:
        return minus(one_, times(y, y));
      case Op::kSigmoid:
        return times(y, minus(one_, y));
      case Op::kSin:
        return steps_.apply(Op::kCos, {x});
      case Op::kCos:
        return negate(steps_.apply(Op::kSin, {x}));
      case Op::kAtan:
        return over(one_, plus(one_, times(x, x)));
      case Op::kErf:
        return times(steps_.real(2 * std::numbers::inv_sqrtpi),
                     steps_.apply(Op::kExp, {negate(times(x, x))}));
      default:
        return kZero;  // kFloor.
    }
  }

  // y = op(a, b).
  int binary(Op op, int a, int b, int y, int da, int db) {
    switch (op) {
      case Op::kAdd:
        return plus(da, db);
      case Op::kSubtract:
        return minus(da, db);
      case Op::kMultiply:
        return plus(times(da, b), times(db, a));
      case Op::kDivide:
        return over(minus(da, times(db, y)), b);
      case Op::kPower: {
        const int by_base = times(b, steps_.apply(Op::kPower, {a, minus(b, one_)}));
        const int by_exponent = times(y, steps_.apply(Op::kLog, {a}));
        return plus(times(da, where(is_zero(b), zero_, by_base)),
                    times(db, where(is_zero(a), zero_, by_exponent)));
      }
      default: {  // kMinimum and kMaximum. A tie gives each operand half.
        const int tied = times(plus(da, db), steps_.real(0.5));
        const int first_wins = op == Op::kMinimum ? less(a, b) : less(b, a);
        return where(steps_.apply(Op::kEqual, {a, b}), tied, where(first_wins, da, db));
      }
    }
  }

  int less(int a, int b) { return steps_.apply(Op::kLess, {a, b}); }
  int is_zero(int a) { return steps_.apply(Op::kEqual, {a, zero_}); }
  int negate(int a) { return a == kZero ? kZero : steps_.apply(Op::kNegate, {a}); }
  int over(int a, int b) { return a == kZero ? kZero : steps_.apply(Op::kDivide, {a, b}); }

  int plus(int a, int b) {
    if (a == kZero || b == kZero) return a == kZero ? b : a;
    return steps_.apply(Op::kAdd, {a, b});
  }
  int minus(int a, int b) {
    if (a == kZero || b == kZero) return a == kZero ? negate(b) : a;
    return steps_.apply(Op::kSubtract, {a, b});
  }
  int times(int a, int b) {
    if (a == kZero || b == kZero) return kZero;
    if (a == one_ || b == one_) return a == one_ ? b : a;
    return steps_.apply(Op::kMultiply, {a, b});
  }
  int where(int condition, int a, int b) {
    if (a == b) return a;
    return steps_.apply(Op::kWhere, {condition, a == kZero ? zero_ : a, b == kZero ? zero_ : b});
  }

  StepBuilder& steps_;
  const int zero_ = steps_.real(0);
  const int one_ = steps_.real(1);
};

}  // namespace

int StepBuilder::derivative(int value, int input) {
  if (input > value) return kZero;
  Differentiator differentiator(*this);
  std::vector<int> known(value + 1, kZero);
  known[input] = real(1);
  for (int place = input + 1; place <= value; ++place) {
    known[place] = differentiator.of(place, known);
  }
  return known[value];
}

}  // namespace tilewise
