// Single elements of tensors of any float type.
#pragma once

#include "kernels/parameters.h"
#include "kernels/ptx/math.cuh"

namespace tilewise {

// A float64 beyond float32's range stays finite.
TILEWISE_DEVICE float read_float(const void* data, DType dtype, i64 offset) {
  if (dtype == DType::kFloat32) return __ldg(static_cast<const float*>(data) + offset);
  if (dtype == DType::kFloat64) {
    constexpr double kLargest = 0x1.fffffep127;
    const double x = __ldg(static_cast<const double*>(data) + offset);
    const bool finite = x > -ptx::kInfinity && x < ptx::kInfinity;
    return static_cast<float>(finite ? clamp(x, -kLargest, kLargest) : x);
  }
  const u16 bits = __ldg(static_cast<const u16*>(data) + offset);
  return dtype == DType::kFloat16 ? ptx::widen<DType::kFloat16>(bits)
                                  : ptx::widen<DType::kBFloat16>(bits);
}

TILEWISE_DEVICE float read_float(const View& view, int batch, int head) {
  return read_float(view.data, view.dtype, view.offset(batch, 0, head));
}

TILEWISE_DEVICE void write_float(void* data, DType dtype, i64 offset, float x) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(data)[offset] = x;
  } else if (dtype == DType::kFloat64) {
    static_cast<double*>(data)[offset] = x;
  } else {
    static_cast<u16*>(data)[offset] = dtype == DType::kFloat16 ? ptx::pack<DType::kFloat16>(x, 0)
                                                               : ptx::pack<DType::kBFloat16>(x, 0);
  }
}

}  // namespace tilewise
