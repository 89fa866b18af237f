#include "cpu/interpreter.h"

#include <algorithm>
#include <numeric>

namespace tilewise::cpu {
namespace {

constexpr int kSliceKeys = 8;

}  // namespace

template <class Real>
Interpreter<Real>::Interpreter(const Problem& problem, const Program& program,
                               const Kernels<Real>& kernels, Scratch& scratch)
    : problem_(problem), kernels_(kernels), scratch_(scratch) {
  for (const Step& step : program.steps) steps_.push_back(lower(step));
}

template <class Real>
auto Interpreter<Real>::lower(const Step& step) -> Value {
  const Captures& captures = *problem_.captures;
  switch (step.op) {
    case Op::kScore:
      return score_;
    case Op::kBatch:
      return batch_;
    case Op::kHead:
      return head_;
    case Op::kQuery:
      return query_;
    case Op::kKey:
      return key_;
    case Op::kReal:
      return constant(static_cast<Real>(step.real));
    case Op::kInteger:
      return constant(step.integer);
    case Op::kRealScalar:
      return constant(static_cast<Real>(captures.doubles[step.integer]));
    case Op::kIntegerScalar:
      return constant(i64{captures.integers[step.integer]});
    case Op::kGather: {
      const Capture& tensor = captures.tensors[step.integer];
      const DType dtype = problem_.functions->tensors[step.integer].dtype;
      return emit({.action = Action::kLoad, .tensor = tensor.data, .dtype = dtype}, step.type,
                  std::array{offsets(step, tensor.strides)});
    }
    default:
      std::vector<Value> operands;
      for (const int operand : step.inputs()) operands.push_back(steps_[operand]);
      return emit({.op = step.op}, step.type, operands);
  }
}

template <class Real>
auto Interpreter<Real>::offsets(const Step& gather, const i64* strides) -> Value {
  const Capture& tensor = problem_.captures->tensors[gather.integer];
  Value sum = constant(i64{0});
  for (int axis = 0; axis < gather.arity; ++axis) {
    sum = emit({.action = Action::kIndex, .size = tensor.sizes[axis], .stride = strides[axis]},
               ValueType::kInteger, std::array{steps_[gather.operands[axis]], sum});
  }
  return sum;
}

template <class Real>
auto Interpreter<Real>::row_major_offsets(const Step& gather) -> Value {
  const Capture& tensor = problem_.captures->tensors[gather.integer];
  i64 strides[Capture::kMaxRank] = {};
  i64 span = 1;
  for (int axis = gather.arity - 1; axis >= 0; --axis) {
    strides[axis] = span;
    span *= tensor.sizes[axis];
  }
  return offsets(gather, strides);
}

template <class Real>
auto Interpreter<Real>::times(Value value, Real* tile) -> Value {
  const Value factor{new_tile(tile, ValueType::kReal), Value::kBoth};
  return emit({.op = Op::kMultiply}, ValueType::kReal, std::array{value, factor});
}

template <class Real>
void Interpreter<Real>::store(Value value, void* tile) {
  const ValueType type = value.place->type;
  emit({.action = Action::kCopy}, type, std::array{value}, new_tile(tile, type));
}

template <class Real>
void Interpreter<Real>::store_bits(Value value, VisibleBits& bits) {
  emit({.action = Action::kPackBits}, ValueType::kBool, std::array{value},
       new_tile(bits.words, ValueType::kBool));
}

template <class Real>
void Interpreter<Real>::store_scores(Value value) {
  emit({.action = Action::kCopy}, ValueType::kReal, std::array{value}, score_.place);
}

template <class Real>
auto Interpreter<Real>::emit(Instruction instruction, ValueType type,
                             std::span<const Value> operands, Register* result) -> Value {
  int along = result != nullptr ? Value::kBoth : Value::kNeither;
  for (const Value& operand : operands) along |= operand.along;
  for (int i = 0; Value operand : operands) {
    if (along == Value::kBoth && operand.along == Value::kKeys) {
      const Value spread = new_value(operand.place->type, Value::kBoth);
      by_slice_.push_back(
          {.action = Action::kSpread, .result = spread.place, .operands = {operand.place}});
      operand = spread;
    }
    instruction.operands[i++] = operand.place;
  }
  instruction.result = result != nullptr ? result : new_value(type, along).place;
  (along == Value::kBoth ? by_slice_ : once_).push_back(instruction);
  return {instruction.result, along};
}

template <class Real>
auto Interpreter<Real>::new_value(ValueType type, int along) -> Value {
  const bool is_row = along != Value::kBoth;
  const int count = is_row ? kMaxKeyBlock : kSliceKeys * kPanelRows;
  i64* data = scratch_.take<i64>(count);
  std::fill_n(data, count, 0);
  registers_.push_back({data, type, is_row ? 0 : kPanelRows});
  return {&registers_.back(), along};
}

template <class Real>
Register* Interpreter<Real>::new_tile(void* data, ValueType type) {
  registers_.push_back({data, type, kPanelRows, /*whole_tile=*/true});
  return &registers_.back();
}

template <class Real>
template <class T>
auto Interpreter<Real>::constant(T value) -> Value {
  const Value row =
      new_value(std::is_integral_v<T> ? ValueType::kInteger : ValueType::kReal, Value::kNeither);
  std::fill_n(static_cast<T*>(row.place->data), kMaxKeyBlock, value);
  return row;
}

template <class Real>
void Interpreter<Real>::run(const Panel<Real>& panel, Interval keys, int queries,
                            Matrix<Real> scores) {
  const auto row = [](Value value) { return static_cast<i64*>(value.place->data); };
  const int width = greater(kPanelRows, round_up(keys.size(), kMaxLanes));
  std::fill_n(row(batch_), width, panel.group.sequence);
  std::iota(row(key_), row(key_) + width, keys.begin);
  panel.group.for_each_row(
      panel.rows, [heads = row(head_), tokens = row(query_)](int lane, int token, int head) {
        heads[lane] = head;
        tokens[lane] = token;
      });
  score_.place->data = scores.data;
  score_.place->stride = scores.stride;

  const auto execute = [&](const std::vector<Instruction>& instructions, Slice slice) {
    kernels_.execute(instructions.data(), static_cast<int>(instructions.size()), slice);
  };
  execute(once_, {0, 1, width});
  for (int key = 0; key < keys.size(); key += kSliceKeys) {
    execute(by_slice_, {key, lesser(kSliceKeys, keys.size() - key), round_up(queries, kMaxLanes)});
  }
}

template class Interpreter<float>;
template class Interpreter<double>;

}  // namespace tilewise::cpu
