// exp, log and tanh, to within a few units in the last place.
#pragma once

#include <numbers>

#include "cpu/vector/vectors.h"

namespace tilewise::cpu {

// (e^x - 1) / x by its Taylor series, for |x| up to 0.7.
template <class V>
TILEWISE_INLINE typename V::Vec exp_slope(typename V::Vec x) {
  using Real = typename V::Real;
  constexpr int kTerms = sizeof(Real) == 4 ? 9 : 17;
  double coefficient = 1;
  TILEWISE_UNROLL
  for (int n = 2; n <= kTerms; ++n) coefficient /= n;
  auto sum = V::splat(static_cast<Real>(coefficient));
  TILEWISE_UNROLL
  for (int n = kTerms; n > 1; --n) {
    coefficient *= n;
    sum = V::fma(sum, x, V::splat(static_cast<Real>(coefficient)));
  }
  return sum;
}

// kCoarse is for weights that are about to become bfloat16.
enum class Accuracy { kFull, kCoarse };

// 2^f for f in [0, 1], and exactly 1 at 0. The float polynomials are minimax in relative error.
template <class V, Accuracy kAccuracy>
TILEWISE_INLINE typename V::Vec exp2_fraction(typename V::Vec f) {
  const auto horner = [f](auto first, auto... rest) {
    auto sum = V::splat(first);
    ((sum = V::fma(sum, f, V::splat(rest))), ...);
    return sum;
  };
  if constexpr (sizeof(typename V::Real) == 8) {
    const auto x = f * std::numbers::ln2;
    return V::fma(x, exp_slope<V>(x), V::splat(1));
  } else if constexpr (kAccuracy == Accuracy::kFull) {  // Within 9e-8.
    return horner(0.00186713045F, 0.00901702952F, 0.0557999137F, 0.24016445F, 0.693151312F, 1.F);
  } else {  // Within 3e-6.
    return horner(0.0134266875F, 0.0522424689F, 0.241280207F, 0.693044845F, 1.F);
  }
}

// 0 at -infinity, and NaN at NaN.
template <class V, Accuracy kAccuracy = Accuracy::kFull>
TILEWISE_INLINE typename V::Vec exp2(typename V::Vec t) {
  return V::exp2_by(t, [](typename V::Vec f) { return exp2_fraction<V, kAccuracy>(f); });
}

template <class V>
TILEWISE_INLINE typename V::Vec exp(typename V::Vec x) {
  return exp2<V>(x * std::numbers::log2e_v<typename V::Real>);
}

// tanh |x| = g / (g + 2), where g = e^(2|x|) - 1 comes from the series while it is small.
template <class V>
TILEWISE_INLINE typename V::Vec tanh(typename V::Vec x) {
  using Real = typename V::Real;
  const auto doubled = V::min(V::splat(40), V::max(-x, x) * 2);
  const auto growth = doubled < Real{0.7} ? doubled * exp_slope<V>(doubled) : exp<V>(doubled) - 1;
  const auto size = growth / (growth + 2);
  return x < 0 ? -size : size;
}

enum class Base { kE, kTwo };

// x = m 2^e with m near 1. For s = (m - 1) / (m + 1), log m = 2 atanh(s) = 2 (s + s^3 / 3 + ...).
template <class V>
TILEWISE_INLINE typename V::Vec log(typename V::Vec x, Base base) {
  using Real = typename V::Real;
  using Vec = typename V::Vec;
  using Mask = typename V::Mask;
  constexpr int kFractionBits = std::numeric_limits<Real>::digits - 1;
  constexpr int kTerms = sizeof(Real) == 4 ? 5 : 11;
  const auto is_tiny = x < std::numeric_limits<Real>::min();
  const auto bits = V::template as<Mask>(is_tiny ? V::max(x, Vec{}) * Real{0x1p64} : x);
  const Mask exponent =
      (bits - V::template as<Mask>(V::splat(std::numbers::sqrt2_v<Real> / 2))) >> kFractionBits;
  const auto m = V::template as<Vec>(bits - (exponent << kFractionBits));
  const Vec e = __builtin_convertvector(exponent, Vec) - (is_tiny ? V::splat(64) : Vec{});

  const Vec s = (m - 1) / (m + 1);
  Vec series = {};
  TILEWISE_UNROLL
  for (int n = kTerms - 1; n > 0; --n) series = (series + Real{2} / (2 * n + 1)) * (s * s);
  const Vec log_m = V::fma(series, s, s + s);
  const Vec result = base == Base::kE ? V::fma(e, V::splat(std::numbers::ln2_v<Real>), log_m)
                                      : V::fma(log_m, V::splat(std::numbers::log2e_v<Real>), e);
  const Vec outside =
      x == 0 ? V::splat(-V::kInfinity) : V::splat(std::numeric_limits<Real>::quiet_NaN());
  return x > 0 ? (x < V::kInfinity ? result : x) : outside;
}

// The quotient makes up for what rounding takes from 1 + x.
template <class V>
TILEWISE_INLINE typename V::Vec log1p(typename V::Vec x) {
  const auto rounded = (x + 1) - 1;
  const auto plain = log<V>(x + 1, Base::kE);
  return rounded == x ? plain : rounded == 0 ? x : plain * (x / rounded);
}

}  // namespace tilewise::cpu
