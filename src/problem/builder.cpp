#include "problem/builder.h"

#include <algorithm>
#include <bit>

namespace tilewise {
namespace {

std::uint8_t own_variation(Op op) {
  switch (op) {
    case Op::kScore:
      return kByScore;
    case Op::kBatch:
      return kByBatch;
    case Op::kHead:
      return kByHead;
    case Op::kQuery:
      return kByQuery;
    case Op::kKey:
      return kByKey;
    default:
      return 0;
  }
}

}  // namespace

int StepBuilder::add(Step step) {
  step.varies = own_variation(step.op);
  for (const int operand : step.inputs()) step.varies |= steps_[operand].varies;
  const Key key{step.op, step.type, step.operands, step.integer, std::bit_cast<u64>(step.real)};
  const auto [entry, is_new] = places_.try_emplace(key, size());
  if (is_new) steps_.push_back(step);
  return entry->second;
}

int StepBuilder::apply(Op op, std::initializer_list<int> operands) {
  const bool compares = Op::kLess <= op && op <= Op::kNotEqual;
  Step step{.op = op,
            .type = compares ? ValueType::kBool : steps_[*std::rbegin(operands)].type,
            .arity = static_cast<int>(operands.size())};
  std::ranges::copy(operands, step.operands.begin());
  return add(step);
}

int StepBuilder::convert(int value, ValueType type) {
  if (steps_[value].type == type) return value;
  constexpr std::array kConversions{Op::kToBool, Op::kToInteger, Op::kToReal};
  return add(
      {.op = kConversions[static_cast<int>(type)], .type = type, .arity = 1, .operands = {value}});
}

Program StepBuilder::cut(Program results) const {
  std::vector<int*> roots{&results.value};
  if (results.slope != Graph::kNone) roots.push_back(&results.slope);
  for (Scatter& scatter : results.scatters) {
    roots.insert(roots.end(), {&scatter.gather, &scatter.derivative});
  }

  std::vector<bool> needed(steps_.size());
  for (const int* root : roots) needed[*root] = true;
  for (int place = size() - 1; place >= 0; --place) {
    if (!needed[place]) continue;
    for (const int operand : steps_[place].inputs()) needed[operand] = true;
  }

  std::vector<int> renumbered(steps_.size());
  for (int place = 0; place < size(); ++place) {
    if (!needed[place]) continue;
    renumbered[place] = static_cast<int>(results.steps.size());
    Step& step = results.steps.emplace_back(steps_[place]);
    for (int i = 0; i < step.arity; ++i) step.operands[i] = renumbered[step.operands[i]];
  }
  for (int* root : roots) *root = renumbered[*root];
  return results;
}

}  // namespace tilewise
