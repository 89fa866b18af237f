// Rotary position embedding of the queries and of the new keys, fused with the append.
//
// Rotate in float32 (float64 for float64 inputs) and round once: a query to its own type, a key to
// the cache's. Scores are those of the rounded values. The inputs are never changed.
#pragma once

#include "rules/rows.h"

namespace tilewise {

struct RotaryRule {
  View cos = {};           // By token (the position) and dim (the pair), in any float type.
  View sin = {};           // Likewise, in the same type.
  int pairs = 0;           // 0: no rotation. Columns from 2 * pairs on pass through.
  int table_rows = 0;      // Positions that cos and sin cover.
  Indices positions = {};  // Optional: each sequence's first new position.
  bool interleaved = false;
  bool queries_advance = true;

  constexpr explicit operator bool() const { return pairs > 0; }

  // Left padding is not subtracted.
  constexpr i64 first_position(const Layout& keys, int sequence) const {
    return positions ? positions[sequence] : keys.lengths[sequence];
  }
  static constexpr i64 key_position(i64 first, int new_key) { return first + new_key; }
  constexpr i64 query_position(i64 first, int query) const {
    return queries_advance ? first + query : first;
  }

  // A column below 2 * pairs becomes x[column] * cos[pair] + sign * x[other] * sin[pair].
  struct Partner {
    int pair;
    int other;
    int sign;
  };
  constexpr Partner partner(int column) const {
    if (interleaved) return {column / 2, column ^ 1, column % 2 == 0 ? -1 : 1};
    if (column < pairs) return {column, column + pairs, -1};
    return {column - pairs, column - pairs, 1};
  }

  // Whether the tables cover the sequence. Neither layout may have a fault in its sizes.
  constexpr LayoutFault fault(const Layout& queries, const Layout& keys, int sequence) const {
    if (pairs == 0) return {};
    const int query_count = queries.extent(sequence).length;
    const int count = greater(keys.appended.extent(sequence).length,
                              queries_advance ? query_count : lesser(query_count, 1));
    const i64 first = first_position(keys, sequence);
    if (count == 0 || (first >= 0 && first <= table_rows - count)) return {};
    const bool starts_inside = first >= 0 && first < table_rows;
    return {LayoutFault::kPositionOutside, starts_inside ? first + count - 1 : first, table_rows};
  }
};

}  // namespace tilewise
