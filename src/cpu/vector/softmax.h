// From a tile of scores to its weights and their gradients.
#pragma once

#include "cpu/kernels.h"
#include "cpu/vector/math.h"

namespace tilewise::cpu {

// Dropout for one vector of queries.
template <class V>
class DropoutLanes {
 public:
  DropoutLanes(const DropoutTile& tile, int lane) : rule_(tile.rule), keys_(tile.key_tickets) {
    if (rule_) queries_ = V::template load<Bits>(tile.query_tickets + lane);
  }

  explicit operator bool() const { return static_cast<bool>(rule_); }

  TILEWISE_INLINE typename V::Vec apply(int key, typename V::Vec x) const {
    return V::select(rule_.keeps(queries_, Bits{} + keys_[key]), x, V::splat(0));
  }

 private:
  using Bits = typename V::Bits;
  DropoutRule rule_;
  const u32* keys_;
  Bits queries_ = {};
};

// Calls visit(weigh), where weigh(j, x) = exp((x scale - references[j]) - residuals[j]).
//
// The score is rounded before anything is subtracted from it, in the forward and the backward
// alike: fusing the two leaves a residue that overflows the exponential when scores are huge.
// Beside a modest reference that residue is a few millionths, which a bfloat16 weight cannot show.
template <class V, std::size_t kVectors, class Visit>
TILEWISE_INLINE void with_weigher(typename V::Real scale,
                                  const typename V::Vec (&references)[kVectors],
                                  const typename V::Vec (&residuals)[kVectors], Visit visit) {
  using Vec = typename V::Vec;
  if constexpr (V::kRoundsWeights) {
    bool is_modest = scale < 0x1p64F;
    Vec shifts[kVectors];
    TILEWISE_UNROLL
    for (std::size_t j = 0; j < kVectors; ++j) {
      is_modest = is_modest && V::all_below(V::max(-references[j], references[j]), 32);
      shifts[j] = (references[j] + residuals[j]) * -std::numbers::log2e_v<float>;
    }
    if (is_modest) {
      const Vec factor = V::splat(scale * std::numbers::log2e_v<float>);
      return visit(
          [&](int j, Vec x) { return exp2<V, Accuracy::kCoarse>(V::fma(x, factor, shifts[j])); });
    }
  }
  visit([&](int j, Vec x) { return exp<V>((x * scale - references[j]) - residuals[j]); });
}

// m' = max(m, rowmax S), and what that asks of the sums so far. Gives the references for the
// weights. NaN is passed over here, and reaches the sum by itself. The scale is positive.
template <class V, int kVectors>
TILEWISE_INLINE void raise_maxima(const ScoreTile<typename V::Real>& tile,
                                  SoftmaxLanes<typename V::Real>& lanes, int first_lane,
                                  typename V::Vec (&references)[kVectors]) {
  using Vec = typename V::Vec;
  Vec tops[kVectors];
  TILEWISE_UNROLL
  for (Vec& top : tops) top = V::splat(-V::kInfinity);
  const auto values = tile.values.from(0, first_lane);
  for (int key = 0; key < tile.keys; ++key) {
    TILEWISE_UNROLL
    for (int j = 0; j < kVectors; ++j)
      tops[j] = V::max(V::load(values[key] + j * V::kLanes), tops[j]);
  }
  TILEWISE_UNROLL
  for (int j = 0; j < kVectors; ++j) {
    const int lane = first_lane + j * V::kLanes;
    const Vec old_max = V::load(lanes.max + lane);
    const Vec tile_max = tops[j] * tile.scale;
    const Vec new_max = tile_max > old_max + V::kMaxSlack ? tile_max : old_max;
    references[j] = new_max == -V::kInfinity ? Vec{} : new_max;
    V::store(lanes.max + lane, new_max);
    V::store(lanes.rescale + lane, exp<V>(old_max - references[j]));
  }
}

// P = exp(S - m');  l' = exp(m - m') l + rowsum P.  Several vectors of lanes go side by side, so
// that the tile is read in the order that it lies in.
template <class V, int kVectors>
TILEWISE_INLINE void softmax_columns(const ScoreTile<typename V::Real>& tile,
                                     const DropoutTile& dropout_tile,
                                     SoftmaxLanes<typename V::Real>& lanes,
                                     Matrix<typename V::Real> results, int first_lane) {
  using Vec = typename V::Vec;
  const int keys = tile.keys;
  const auto values = tile.values.from(0, first_lane);
  const DropoutLanes<V> dropout(dropout_tile, first_lane);
  Vec references[kVectors];
  raise_maxima<V>(tile, lanes, first_lane, references);

  Vec sums[kVectors] = {};
  Vec rounded_sums[kVectors] = {};
  const Vec residuals[kVectors] = {};
  with_weigher<V>(tile.scale, references, residuals, [&](auto weigh) TILEWISE_INLINE_LAMBDA {
    for (int word = 0; word * V::kPerWord < keys; ++word) {
      const int key = V::first_in_word(word);
      TILEWISE_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        Vec weights[V::kPerWord];
        TILEWISE_UNROLL
        for (int i = 0; i < V::kPerWord; ++i) {
          weights[i] = weigh(j, V::load(values[key + i * V::kPairSpacing] + j * V::kLanes));
          sums[j] += weights[i];
        }
        auto words = V::weights_to_words(weights, rounded_sums[j]);
        if (kVectors == 1 && dropout) [[unlikely]] {
          Vec unused = {};
          TILEWISE_UNROLL
          for (int i = 0; i < V::kPerWord; ++i)
            weights[i] = dropout.apply(key + i * V::kPairSpacing, weights[i]);
          words = V::weights_to_words(weights, unused);
        }
        V::store_across(results, key, first_lane + j * V::kLanes, words);
      }
    }
  });

