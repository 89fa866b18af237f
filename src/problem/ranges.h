// Bounds on a program's integers, so that a back end can use 32 bits where that is exact.
#pragma once

#include <climits>
#include <vector>

#include "problem/programs.h"

namespace tilewise {

// Doubles cannot overflow here, and are exact wherever a range is narrow.
struct Range {
  double low = -0x1p63;
  double high = 0x1p63;

  bool is_narrow() const { return low >= INT_MIN && high <= INT_MAX; }
};

// One for each step. They hold in any call, for queries and keys from 0 to 2^29.
std::vector<Range> integer_ranges(const Program& program, const Programs& programs);

}  // namespace tilewise
