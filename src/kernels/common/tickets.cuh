// Work for persistent thread blocks, drawn from a counter in the workspace.
#pragma once

#include "kernels/parameters.h"
#include "kernels/ptx/barrier.cuh"

namespace tilewise {

// Used by one thread of each block, or of each of its teams, which must draw until it gets kNone.
// Blocks start in the order of their numbers, so the first can start the counter for all.
class Tickets {
 public:
  static constexpr int kNone = -1;

  TILEWISE_DEVICE explicit Tickets(const AttentionParameters& p, int teams = 1)
      : counter_(p.counter), count_(p.order.tickets()), takers_(teams * gridDim.x) {}

  // The block's own number is its first ticket, which saves a trip to the counter.
  TILEWISE_DEVICE int first_by_block(int team = 0) {
    const u32 ticket = team * gridDim.x + blockIdx.x;
    if (ticket == 0 && !is_one_wave() && ptx::lane() == 0) start();
    return valid(ticket);
  }
  TILEWISE_DEVICE int next_after_blocks() { return is_one_wave() ? kNone : draw(takers_); }

  // Each lower ticket belongs to a block that is already running.
  TILEWISE_DEVICE int next_in_order() {
    const bool first = !begun_;
    begun_ = true;
    if (is_one_wave()) return first ? valid(blockIdx.x) : kNone;
    if (first && blockIdx.x == 0) start();
    return draw(0);
  }

 private:
  // The counter's high 33 bits. No data is likely to hold them: they make a NaN in every float
  // type.
  static constexpr u64 kMark = 0x7ff5'c3a9'8000'0000;
  static constexpr u64 kDrawn = 0x7fff'ffff;

  TILEWISE_DEVICE int valid(u32 ticket) const {
    return ticket < count_ ? static_cast<int>(ticket) : kNone;
  }

  TILEWISE_DEVICE bool is_one_wave() const { return count_ <= takers_; }

  TILEWISE_DEVICE void start() const { atomicExch(&counter_->word, kMark); }

  // A draw that comes before the start finds no mark, and is wiped out by it.
  TILEWISE_DEVICE int draw(u32 first) const {
    const u64 word = ptx::count_once_marked(&counter_->word, kMark, ~kDrawn);
    const u32 ticket = first + static_cast<u32>(word & kDrawn);
    // Each taker draws one ticket too many. Whoever draws the last of those takes the mark off.
    if (ticket == count_ + takers_ - 1) counter_->word = 0;
    return valid(ticket);
  }

  TicketCounter* counter_;
  u32 count_;
  u32 takers_;
  bool begun_ = false;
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
