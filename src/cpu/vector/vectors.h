// The vector type `V` that every micro-kernel is written over.
//
// Each file in isa/ derives its own V from `Vectors`, in an unnamed namespace, and hides the
// members that it has instructions for. Whatever is instantiated with it is then private to that
// file, so the linker cannot swap it for a copy that needs other instructions.
#pragma once

#include <bit>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "cpu/kernels.h"

// Loops over registers must be unrolled, and their helpers inlined, or the registers become memory.
#ifdef __SANITIZE_ADDRESS__  // With every access checked, that would take minutes to compile.
#define TILEWISE_INLINE inline
#define TILEWISE_INLINE_LAMBDA
#define TILEWISE_UNROLL
#else
#define TILEWISE_INLINE [[gnu::always_inline]] inline
#define TILEWISE_INLINE_LAMBDA __attribute__((always_inline))
#define TILEWISE_UNROLL _Pragma("GCC unroll 16")
#endif

namespace tilewise::cpu {

template <class T, int kLanes>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from an alias.
  typedef T Type __attribute__((vector_size(kLanes * sizeof(T))));
};

template <class V, class RealType, int kBytes>
struct Vectors {
  using Real = RealType;
  static constexpr int kLanes = kBytes / sizeof(Real);
  static constexpr int kNearLanes = 16 / sizeof(Real);  // Shuffles among so many are cheapest.
  static constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
  static constexpr int kTileVectors = 2;  // Six rows of this many must fit in the registers.
  static constexpr int kPerWord = 1;
  static constexpr int kPairSpacing = 1;  // Of the elements that share a word.
  static constexpr bool kRoundsWeights = false;
  static constexpr Real kMaxSlack = 0;  // How far a score may pass the running maximum unnoticed.

  using Vec = typename VectorOf<Real, kLanes>::Type;
  using Mask = typename VectorOf<std::conditional_t<sizeof(Real) == 4, int, i64>, kLanes>::Type;
  using Ints = typename VectorOf<int, kLanes>::Type;
  using Bits = typename VectorOf<u32, kLanes>::Type;
  using Halves = typename VectorOf<u16, kLanes>::Type;
  using Bytes = typename VectorOf<signed char, kLanes>::Type;

  template <class T = Vec>
  TILEWISE_INLINE static T load(const void* from) {
    T x;
    std::memcpy(&x, from, sizeof x);
    return x;
  }
  template <class T>
  TILEWISE_INLINE static void store(void* to, T x) {
    std::memcpy(to, &x, sizeof x);
  }
  // Only so many bytes are read, and at least one. The rest are zeros.
  template <class T>
  TILEWISE_INLINE static T load_start(const void* from, int bytes) {
    T x = {};
    std::memcpy(&x, from, bytes);
    return x;
  }
  // Into the second-level cache, and into the first.
  TILEWISE_INLINE static void prefetch(const char* line) { __builtin_prefetch(line, 0, 2); }
  TILEWISE_INLINE static void prefetch_near(const char* line) { __builtin_prefetch(line); }
  TILEWISE_INLINE static void prefetch_to_write(const void* line) { __builtin_prefetch(line, 1); }
  template <class To, class From>
  TILEWISE_INLINE static To as(From x) {
    return __builtin_bit_cast(To, x);
  }
  TILEWISE_INLINE static Vec splat(Real x) { return x - Vec{}; }
  TILEWISE_INLINE static Vec select(Ints condition, Vec yes, Vec no) {
    if constexpr (sizeof(Real) == sizeof(int)) {
      return condition ? yes : no;
    } else {
      return __builtin_convertvector(condition, Mask) ? yes : no;
    }
  }

  // Lane i of the result is lane source(i) of a followed by b.
  template <class Source>
  TILEWISE_INLINE static Vec shuffle(Vec a, Vec b, Source /*source*/) {
    return shuffle<Source>(a, b, std::make_integer_sequence<int, kLanes>{});
  }

  TILEWISE_INLINE static Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
  // If either is NaN, the result is b.
  TILEWISE_INLINE static Vec max(Vec a, Vec b) { return a > b ? a : b; }
  TILEWISE_INLINE static Vec min(Vec a, Vec b) { return a < b ? a : b; }

  // For small x. It may also give x - 1 for an odd x.
  TILEWISE_INLINE static Vec floor(Vec x) { return ((x - Real{0.5}) + kRounder) - kRounder; }

