// A sink has a weight but no value, so its gradient is the sum of -weight * D over its head's rows.
#pragma once

#include "kernels/common/hooks.cuh"

namespace tilewise::support {

// A block for each head.
template <bool kDropout>
__global__ void __launch_bounds__(SinkGradientParameters::kThreads)
    sink_gradient(const __grid_constant__ SinkGradientParameters p) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int head = blockIdx.x;
  const float sink = read_float(p.sinks, 0, head);
  const auto* records = static_cast<const Statistics<kDropout>*>(p.statistics.data) +
                        head * p.statistics.rows_per_head / kWarpRows;
  float sum = 0;
#pragma unroll 4
  for (i64 row = threadIdx.x; row < p.statistics.rows_per_head; row += p.kThreads) {
    const auto& record = records[row / kWarpRows];
    const int i = threadIdx.x % kWarpRows;
    sum -=
        record.delta[i] * ptx::exp2(fmaf(sink - record.peak[i], ptx::kLog2E, -record.log_sum[i]));
  }

  __shared__ float warp_sums[kWarpThreads];
  static_assert(SinkGradientParameters::kThreads == kWarpThreads * kWarpThreads);
  sum = lane_sum<kWarpThreads>(sum);
  if (ptx::lane() == 0) warp_sums[threadIdx.x / kWarpThreads] = sum;
  __syncthreads();
  sum = lane_sum<kWarpThreads>(warp_sums[ptx::lane()]);
  if (threadIdx.x == 0) *p.grad_sinks.row<float>(0, 0, head) = sum;
}

}  // namespace tilewise::support
