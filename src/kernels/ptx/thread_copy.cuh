// One thread's asynchronous copies to shared memory (cp.async). Unlike the copy engine, they can
// gather rows from anywhere.
#pragma once

#include "kernels/ptx/copy.cuh"

namespace tilewise::ptx {

// Sixteen bytes, or zeros if they are not `wanted`: `from` is then not read.
TILEWISE_DEVICE void copy_chunk(void* to, const void* from, bool wanted, Keep keep) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(
                   shared_address(to)),
               "l"(from), "r"(wanted ? 16 : 0), "l"(static_cast<u64>(keep))
               : "memory");
}

// The same, kept in the cache as usual, and only if `active`.
TILEWISE_DEVICE void copy_chunk(void* to, const void* from, bool wanted, bool active = true) {
  asm volatile(
      "{.reg .pred p, q; setp.eq.u32 p, %2, 0; setp.ne.u32 q, %3, 0; @q "
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, "
      "p;}" ::"r"(shared_address(to)),
      "l"(from), "r"(u32{wanted}), "r"(u32{active})
      : "memory");
}

// With no branch, and not ahead of a barrier.
TILEWISE_DEVICE u32 load_or_zero(const u32* from, bool wanted) {
  u32 word = 0;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u32 %0, [%1];}"
               : "+r"(word)
               : "l"(from), "r"(u32{wanted})
               : "memory");
  return word;
}

// With no branch. The cache may let go of it soon.
TILEWISE_DEVICE void store_if(bool wanted, void* to, uint2 words) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.cs.v2.u32 [%0], {%1, %2};}" ::"l"(to),
      "r"(words.x), "r"(words.y), "r"(u32{wanted}));
}

// Into the L2 cache.
template <int kBytes>
TILEWISE_DEVICE void prefetch_bytes(const void* from) {
#pragma unroll
  for (int at = 0; at < kBytes; at += 128)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(from) + at));
}

// One arrival, once this thread's copies so far have landed.
TILEWISE_DEVICE void arrive_after_copies(Barrier& barrier) {
  barrier.arrive(kArrivalSteps - 1);
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier.address())
               : "memory");
}

TILEWISE_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace tilewise::ptx
