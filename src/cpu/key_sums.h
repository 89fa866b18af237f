// The backward's dK and dV while they are summed.
#pragma once

#include <algorithm>
#include <array>
#include <functional>

#include "cpu/operands.h"
#include "cpu/schedule.h"

namespace tilewise::cpu {

// One band's, before the scale and dropout's scale.
template <class Real>
class KeySums {
 public:
  // A group of one tile has done with each block before the next, so all its blocks share a place.
  KeySums(const BackwardProblem& problem, const Engine<Real>& engine, Scratch& scratch,
          const Band& band, bool is_shared)
      : problem_(problem),
        engine_(engine),
        is_shared_(is_shared),
        rows_(lesser(engine.padded(band.group.keys.length),
                     band.count == 1 && band.tiles() == 1 ? engine.key_block : kMaxTokens)),
        k_(scratch.dense_matrix<Real>(rows_, problem.head_dim)),
        v_(scratch.dense_matrix<Real>(rows_, problem.value_dim)) {}

  bool is_shared() const { return is_shared_; }  // Among threads.
  Matrix<Real> k(int key) const { return k_.from(key % rows_); }
  Matrix<Real> v(int key) const { return v_.from(key % rows_); }

  void zero(Interval block) const {
    clear(k(block.begin), engine_.padded(block.size()));
    clear(v(block.begin), engine_.padded(block.size()));
  }

  void add(const KeySums& other, Interval keys) const {
    const auto add_rows = [&](Matrix<Real> to, Matrix<Real> from) {
      std::transform(to.data, to[keys.size()], from.data, to.data, std::plus{});
    };
    add_rows(k(keys.begin), other.k(keys.begin));
    add_rows(v(keys.begin), other.v(keys.begin));
  }

  void store(const Group& group, Interval block) const {
    RowFinder finder;
    std::array<Real, kMaxKeyBlock> factors;
    const auto store_rows = [&](Matrix<Real> sums, double factor, const View& view, int dim) {
      std::fill_n(factors.begin(), block.size(), static_cast<Real>(factor));
      engine_.store_rows(sums, factors.data(), finder.keys(view, dim, group, block));
    };
    store_rows(k(block.begin), problem_.scale, problem_.grad_k, problem_.head_dim);
    store_rows(v(block.begin), problem_.dropout.keep_scale, problem_.grad_v, problem_.value_dim);
  }

 private:
  const BackwardProblem& problem_;
  const Engine<Real>& engine_;
  bool is_shared_;
  int rows_;
  Matrix<Real> k_, v_;
};

// Holds a product back while the next may continue it along the sum. On AMX, a deeper product
// loads and stores its C less often.
template <class Real>
class JoinedProduct {
 public:
  explicit JoinedProduct(const Engine<Real>& engine) : engine_(engine) {}

  void add(const Product<Real>& next) {
    if (held_.depth > 0 && next.c.data == held_.c.data && next.rows == held_.rows &&
        next.a.data == held_.a.data + held_.depth && next.b.data == held_.b[held_.depth]) {
      held_.depth += next.depth;
      return;
    }
    finish();
    held_ = next;
  }

  void finish() {
    if (held_.depth > 0) engine_.multiply(held_);
    held_.depth = 0;
  }

 private:
  const Engine<Real>& engine_;
  Product<Real> held_;
};

}  // namespace tilewise::cpu