  // 2^t = 2^floor(t) * power(t - floor(t)), or 0 or infinity out of range.
  template <class Power>
  TILEWISE_INLINE static Vec exp2_by(Vec t, Power power) {
    constexpr Real kBias = std::numeric_limits<Real>::max_exponent - 1;
    t = V::min(splat(kBias + Real{1.25}), V::max(splat(Real{0.5} - kBias), t));
    const Vec whole = V::floor(t);
    return as<Vec>(as<Mask>(whole + (kRounder + kBias)) << kFractionBits) * power(t - whole);
  }

  // The operand format. Products, the softmax and the gradients handle words only through these.
  TILEWISE_INLINE static int first_in_word(u32 word) {
    return word / V::kPairSpacing * V::kPairSpacing * V::kPerWord + word % V::kPairSpacing;
  }
  TILEWISE_INLINE static Vec multiply_add(Vec a, Vec b, Vec c) { return V::fma(a, b, c); }
  TILEWISE_INLINE static Vec words_across(const Vec* rows) { return rows[0]; }
  // Where a word is narrower than its weights, this also adds what it holds to `rounded_sum`.
  TILEWISE_INLINE static Vec weights_to_words(const Vec* rows, Vec& /*rounded_sum*/) {
    return rows[0];
  }
  TILEWISE_INLINE static void store_across(Matrix<Real> to, int row, int column, Vec words) {
    store(to[static_cast<u32>(row) / V::kPerWord] + column, words);
  }
  TILEWISE_INLINE static void store_along(Real* row, int column, Vec x) { store(row + column, x); }

  TILEWISE_INLINE static Bits widen(Halves x) { return __builtin_convertvector(x, Bits); }
  TILEWISE_INLINE static Halves extend_sign(Bytes x) { return __builtin_convertvector(x, Halves); }
  TILEWISE_INLINE static Halves narrow(Bits x) { return __builtin_convertvector(x, Halves); }

  TILEWISE_INLINE static Vec from_bfloat16(Halves x) { return as<Vec>(V::widen(x) << 16); }
  TILEWISE_INLINE static Halves to_bfloat16(Vec x) {
    const auto bits = as<Bits>(x);
    const Bits nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    const auto is_nan = (bits & 0x7fffffff) > 0x7f800000;
    return V::narrow((is_nan ? bits | 0x400000 : nearest_even) >> 16);
  }

  // Moved into a float16, the bits are worth 2^-8 of their value. Only NaN carries out of them.
  TILEWISE_INLINE static Vec from_float8(Bytes x) {
    const Halves bits = V::extend_sign(x) << 7 & 0xbf80;
    return V::from_float16(bits | ((bits + 0x80) & 0x4000)) * 256;
  }

  TILEWISE_INLINE static Vec from_float16(Halves x) {
    const Bits bits = V::widen(x);
    const Bits size = bits & 0x7fff;
    const Bits normal = (size << 13) + ((127 - 15) << 23);
    const auto subnormal = as<Bits>(__builtin_convertvector(as<Ints>(size), Vec) * 0x1p-24F);
    const Bits finite = size < 0x400 ? subnormal : normal;
    return as<Vec>((size < 0x7c00 ? finite : normal | 0x7f800000) | (bits & 0x8000) << 16);
  }
  TILEWISE_INLINE static Halves to_float16(Vec x) {
    const Bits size = as<Bits>(x) & 0x7fffffff;
    const Bits normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    // The last place of 0.5 is worth 2^-24, as is that of a subnormal float16.
    const Bits subnormal = as<Bits>(as<Vec>(size) + 0.5F) & 0xffff;
    const Bits finite = size < ((127 - 14) << 23) ? subnormal : normal;
    const Bits beyond = size > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
    return V::narrow((size < ((127 + 16) << 23) ? finite : beyond) | (as<Bits>(x) >> 16 & 0x8000));
  }

 private:
  static constexpr int kFractionBits = std::numeric_limits<Real>::digits - 1;
  // Adding this rounds to an integer, and leaves it in the lowest bits.
  static constexpr Real kRounder = Real{1.5} * Real(i64{1} << kFractionBits);

  template <class Source, int... kLane>
  TILEWISE_INLINE static Vec shuffle(Vec a, Vec b, std::integer_sequence<int, kLane...> /*lanes*/) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Source{}(kLane)...);
#else
    return __builtin_shuffle(a, b, Mask{Source{}(kLane)...});
#endif
  }
};

}  // namespace tilewise::cpu
