// From a softmax's running state to the caller's output, directly or by merging split keys.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/elements.h"
#include "cpu/operands.h"
#include "cpu/schedule.h"

namespace tilewise::cpu {

// The partial results of split keys: an unnormalised output and its denominator for each.
template <class Real>
struct Parts {
  Matrix<Real> outputs;
  RowPartial<Real>* partials;

  Parts(Scratch& scratch, i64 count, int dim)
      : outputs{scratch.take<Real>(count * dim), dim},
        partials(scratch.take<RowPartial<Real>>(count)) {}
};

// Holds the results of one panel, as [query][dim], on their way out.
template <class Real>
class ResultWriter {
 public:
  ResultWriter(const Problem& problem, const Engine<Real>& engine)
      : problem_(problem), engine_(engine) {}

  void write(const Group& group, RowRange rows, const SoftmaxLanes<Real>& lanes,
             Matrix<Real> outputs) {
    for (int i = 0; i < rows.count; ++i) take(lanes, i);
    finish(group, rows, outputs);
  }

  void write_part(const Parts<Real>& parts, i64 first, int count, const SoftmaxLanes<Real>& lanes,
                  Matrix<Real> outputs) {
    for (int i = 0; i < count; ++i) {
      take(lanes, i);
      parts.partials[first + i] = partials_[i];
      std::transform(outputs[i], outputs[i] + problem_.value_dim, parts.outputs[first + i],
                     [factor = factors_[i]](Real x) { return x * factor; });
    }
  }

  void merge(const Parts<Real>& parts, const SplitGroup& split, Matrix<Real> outputs) {
    const RowRange rows = split.group.run(0, kPanelRows);
    clear(outputs, rows.count);
    std::fill_n(partials_.begin(), rows.count, RowPartial<Real>{});
    std::fill_n(factors_.begin(), rows.count, Real{1});
    for (int s = 0; s < split.splits; ++s) {
      for (int i = 0; i < rows.count; ++i) {
        const i64 part = split.first_part + s * split.part_stride + i;
        const auto factors = partials_[i].merge(parts.partials[part]);
        std::transform(
            outputs[i], outputs[i] + problem_.value_dim, parts.outputs[part], outputs[i],
            [=](Real own, Real other) { return own * factors.own + other * factors.other; });
      }
    }
    finish(split.group, rows, outputs);
  }

 private:
  // The output is divided by the sum of the weights that made it, after their rounding, while the
  // log-sum-exp comes from the exact sum.
  void take(const SoftmaxLanes<Real>& lanes, int i) {
    const Real sum = lanes.sum[i];
    partials_[i] = {lanes.max[i], sum};
    factors_[i] = sum == lanes.rounded_sum[i] ? 1 : sum / lanes.rounded_sum[i];
  }

  void finish(const Group& group, RowRange rows, Matrix<Real> outputs) {
    const auto keep_scale = static_cast<Real>(problem_.dropout.keep_scale);
    group.for_each_row(rows, [&](int i, int token, int head) {
      RowPartial<Real> partial = partials_[i];
      if (problem_.sinks) {
        const auto sink = static_cast<Real>(read_head_value(problem_.sinks, 0, head));
        factors_[i] *= partial.merge(RowPartial<Real>::sink(sink)).own;
      }
      factors_[i] *= partial.normalizer() * keep_scale;
      if (problem_.lse || problem_.lse_residual) {
        const LogSumExp<Real> lse = partial.log_sum_exp();
        write_statistic(problem_.lse, group, token, head, lse.rounded);
        write_statistic(problem_.lse_residual, group, token, head, lse.residual);
      }
    });
    engine_.store_rows(outputs, factors_.data(),
                       finder_.queries(problem_.out, problem_.value_dim, group, rows));
  }

  const Problem& problem_;
  const Engine<Real>& engine_;
  std::array<RowPartial<Real>, kPanelRows> partials_;
  std::array<Real, kPanelRows> factors_;
  RowFinder finder_;
};

}  // namespace tilewise::cpu
