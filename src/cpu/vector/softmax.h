// What happens to a tile between the products: score transforms, the softmax, and its gradient.
#pragma once

#include "cpu/kernels.h"
#include "cpu/vector/math.h"
#include "rules/scores.h"

namespace tilewise::cpu {

template <class V>
void transform(ScoreTile<typename V::Real>& tile, const ScoreTransform<typename V::Real>& steps) {
  using Vec = typename V::Vec;
  using Ints = typename V::Ints;
  const auto [lanes, first_key, first_position, cap, has_alibi, bias, has_mask, cap_slopes] = steps;
  const auto [values, keys, queries, scale] = tile;
  const auto factor = V::splat(cap > 0 ? scale / cap : scale);

  for (int lane = 0; lane < queries; lane += V::kLanes) {
    const Ints begin = V::template load<Ints>(lanes->first_key + lane) - first_key;
    const Ints end = V::template load<Ints>(lanes->end_key + lane) - first_key;
    const Ints ahead = V::template load<Ints>(lanes->position + lane) - first_position;
    const Vec slope = V::load(lanes->alibi_slope + lane);
    for (int key = 0; key < keys; ++key) {
      Vec score = V::load(values[key] + lane) * factor;
      if (cap > 0) {
        const Capped<Vec> capped = softcap(tanh<V>(score), cap);
        score = capped.score;
        if (cap_slopes.data) V::store(cap_slopes[key] + lane, capped.slope);
      }
      if (has_alibi) {
        const Vec distance = __builtin_convertvector(ahead - key, Vec);
        score = alibi(score, slope, V::max(-distance, distance));
      }
      if (bias.data) score += V::load(bias[key] + lane);
      if (has_mask) {
        const Vec hidden = V::splat(-V::kInfinity);
        score = V::select(begin <= key, V::select(key < end, score, hidden), hidden);
      }
      V::store(values[key] + lane, score);
    }
  }
  tile.scale = 1;
}

template <class V>
void hide(const ScoreTile<typename V::Real>& tile, const VisibleBits& bits, int first_bit) {
  constexpr int kWordKeys = VisibleBits::kWordKeys;
  const auto [values, keys, queries, scale] = tile;
  for (int key = 0; key < keys; ++key) {
    const u32* words = bits.words[(first_bit + key) / kWordKeys];
    const u32 bit = 1U << (first_bit + key) % kWordKeys;
    for (int lane = 0; lane < queries; lane += V::kLanes) {
      const auto seen = (V::template load<typename V::Bits>(words + lane) & bit) != 0;
      V::store(values[key] + lane,
               V::select(seen, V::load(values[key] + lane), V::splat(-V::kInfinity)));
    }
  }
}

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

// Calls visit(weigh), where weigh(x) = exp((x scale - reference) - residual).
//
// The score is rounded before anything is subtracted from it, in the forward and the backward
// alike: fusing the two leaves a residue that overflows the exponential when scores are huge.
// Beside a modest reference that residue is a few millionths, which a bfloat16 weight cannot show.
template <class V, class Visit>
TILEWISE_INLINE void with_weigher(typename V::Real scale, typename V::Vec reference,
                                  typename V::Vec residual, Visit visit) {
  using Vec = typename V::Vec;
  if constexpr (V::kPerWord > 1) {
    if (scale < 0x1p64F && V::all_below(V::max(-reference, reference), 32)) {
      const Vec factor = V::splat(scale * std::numbers::log2e_v<float>);
      const Vec shift = (reference + residual) * -std::numbers::log2e_v<float>;
      return visit([=](Vec x) { return exp2<V, Accuracy::kCoarse>(V::fma(x, factor, shift)); });
    }
  }
  visit([=](Vec x) { return exp<V>((x * scale - reference) - residual); });
}

// NaN is passed over here, and reaches the sum by itself.
template <class V>
TILEWISE_INLINE typename V::Vec column_max(Matrix<typename V::Real> values, int keys) {
  const auto lowest = V::splat(-V::kInfinity);
  typename V::Vec tops[4] = {lowest, lowest, lowest, lowest};
  int key = 0;
  for (; key + 4 <= keys; key += 4) {
    TILEWISE_UNROLL
    for (int i = 0; i < 4; ++i) tops[i] = V::max(V::load(values[key + i]), tops[i]);
  }
  for (; key < keys; ++key) tops[0] = V::max(V::load(values[key]), tops[0]);
  return V::max(V::max(tops[0], tops[1]), V::max(tops[2], tops[3]));
}

// m' = max(m, rowmax S);  P = exp(S - m');  l' = exp(m - m') l + rowsum P.  The scale is positive.
template <class V>
TILEWISE_INLINE void softmax_column(const ScoreTile<typename V::Real>& tile,
                                    const DropoutTile& dropout_tile,
                                    SoftmaxLanes<typename V::Real>& lanes, int lane) {
  using Vec = typename V::Vec;
  const int keys = tile.keys;
  const auto values = tile.values.from(0, lane);
  const DropoutLanes<V> dropout(dropout_tile, lane);
  const Vec old_max = V::load(lanes.max + lane);
  const Vec tile_max = column_max<V>(values, keys) * tile.scale;
  const Vec new_max = tile_max > old_max + V::kMaxSlack ? tile_max : old_max;
  const Vec reference = new_max == -V::kInfinity ? Vec{} : new_max;

  Vec sum = {};
  Vec rounded_sum = {};
  with_weigher<V>(tile.scale, reference, Vec{}, [&](auto weigh) TILEWISE_INLINE_LAMBDA {
    for (int key = 0; key < keys; key += V::kPerWord) {
      Vec weights[V::kPerWord];
      TILEWISE_UNROLL
      for (int i = 0; i < V::kPerWord; ++i) {
        weights[i] = weigh(V::load(values[key + i]));
        sum += weights[i];
      }
      Vec words = V::words_across(weights);
      rounded_sum = V::add_words(rounded_sum, words);
      if (dropout) [[unlikely]] {
        TILEWISE_UNROLL
        for (int i = 0; i < V::kPerWord; ++i) weights[i] = dropout.apply(key + i, weights[i]);
        words = V::words_across(weights);
      }
      V::store(values[key], words);
    }
  });

  const Vec rescale = exp<V>(old_max - reference);
  V::store(lanes.max + lane, new_max);
  V::store(lanes.rescale + lane, rescale);
  V::store(lanes.sum + lane, V::fma(V::load(lanes.sum + lane), rescale, sum));
  V::store(lanes.rounded_sum + lane,
           V::fma(V::load(lanes.rounded_sum + lane), rescale, rounded_sum));
}

template <class V>
void softmax(const ScoreTile<typename V::Real>& tile, const DropoutTile& dropout,
             SoftmaxLanes<typename V::Real>& lanes) {
  for (int lane = 0; lane < tile.queries; lane += V::kLanes) {
    softmax_column<V>(tile, dropout, lanes, lane);
  }
}

// delta comes from dO . O, whose rounding errors are not those of dP. Over few keys they do not
// average out. So where a tile holds all of a row's weight, delta is made to fit its dP: rowsum dS
// must equal dLSE.
template <class V, class Weigh>
TILEWISE_INLINE typename V::Vec refined_delta(const GradientTile<typename V::Real>& tile,
                                              const DropoutLanes<V>& dropout,
                                              typename V::Vec keep_scale, int lane, Weigh weigh) {
  using Vec = typename V::Vec;
  constexpr auto kRounding = 4 * std::numeric_limits<typename V::Real>::epsilon();
  const Vec delta = V::load(tile.lanes->delta + lane);
  Vec missing = V::splat(1);
  Vec excess = -V::load(tile.lanes->grad_lse + lane);
  for (int key = 0; key < tile.scores.keys; ++key) {
    const Vec weight = weigh(V::load(tile.scores.values[key] + lane));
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
    const Vec lse = V::load(tile.lanes->lse + lane);
    const Vec residual = V::load(tile.lanes->lse_residual + lane);
    with_weigher<V>(tile.scores.scale, lse, residual, [&](auto weigh) TILEWISE_INLINE_LAMBDA {
      const Vec delta = tile.refines_delta
                            ? refined_delta<V>(tile, dropout, keep_scale, lane, weigh)
                            : V::load(tile.lanes->delta + lane);
      for (int first = 0; first < tile.scores.keys; first += V::kPerWord) {
        Vec grad_scores[V::kPerWord];
        TILEWISE_UNROLL
        for (int i = 0; i < V::kPerWord; ++i) {
          const int key = first + i;
          const Vec weight = weigh(V::load(scores[key] + lane));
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
          V::store_along(scores[key], lane, kept);
          V::store_along(tile.grad_weights[key], lane, grad_scores[i]);
        }
        if constexpr (V::kPerWord > 1) {
          V::store(tile.grad_scores_right[first / V::kPerWord] + lane,
                   V::words_across(grad_scores));
        }
      }
    });
  }
}

}  // namespace tilewise::cpu
