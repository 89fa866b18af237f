// A ring of slots in shared memory, between one writer and some warps that read.
#pragma once

#include "kernels/ptx/barrier.cuh"

namespace tilewise {

TILEWISE_DEVICE void arrive_as_warp(ptx::Barrier& barrier) {
  __syncwarp();
  barrier.arrive_elected();
}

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

// Stands for a ring that a variant does not have.
struct NoPipe {
  static TILEWISE_DEVICE void wait() {}
  static TILEWISE_DEVICE void release() {}
};

// One party's position in the ring.
template <class Slot, int kStages>
class Pipe {
 public:
  TILEWISE_DEVICE Pipe(Slot* slots, PipeBarriers<kStages>& barriers)
      : slots_(slots), barriers_(&barriers) {}

  TILEWISE_DEVICE int stage() const { return position_ % kLap; }
  TILEWISE_DEVICE Slot& slot() const { return slots_[stage()]; }
  TILEWISE_DEVICE ptx::Barrier& full() const { return barriers_->full[stage()]; }
  TILEWISE_DEVICE ptx::Barrier& empty() const { return barriers_->empty[stage()]; }

  TILEWISE_DEVICE Slot& wait_until_empty() const {
    empty().doze(parity() ^ 1);
    return slot();
  }

  TILEWISE_DEVICE Slot& wait() const {
    full().wait(parity());
    return slot();
  }

  TILEWISE_DEVICE Slot& doze() const {
    full().doze(parity());
    return slot();
  }

  TILEWISE_DEVICE bool is_full() const { return full().test(parity()); }

  TILEWISE_DEVICE Pipe next() const {
    Pipe ahead = *this;
    ahead.advance();
    return ahead;
  }

  // Called by a whole warp. It counts as one arrival.
  TILEWISE_DEVICE void publish() {
    arrive_as_warp(full());
    advance();
  }
  TILEWISE_DEVICE void release() {
    arrive_as_warp(empty());
    advance();
  }

  // Called by a thread that works alone.
  TILEWISE_DEVICE void publish_alone() { arrive(full()); }
  TILEWISE_DEVICE void release_alone() { arrive(empty()); }

  // This ring, at the position that `other` has in its own.
  TILEWISE_DEVICE Pipe at(const Pipe& other) const {
    Pipe moved = *this;
    moved.position_ = other.position_;
    return moved;
  }

  // This ring, after so many uses. Rings that move together can then share a register.
  TILEWISE_DEVICE Pipe after(u32 uses) const {
    static_assert(kStages == kLap);
    Pipe moved = *this;
    moved.position_ = uses;
    return moved;
  }

  TILEWISE_DEVICE void advance() {
    ++position_;
    if (kStages != kLap && stage() == kStages) position_ += kLap - kStages;
  }

 private:
  // A lap is counted as a power of two, so one register holds both the stage and the parity.
  static constexpr u32 kLap = kStages > 4 ? 8 : kStages > 2 ? 4 : kStages;
  static_assert(kStages <= 8);

  TILEWISE_DEVICE u32 parity() const { return position_ / kLap % 2; }

  TILEWISE_DEVICE void arrive(ptx::Barrier& barrier) {
    barrier.arrive();
    advance();
  }

  Slot* slots_;
  PipeBarriers<kStages>* barriers_;
  u32 position_ = 0;
};

}  // namespace tilewise
