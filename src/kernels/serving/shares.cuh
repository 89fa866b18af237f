// Finds a thread block's share, from lengths that only the device knows. See rules/key_shares.h.
#pragma once

#include "kernels/common/fragment.cuh"
#include "kernels/serving/faults.cuh"
#include "kernels/serving/parameters.h"

namespace tilewise::serving {

constexpr int kRoleThreads = DecodeSpec::kWarps * kWarpThreads;
enum NamedBarrier { kPlanners = 1, kScorers, kSummers };

struct Assignment {
  Share share;
  int member;
  bool faulty;
};

// Lives in shared memory, and is called by the block's first kRoleThreads.
template <DecodeSpec kSpec>
class ShareFinder {
 public:
  // Each thread measures a run of sequences, and the one whose run holds the share's beginning
  // tells the others. A fault goes to `report`, if there is one.
  TILEWISE_DEVICE Assignment find(const ShareRule& rule, bool faulty, FaultReport* report) {
    const Seat seat = rule.seat(blockIdx.x);
    const int each = static_cast<int>(ceil_div<u32>(seat.pool.size(), kRoleThreads));
    const int first = seat.pool.begin + threadIdx.x * each;
    const Interval run = seat.pool.within({first, first + each});

    i64 cost;
    i64 through;  // The cost of the warp's runs, up to and with this one.
    for (;; faulty = true) {
      LayoutFault bad;
      int sequence = run.begin;
      cost = 0;
#pragma unroll 1
      for (; sequence < run.end; ++sequence) {
        if (!faulty && (bad = rule.keys.size_fault(sequence))) break;
        cost += rule.work<kSpec.tile_rows(), kSpec.block_keys>(sequence, faulty).cost();
      }
      through = running_sum(cost);
      if (ptx::lane() == kWarpThreads - 1) warp_costs_[threadIdx.x / kWarpThreads] = through;
      if (!ptx::named_any<kRoleThreads>(kPlanners, static_cast<bool>(bad))) [[likely]]
        break;
      if (bad && report != nullptr) report_once(*report, bad, sequence, /*of_keys=*/true);
    }

    i64 total = 0;
    i64 begin = through - cost;
    unrolled<DecodeSpec::kWarps>([&](int warp) {
      if (warp < threadIdx.x / kWarpThreads) begin += warp_costs_[warp];
      total += warp_costs_[warp];
    });
    Share share = rule.share(seat, total);
    if (begin <= share.begin && share.begin < begin + cost) {
      sequence_ = first;
      sequence_begin_ = begin;
    }
    ptx::named_wait<kRoleThreads>(kPlanners);
    share.sequence = sequence_;
    share.sequence_begin = sequence_begin_;
    return {share, seat.member, faulty};
  }

 private:
  static TILEWISE_DEVICE i64 running_sum(i64 x) {
#pragma unroll
    for (int step = 1; step < kWarpThreads; step *= 2) {
      const i64 earlier = __shfl_up_sync(ptx::kWholeWarp, x, step);
      if (ptx::lane() >= step) x += earlier;
    }
    return x;
  }

  i64 warp_costs_[DecodeSpec::kWarps];
  i64 sequence_begin_;
  int sequence_;
};

TILEWISE_DEVICE bool is_set(const int* verdict) { return verdict != nullptr && *verdict != 0; }

// Planning takes as long as a small call's loads. So a plain call plans while the kernel before it
// still runs, from a copy of the lengths. That kernel may yet change them, and then it plans again.
class GuessedLengths {
 public:
  static constexpr int kMost = 2 * kRoleThreads;

  // The block must meet before the copy is used.
  TILEWISE_DEVICE void copy(const ShareRule& rule) {
    for_own(rule, [&](int sequence, int length) { lengths_[sequence] = length; });
  }
  TILEWISE_DEVICE Indices in_place_of(const Indices& lengths) const {
    return {lengths ? lengths_ : nullptr, 1};
  }

  TILEWISE_DEVICE bool hold(const ShareRule& rule, bool wrong) const {
    for_own(rule, [&](int sequence, int length) { wrong |= lengths_[sequence] != length; });
    return !ptx::named_any<kRoleThreads>(kPlanners, wrong);
  }

 private:
  template <class Visit>
  static TILEWISE_DEVICE void for_own(const ShareRule& rule, Visit visit) {
    const Indices& lengths = rule.keys.lengths;
    unrolled<kMost / kRoleThreads>([&](int i) {
      const int sequence = i * kRoleThreads + threadIdx.x;
      if (lengths && sequence < rule.batch)
        visit(sequence, __ldcg(static_cast<const int*>(lengths.data) + sequence * lengths.stride));
    });
  }

  int lengths_[kMost];
};

template <DecodeSpec kSpec>
constexpr bool guesses(const ShareRule& rule) {
  return kSpec.plain && !kSpec.few_keys && rule.batch <= GuessedLengths::kMost && !rule.pool_each;
}

// For DecodeSpec::few_keys, which needs no plan.
template <DecodeSpec kSpec>
TILEWISE_DEVICE Piece find_whole_piece(const DecodeParameters& p) {
  const ShareRule rule = known<kSpec>(p.rule);
  const int sequence = rule.width.quotient(blockIdx.x);
  const int unit = rule.width.remainder(blockIdx.x);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const bool faulty = is_set(p.faulty);
  const LayoutFault bad = rule.keys.size_fault(sequence);
  if (bad && !faulty && unit == 0 && threadIdx.x == 0) [[unlikely]]
    report_once(*p.report, bad, sequence, /*of_keys=*/true);
  return rule.whole_piece<kSpec.tile_rows(), kSpec.block_keys>(sequence, unit, faulty || bad);
}

// Calls `visit(piece)` for each of the block's pieces, once the kernel before has ended.
// `foresee(piece)` may be called sooner, with what is likely to be the first.
template <DecodeSpec kSpec, class Foresee, class Visit>
TILEWISE_DEVICE void plan_share(const DecodeParameters& p, ShareFinder<kSpec>& finder,
                                GuessedLengths& guess, Foresee foresee, Visit visit) {
  ShareRule rule = known<kSpec>(p.rule);
  bool guessing = guesses<kSpec>(rule);
  if (guessing) rule.keys.lengths = guess.in_place_of(rule.keys.lengths);
  for (;; rule = known<kSpec>(p.rule)) {
    if (!guessing) {
      ptx::wait_for_previous_kernel();
      ptx::let_next_kernel_start();
      if (is_set(p.cleared)) return;
    }
    const Assignment own =
        finder.find(rule, !guessing && is_set(p.faulty), guessing ? nullptr : p.report);
    const auto confirmed = [&] {
      if (!guessing) return true;
      guessing = false;
      ptx::wait_for_previous_kernel();
      ptx::let_next_kernel_start();
      return guess.hold(p.rule, own.faulty || is_set(p.faulty));
    };
    const bool whole = rule.for_each_piece<kSpec.tile_rows(), kSpec.block_keys>(
        own.share, own.member, own.faulty, [&](const Piece& piece) {
          if (guessing) foresee(piece);
          if (!confirmed()) return false;
          visit(piece);
          return true;
        });
    if (whole && confirmed()) return;
  }
}

}  // namespace tilewise::serving
