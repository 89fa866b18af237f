// A ring of slots in shared memory, between one writer and some warps that read.
#pragma once

#include "kernels/ptx/barrier.cuh"

namespace tilewise {

// Kept apart from the slots, whose alignment would pad them.
template <int kStages>
struct PipeBarriers {
  ptx::Barrier full[kStages];
  ptx::Barrier empty[kStages];

  TILEWISE_DEVICE void init(int readers, int writers = 1) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(writers);
      empty[stage].init(readers);
    }
  }
};

// One party's position in the ring.
template <class Slot, int kStages>
class Pipe {
 public:
  TILEWISE_DEVICE Pipe(Slot (&slots)[kStages], PipeBarriers<kStages>& barriers)
      : slots_(slots), barriers_(&barriers) {}

  TILEWISE_DEVICE int stage() const { return kStages == 1 ? 0 : stage_; }
  TILEWISE_DEVICE Slot& slot() const { return slots_[stage()]; }
  TILEWISE_DEVICE ptx::Barrier& full() const { return barriers_->full[stage()]; }
  TILEWISE_DEVICE ptx::Barrier& empty() const { return barriers_->empty[stage()]; }

  TILEWISE_DEVICE Slot& wait_until_empty() const {
    empty().wait(parity_ ^ 1);
    return slot();
  }

  TILEWISE_DEVICE Slot& wait() const {
    full().wait(parity_);
    return slot();
  }

  // Called by a whole warp. It counts as one arrival.
  TILEWISE_DEVICE void publish() { arrive_as_warp(full()); }
  TILEWISE_DEVICE void release() { arrive_as_warp(empty()); }

  // Called by a thread that works alone.
  TILEWISE_DEVICE void publish_alone() { arrive(full()); }
  TILEWISE_DEVICE void release_alone() { arrive(empty()); }

  // This ring, at the position that `other` has in its own.
  TILEWISE_DEVICE Pipe at(Pipe other) const {
    other.slots_ = slots_;
    other.barriers_ = barriers_;
    return other;
  }

  TILEWISE_DEVICE void advance() {
    if (kStages == 1 || ++stage_ == kStages) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

 private:
  TILEWISE_DEVICE void arrive(ptx::Barrier& barrier) {
    barrier.arrive();
    advance();
  }

  TILEWISE_DEVICE void arrive_as_warp(ptx::Barrier& barrier) {
    __syncwarp();
    if (ptx::elected()) barrier.arrive();
    advance();
  }

  Slot* slots_;
  PipeBarriers<kStages>* barriers_;
  int stage_ = 0;
  u32 parity_ = 0;
};

}  // namespace tilewise
