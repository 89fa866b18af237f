// The forward's two products for decoding, where there are too few queries to fill a vector.
// Their speed is that of memory, so K and V are converted in registers and never copied.
#pragma once

#include "cpu/kernels.h"
#include "cpu/vector/packing.h"

namespace tilewise::cpu {

// Lane i of the result is the sum of vectors[i].
template <class V>
TILEWISE_INLINE typename V::Vec sum_each(typename V::Vec (&vectors)[V::kLanes]) {
  constexpr int kRounds = std::countr_zero(unsigned{V::kLanes});
  TILEWISE_UNROLL
  for (int round = 1; round <= kRounds; ++round) {
    TILEWISE_UNROLL
    for (int i = 0; i < V::kLanes >> round; ++i) {
      const auto a = vectors[2 * i];
      const auto b = vectors[2 * i + 1];
      vectors[i] = V::shuffle(a, b, [](int to) { return 2 * to; }) +
                   V::shuffle(a, b, [](int to) { return 2 * to + 1; });
    }
  }
  return vectors[0];
}

// As many dot products at once as a vector has lanes, so that one round of shuffles sums them all.
template <class V, class E, int kQueries>
void dot_queries(Matrix<typename V::Real> queries, const Rows& keys,
                 Matrix<typename V::Real> scores, const Rows& upcoming) {
  constexpr int kKeys = V::kLanes / kQueries;
  const Rows& fetched = upcoming.count > 0 ? upcoming : keys;
  for (int first = 0; first < keys.count; first += kKeys) {
    const char* starts[kKeys];
    const char* ahead[kKeys];
    TILEWISE_UNROLL
    for (int j = 0; j < kKeys; ++j) {
      starts[j] = keys.starts[lesser(first + j, keys.count - 1)];
      ahead[j] = fetched.starts[lesser(first + j, fetched.count - 1)];
    }

    typename V::Vec sums[V::kLanes] = {};
    for (int column = 0; column < keys.dim; column += V::kLanes) {
      TILEWISE_UNROLL
      for (int j = 0; j < kKeys; ++j) {
        V::prefetch(ahead[j] + lesser(column, fetched.dim) * E::kBytes);
        const auto key = E::decode(E::load(starts[j], column));
        TILEWISE_UNROLL
        for (int i = 0; i < kQueries; ++i) {
          auto& sum = sums[j * kQueries + i];
          sum = V::fma(key, V::load(queries[i] + column), sum);
        }
      }
    }
    typename V::Real dots[kKeys][kQueries];
    V::store(dots, sum_each<V>(sums));
    TILEWISE_UNROLL
    for (int j = 0; j < kKeys; ++j) std::memcpy(scores[first + j], dots[j], sizeof dots[j]);
  }
}

template <class V, class E, int kQueries, int kVectors>
void weigh_columns(Matrix<typename V::Real> weights, const Rows& values, int column,
                   const typename V::Real* rescale, Matrix<typename V::Real> outputs,
                   const Rows& upcoming) {
  constexpr int kBytes = kVectors * V::kLanes * E::kBytes;
  const bool fetches = column < upcoming.dim;
  typename V::Vec sums[kQueries][kVectors] = {};
  for (int key = 0; key < values.count; ++key) {
    if (fetches && key < upcoming.count) {
      const char* ahead = upcoming.starts[key] + column * E::kBytes;
      TILEWISE_UNROLL
      for (int byte = 0; byte < kBytes; byte += 64) V::prefetch(ahead + byte);
    }
    TILEWISE_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      const auto value = E::decode(E::load(values.starts[key], column + j * V::kLanes));
      TILEWISE_UNROLL
      for (int i = 0; i < kQueries; ++i) {
        sums[i][j] = V::fma(V::splat(weights[key][i]), value, sums[i][j]);
      }
    }
  }
  TILEWISE_UNROLL
  for (int i = 0; i < kQueries; ++i) {
    TILEWISE_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      auto* output = outputs[i] + column + j * V::kLanes;
      V::store(output, V::fma(V::load(output), V::splat(rescale[i]), sums[i][j]));
    }
  }
}

template <class V, class E, int kQueries>
void weigh_values(Matrix<typename V::Real> weights, const Rows& values,
                  const typename V::Real* rescale, Matrix<typename V::Real> outputs,
                  const Rows& upcoming) {
  constexpr int kWide = V::kTileVectors * V::kLanes;
  int column = 0;
  for (; column + kWide <= values.dim; column += kWide) {
    weigh_columns<V, E, kQueries, V::kTileVectors>(weights, values, column, rescale, outputs,
                                                   upcoming);
  }
  for (; column < values.dim; column += V::kLanes) {
    weigh_columns<V, E, kQueries, 1>(weights, values, column, rescale, outputs, upcoming);
  }
}

// Calls visit(first query, how many, what to fetch) for groups that share each load of K or V.
// A last group may run over into padding.
template <class V, class Visit>
TILEWISE_INLINE void for_query_groups(int queries, const Rows& upcoming, Visit visit) {
  constexpr int kGroup = lesser(4, V::kLanes);
  const Rows nothing;
  for (int first = 0; first < queries; first += kGroup) {
    if (queries - first == 1) {
      visit(first, std::integral_constant<int, 1>{}, first == 0 ? upcoming : nothing);
    } else {
      visit(first, std::integral_constant<int, kGroup>{}, first == 0 ? upcoming : nothing);
    }
  }
}

template <class V>
void few_scores(Matrix<typename V::Real> queries, const Rows& keys,
                const ScoreTile<typename V::Real>& tile, const Rows& upcoming) {
  with_key_element<V>(keys.dtype, [&]<class E>(E) {
    for_query_groups<V>(tile.queries, upcoming, [&](int first, auto count, const Rows& fetch) {
      dot_queries<V, E, decltype(count)::value>(queries.from(first), keys,
                                                tile.values.from(0, first), fetch);
    });
  });
}

template <class V>
void few_outputs(const ScoreTile<typename V::Real>& weights, const Rows& values,
                 const typename V::Real* rescale, Matrix<typename V::Real> outputs,
                 const Rows& upcoming) {
  with_key_element<V>(values.dtype, [&]<class E>(E) {
    for_query_groups<V>(weights.queries, upcoming, [&](int first, auto count, const Rows& fetch) {
      weigh_values<V, E, decltype(count)::value>(weights.values.from(0, first), values,
                                                 rescale + first, outputs.from(first), fetch);
    });
  });
}

}  // namespace tilewise::cpu
