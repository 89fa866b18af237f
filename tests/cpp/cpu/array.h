// A tensor of any type and strides, with a guard band on each side. Its bytes start as NaN, and all
// but its elements' must stay so: a stray write shows there, and a stray read spoils the results.
#pragma once

#include <array>
#include <functional>
#include <random>
#include <vector>

#include "problem/problem.h"

namespace tilewise::test {

using Random = std::mt19937_64;

inline int between(Random& random, int low, int high) {
  return low + static_cast<int>(random() % (high - low + 1));
}

template <class T>
T one_of(Random& random, std::initializer_list<T> choices) {
  return choices.begin()[random() % choices.size()];
}

// In [-2, 2).
inline double uniform(Random& random) { return static_cast<double>(random() >> 11) * 0x1p-51 - 2; }

enum class Strides { kContiguous, kHeadsFirst, kGappedAndUnaligned, kReversed };

struct Index {
  int batch, token, head, column;

  Index at(int other_column) const { return {batch, token, head, other_column}; }
};

class Array {
 public:
  Array() = default;
  Array(DType dtype, std::array<int, 4> shape, Strides strides = Strides::kContiguous);

  View view();
  ScoreView score_view();  // Tokens are queries, and columns are keys.
  DType dtype() const { return dtype_; }
  const std::array<int, 4>& shape() const { return shape_; }
  Index broadcast(Index index) const;
  double get(Index index) const;
  void set(Index index, double value);
  void for_each(const std::function<void(Index)>& visit) const;
  const std::vector<char>& bytes() const { return bytes_; }
  bool gaps_are_untouched() const;

 private:
  i64 byte_of(Index index) const;

  DType dtype_ = DType::kFloat32;
  std::array<int, 4> shape_ = {};
  std::array<i64, 4> strides_ = {};
  i64 origin_ = 0;
  std::vector<char> bytes_;
};

}  // namespace tilewise::test
