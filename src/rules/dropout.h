// Which weights dropout keeps.
//
// Every query and every key gets a well-mixed odd 32-bit ticket, and a weight is kept if the
// product of its two tickets, modulo 2^32, reaches a threshold. Multiplying by an odd number
// permutes the odd numbers, so the draws of one row, or of one column, are as independent as the
// tickets. A weight costs one multiplication, in either order of traversal.
#pragma once

#include "rules/basics.h"
#include "rules/rows.h"

namespace tilewise {

struct DropoutRule {
  u32 threshold = 0;      // Even. 0: no dropout.
  double keep_scale = 1;  // 1 / (1 - rate), and 0 at a rate of 1.
  int head_offset = 0;

  static constexpr DropoutRule of(double rate, int head_offset) {
    constexpr double kOddNumbers = 2147483648.0;
    const auto dropped = static_cast<u32>(lesser(rate * kOddNumbers, kOddNumbers - 1));
    return {2 * dropped, rate < 1 ? 1 / (1 - rate) : 0, head_offset};
  }

  constexpr explicit operator bool() const { return threshold != 0; }

  // `Bits` is u32 or a vector of them.
  template <class Bits>
  constexpr auto keeps(Bits query_ticket, Bits key_ticket) const {
    return query_ticket * key_ticket >= threshold;
  }
};

// A seed and an offset: in a GPU's memory, where each replay of a graph can find others, or here.
struct DropoutState {
  Indices stored = {};
  i64 seed = 0;
  i64 offset = 0;

  constexpr i64 operator[](int i) const { return stored ? stored[i] : i == 0 ? seed : offset; }
};

// The tickets of one head of one sequence. Heads count as more rows, so they share the keys'.
class DropoutTickets {
 public:
  constexpr DropoutTickets() = default;
  constexpr DropoutTickets(const DropoutRule& rule, u64 seed, u64 offset, int sequence, int head) {
    key_salt_ = mix(mix(mix(seed) + offset) + static_cast<u32>(sequence));
    query_salt_ = mix(mix(key_salt_) + static_cast<u32>(head + rule.head_offset));
  }

  constexpr u32 query(int position) const { return ticket(query_salt_, position); }
  constexpr u32 key(int position) const { return ticket(key_salt_, position); }

 private:
  static constexpr u64 kGoldenRatio = 0x9e3779b97f4a7c15;

  // One step of SplitMix64.
  static constexpr u64 mix(u64 x) {
    x += kGoldenRatio;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  static constexpr u32 ticket(u64 salt, int position) {
    return static_cast<u32>(mix(salt + static_cast<u32>(position) * kGoldenRatio) >> 32) | 1;
  }

  u64 query_salt_ = 0;
  u64 key_salt_ = 0;
};

}  // namespace tilewise
