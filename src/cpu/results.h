// From a softmax's running state to the caller's output, directly or by merging split keys.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>

#include "cpu/elements.h"
#include "cpu/rescue.h"
#include "cpu/schedule.h"

namespace tilewise::cpu {

// Before any key.
template <class Real>
void reset(SoftmaxLanes<Real>& lanes) {
  lanes = {};
  std::ranges::fill(lanes.max, RowPartial<Real>{}.max);
}

// The partial results of split keys: an unnormalised output and its denominator for each.
template <class Real>
struct Parts {
  Matrix<Real> outputs;
  RowPartial<Real>* partials;
  int* arrivals;  // At each group's first part: how many of its splits are done.

  Parts(Scratch& scratch, i64 count, int dim)
      : outputs{scratch.take<Real>(count * dim), dim},
        partials(scratch.take<RowPartial<Real>>(count)),
        arrivals(scratch.take<int>(count)) {
    std::fill_n(arrivals, count, 0);
  }
};

// Takes the results of one panel, as [query][dim], to where they belong.
template <class Real>
class ResultWriter {
 public:
  ResultWriter(const Problem& problem, const Engine<Real>& engine, const Parts<Real>& parts,
               const Overflows& overflows)
      : problem_(problem), engine_(engine), parts_(parts), overflows_(overflows) {}

  // Whichever split arrives last merges them all, always in the same order.
  void write(const Group& group, RowRange rows, const Split& split, const SoftmaxLanes<Real>& lanes,
             Matrix<Real> outputs) {
    // The output is divided by the sum of the weights that made it, after their rounding, while the
    // log-sum-exp comes from the exact sum.
    for (int i = 0; i < rows.count; ++i) {
      partials_[i] = {lanes.max[i], lanes.sum[i]};
      factors_[i] = lanes.sum[i] == lanes.rounded_sum[i] ? 1 : lanes.sum[i] / lanes.rounded_sum[i];
    }
    if (split.count > 1) {
      save(split, rows.count, outputs);
      if (++std::atomic_ref(parts_.arrivals[split.first_part]) < split.count) return;
      merge(split, rows.count, outputs);
    }
    finish(group, rows, outputs);
  }

 private:
  void save(const Split& split, int rows, Matrix<Real> outputs) {
    for (int i = 0; i < rows; ++i) {
      const i64 part = split.first_part + split.index * rows + i;
      parts_.partials[part] = partials_[i];
      std::transform(outputs[i], outputs[i] + problem_.value_dim, parts_.outputs[part],
                     [factor = factors_[i]](Real x) { return x * factor; });
    }
  }

  void merge(const Split& split, int rows, Matrix<Real> outputs) {
    clear(outputs, rows);
    std::fill_n(partials_.begin(), rows, RowPartial<Real>{});
    std::fill_n(factors_.begin(), rows, Real{1});
    for (int index = 0; index < split.count * rows; ++index) {
      const i64 part = split.first_part + index;
      const int i = index % rows;
      const auto factors = partials_[i].merge(parts_.partials[part]);
      std::transform(
          outputs[i], outputs[i] + problem_.value_dim, parts_.outputs[part], outputs[i],
          [=](Real own, Real other) { return own * factors.own + other * factors.other; });
    }
  }

  void finish(const Group& group, RowRange rows, Matrix<Real> outputs) {
    if (problem_.sinks || problem_.v_descale) {
      group.for_each_row(rows, [&](int i, int /*token*/, int head) {
        factors_[i] *= static_cast<Real>(
            descale(problem_.v_descale, group.sequence, head / problem_.group_size()));
        if (!problem_.sinks) return;
        const auto sink = static_cast<Real>(read_head_value(problem_.sinks, 0, head));
        factors_[i] *= partials_[i].merge(RowPartial<Real>::sink(sink)).own;
      });
    }
    if (!engine_.is_rescue) spoil_false_empties(group, rows);
    const auto last_factor = static_cast<Real>(problem_.dropout.keep_scale /
                                               (engine_.is_rescue ? kRescueWeightScale : 1));
    for (int i = 0; i < rows.count; ++i) factors_[i] *= partials_[i].normalizer() * last_factor;
    if (problem_.lse) write_lse(group, rows);
    const Rows out = finder_.queries(problem_.out, problem_.value_dim, group, rows);
    if (!engine_.store_rows(outputs, factors_.data(), out)) overflows_.add(group.sequence);
  }

  void write_lse(const Group& group, RowRange rows) const {
    std::array<Real, kPanelRows> logs = {};
    for (int i = 0; i < rows.count; ++i) logs[i] = partials_[i].sum;
    engine_.logarithms(logs.data(), rows.count);
    if (engine_.is_rescue) {
      return group.for_each_row(rows, [&](int i, int token, int head) {
        replace_lse(group, token, head, partials_[i].log_sum_exp(logs[i]).rounded);
      });
    }
    const Statistic<Real> rounded(problem_.lse, group);
    const Statistic<Real> residual(problem_.lse_residual, group);
    group.for_each_row(rows, [&](int i, int token, int head) {
      const LogSumExp<Real> lse = partials_[i].log_sum_exp(logs[i]);
      rounded.set(token, head, lse.rounded);
      residual.set(token, head, lse.residual);
    });
  }

  // A row whose dot products all overflowed downwards would pass for one that sees no key.
  void spoil_false_empties(const Group& group, RowRange rows) {
    if (problem_.bias || problem_.mask_tensor || problem_.block_mask || problem_.functions) return;
    for (int i = 0; i < rows.count; ++i) {
      if (partials_[i].sum != 0) continue;
      const int token = group.tokens_of({rows.first + i, 1}).begin;
      if (!group.visibility.keys_of(token).empty()) partials_[i].sum = NAN;
    }
  }

  // The residual stays NaN. So do the gradients then, for which there is no rescue.
  void replace_lse(const Group& group, int token, int head, double lse) const {
    const DType dtype = problem_.lse.dtype;
    char* place = address(problem_.lse, group.sequence, group.queries.begin + token, head);
    if (!std::isnan(read_real(dtype, place))) return;
    constexpr double kLargest = std::numeric_limits<float>::max();
    const bool saturates = dtype == DType::kFloat32 && std::isfinite(lse);
    write_real(dtype, place, saturates ? std::clamp(lse, -kLargest, kLargest) : lse);
  }

  const Problem& problem_;
  const Engine<Real>& engine_;
  const Parts<Real>& parts_;
  const Overflows& overflows_;
  std::array<RowPartial<Real>, kPanelRows> partials_;
  std::array<Real, kPanelRows> factors_;
  RowFinder finder_;
};

}  // namespace tilewise::cpu
