// Who a thread is, and how it waits for others in its block.
#pragma once

#include "kernels/spec.h"

// A call would end a run of asynchronous products, so everything is inlined.
#define TILEWISE_DEVICE __device__ __forceinline__

// The host sets it lower to run an older GPU's code.
#ifndef TILEWISE_ARCHITECTURE
#define TILEWISE_ARCHITECTURE (__CUDA_ARCH__ / 10)
#endif

namespace tilewise::ptx {

// Instructions that came after sm_80 have a plain form beside them, unless only Hopper's kernels
// use them.
constexpr int kArchitecture = TILEWISE_ARCHITECTURE;
constexpr bool kSinceHopper = kArchitecture >= 90;

// Under NVIDIA's compute-sanitizer: see cuda/sanitizer.h.
#ifdef TILEWISE_SANITIZER
constexpr bool kSanitizer = true;
#else
constexpr bool kSanitizer = false;
#endif

constexpr u32 kWholeWarp = ~0u;

TILEWISE_DEVICE int lane() { return threadIdx.x % kWarpThreads; }

// Read anew. Addresses built from it are not hoisted out of the tile loop, where they
// would hold registers that the accumulators need.
TILEWISE_DEVICE u32 thread_here() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}
TILEWISE_DEVICE int lane_here() { return thread_here() % kWarpThreads; }

// Tells the compiler that the warp agrees on a value, which can then live in a uniform register.
template <class T>
TILEWISE_DEVICE T uniform(T value) {
  return __shfl_sync(kWholeWarp, value, 0);
}

TILEWISE_DEVICE i64 warp_in_grid() {
  return i64{blockIdx.x} * (blockDim.x / kWarpThreads) + uniform(threadIdx.x / kWarpThreads);
}

// True for one lane of the warp.
TILEWISE_DEVICE bool elected() {
  if constexpr (!kSinceHopper) return lane() == 0;
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen != 0;
}

TILEWISE_DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

template <class T>
TILEWISE_DEVICE T& shared_at(u32 address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// The same pointer. The compiler then adds constants to it, and does not work it out for each.
template <class T>
TILEWISE_DEVICE T* settled(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

template <int kRegisters>
TILEWISE_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
TILEWISE_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Named barriers. Number 0 is __syncthreads().
template <int kThreads>
TILEWISE_DEVICE void named_wait(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// For warps that wait at different places in the code.
template <int kThreads>
TILEWISE_DEVICE void named_wait_apart(int barrier) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

template <int kThreads>
TILEWISE_DEVICE void named_arrive(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

template <int kThreads>
TILEWISE_DEVICE bool named_any(int barrier, bool vote) {
  u32 any;
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p;}"
      : "=r"(any)
      : "r"(u32{vote}), "r"(barrier), "n"(kThreads)
      : "memory");
  return any != 0;
}

// A kernel may start before the one ahead of it in the stream ends. It must call this before it
// touches memory that an earlier kernel may still use.
TILEWISE_DEVICE void wait_for_previous_kernel() {
  if constexpr (kSinceHopper) asm volatile("griddepcontrol.wait;" ::: "memory");
}

TILEWISE_DEVICE void let_next_kernel_start() {
  if constexpr (kSinceHopper) asm volatile("griddepcontrol.launch_dependents;");
}

}  // namespace tilewise::ptx
