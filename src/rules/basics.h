// What the standard library would give, if the run-time compiler had one.
//
// Every header in rules/ is freestanding. The host compiler and NVRTC both compile it, so the CPU
// and the GPU compute the same function, and the GPU's index arithmetic is tested without a GPU.
#pragma once

namespace tilewise {

using i64 = long long;           // NOLINT(google-runtime-int)
using u64 = unsigned long long;  // NOLINT(google-runtime-int)
using u32 = unsigned;
using u16 = unsigned short;  // NOLINT(google-runtime-int)

template <bool kFirst, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, class First, class Second>
using Either = typename Choice<kFirst, First, Second>::Type;

template <class T>
constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
constexpr T clamp(T x, T low, T high) {
  return lesser(greater(x, low), high);
}

// For a >= 0.
template <class T>
constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

// For a >= 0. A GPU divides unsigned numbers sooner.
constexpr int quotient(int a, int b) {
  return static_cast<int>(static_cast<u32>(a) / static_cast<u32>(b));
}

// Towards minus infinity.
constexpr int round_down(int a, int multiple) {
  const int rest = a % multiple;
  return a - rest - (rest < 0 ? multiple : 0);
}

// The last i in [0, count) for which `holds(i)`, given that it holds up to some point; else 0.
struct BinarySearch {
  template <class Predicate>
  constexpr int operator()(int count, Predicate holds) const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      if (holds(middle)) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

// The integers from begin up to, but not including, end.
struct Interval {
  int begin = 0;
  int end = 0;

  constexpr bool empty() const { return end <= begin; }
  constexpr int size() const { return empty() ? 0 : end - begin; }
  constexpr bool contains(int i) const { return begin <= i && i < end; }
  constexpr bool contains(Interval other) const { return begin <= other.begin && other.end <= end; }
  constexpr Interval within(Interval other) const {
    return {greater(begin, other.begin), lesser(end, other.end)};
  }
};

}  // namespace tilewise
