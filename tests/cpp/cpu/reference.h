// Plain attention and its gradients in float64, one query at a time.
#pragma once

#include <string>

#include "call.h"

namespace tilewise::test {

// Each element comes with a bound on its error: the sizes of the terms that make it, times the
// roundings that those terms meet. Padding must be exact.
class Reference {
 public:
  explicit Reference(const Call& call);

  // Describes the first of `call`'s results that is out of bounds. Empty if there is none.
  std::string first_mismatch(const Call& call) const;

 private:
  struct Expected {
    Expected() = default;
    explicit Expected(std::array<int, 4> of_shape, double initial = 0);
    i64 place(Index i) const;
    void add(Index index, double term, double error);

    std::array<int, 4> shape = {};
    std::vector<double> values, bounds;
  };
  struct Head;
  struct Pair;

  void add_score_gradient(const Masking& masking, Index at, const Pair& pair, double gradient,
                          double error);
  void add_row(const Call& call, const Head& head, int query);

  Expected out_, lse_, grad_q_, grad_k_, grad_v_, grad_sinks_, delta_;
  Expected grad_bias_, grad_gains_, grad_table_;
};

}  // namespace tilewise::test
