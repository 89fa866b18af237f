// Builds the steps that all of a graph's programs are cut from.
#pragma once

#include <initializer_list>
#include <map>
#include <tuple>

#include "problem/programs.h"

namespace tilewise {

class StepBuilder {
 public:
  // Returns the step's place: that of an earlier one, if it is alike.
  int add(Step step);

  // For operands that already have the types which Step asks for.
  int apply(Op op, std::initializer_list<int> operands);
  int real(double value) { return add({.op = Op::kReal, .real = value}); }
  int convert(int value, ValueType type);

  const Step& operator[](int place) const { return steps_[place]; }
  int size() const { return static_cast<int>(steps_.size()); }

  // d value / d input, or Graph::kNone if that is zero everywhere. Kinks follow PyTorch.
  int derivative(int value, int input);

  // Fills in the steps that the program's results need, and renumbers the results.
  Program cut(Program results) const;

 private:
  using Key = std::tuple<Op, ValueType, decltype(Step::operands), i64, u64>;

  std::vector<Step> steps_;
  std::map<Key, int> places_;
};

}  // namespace tilewise
