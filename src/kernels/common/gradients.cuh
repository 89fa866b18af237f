// The backward's arithmetic on one block (FlashAttention-2, Algorithm 2):
//
//   P = exp(S - L),  dS = P o (dP - D)
//
// where L is the log-sum-exp and D = rowsum(dO o O). A `Queries` type gives those for a register's
// place, whether queries are the block's rows or its columns.
#pragma once

#include "kernels/common/hooks.cuh"
#include "kernels/ptx/copy.cuh"
#include "rules/partial.h"

namespace tilewise {

// For a block whose rows are queries.
struct RowQueries {
  PerRow<float> log_sums, row_peaks, deltas;
  const u32* key_tickets;

  // For the 16 from `first_row` on. Rows past the end have no weights.
  template <bool kDropout>
  static TILEWISE_DEVICE RowQueries of(const RowRecords& records, const Sequence& sequence,
                                       int head, int first_row) {
    RowQueries queries{.log_sums = {ptx::kInfinity, ptx::kInfinity}};
    if (warp_any(first_row >= sequence.queries.length)) return queries;
    const i64 index = records.row(sequence.index, sequence.queries, head, first_row) / kWarpRows;
    const auto& record = static_cast<const Statistics<kDropout>*>(records.data)[index];
    for_both_rows([&](int r) {
      queries.log_sums[r] = record.log_sum[lane_row() + 8 * r];
      queries.row_peaks[r] = record.peak[lane_row() + 8 * r];
      queries.deltas[r] = record.delta[lane_row() + 8 * r];
    });
    return queries;
  }

  TILEWISE_DEVICE float log_sum(Place at) const { return log_sums[at.row()]; }
  TILEWISE_DEVICE float peak(Place at) const { return row_peaks[at.row()]; }
  TILEWISE_DEVICE float delta(Place at) const { return deltas[at.row()]; }
  TILEWISE_DEVICE u32 ticket(Place at) const { return lane_element(key_tickets, at.column()); }
  TILEWISE_DEVICE bool any_peak() const { return warp_any(row_peaks[0] != 0 || row_peaks[1] != 0); }

  template <int kColumns>
  TILEWISE_DEVICE void subtract_peaks(Fragment<kColumns>& scores) const {
    scores.each([&](float& x, Place at) { x -= peak(at); });
  }
};

// For a block whose columns are queries.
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
    return any_column<kColumns>(
        [&](int i) { return records[i / kWarpRows].peak[i % kWarpRows] != 0; });
  }

  TILEWISE_DEVICE void subtract_peaks(Fragment<kColumns>& scores) const {
    scores.each([&](float& x, Place at) { x -= peak(at); });
  }

 private:
  TILEWISE_DEVICE auto& record(Place at) const { return records[at.column() / kWarpRows]; }
  static TILEWISE_DEVICE int column(Place at) { return at.column() % kWarpRows; }
};

// The same, where the products have subtracted the statistics already, but for the rare query that
// has a peak. `saved_lse(column)` gives that one's.
template <int kColumns, class SavedLse>
struct FoldedQueries {
  const FoldedStatistics* records;
  SavedLse saved_lse;

  static TILEWISE_DEVICE float log_sum(Place /*at*/) { return 0; }
  static TILEWISE_DEVICE float delta(Place /*at*/) { return 0; }

  TILEWISE_DEVICE bool any_peak() const {
    return any_column<kColumns>([&](int column) { return has_peak(column); });
  }

  // Each lane fetches a column, and the quads then pick theirs.
  TILEWISE_DEVICE void subtract_peaks(Fragment<kColumns>& scores) const {
    const int own_lane = ptx::lane_here();
    unrolled<ceil_div(kColumns, kWarpThreads)>([&](int part) {
      const int column = (part * kWarpThreads + own_lane) % kColumns;
      const LogSumExp<float> lse = has_peak(column) ? saved_lse(column) : LogSumExp<float>{};
      scores.each([&](float& x, Place at) {
        if (at.column() / kWarpThreads != part) return;
        const int lane = at.column() + own_lane % 4 * 2;
        x = x - __shfl_sync(ptx::kWholeWarp, lse.rounded, lane) -
            __shfl_sync(ptx::kWholeWarp, lse.residual, lane);
      });
    });
  }

  TILEWISE_DEVICE bool has_peak(int column) const {
    return records[column / kWarpRows].rows[column % kWarpRows].has_peak != 0;
  }
};

template <Variant kVariant, Rows kRows, class Functions = UserFunctions>
class BlockGradients {
 public:
  // Whether dS needs the derivative of a transform.
  static constexpr bool kHasSlope = kVariant.softcap || kVariant.score_function;

  TILEWISE_DEVICE BlockGradients(const BackwardParameters& p, const Captures* captures)
      : hooks(p, captures), p_(p), captures_(captures), may_peak_(warp_any(p.peak_flag.raised())) {}

