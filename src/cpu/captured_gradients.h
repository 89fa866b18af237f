// One thread's share of the gradients of a score function's captured tensors.
#pragma once

#include <atomic>
#include <vector>

#include "cpu/interpreter.h"

namespace tilewise::cpu {

template <class Real>
class CapturedGradients {
 public:
  // Has `function` store what each of the program's scatters needs.
  void attach(const BackwardProblem& problem, Interpreter<Real>& function, int key_block,
              Scratch& scratch) {
    const Program& program = problem.functions->gradients;
    for (const Scatter& scatter : program.scatters) {
      const Step& gather = program.steps[scatter.gather];
      const Capture& tensor = problem.captures->tensors[gather.integer];
      if (tensor.gradient == nullptr) continue;
      i64 elements = 1;
      for (int axis = 0; axis < gather.arity; ++axis) elements *= tensor.sizes[axis];
      const Target& target = targets_.emplace_back(
          Target{static_cast<Real*>(tensor.gradient),
                 std::vector<double>(elements <= kMaxPrivate ? elements : 0),
                 panel_matrix<i64>(scratch, key_block), panel_matrix<Real>(scratch, key_block)});
      function.store(function.row_major_offsets(gather), target.offsets.data);
      function.store(function.step(scatter.derivative), target.derivatives.data);
    }
  }

  // For the tile that the function ran on last.
  void add(Matrix<Real> grad_new_scores, int keys, int queries) {
    for (Target& target : targets_) {
      const auto scatter = [&](auto add_to) {
        for (int key = 0; key < keys; ++key) {
          for (int lane = 0; lane < queries; ++lane) {
            const Real grad = grad_new_scores[key][lane];
            if (grad != 0) add_to(target.offsets[key][lane], grad * target.derivatives[key][lane]);
          }
        }
      };
      if (target.sums.empty()) {
        scatter([&](i64 offset, Real term) { target.add_shared(offset, term); });
      } else {
        scatter([sums = target.sums.data()](i64 offset, Real term) { sums[offset] += term; });
      }
    }
  }

  void finish() {
    for (Target& target : targets_) {
      for (i64 i = 0; i < std::ssize(target.sums); ++i) {
        if (target.sums[i] != 0) target.add_shared(i, static_cast<Real>(target.sums[i]));
      }
    }
  }

 private:
  // An element of a small tensor gets many terms. So each thread sums its own first, in float64.
  static constexpr i64 kMaxPrivate = 1 << 20;

  struct Target {
    Real* gradient;
    std::vector<double> sums;
    Matrix<i64> offsets;
    Matrix<Real> derivatives;

    void add_shared(i64 offset, Real term) const {
      std::atomic_ref(gradient[offset]).fetch_add(term, std::memory_order_relaxed);
    }
  };

  std::vector<Target> targets_;
};

}  // namespace tilewise::cpu
