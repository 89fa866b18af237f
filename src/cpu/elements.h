// Single elements of the caller's tensors, at any alignment, and the rows that no sequence uses.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>

#include "cpu/group.h"
#include "rules/partial.h"

namespace tilewise::cpu {

template <class Real>
struct ScalarMath {
  static constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
  static Real exp(Real x) { return std::exp(x); }
  static Real log(Real x) { return std::log(x); }
};

template <class Real>
using RowPartial = Partial<Real, ScalarMath<Real>>;

template <class T>
T read(const char* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void write(char* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Of any float type. Writing rounds to the nearest, and a float8 saturates.
double read_real(DType dtype, const char* from);
void write_real(DType dtype, char* to, double value);

// A query's entry in a row statistic. One that was not given reads as 0, and ignores writes.
template <class Real>
Real read_statistic(const View& view, const Group& group, int token, int head) {
  return view ? read<Real>(address(view, group.sequence, group.queries.begin + token, head)) : 0;
}

template <class Real>
void write_statistic(const View& view, const Group& group, int token, int head, Real value) {
  if (view) write(address(view, group.sequence, group.queries.begin + token, head), value);
}

// A head's ALiBi slope or sink, from any float type.
inline double read_head_value(const View& view, int sequence, int head) {
  return read_real(view.dtype, address(view, sequence, 0, head));
}

// What a key head's stored keys or values must be multiplied by.
inline double descale(const View& view, int sequence, int key_head) {
  return view ? read_head_value(view, sequence, key_head) : 1;
}

// Fills the rows that belong to no sequence. Only a row statistic can take a value other than 0.
void fill_padding(const View& view, const Layout& layout, int batch, int heads, int dim,
                  double value = 0);

}  // namespace tilewise::cpu