  // Dot products become P. The transforms' derivative goes to `on_slope(slope, place)`.
  template <int kColumns, class Bias, class Queries, class OnSlope>
  TILEWISE_DEVICE void recompute_weights(Fragment<kColumns>& s, Block block, Bias bias,
                                         const Queries& queries, OnSlope on_slope) const {
    hooks.for_each_score(s, block, bias, [&](float& x, const Score& score, Place at) {
      x = score.value;
      if constexpr (kHasSlope) on_slope(score.softcap_slope * score.function_slope, at);
    });
    constexpr bool kReleasesLate = kColumns > kSlabRows;  // Wide blocks spill otherwise.
    if constexpr (!kReleasesLate) bias.release();
    float factor = p_.scores.unit * ptx::kLog2E;
    if (block.partial || may_peak_) [[unlikely]] {
      hooks.template mask_of<kColumns>(block).hide(s);
      if (may_peak_ && queries.any_peak()) {  // Rounds as the forward's softmax did.
        s.each([&](float& x, Place) { x = __fmul_rn(x, p_.scores.unit); });
        queries.subtract_peaks(s);
        factor = ptx::kLog2E;
      }
    }
    s.each([&](float& x, Place at) { x = ptx::exp2(fmaf(x, factor, -queries.log_sum(at))); });
    if constexpr (kReleasesLate) bias.release();
  }

  // Where other warps compute dS. Dot products become P after dropout, and `sloped` gets what those
  // warps need: P before dropout, times the transforms' derivative.
  template <int kColumns, class Bias, class Queries>
  TILEWISE_DEVICE void weigh_for_handover(Fragment<kColumns>& s, Fragment<kColumns>& sloped,
                                          Block block, Bias bias, const Queries& queries) const {
    recompute_weights(s, block, bias, queries, [&](float slope, Place at) { sloped[at] = slope; });
    s.each([&](float& weight, Place at) {
      sloped[at] = kHasSlope ? weighted(weight, sloped[at]) : weight;
      weight = dropped(weight, at, queries);
    });
  }

  // dP - D, given dO V^T.
  template <class Queries>
  TILEWISE_DEVICE float centred(float dp, Place at, const Queries& queries) const {
    if constexpr (!kVariant.dropout) return dp - queries.delta(at);
    return fmaf(dropped(dp, at, queries), p_.scores.keep_scale, -queries.delta(at));
  }

  template <class Queries>
  TILEWISE_DEVICE float dropped(float x, Place at, const Queries& queries) const {
    if constexpr (kVariant.dropout) x = hooks.dropped(x, at, queries.ticket(at));
    return x;
  }

  // A user's function may have no derivative where a key is hidden.
  static TILEWISE_DEVICE float weighted(float weight, float x) {
    return kVariant.score_function && weight == 0 ? 0 : weight * x;
  }

  // Turns Q K^T into P after dropout, and dO V^T into dS. The second product may still be running,
  // until `finish_dp()` returns.
  template <int kColumns, class Bias, class Queries, class FinishDp>
  TILEWISE_DEVICE void compute(Fragment<kColumns>& s, Fragment<kColumns>& dp, Block block,
                               Bias bias, const Queries& queries, FinishDp finish_dp) const {
    if constexpr (kVariant.score_gradients) {
      finish_dp();
      return compute_and_scatter(s, dp, block, bias, queries);
    } else {
      // A derivative has no registers to wait in, so it goes into dP at once. Wide blocks with
      // masks or a bias spill if dP cannot be moved.
      constexpr bool kWaitsFirst =
          kHasSlope || ((kVariant.masks || kVariant.bias) && kColumns > kSlabRows);
      if constexpr (kWaitsFirst) finish_dp();
      recompute_weights(s, block, bias, queries, [&](float slope, Place at) {
        dp[at] = slope * centred(dp[at], at, queries);
      });
      if constexpr (!kWaitsFirst) finish_dp();
      s.each([&](float& weight, Place at) {
        dp[at] = weighted(weight, kHasSlope ? dp[at] : centred(dp[at], at, queries));
        weight = dropped(weight, at, queries);
      });
    }
  }

  ScoreHooks<kVariant, kRows, Functions> hooks;

 private:
  // The same, score by score, passing each gradient on to the bias and the function's tensors.
  template <int kColumns, class Bias, class Queries>
  TILEWISE_DEVICE void compute_and_scatter(Fragment<kColumns>& s, Fragment<kColumns>& dp,
                                           Block block, Bias bias, const Queries& queries) const {
    static_assert(kVariant.adds_scores(), "Scores must be in their own units.");
    const auto mask = hooks.template mask_of<kColumns>(block);
    hooks.for_each_score(s, block, bias, [&](float& x, const Score& score, Place at) {
      const float exponent =
          fmaf(score.value - queries.peak(at), ptx::kLog2E, -queries.log_sum(at));
      const float weight = mask.hides(at) ? 0 : ptx::exp2(exponent);
      const float gradient = weight * centred(dp[at], at, queries);
      if (weight != 0 && p_.slice == 0) scatter(score, gradient, hooks.place(block, at));
      dp[at] = weighted(weight,
                        centred(dp[at], at, queries) * score.function_slope * score.softcap_slope);
      x = dropped(weight, at, queries);
    });
    bias.release();
  }

  TILEWISE_DEVICE void scatter(const Score& score, float gradient, ScorePlace at) const {
    const auto [batch, head, query, key] = at;
    if constexpr (kVariant.score_function) {
      Functions::add_gradients(*captures_, score.before_function, gradient, batch, head, query,
                               key);
    }
    if (!kVariant.bias || !p_.grad_bias) return;
    const i64 offset = p_.grad_bias.offset(batch, head, query, key);
    if (p_.sums_grad_bias) {
      ptx::add_to_global(static_cast<float*>(p_.grad_bias.data) + offset,
                         gradient * score.function_slope);
    } else {
      write_float(p_.grad_bias.data, kVariant.bias_dtype, offset, gradient * score.function_slope);
    }
  }

  const BackwardParameters& p_;
  const Captures* captures_;
  const bool may_peak_;
};

}  // namespace tilewise
