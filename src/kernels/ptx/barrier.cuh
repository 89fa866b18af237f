// Signals through shared memory (mbarrier) and through global memory.
#pragma once

#include "kernels/ptx/thread.cuh"

namespace tilewise::ptx {

// NVIDIA's racecheck does not follow one lane's arrival on behalf of its warp. For that tool every
// lane arrives, and a thread that works alone does so as often as a warp.
constexpr int kArrivalSteps = kSanitizer ? kWarpThreads : 1;

// A phase ends when all arrivals, and all the bytes that they announced, have come.
class Barrier {
 public:
  TILEWISE_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()),
                 "r"(arrivals * kArrivalSteps));
  }

  TILEWISE_DEVICE void arrive(int steps = kArrivalSteps) {
    for (int step = 0; step < steps; ++step)
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // One lane of the warp arrives. With no branch, the compiler still knows that the warp is whole.
  TILEWISE_DEVICE void arrive_elected() {
    if constexpr (kSanitizer) return arrive(/*steps=*/1);
    if constexpr (!kSinceHopper) {
      if (elected()) arrive();
      return;
    }
    asm volatile(
        "{.reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(
            address())
        : "memory");
  }

  TILEWISE_DEVICE void arrive_expecting(u32 bytes) {
    arrive(kArrivalSteps - 1);
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Until the phase of this parity has ended.
  TILEWISE_DEVICE void wait(u32 parity) {
    if constexpr (!kSinceHopper) {
      while (!test(parity)) {
      }
      return;
    }
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; "
        "@!p bra again;}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  // The same, asleep. It wakes a little later, but takes no turns from the warps that compute.
  TILEWISE_DEVICE void doze(u32 parity) {
    if constexpr (!kSinceHopper) {
      while (!test(parity)) __nanosleep(40);
      return;
    }
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1, 10000000; "
        "@!p bra again;}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  // The same question, without waiting.
  TILEWISE_DEVICE bool test(u32 parity) {
    u32 ended;
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, "
        "p;}"
        : "=r"(ended)
        : "r"(address()), "r"(parity)
        : "memory");
    return ended != 0;
  }

  TILEWISE_DEVICE u32 address() const { return shared_address(&state_); }

 private:
  u64 state_;
};

// The copy engine and the tensor cores see a thread's earlier writes only after such a fence.
TILEWISE_DEVICE void publish_shared_to_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

TILEWISE_DEVICE void order_global_with_async() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

TILEWISE_DEVICE void store_release(int* flag, int value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

TILEWISE_DEVICE void store_release(u64* flag, u64 value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

TILEWISE_DEVICE int load_acquire(const int* flag) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

TILEWISE_DEVICE u64 load_acquire(const u64* flag) {
  u64 value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

// Adds one until the word had `mark` in the bits of `mask`, and returns what it was then.
// As a loop in C++, it costs the mma.sync forward its uniform registers, and a tenth of its speed.
TILEWISE_DEVICE u64 count_once_marked(u64* word, u64 mark, u64 mask) {
  u64 before;
  asm volatile(
      "{.reg .pred p; .reg .b64 t; again: atom.relaxed.gpu.global.add.u64 %0, [%1], 1; "
      "and.b64 t, %0, %3; setp.ne.u64 p, t, %2; @p bra again;}"
      : "=&l"(before)
      : "l"(word), "l"(mark), "l"(mask)
      : "memory");
  return before;
}

template <class T>
TILEWISE_DEVICE void wait_until_equal(const T* flag, T value) {
  while (load_acquire(flag) != value) {
  }
}

}  // namespace tilewise::ptx
