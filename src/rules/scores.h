// From a dot product to a score. `Real` is a float type or a vector of one.
#pragma once

namespace tilewise {

template <class Real>
struct Capped {
  Real score;
  Real slope;  // d score / d (scale * dot)
};

// cap * tanh(scale * dot / cap), given that tanh. Each back end brings its own.
template <class Real, class Scalar>
constexpr Capped<Real> softcap(Real tanh, Scalar cap) {
  return {cap * tanh, Scalar{1} - tanh * tanh};
}

// `distance` is |query position - key position|.
template <class Real, class Scalar>
constexpr Real alibi(Real score, Scalar slope, Real distance) {
  return score - slope * distance;
}

}  // namespace tilewise
