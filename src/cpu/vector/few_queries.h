// The forward's two products for decoding, where there are too few queries to fill a vector.
//
// Their speed is that of memory. So K and V are converted in registers and never copied, and they
// are read in the order that they lie in, as four long streams: a key of every head from each
// quarter of the block, and then the next key of each.
#pragma once

#include "cpu/kernels.h"
#include "cpu/vector/packing.h"

namespace tilewise::cpu {

constexpr int kKeysAtOnce = 4;
constexpr char kZeroRow[kMaxDim * sizeof(double)] = {};

// A few keys' rows of one head, and the rows to fetch while they are read. Past the end of a block,
// the rows are zeros.
struct KeyRows {
  const char* now[kKeysAtOnce];
  const char* ahead[kKeysAtOnce];
  int first;
  int spacing;

  constexpr int key(int index) const { return first + index * spacing; }
};

// Adds the lanes that differ in one digit of their numbers, which has kBase values and is worth
// kUnit. Each round makes one vector of two, so that the digit comes to say which vector it was.
template <class V, int kUnit, int kBase, int kCount>
TILEWISE_INLINE void sum_along_digit(typename V::Vec (&vectors)[kCount]) {
  constexpr auto kEvens = [](int to) {
    const int digit = to / kUnit % kBase;
    return to + (2 * digit % kBase - digit) * kUnit + 2 * digit / kBase * V::kLanes;
  };
  constexpr int kRounds = std::countr_zero(unsigned{kBase});
  TILEWISE_UNROLL
  for (int round = 1; round <= kRounds; ++round) {
    const int pairs = kCount / kUnit >> round;
    const int count = greater(pairs, 1);
    TILEWISE_UNROLL
    for (int i = 0; i < count; ++i) {
      const auto a = vectors[2 * i];
      const auto b = vectors[pairs > 0 ? 2 * i + 1 : 0];
      vectors[i] = V::shuffle(a, b, kEvens) +
                   V::shuffle(a, b, [](int to) { return decltype(kEvens){}(to) + kUnit; });
    }
  }
}

// Lane i of the result is the sum of vectors[i]. Its order does not depend on how many there are.
template <class V, int kCount>
TILEWISE_INLINE typename V::Vec sum_each(typename V::Vec (&vectors)[kCount]) {
  sum_along_digit<V, 1, V::kNearLanes>(vectors);
  sum_along_digit<V, V::kNearLanes, V::kLanes / V::kNearLanes>(vectors);
  return vectors[0];
}

// Calls visit(column, read) for each vector of a row, where read(row) gives that vector. It fetches
// one cache line for each that it reads.
template <class V, class E, int kKeys, class Visit>
TILEWISE_INLINE void for_each_column(int dim, const char* const* ahead, Visit visit) {
  constexpr int kLineColumns = 64 / E::kBytes;
  const auto fetch = [=](int column) TILEWISE_INLINE_LAMBDA {
    if (column % kLineColumns != 0) return;
    TILEWISE_UNROLL
    for (int j = 0; j < kKeys; ++j) V::prefetch_near(ahead[j] + column * E::kBytes);
  };
  int column = 0;
  for (; column + V::kLanes <= dim; column += V::kLanes) {
    fetch(column);
    visit(column, [=](const char* row) { return E::decode(E::load(row, column)); });
  }
  if (column == dim) return;
  fetch(column);
  visit(column, [=](const char* row) { return E::decode(E::load_end(row, column, dim)); });
}

// Here and in weigh_values(), the queries are `step` lanes apart.
template <class V, class E, int kQueries>
TILEWISE_INLINE void dot_queries(Matrix<typename V::Real> queries, int step, const KeyRows& keys,
                                 int dim, Matrix<typename V::Real> scores) {
  constexpr int kKeys = lesser(kKeysAtOnce, V::kLanes / kQueries);
  TILEWISE_UNROLL
  for (int first = 0; first < kKeysAtOnce; first += kKeys) {
    typename V::Vec sums[kKeys * kQueries] = {};
    for_each_column<V, E, kKeys>(dim, keys.ahead + first,
                                 [&](int column, auto read) TILEWISE_INLINE_LAMBDA {
                                   TILEWISE_UNROLL
                                   for (int j = 0; j < kKeys; ++j) {
                                     const auto key = read(keys.now[first + j]);
                                     TILEWISE_UNROLL
                                     for (int i = 0; i < kQueries; ++i) {
                                       auto& sum = sums[j * kQueries + i];
                                       sum = V::fma(key, V::load(queries[i * step] + column), sum);
                                     }
                                   }
                                 });
    typename V::Real dots[V::kLanes / kQueries][kQueries];
    V::store(dots, sum_each<V>(sums));
    TILEWISE_UNROLL
    for (int j = 0; j < kKeys; ++j) {
      auto* const row = scores[keys.key(first + j)];
      if (step == 1) {
        std::memcpy(row, dots[j], sizeof dots[j]);
        continue;
      }
      TILEWISE_UNROLL
      for (int i = 0; i < kQueries; ++i) row[i * step] = dots[j][i];
    }
  }
}

template <class V, class E, int kQueries>
TILEWISE_INLINE void weigh_values(Matrix<typename V::Real> weights, int step, const KeyRows& values,
                                  int dim, Matrix<typename V::Real> sums) {
  typename V::Vec factors[kKeysAtOnce][kQueries];
  TILEWISE_UNROLL
  for (int j = 0; j < kKeysAtOnce; ++j) {
    TILEWISE_UNROLL
    for (int i = 0; i < kQueries; ++i) factors[j][i] = V::splat(weights[values.key(j)][i * step]);
  }
  for_each_column<V, E, kKeysAtOnce>(dim, values.ahead,
                                     [&](int column, auto read) TILEWISE_INLINE_LAMBDA {
                                       typename V::Vec rows[kKeysAtOnce];
                                       TILEWISE_UNROLL
                                       for (int j = 0; j < kKeysAtOnce; ++j)
                                         rows[j] = read(values.now[j]);
                                       TILEWISE_UNROLL
                                       for (int i = 0; i < kQueries; ++i) {
                                         auto sum = V::load(sums[i * step] + column);
                                         TILEWISE_UNROLL
                                         for (int j = 0; j < kKeysAtOnce; ++j)
                                           sum = V::fma(factors[j][i], rows[j], sum);
                                         V::store(sums[i * step] + column, sum);
                                       }
                                     });
}

// The place that the streams are fetched from, which moves on into the block that comes next.
template <class V>
class Lookahead {
 public:
  explicit Lookahead(const FewQueries& block) : block_(block), head_(block.lead % block.key_heads) {
    find_rows(block.lead / block.key_heads);
  }

