// Work for persistent thread blocks, drawn from a counter in the workspace.
#pragma once

#include "kernels/parameters.h"
#include "kernels/ptx/barrier.cuh"

namespace tilewise {

// Used by one thread of each block, or of each of its teams, which must draw until it gets kNone.
class Tickets {
 public:
  static constexpr int kNone = -1;

  TILEWISE_DEVICE explicit Tickets(const AttentionParameters& p, int teams = 1)
      : counter_(p.counter), count_(p.order.tickets()), takers_(teams * gridDim.x) {}

  // The block's own number is its first ticket, which saves a trip to the counter.
  TILEWISE_DEVICE int first_by_block(int team = 0) { return valid(team * gridDim.x + blockIdx.x); }
  TILEWISE_DEVICE int next_after_blocks() { return is_one_wave() ? kNone : draw(takers_); }

  // Each lower ticket belongs to a block that is already running. Blocks start in the order of
  // their numbers, so in a single wave those will do.
  TILEWISE_DEVICE int next_in_order() {
    if (!is_one_wave()) return draw(0);
    if (spent_) return kNone;
    spent_ = true;
    return first_by_block();
  }

 private:
  // No data is likely to hold this, so a workspace of any contents reads as unstarted.
  static constexpr u64 kMark = 0x7ff5'c3a9'ffb1'e64d;

  TILEWISE_DEVICE int valid(u32 ticket) const {
    return ticket < count_ ? static_cast<int>(ticket) : kNone;
  }

  TILEWISE_DEVICE bool is_one_wave() const { return count_ <= takers_; }

  TILEWISE_DEVICE int draw(u32 first) {
    if (!started_) start();
    const u32 ticket = first + atomicAdd(&counter_->drawn, 1);
    // Each taker draws one ticket too many. Whoever draws the last of those tidies up.
    if (ticket == count_ + takers_ - 1) counter_->claimed = counter_->started = 0;
    return valid(ticket);
  }

  TILEWISE_DEVICE void start() {
    started_ = true;
    if (atomicExch(&counter_->claimed, kMark) != kMark) {
      counter_->drawn = 0;
      ptx::store_release(&counter_->started, kMark);
    } else {
      ptx::wait_until_equal(&counter_->started, kMark);
    }
  }

  TicketCounter* counter_;
  u32 count_;
  u32 takers_;
  bool started_ = false;
  bool spent_ = false;
};

// The line of a ragged batch's table that has this ticket, at `line` or after. A warp looks at 32
// lines at once, so one trip to memory is usually enough.
TILEWISE_DEVICE int line_of(const WorkOrder& order, int ticket, int line) {
  if (order.table == nullptr) return 0;
  for (int passed = kWarpThreads; passed == kWarpThreads; line += passed) {
    const int next = lesser(line + 1 + ptx::lane(), order.batch);
    passed = __popc(__ballot_sync(ptx::kWholeWarp, order.table[next].first_ticket <= ticket));
  }
  return line;
}

}  // namespace tilewise
