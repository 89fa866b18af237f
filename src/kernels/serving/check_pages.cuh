// Runs before an append to a paged cache. A page table can be too long for each block of the append
// to check, so here the blocks share it out, and each leaves its own verdict.
#pragma once

#include "kernels/serving/faults.cuh"
#include "kernels/serving/parameters.h"

namespace tilewise::serving {

__global__ void __launch_bounds__(AppendParameters::kThreads)
    check_pages(const __grid_constant__ AppendParameters p) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  bool bad = false;
  for (int sequence = blockIdx.x; sequence < p.batch && !bad; sequence += gridDim.x) {
    const LayoutFault fault = p.keys.fault(sequence, threadIdx.x, AppendParameters::kThreads);
    bad = fault.kind == LayoutFault::kPageOutside;  // The append finds the other kinds.
    if (bad) report_once(*p.report, fault, sequence, /*of_keys=*/true);
  }
  bad = __syncthreads_or(bad);
  if (threadIdx.x == 0) p.page_verdicts[blockIdx.x] = bad;
}

}  // namespace tilewise::serving
