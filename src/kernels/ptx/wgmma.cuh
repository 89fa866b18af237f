// Hopper's asynchronous matrix product: D (64 x N, float32) += A (64 x 16) B (16 x N).
#pragma once

#include "kernels/ptx/thread.cuh"

namespace tilewise::ptx {

// An operand in shared memory, with the 128-byte swizzle and 1024 bytes between groups of 8 rows.
struct Descriptor {
  u32 low;
  u32 high = 1u << 30 | 1024 >> 4;

  // `panel_bytes` matters only where the sum runs over the stored rows.
  static TILEWISE_DEVICE Descriptor of(const void* start, u32 panel_bytes) {
    return {(shared_address(start) & 0x3ffff) >> 4 | panel_bytes >> 4 << 16};
  }
  // Rows of 8 elements with no swizzle, which serve as both halves of a step's 16.
  static TILEWISE_DEVICE Descriptor of_short_rows(const void* start) {
    return {of(start, 0).low, 128 >> 4};
  }
  TILEWISE_DEVICE Descriptor operator+(u32 bytes) const { return {low + (bytes >> 4), high}; }
  TILEWISE_DEVICE u64 bits() const { return u64{high} << 32 | low; }
};

TILEWISE_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TILEWISE_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillRunning>
TILEWISE_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// The compiler takes a product as finished once issued. This keeps a register's uses on their side
// of an issue or a wait.
TILEWISE_DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
TILEWISE_DEVICE void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

// run(d, a, b, accumulate), with A in shared memory or in four registers. The sum runs over an
// operand's stored columns, or over its stored rows if it is transposed.
template <int kN>
struct Wgmma;

// Inline assembly names each accumulator by a literal number, so the preprocessor builds the lists.
// clang-format off
#define TILEWISE_UP_TO_16(F) F("", 0, 1, 2, 3, 4, 5, 6, 7)
#define TILEWISE_UP_TO_32(F) TILEWISE_UP_TO_16(F) F(", ", 8, 9, 10, 11, 12, 13, 14, 15)
#define TILEWISE_UP_TO_48(F) TILEWISE_UP_TO_32(F) F(", ", 16, 17, 18, 19, 20, 21, 22, 23)
#define TILEWISE_UP_TO_64(F) TILEWISE_UP_TO_48(F) F(", ", 24, 25, 26, 27, 28, 29, 30, 31)
#define TILEWISE_UP_TO_80(F) TILEWISE_UP_TO_64(F) F(", ", 32, 33, 34, 35, 36, 37, 38, 39)
#define TILEWISE_UP_TO_96(F) TILEWISE_UP_TO_80(F) F(", ", 40, 41, 42, 43, 44, 45, 46, 47)
#define TILEWISE_UP_TO_112(F) TILEWISE_UP_TO_96(F) F(", ", 48, 49, 50, 51, 52, 53, 54, 55)
#define TILEWISE_UP_TO_128(F) TILEWISE_UP_TO_112(F) F(", ", 56, 57, 58, 59, 60, 61, 62, 63)
#define TILEWISE_UP_TO_144(F) TILEWISE_UP_TO_128(F) F(", ", 64, 65, 66, 67, 68, 69, 70, 71)
#define TILEWISE_UP_TO_160(F) TILEWISE_UP_TO_144(F) F(", ", 72, 73, 74, 75, 76, 77, 78, 79)
#define TILEWISE_UP_TO_176(F) TILEWISE_UP_TO_160(F) F(", ", 80, 81, 82, 83, 84, 85, 86, 87)
#define TILEWISE_UP_TO_192(F) TILEWISE_UP_TO_176(F) F(", ", 88, 89, 90, 91, 92, 93, 94, 95)
#define TILEWISE_UP_TO_208(F) TILEWISE_UP_TO_192(F) F(", ", 96, 97, 98, 99, 100, 101, 102, 103)
#define TILEWISE_UP_TO_224(F) TILEWISE_UP_TO_208(F) F(", ", 104, 105, 106, 107, 108, 109, 110, 111)
#define TILEWISE_UP_TO_240(F) TILEWISE_UP_TO_224(F) F(", ", 112, 113, 114, 115, 116, 117, 118, 119)
#define TILEWISE_UP_TO_256(F) TILEWISE_UP_TO_240(F) F(", ", 120, 121, 122, 123, 124, 125, 126, 127)

#define TILEWISE_NAMES(comma, a, b, c, e, f, g, h, i) \
  comma "%" #a ", %" #b ", %" #c ", %" #e ", %" #f ", %" #g ", %" #h ", %" #i
#define TILEWISE_BINDINGS(comma, a, b, c, e, f, g, h, i) \
  "+f"(d[a]), "+f"(d[b]), "+f"(d[c]), "+f"(d[e]), "+f"(d[f]), "+f"(d[g]), "+f"(d[h]), "+f"(d[i]),

// The flag is bound as an output only to end the list of accumulators.
#define TILEWISE_ISSUE(type, n, flag, operands, transposes, ...)                              \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %" #flag ", 0; "                                \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                \
               " {" TILEWISE_UP_TO_##n(TILEWISE_NAMES) "}, " operands ", p, 1, 1, " transposes ";}" \
               : TILEWISE_UP_TO_##n(TILEWISE_BINDINGS) "+r"(accumulate) : __VA_ARGS__)
#define TILEWISE_ISSUE_TYPED(...)                                              \
  if constexpr (kType == DType::kBFloat16) TILEWISE_ISSUE("bf16", __VA_ARGS__); \
  else TILEWISE_ISSUE("f16", __VA_ARGS__)

// The numbers are those of the seven operands that follow the accumulators.
#define TILEWISE_WGMMA(n, flag, i, j, k, l, m, o)                                                \
  template <>                                                                                    \
  struct Wgmma<n> {                                                                              \
    template <DType kType, bool kTransposeA, bool kTransposeB>                                   \
    static TILEWISE_DEVICE void run(float* d, Descriptor a, Descriptor b, u32 accumulate) {      \
      TILEWISE_ISSUE_TYPED(n, flag, "%" #i ", %" #j, "%" #k ", %" #l, "l"(a.bits()),             \
                           "l"(b.bits()), "n"(int{kTransposeA}), "n"(int{kTransposeB}));         \
    }                                                                                            \
    template <DType kType, bool kTransposeB>                                                     \
    static TILEWISE_DEVICE void run(float* d, const u32* a, Descriptor b, u32 accumulate) {      \
      TILEWISE_ISSUE_TYPED(n, flag, "{%" #i ", %" #j ", %" #k ", %" #l "}, %" #m, "%" #o,        \
                           "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()),            \
                           "n"(int{kTransposeB}));                                               \
    }                                                                                            \
  };

TILEWISE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
TILEWISE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
TILEWISE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
TILEWISE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
TILEWISE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
TILEWISE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
TILEWISE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
TILEWISE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
TILEWISE_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
TILEWISE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
TILEWISE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
TILEWISE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
TILEWISE_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
TILEWISE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
TILEWISE_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
TILEWISE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace tilewise::ptx
