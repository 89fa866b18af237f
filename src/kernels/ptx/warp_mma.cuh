// One warp's matrix product, and the ways to its operands. Ampere has all but the 8-bit
// conversions.
#pragma once

#include "kernels/ptx/thread.cuh"

namespace tilewise::ptx {

// D (16 x 8, float32) += A (16 x 16) B (16 x 8)
template <DType kType>
TILEWISE_DEVICE void mma(float* d, const u32* a, u32 b_low, u32 b_high) {
#define TILEWISE_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))
  if constexpr (kType == DType::kBFloat16) {
    TILEWISE_MMA("bf16");
  } else {
    TILEWISE_MMA("f16");
  }
#undef TILEWISE_MMA
}

// Like load_matrices, with each matrix transposed.
TILEWISE_DEVICE void load_transposed(u32* to, u32 row) {
  asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

struct FourHalves {
  u32 low, high;
};

// Four float8 (e4m3) as float16, which is exact.
TILEWISE_DEVICE FourHalves widen_float8(u32 four) {
  FourHalves halves;
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b;}"
      : "=r"(halves.low), "=r"(halves.high)
      : "r"(four));
  return halves;
}

// Rounds to nearest even, and saturates.
TILEWISE_DEVICE u16 pack_float8(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

}  // namespace tilewise::ptx
