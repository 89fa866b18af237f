// From a tile of dot products to its scores.
#pragma once

#include "cpu/kernels.h"
#include "cpu/vector/math.h"
#include "cpu/vector/packing.h"
#include "rules/scores.h"

namespace tilewise::cpu {

template <class V>
void transform(ScoreTile<typename V::Real>& tile, const ScoreTransform<typename V::Real>& steps) {
  using Vec = typename V::Vec;
  using Ints = typename V::Ints;
  const auto [lanes, first_position, cap, has_alibi, cap_slopes] = steps;
  const auto [values, keys, queries, scale] = tile;
  const auto factor = V::splat(cap > 0 ? scale / cap : scale);

  for (int lane = 0; lane < queries; lane += V::kLanes) {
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
      V::store(values[key] + lane, score);
    }
  }
  tile.scale = 1;
}

// The bias is read where it lies, and transposed in registers.
template <class V>
void add_bias(ScoreTile<typename V::Real>& tile, const Rows& bias) {
  with_element<V>(bias.dtype, [&]<class E>(E) {
    const auto [values, keys, queries, scale] = tile;
    for (int lane = 0; lane < queries; lane += V::kLanes) {
      for (int key = 0; key < keys; key += V::kLanes) {
        typename V::Vec square[V::kLanes];
        E::read_square(bias, lane, key, square);
        transpose_square<V>(square);
        TILEWISE_UNROLL
        for (int i = 0; i < V::kLanes; ++i) {
          auto* const scores = values[key + i] + lane;
          V::store(scores, V::load(scores) * scale + square[i]);
        }
      }
    }
  });
  tile.scale = 1;
}

template <class V>
void hide_ends(ScoreTile<typename V::Real>& tile, const QueryLanes<typename V::Real>& lanes,
               int first_key) {
  using Ints = typename V::Ints;
  const auto [values, keys, queries, scale] = tile;
  const auto hidden = V::splat(-V::kInfinity);
  for (int lane = 0; lane < queries; lane += V::kLanes) {
    const Ints begin = V::template load<Ints>(lanes.first_key + lane) - first_key;
    const Ints end = V::template load<Ints>(lanes.end_key + lane) - first_key;
    for (int key = 0; key < keys; ++key) {
      const auto score = V::load(values[key] + lane) * scale;
      V::store(values[key] + lane,
               V::select(begin <= key, V::select(key < end, score, hidden), hidden));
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

}  // namespace tilewise::cpu
