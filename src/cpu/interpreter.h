// Runs a user's function on a tile of scores.
//
// What varies only by query, or only by key, is computed once for the tile, as a single row. The
// rest goes a few keys at a time, so that its registers stay in the first-level cache.
#pragma once

#include <deque>
#include <vector>

#include "cpu/instructions.h"
#include "cpu/panel.h"

namespace tilewise::cpu {

template <class Real>
class Interpreter {
 public:
  // A register, and which ways its contents change.
  struct Value {
    enum Along { kNeither = 0, kQueries = 1, kKeys = 2, kBoth = 3 };
    Register* place = nullptr;
    int along = kNeither;
  };

  Interpreter(const Problem& problem, const Program& program, const Kernels<Real>& kernels,
              Scratch& scratch);

  // These add to what run() does, in order.
  Value step(int place) const { return steps_[place]; }
  Value times(Value value, Real* tile);
  // Where a gather's elements lie in a row-major tensor of the same shape.
  Value row_major_offsets(const Step& gather);
  void store(Value value, void* tile);
  void store_bits(Value value, VisibleBits& bits);
  void store_scores(Value value);

  void run(const Panel<Real>& panel, Interval keys, int queries, Matrix<Real> scores = {});

 private:
  Value lower(const Step& step);
  Value offsets(const Step& gather, const i64* strides);
  Value emit(Instruction instruction, ValueType type, std::span<const Value> operands,
             Register* result = nullptr);
  Value new_value(ValueType type, int along);
  Register* new_tile(void* data, ValueType type);
  template <class T>
  Value constant(T value);

  const Problem& problem_;
  const Kernels<Real>& kernels_;
  Scratch& scratch_;
  std::deque<Register> registers_;
  std::vector<Instruction> once_, by_slice_;
  std::vector<Value> steps_;
  Value score_ = {new_tile(nullptr, ValueType::kReal), Value::kBoth};
  Value batch_ = new_value(ValueType::kInteger, Value::kNeither);
  Value head_ = new_value(ValueType::kInteger, Value::kQueries);
  Value query_ = new_value(ValueType::kInteger, Value::kQueries);
  Value key_ = new_value(ValueType::kInteger, Value::kKeys);
};

}  // namespace tilewise::cpu
