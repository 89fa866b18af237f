// Floats that one thread block writes while another reads. Each is seen whole, in no set order.
#pragma once

#include "kernels/ptx/thread.cuh"

namespace tilewise::ptx {

TILEWISE_DEVICE void store_relaxed(float* to, float4 x) {
  asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(x.x), "f"(x.y),
               "f"(x.z), "f"(x.w)
               : "memory");
}

TILEWISE_DEVICE void store_relaxed(float* to, float2 x) {
  asm volatile("st.relaxed.gpu.global.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(x.x), "f"(x.y)
               : "memory");
}

// With no branch, so that many can be on their way at once.
TILEWISE_DEVICE void load_relaxed_if(bool wanted, float4& x, const float* from) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, "
      "[%4];}"
      : "+f"(x.x), "+f"(x.y), "+f"(x.z), "+f"(x.w)
      : "l"(from), "r"(u32{wanted})
      : "memory");
}

TILEWISE_DEVICE void load_relaxed_if(bool wanted, float& x, float& y, const float* from) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %3, 0; @p ld.relaxed.gpu.global.v2.f32 {%0, %1}, [%2];}"
      : "+f"(x), "+f"(y)
      : "l"(from), "r"(u32{wanted})
      : "memory");
}

}  // namespace tilewise::ptx