  TILEWISE_UNROLL
  for (int j = 0; j < kVectors; ++j) {
    const int lane = first_lane + j * V::kLanes;
    const Vec rescale = V::load(lanes.rescale + lane);
    // After dropout, the rounding of the few weights that are left has nothing to cancel with.
    const Vec rounded_sum = V::kRoundsWeights && !dropout ? rounded_sums[j] : sums[j];
    V::store(lanes.sum + lane, V::fma(V::load(lanes.sum + lane), rescale, sums[j]));
    V::store(lanes.rounded_sum + lane,
             V::fma(V::load(lanes.rounded_sum + lane), rescale, rounded_sum));
  }
}

// Dropout needs the registers, so it takes one vector at a time.
template <class V>
void softmax(const ScoreTile<typename V::Real>& tile, const DropoutTile& dropout,
             SoftmaxLanes<typename V::Real>& lanes, Matrix<typename V::Real> weights) {
  constexpr int kWide = V::kTileVectors * V::kLanes;
  int lane = 0;
  for (; !dropout.rule && lane + kWide <= tile.queries; lane += kWide) {
    softmax_columns<V, V::kTileVectors>(tile, dropout, lanes, weights, lane);
  }
  for (; lane < tile.queries; lane += V::kLanes)
    softmax_columns<V, 1>(tile, dropout, lanes, weights, lane);
}

template <class V>
void logarithms(typename V::Real* values, int count) {
  for (int i = 0; i < count; i += V::kLanes)
    V::store(values + i, log<V>(V::load(values + i), Base::kE));
}

// delta comes from dO . O, whose rounding errors are not those of dP. Over few keys they do not
// average out. So where a tile holds all of a row's weight, delta is made to fit its dP: rowsum dS
// must equal dLSE.
template <class V, class Weigh>
TILEWISE_INLINE typename V::Vec refined_delta(const GradientTile<typename V::Real>& tile,
                                              const DropoutLanes<V>& dropout,
                                              typename V::Vec keep_scale, int lane, Weigh weigh) {
  using Vec = typename V::Vec;
  constexpr auto kRounding = 8 * std::numeric_limits<typename V::Real>::epsilon();
  const Vec delta = V::load(tile.lanes->delta + lane);
  Vec missing = V::splat(1);
  Vec excess = -V::load(tile.lanes->grad_lse + lane);
  for (int key = 0; key < tile.scores.keys; ++key) {
    const Vec weight = weigh(0, V::load(tile.scores.values[key] + lane));
    Vec grad_weight = V::load(tile.grad_weights[key] + lane);
    if (dropout) grad_weight = dropout.apply(key, grad_weight * keep_scale);
    missing -= weight;
    excess += weight == 0 ? Vec{} : weight * (grad_weight - delta);
  }
  return V::max(-missing, missing) <= kRounding ? delta + excess : delta;
}

// P = exp(S - lse);  dS = P (dP - delta).  P leaves with dropout's zeros but without its scale.
template <class V>
void gradients(const GradientTile<typename V::Real>& given, const DropoutTile& dropout_tile) {
  using Vec = typename V::Vec;
  const auto tile = given;  // A copy, which no store can alias.
  const auto scores = tile.scores.values;
  const Vec keep_scale = V::splat(static_cast<typename V::Real>(dropout_tile.rule.keep_scale));
  for (int lane = 0; lane < tile.scores.queries; lane += V::kLanes) {
    const DropoutLanes<V> dropout(dropout_tile, lane);
    const Vec lse[] = {V::load(tile.lanes->lse + lane)};
    const Vec residual[] = {V::load(tile.lanes->lse_residual + lane)};
    with_weigher<V>(tile.scores.scale, lse, residual, [&](auto weigh) TILEWISE_INLINE_LAMBDA {
      const Vec delta = tile.refines_delta
                            ? refined_delta<V>(tile, dropout, keep_scale, lane, weigh)
                            : V::load(tile.lanes->delta + lane);
      for (int word = 0; word * V::kPerWord < tile.scores.keys; ++word) {
        const int first = V::first_in_word(word);
        Vec grad_scores[V::kPerWord];
        TILEWISE_UNROLL
        for (int i = 0; i < V::kPerWord; ++i) {
          const int key = first + i * V::kPairSpacing;
          const Vec weight = weigh(0, V::load(scores[key] + lane));
          Vec kept = weight;
          Vec grad_weight = V::load(tile.grad_weights[key] + lane);
          if (dropout) [[unlikely]] {
            kept = dropout.apply(key, weight);
            grad_weight = dropout.apply(key, grad_weight * keep_scale);
          }
          grad_scores[i] = weight * (grad_weight - delta);
          if (tile.grad_new_scores.data) [[unlikely]] {
            V::store(tile.grad_new_scores[key] + lane, grad_scores[i]);
          }
          if (tile.slopes.data) [[unlikely]] {
            grad_scores[i] *= grad_scores[i] == 0 ? Vec{} : V::load(tile.slopes[key] + lane);
          }
          V::store_along(tile.weights[key], lane, kept);
          V::store_along(tile.grad_scores[key], lane, grad_scores[i]);
        }
        if constexpr (V::kPerWord > 1) {
          V::store_across(tile.grad_scores_right, first, lane, V::words_across(grad_scores));
        }
      }
    });
  }
}

}  // namespace tilewise::cpu
