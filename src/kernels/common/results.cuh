// Where the forward's results for a slab go, and the last step of its softmax.
#pragma once

#include "kernels/common/elements.cuh"
#include "kernels/common/softmax.cuh"
#include "kernels/common/tile.cuh"
#include "rules/query_tile.h"

namespace tilewise {

struct SlabResults {
  Destination out;
  float* lse;
  float* lse_residual;
  float sink;

  TILEWISE_DEVICE void set(const ForwardParameters& p, const Sequence& sequence,
                           const QuerySlab& slab) {
    const int token = sequence.queries.begin + slab.first_row;
    out = Destination::of(p.out, sequence.index, sequence.queries, slab.head, slab.first_row);
    lse = p.lse.row<float>(sequence.index, token, slab.head);
    lse_residual = p.lse_residual.row<float>(sequence.index, token, slab.head);
    if (p.sinks) sink = read_float(p.sinks, 0, slab.head);
  }

  // Stores the log-sum-exp of the slab's 16 rows from `first_row` on, and returns what their output
  // must be multiplied by.
  template <class Softmax>
  TILEWISE_DEVICE PerRow<float> finish_statistics(const ForwardParameters& p,
                                                  PerRow<RowPartial> total, int first_row) const {
    const float scale = Softmax::kWeightScale * p.scores.keep_scale;
    PerRow<float> factor{scale, scale};
    if (p.sinks) {
      for_both_rows([&](int r) { factor[r] *= total[r].merge(RowPartial::sink(sink)).own; });
    }
    for_both_rows([&](int r) { factor[r] *= total[r].normalizer(); });

    // Two lanes of each quad store one row each.
    const int r = ptx::lane() % 4;
    const int row = first_row + lane_row() + 8 * r;
    const bool stores = r < 2 && row < out.rows;
    const RowPartial own{r == 0 ? total[0].max : total[1].max,
                         r == 0 ? total[0].sum : total[1].sum};
    const LogSumExp<float> log_sum = own.log_sum_exp();
    if (stores && p.lse) ptx::store_global(lse + row * p.lse.token_stride, log_sum.rounded);
    if (stores && p.lse_residual) {
      ptx::store_global(lse_residual + row * p.lse_residual.token_stride, log_sum.residual);
    }
    return factor;
  }
};

}  // namespace tilewise
