// Rounds float32 sums into a tensor of any float type and strides, or sets that tensor to zero.
#pragma once

#include "kernels/common/elements.cuh"

namespace tilewise::support {

// A warp for each piece of a row.
__global__ void __launch_bounds__(kMaskThreads)
    convert_scores(const __grid_constant__ ConvertParameters p) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const i64 warps = i64{gridDim.x} * (kMaskThreads / kWarpThreads);
  const i64 pieces = ceil_div(p.shape[3], p.kPieceColumns);
  for (i64 job = ptx::warp_in_grid(); job < p.shape[0] * p.shape[1] * p.shape[2] * pieces;
       job += warps) {
    const i64 row = job / pieces;
    const i64 begin = job % pieces * p.kPieceColumns;
    const i64 first = p.to.offset(row / p.shape[2] / p.shape[1], row / p.shape[2] % p.shape[1],
                                  row % p.shape[2], 0);
#pragma unroll 4
    for (i64 key = begin + ptx::lane(); key < lesser(begin + p.kPieceColumns, p.shape[3]);
         key += kWarpThreads) {
      write_float(p.to.data, p.to.dtype, first + key * p.to.key_stride,
                  p.from != nullptr ? p.from[row * p.shape[3] + key] : 0);
    }
  }
}

}  // namespace tilewise::support
