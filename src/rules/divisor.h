// Division by a number that the host knows, as a product and a shift. A GPU has no divider.
#pragma once

#include "rules/basics.h"

namespace tilewise {

// Granlund and Montgomery's method, for dividends from 0 to 2^31 - 1.
struct Divisor {
  int value = 1;
  u32 multiplier = 1u << 31;
  int shift = 0;

  // For value >= 1.
  static constexpr Divisor of(int value) {
    int shift = 0;
    while (i64{1} << shift < value) ++shift;
    return {value, static_cast<u32>(ceil_div<u64>(u64{1} << (31 + shift), value)), shift};
  }

  constexpr int quotient(int a) const {
    return static_cast<int>(static_cast<u32>(u64{2 * static_cast<u32>(a)} * multiplier >> 32) >>
                            shift);
  }
  constexpr int remainder(int a) const { return a - quotient(a) * value; }
};

}  // namespace tilewise
