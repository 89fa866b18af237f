// The backward's arithmetic on one block (FlashAttention-2, Algorithm 2):
//
//   P = exp(S - L),  dS = P o (dP - D)
//
// where L is the log-sum-exp and D = rowsum(dO o O). `Queries` gives those for a register's place,
// whether queries are the block's rows or its columns.
#pragma once

#include "kernels/common/hooks.cuh"

namespace tilewise {

// For a block whose columns are queries. The records are in shared memory.
template <bool kDropout, int kColumns>
struct ColumnQueries {
  const Statistics<kDropout>* records;

  TILEWISE_DEVICE float log_sum(Place at) const {
    return lane_element(record(at).log_sum, column(at));
  }
  TILEWISE_DEVICE float peak(Place at) const { return lane_element(record(at).peak, column(at)); }
  TILEWISE_DEVICE float delta(Place at) const { return lane_element(record(at).delta, column(at)); }
  TILEWISE_DEVICE u32 ticket(Place at) const { return lane_element(record(at).ticket, column(at)); }

  TILEWISE_DEVICE bool any_peak() const {
    const int first = ptx::lane() * 4 % kColumns;
    const auto bits =
        *reinterpret_cast<const uint4*>(&records[first / kWarpRows].peak[first % kWarpRows]);
    return warp_any((bits.x | bits.y | bits.z | bits.w) != 0);
  }

 private:
  TILEWISE_DEVICE auto& record(Place at) const { return records[at.column() / kWarpRows]; }
  static TILEWISE_DEVICE int column(Place at) { return at.column() % kWarpRows; }
};

// For a block whose rows are queries.
struct RowQueries {
  PerRow<float> log_sums, peaks, deltas;
  bool peaked;
  const u32* key_tickets;

  TILEWISE_DEVICE void read(const Statistics<false>& record) {
    for_both_rows([&](int r) {
      log_sums[r] = record.log_sum[lane_row() + 8 * r];
      peaks[r] = record.peak[lane_row() + 8 * r];
      deltas[r] = record.delta[lane_row() + 8 * r];
    });
    peaked = warp_any(peaks[0] != 0 || peaks[1] != 0);
  }

  TILEWISE_DEVICE float log_sum(Place at) const { return log_sums[at.row()]; }
  TILEWISE_DEVICE float peak(Place at) const { return peaks[at.row()]; }
  TILEWISE_DEVICE float delta(Place at) const { return deltas[at.row()]; }
  TILEWISE_DEVICE u32 ticket(Place at) const { return lane_element(key_tickets, at.column()); }
  TILEWISE_DEVICE bool any_peak() const { return peaked; }
};

template <Variant kVariant, Rows kRows>
class BlockGradients {
 public:
  TILEWISE_DEVICE explicit BlockGradients(const ScoreParameters& parameters)
      : hooks(parameters), p_(parameters) {}

  // Dot products become P. Softcap's derivative goes to `on_slope(slope, place)`.
  template <int kColumns, class Queries, class OnSlope>
  TILEWISE_DEVICE void recompute_weights(Fragment<kColumns>& s, Block block, const Queries& queries,
                                         bool any_peak, OnSlope on_slope) const {
    hooks.apply(s, block, on_slope);
    float factor = p_.unit * ptx::kLog2E;
    if (any_peak) [[unlikely]] {  // Rounds as the forward's softmax did.
      s.each([&](float& x, Place at) { x = __fmul_rn(x, p_.unit) - queries.peak(at); });
      factor = ptx::kLog2E;
    }
    s.each([&](float& x, Place at) { x = ptx::exp2(fmaf(x, factor, -queries.log_sum(at))); });
  }

  // dP - D, given dO V^T.
  template <class Queries>
  TILEWISE_DEVICE float centred(float dp, Place at, const Queries& queries) const {
    if constexpr (!kVariant.dropout) return dp - queries.delta(at);
    return fmaf(dropped(dp, at, queries), p_.keep_scale, -queries.delta(at));
  }

  template <class Queries>
  TILEWISE_DEVICE float dropped(float x, Place at, const Queries& queries) const {
    if constexpr (kVariant.dropout) x = hooks.dropped(x, at, queries.ticket(at));
    return x;
  }

  // Turns Q K^T into P after dropout, and dO V^T into dS. The second product may still be running,
  // until `finish_dp()` returns.
  template <int kColumns, class Queries, class FinishDp>
  TILEWISE_DEVICE void compute(Fragment<kColumns>& s, Fragment<kColumns>& dp, Block block,
                               const Queries& queries, bool any_peak, FinishDp finish_dp) const {
    // Softcap's derivative has no registers to wait in, so it goes into dP at once.
    if constexpr (kVariant.softcap) finish_dp();
    recompute_weights(s, block, queries, any_peak, [&](float slope, Place at) {
      dp[at] = slope * centred(dp[at], at, queries);
    });
    if constexpr (!kVariant.softcap) finish_dp();
    s.each([&](float& weight, Place at) {
      dp[at] = weight * (kVariant.softcap ? dp[at] : centred(dp[at], at, queries));
      weight = dropped(weight, at, queries);
    });
  }

  ScoreHooks<kVariant, kRows> hooks;

 private:
  const ScoreParameters& p_;
};

}  // namespace tilewise
