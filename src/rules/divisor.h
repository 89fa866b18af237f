// Division by a number that is known ahead, as a product. A GPU has no divider.
#pragma once

#include "rules/basics.h"

namespace tilewise {

// For dividends from 0 to 2^31 - 1. The reciprocal is short by less than 2^-32, so the product is
// short by less than a half.
struct Divisor {
  int value = 1;
  u32 reciprocal = ~0u;

  // A value of 0 may be kept, but not divided by.
  static constexpr Divisor of(int value) { return {value, ~0u / greater<u32>(value, 1)}; }

  constexpr int quotient(int a) const {
    const int estimate = static_cast<int>(u64{static_cast<u32>(a)} * reciprocal >> 32);
    return a - estimate * value >= value ? estimate + 1 : estimate;
  }
  constexpr int remainder(int a) const { return a - quotient(a) * value; }
};

}  // namespace tilewise
