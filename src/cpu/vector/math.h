// The exponential and the hyperbolic tangent, to within a few units in the last place.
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

}  // namespace tilewise::cpu
