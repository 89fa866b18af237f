// Which keys a query sees. Masks and block ranges are all derived from this one formula.
#pragma once

#include "rules/basics.h"

namespace tilewise {

// Lengths and shard offsets are at most this, so that sums of positions and bounds fit in an int.
constexpr int kMaxTokens = 1 << 28;
constexpr int kUnbounded = 3 * kMaxTokens;

// A query at position p sees key j if p - left <= j <= p + right, and both lie in one chunk.
struct MaskRule {
  int left = kUnbounded;   // In [0, kUnbounded].
  int right = kUnbounded;  // Likewise. Causal is 0.
  int chunk = 0;           // 0: none.
  bool bottom_right = true;
  int query_offset = 0;
  int key_offset = 0;

  constexpr bool hides_keys() const { return left < kUnbounded || right < kUnbounded || chunk > 0; }
};

// The rule, applied to one sequence. Arguments and results are row indices within the sequence.
struct Visibility {
  int queries = 0;
  int keys = 0;
  int first_query_position = 0;
  int first_key_position = 0;
  int left = kUnbounded;
  int right = kUnbounded;
  int chunk = 0;

  static constexpr Visibility of(const MaskRule& rule, int queries, int keys) {
    const int first_query = rule.query_offset + (rule.bottom_right ? keys - queries : 0);
    return {queries, keys, first_query, rule.key_offset, rule.left, rule.right, rule.chunk};
  }

  constexpr int query_position(int query) const { return first_query_position + query; }
  constexpr int key_position(int key) const { return first_key_position + key; }

  // Both ends never fall as the query rises, even where the interval is empty.
  constexpr Interval keys_of(int query) const {
    return reach(query_position(query), left, right, first_key_position, keys);
  }

  // The transpose.
  constexpr Interval queries_of(int key) const {
    return reach(key_position(key), right, left, first_query_position, queries);
  }

  // From the first to the last key that any of these queries sees.
  constexpr Interval keys_of_any(Interval rows) const {
    rows = rows.within({0, queries});
    if (rows.empty()) return {};
    return {keys_of(rows.begin).begin, keys_of(rows.end - 1).end};
  }

  constexpr Interval queries_of_any(Interval columns) const {
    columns = columns.within({0, keys});
    if (columns.empty()) return {};
    return {queries_of(columns.begin).begin, queries_of(columns.end - 1).end};
  }

  // The keys that all of these queries see. Queries past the end do not count.
  constexpr Interval keys_of_all(Interval rows) const {
    return {keys_of(lesser(rows.end, queries) - 1).begin, keys_of(rows.begin).end};
  }

  constexpr Interval queries_of_all(Interval columns) const {
    return {queries_of(lesser(columns.end, keys) - 1).begin, queries_of(columns.begin).end};
  }

 private:
  constexpr Interval reach(int position, int before, int after, int origin, int count) const {
    Interval seen{position - before, position + after + 1};
    if (chunk > 0) {
      const int chunk_begin = round_down(position, chunk);
      seen = seen.within({chunk_begin, chunk_begin + chunk});
    }
    return {clamp(seen.begin - origin, 0, count), clamp(seen.end - origin, 0, count)};
  }
};

}  // namespace tilewise
