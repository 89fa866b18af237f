// The same two products where each key head has one query, and its keys lie together.
//
// That is too little arithmetic to hide any bookkeeping. So these take one head after another, as a
// single stream, and keep the output in registers.
#pragma once

#include "cpu/vector/few_queries.h"

namespace tilewise::cpu {

// Calls visit(key head, rows). Its rows are padded with zeros, and `block.lead` more follow them,
// which are read next.
template <class V, class Visit>
TILEWISE_INLINE void for_each_head(const FewQueries& block, Visit visit) {
  const auto list = [](const Rows& rows, i64 offset, const char** to, int count) {
    char* const* const starts = rows.starts;
    const int present = lesser(rows.count, count);
    int i = 0;
    for (; i + 4 <= present; i += 4) {
      using Four = VectorOf<i64, 4>::Type;
      V::store(to + i, V::template load<Four>(starts + i) + offset);
    }
    for (; i < count; ++i) to[i] = i < present ? starts[i] + offset : kZeroRow;
  };
  const char* rows[2 * kMaxKeyBlock];
  const int count = round_up(block.rows.count, kKeysAtOnce);
  for (int head = 0; head < block.key_heads; ++head) {
    const int next = head + 1 < block.key_heads ? head + 1 : 0;
    list(block.rows, head * block.head_step, rows, count);
    list(next > 0 ? block.rows : block.upcoming, next * block.head_step, rows + count, block.lead);
    visit(head, rows);
  }
}

template <class V>
void one_query_scores(const FewQueries& keys, Matrix<typename V::Real> queries,
                      Matrix<typename V::Real> scores) {
  const int count = keys.rows.count;
  const int lead = keys.lead;
  with_key_element<V>(keys.rows.dtype, [&, dim = keys.rows.dim]<class E>(E) {
    for_each_head<V>(keys, [=](int head, const char* const* rows) TILEWISE_INLINE_LAMBDA {
      for (int first = 0; first < count; first += kKeysAtOnce) {
        KeyRows some{.now = {}, .ahead = {}, .first = first, .spacing = 1};
        TILEWISE_UNROLL
        for (int j = 0; j < kKeysAtOnce; ++j) {
          some.now[j] = rows[first + j];
          some.ahead[j] = rows[first + j + lead];
        }
        dot_queries<V, E, 1>(queries.from(head), 1, some, dim, scores.from(0, head));
      }
    });
  });
}

// output = output rescale + weights V, from `column` on: so many vectors at a time, and then fewer.
template <class V, class E, int kVectors = 8>
TILEWISE_INLINE void weigh_columns(const FewQueries& values, const char* const* rows,
                                   Matrix<typename V::Real> weights, typename V::Real rescale,
                                   typename V::Real* output, int column = 0) {
  const int dim = values.rows.dim;
  const int count = values.rows.count;
  const char* const* ahead = rows + values.lead;
  constexpr int kLeast = kVectors > 1 ? kVectors * V::kLanes : 1;
  for (; dim - column >= kLeast; column += kVectors * V::kLanes) {
    typename V::Vec sums[kVectors] = {};
    for (int key = 0; key < count; ++key) {
      const auto weight = V::splat(*weights[key]);
      TILEWISE_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        const int at = column + j * V::kLanes;
        if (j * V::kLanes * E::kBytes % 64 == 0) V::prefetch_near(ahead[key] + at * E::kBytes);
        const bool is_whole = kVectors > 1 || at + V::kLanes <= dim;
        const auto x = is_whole ? E::load(rows[key], at) : E::load_end(rows[key], at, dim);
        sums[j] = V::fma(weight, E::decode(x), sums[j]);
      }
    }
    TILEWISE_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      auto* to = output + column + j * V::kLanes;
      V::store(to, V::fma(V::load(to), V::splat(rescale), sums[j]));
    }
  }
  if constexpr (kVectors > 1) {
    weigh_columns<V, E, kVectors / 2>(values, rows, weights, rescale, output, column);
  }
}

template <class V>
void one_query_outputs(const FewQueries& values, Matrix<typename V::Real> weights,
                       const typename V::Real* rescale, Matrix<typename V::Real> outputs) {
  with_key_element<V>(values.rows.dtype, [&]<class E>(E) {
    for_each_head<V>(values, [&](int head, const char* const* rows) TILEWISE_INLINE_LAMBDA {
      weigh_columns<V, E>(values, rows, weights.from(0, head), rescale[head], outputs[head]);
    });
  });
}

}  // namespace tilewise::cpu
