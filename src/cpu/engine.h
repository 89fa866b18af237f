// Which kernels each sequence of a call runs on.
#pragma once

#include <algorithm>
#include <functional>
#include <ranges>

#include "cpu/group.h"

namespace tilewise::cpu {

// The kernels for a call's element type, and those whose words are plain numbers.
template <class Real>
struct Engine : Kernels<Real> {
  Kernels<Real> plain;
  bool is_rescue = false;  // See rescue.h.

  int padded(int elements) const { return round_up(elements, this->granule); }
  int words(int elements) const { return ceil_div(elements, this->granule) * this->granule_words; }
  // Of a panel of so many rows. As a stride, it keeps a short one from crowding a few cache sets.
  int lanes(int rows) const { return round_up(padded(rows), kMaxLanes); }
  bool has_pairs() const { return this->granule > 1; }
  // Whether an operand is written where its numbers were.
  bool packs_in_place() const { return this->granule_words == 1; }

  // Whether a sequence repays this engine's packing. Keys have no say, so that a backward over a
  // part of them finds the scores that the forward did.
  bool suits(const Problem& problem, i64 queries) const {
    return problem.head_dim + problem.value_dim >= this->least_dims &&
           queries * problem.group_size() >= this->least_rows;
  }
  Engine unpacked() const { return {plain, plain}; }
};

// Calls visit(Engine<Real>).
template <class Visit>
void with_engine(const KernelSet& set, DType dtype, Visit visit) {
  if (dtype == DType::kFloat64) {
    visit(Engine<double>{set.float64, set.float64});
  } else {
    const auto& halves = dtype == DType::kBFloat16 ? set.bfloat16 : set.float16;
    visit(Engine<float>{dtype == DType::kFloat32 ? set.float32 : halves, set.plain});
  }
}

// A product's `chain` for scores, whose errors the exponential magnifies. Four chains have half the
// error of one. Results of 16 bits would not show it.
inline int score_chain(const Problem& problem, int dim) {
  if (problem.dtype != statistics_type(problem.dtype)) return kLongestChain;
  return clamp(ceil_div(dim, 4), 16, 32);
}

// Whether a pass over the call includes this sequence.
using Selection = std::function<bool(int sequence)>;

// Calls visit(engine, selection), once or twice, to cover all sequences.
template <class Real, class Visit>
void for_each_pass(const Problem& problem, const Engine<Real>& engine, Visit visit) {
  const auto suits = [&problem, &engine](int sequence) {
    return engine.suits(problem, problem.queries.extent(sequence).length);
  };
  const auto suited = std::ranges::count_if(std::views::iota(0, problem.batch), suits);
  if (suited > 0) visit(engine, Selection(suits));
  if (suited < problem.batch) {
    visit(engine.unpacked(), Selection(std::not_fn(std::cref(suits))));
  }
}

// A thread may multiply while it holds one.
class EngineLease {
 public:
  template <class Real>
  explicit EngineLease(const Kernels<Real>& kernels) : leave_(kernels.leave) {
    if (kernels.enter) kernels.enter();
  }
  ~EngineLease() {
    if (leave_ != nullptr) leave_();
  }
  EngineLease(const EngineLease&) = delete;
  EngineLease& operator=(const EngineLease&) = delete;

 private:
  void (*leave_)();
};

}  // namespace tilewise::cpu