  TILEWISE_INLINE void take(const char* (&ahead)[kKeysAtOnce]) {
    TILEWISE_UNROLL
    for (int j = 0; j < kKeysAtOnce; ++j) ahead[j] = starts_[j] + head_ * block_.head_step;
    if (++head_ < block_.key_heads) return;
    head_ = 0;
    find_rows(first_ + 1);
  }

 private:
  TILEWISE_INLINE void find_rows(int first) {
    first_ = first;
    const int spacing = ceil_div(block_.rows.count, kKeysAtOnce);
    const Rows& rows = first < spacing ? block_.rows : block_.upcoming;
    TILEWISE_UNROLL
    for (int j = 0; j < kKeysAtOnce; ++j) {
      const int key =
          (first < spacing ? first : first - spacing) + j * ceil_div(rows.count, kKeysAtOnce);
      starts_[j] = key < rows.count ? rows.starts[key] : block_.rows.starts[0];
    }
  }

  const FewQueries& block_;
  const char* starts_[kKeysAtOnce];
  int first_ = 0;
  int head_;
};

// Calls visit(how many queries, the first one's lane, the step to the next, rows) for all the
// pairs. Queries go together along the group or along the tokens, whichever is longer.
template <class V, class Visit>
TILEWISE_INLINE void for_each_few(const FewQueries& given, Visit visit) {
  const FewQueries block = given;
  const auto [rows, upcoming, lead, head_step, is_one_stream, key_heads, tokens, group] = block;
  if (rows.count == 0) return;
  const int spacing = ceil_div(rows.count, kKeysAtOnce);
  const int token_step = key_heads * group;
  const int step = tokens > group ? token_step : 1;
  const int run_step = tokens > group ? 1 : token_step;
  Lookahead<V> lookahead(block);
  for (int first = 0; first < spacing; ++first) {
    KeyRows keys{.now = {}, .ahead = {}, .first = first, .spacing = spacing};
    i64 steps[kKeysAtOnce];
    TILEWISE_UNROLL
    for (int j = 0; j < kKeysAtOnce; ++j) {
      const bool exists = keys.key(j) < rows.count;
      keys.now[j] = exists ? rows.starts[keys.key(j)] : kZeroRow;
      steps[j] = exists ? head_step : 0;
    }
    for (int head = 0; head < key_heads; ++head) {
      lookahead.take(keys.ahead);
      for (int run = 0; run < lesser(tokens, group); ++run) {
        int lane = head * group + run * run_step;
        int left = greater(tokens, group);
        const auto visit_by = [&](auto count) TILEWISE_INLINE_LAMBDA {
          for (; left >= count; left -= count, lane += count * step) visit(count, lane, step, keys);
        };
        if constexpr (V::kLanes >= 4) visit_by(std::integral_constant<int, 4>{});
        visit_by(std::integral_constant<int, 2>{});
        visit_by(std::integral_constant<int, 1>{});
      }
      TILEWISE_UNROLL
      for (int j = 0; j < kKeysAtOnce; ++j) keys.now[j] += steps[j];
    }
  }
}

template <class V>
void few_scores(const FewQueries& keys, Matrix<typename V::Real> queries,
                Matrix<typename V::Real> scores) {
  with_key_element<V>(keys.rows.dtype, [&, dim = keys.rows.dim]<class E>(E) {
    for_each_few<V>(
        keys, [=](auto count, int lane, int step, const KeyRows& rows) TILEWISE_INLINE_LAMBDA {
          dot_queries<V, E, decltype(count)::value>(queries.from(lane), step, rows, dim,
                                                    scores.from(0, lane));
        });
  });
}

// A block's sums start from zero and join the outputs at the end, which keeps long sums accurate.
template <class V>
void few_outputs(const FewQueries& values, Matrix<typename V::Real> weights,
                 const typename V::Real* rescale, Matrix<typename V::Real> sums,
                 Matrix<typename V::Real> outputs) {
  const int dim = values.rows.dim;
  const int lanes = values.tokens * values.key_heads * values.group;
  for (int key = values.rows.count; key % kKeysAtOnce != 0; ++key) {
    for (int lane = 0; lane < lanes; lane += V::kLanes) V::store(weights[key] + lane, V::splat(0));
  }
  with_key_element<V>(values.rows.dtype, [&]<class E>(E) {
    for_each_few<V>(
        values, [=](auto count, int lane, int step, const KeyRows& rows) TILEWISE_INLINE_LAMBDA {
          weigh_values<V, E, decltype(count)::value>(weights.from(0, lane), step, rows, dim,
                                                     sums.from(lane));
        });
  });
  for (int lane = 0; lane < lanes; ++lane) {
    const auto factor = V::splat(rescale[lane]);
    for (int column = 0; column < dim; column += V::kLanes) {
      auto* output = outputs[lane] + column;
      V::store(output, V::fma(V::load(output), factor, V::load(sums[lane] + column)));
      V::store(sums[lane] + column, V::splat(0));
    }
  }
}

}  // namespace tilewise::cpu
