// Merges normalised results over disjoint keys, by their log-sum-exps. A warp takes a row.
#pragma once

#include "kernels/common/fragment.cuh"
#include "kernels/serving/elements.cuh"
#include "kernels/serving/parameters.h"
#include "rules/partial.h"

namespace tilewise::serving {

template <class Real>
struct ExactMath {
  static constexpr Real kInfinity = ptx::kInfinity;
  static TILEWISE_DEVICE Real exp(Real x) { return ::exp(x); }
  static TILEWISE_DEVICE Real log(Real x) { return ::log(x); }
};

template <DType kPartType, DType kOutType>
TILEWISE_DEVICE void merge_row(const MergeParameters& p, i64 batch, int token, int head) {
  using In = Element<kPartType>;
  using Out = Element<kOutType>;
  using Real = typename In::Real;
  using Math = ExactMath<Real>;
  constexpr int kAtOnce = 4;  // Columns for each lane.
  const Real* const lse = p.part_lse.row<Real>(batch, token, head);
  const auto* const from = p.part_out.row<typename In::Stored>(batch, token, head);
  auto* const to = p.out.row<typename Out::Stored>(batch, token, head);

  // A normalised part has a sum of 1, as a sink does.
  Partial<Real, Math> total;
  for (int part = 0; part < p.parts; ++part) total.merge(total.sink(lse[part * p.lse_part_stride]));
  if (p.lse && ptx::lane() == 0) *p.lse.row<Real>(batch, token, head) = total.log_sum_exp().rounded;

  for (int first = ptx::lane(); first < p.dim; first += kAtOnce * kWarpThreads) {
    Real sums[kAtOnce] = {};
#pragma unroll 4
    for (int part = 0; part < p.parts; ++part) {
      const Real own = lse[part * p.lse_part_stride];
      const bool empty = own == -Math::kInfinity;
      const Real weight = empty ? 0 : Math::exp(own - total.max) * total.normalizer();
      unrolled<kAtOnce>([&](int i) {
        const int column = first + i * kWarpThreads;
        const i64 at = part * p.out_part_stride + column * p.part_out.dim_stride;
        sums[i] += weight * In::widen(empty || column >= p.dim ? 0 : from[at]);
      });
    }
    unrolled<kAtOnce>([&](int i) {
      const int column = first + i * kWarpThreads;
      if (column < p.dim) to[column * p.out.dim_stride] = Out::round(sums[i]);
    });
  }
}

template <DType kPartType, DType kOutType>
__global__ void __launch_bounds__(MergeParameters::kThreads, 2)
    merge(const __grid_constant__ MergeParameters p) {
  constexpr int kWarps = MergeParameters::kThreads / kWarpThreads;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  for (i64 row = i64{blockIdx.x} * kWarps + threadIdx.x / kWarpThreads; row < p.rows;
       row += i64{gridDim.x} * kWarps) {
    const i64 token = row / p.heads;
    merge_row<kPartType, kOutType>(p, token / p.tokens, token % p.tokens, row % p.heads);
  }
}

}  // namespace tilewise::serving
