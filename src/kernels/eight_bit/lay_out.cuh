// Transposes e4m3 values once, where many tiles of queries would each have to.
#pragma once

#include "kernels/eight_bit/values.cuh"
#include "kernels/hopper/mapped_rows.cuh"

namespace tilewise::eight_bit {

template <int kValueDim>
__global__ void __launch_bounds__(LayOutParameters::kThreads)
    lay_out(const __grid_constant__ LayOutParameters p) {
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& staging = *reinterpret_cast<ValueStaging<kValueDim>*>(shared_bytes);
  auto& loaded = reinterpret_cast<ptx::Barrier&>(staging.to.spare);
  if (threadIdx.x == 0) {
    loaded.init(1);
    ptx::publish_shared_to_async();
  }
  __syncthreads();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (p.faulty != nullptr && *p.faulty) return;
  const RowBlock block = RowBlock::at(p.values.blocks, p.batch, blockIdx.x);
  if (!block.is_used()) return;
  if (threadIdx.x == 0) {
    loaded.arrive_expecting(sizeof(staging.from));
    hopper::MappedRows(p.v, block.sequence, block.extent, block.head, block.first_row)
        .load(staging.from, loaded, ptx::Keep::kBriefly);
  }
  loaded.wait(0);
  staging.transpose_and_store(block.in(p.values, kValueDim));
}

}  // namespace tilewise::eight_bit
