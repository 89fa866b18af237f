// What user functions read in one call, and the operations on which C++ and Python disagree.
#pragma once

#include "rules/basics.h"
#include "tilewise/dtype.h"

namespace tilewise {

// Where any index lands along an axis: never outside.
template <class Integer>
constexpr Integer place_along(Integer index, Integer size) {
  return clamp<Integer>(index < 0 ? index + size : index, 0, size - 1);
}

// A captured tensor. It is never empty, unless the call has no scores.
struct Capture {
  static constexpr int kMaxRank = 5;

  const void* data = nullptr;
  // Optional, in the backward: row-major, in the row statistics' type. The back end zeroes it.
  void* gradient = nullptr;
  i64 strides[kMaxRank] = {};
  int sizes[kMaxRank] = {};

  template <class Integer>
  constexpr int place(int axis, Integer index) const {
    return static_cast<int>(place_along<Integer>(index, sizes[axis]));
  }
};

// Goes whole into a kernel's parameters.
struct Captures {
  static constexpr int kMaxTensors = 16;
  static constexpr int kMaxScalars = 16;  // Of each type.
  static constexpr int kMaxInteger = 1 << 28;

  Capture tensors[kMaxTensors] = {};
  double doubles[kMaxScalars] = {};
  float floats[kMaxScalars] = {};  // The same values.
  int integers[kMaxScalars] = {};
};

// Sums, differences, products and negations of 64-bit integers wrap around.
constexpr i64 wrapping_add(i64 a, i64 b) { return static_cast<i64>(u64(a) + u64(b)); }
constexpr i64 wrapping_subtract(i64 a, i64 b) { return static_cast<i64>(u64(a) - u64(b)); }
constexpr i64 wrapping_multiply(i64 a, i64 b) { return static_cast<i64>(u64(a) * u64(b)); }

template <class Integer>
constexpr Integer floor_divide(Integer a, Integer b) {
  if (b == 0) return 0;
  if (b == -1) return static_cast<Integer>(wrapping_subtract(0, a));
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

template <class Integer>
constexpr Integer floor_remainder(Integer a, Integer b) {
  if (b == 0) return a;
  const Integer rest = b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

constexpr i64 shift_left(i64 a, i64 count) {
  return static_cast<i64>(u64(a) << clamp<i64>(count, 0, 63));
}
constexpr i64 shift_right(i64 a, i64 count) { return a >> clamp<i64>(count, 0, 63); }

template <class Real>
constexpr i64 to_integer(Real x) {
  constexpr i64 kLargest = static_cast<i64>(~u64{0} >> 1);
  constexpr Real kLimit = 0x1p63;
  if (x >= kLimit) return kLargest;
  if (x > -kLimit) return static_cast<i64>(x);
  return x < 0 ? -kLargest - 1 : 0;
}

// NaN, in either operand, passes through.
template <class T>
constexpr T minimum(T a, T b) {
  return a < b || a != a ? a : b;  // NOLINT(misc-redundant-expression)
}

template <class T>
constexpr T maximum(T a, T b) {
  return a > b || a != a ? a : b;  // NOLINT(misc-redundant-expression)
}

}  // namespace tilewise
