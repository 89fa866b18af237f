// The blocks that a tile of rows must visit. Wholly masked blocks are never yielded.
#pragma once

#include "rules/basics.h"
#include "rules/visibility.h"

namespace tilewise {

struct Block {
  int begin = 0;         // Its first row.
  bool partial = false;  // Some of its pairs are hidden, or it runs past the sequence's end.

  static constexpr Block at(int begin, int size, Interval unmasked) {
    return {begin, !unmasked.contains(Interval{begin, begin + size})};
  }
};

// Yields blocks from last to first. A causal row so meets its nearest keys first, and those
// usually hold its largest scores.
struct Blocks {
  int origin = 0;  // Where the lowest block begins.
  int count = 0;
  int size = 1;
  Interval unmasked = {};
  bool rising = false;  // First to last instead.

  static constexpr Blocks covering(Interval rows, Interval unmasked, int size, int alignment) {
    if (rows.empty()) return {.size = size};
    const int origin = rows.begin - rows.begin % alignment;
    return {origin, ceil_div(rows.end - origin, size), size, unmasked};
  }

  constexpr Block operator[](int step) const {
    return Block::at(origin + (rising ? step : count - 1 - step) * size, size, unmasked);
  }

  // The unmasked blocks are consecutive. Needs at least one, and falling order.
  constexpr int last_unmasked_step() const {
    return count - 1 - ceil_div(greater(unmasked.begin - origin, 0), size);
  }

  struct Iterator {
    const Blocks* blocks;
    int step;

    constexpr Block operator*() const { return (*blocks)[step]; }
    constexpr void operator++() { ++step; }
    constexpr bool operator==(const Iterator& other) const { return step == other.step; }
  };
  constexpr Iterator begin() const { return {this, 0}; }
  constexpr Iterator end() const { return {this, count}; }
};

// Blocks begin at multiples of `alignment`. The smaller it is, the less a window overhangs.
constexpr Blocks key_blocks(const Visibility& visibility, Interval queries, int size,
                            int alignment) {
  return Blocks::covering(visibility.keys_of_any(queries), visibility.keys_of_all(queries), size,
                          alignment);
}

// The transpose, for the backward. Every key tile cuts the queries at the same places.
constexpr Blocks query_blocks(const Visibility& visibility, Interval keys, int size) {
  return Blocks::covering(visibility.queries_of_any(keys), visibility.queries_of_all(keys), size,
                          size);
}

}  // namespace tilewise
