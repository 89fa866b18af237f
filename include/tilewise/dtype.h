// Element types. Freestanding: the GPU kernels include it too.
#pragma once

namespace tilewise {

enum class DType {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kInt32,
  kInt64,
  kFloat8E4M3,  // PyTorch's float8_e4m3fn: no infinities, and at most 448.
  kBool,        // One byte. Anything but 0 is true.
};

constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat8E4M3:
    case DType::kBool:
      return 1;
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    case DType::kFloat64:
    case DType::kInt64:
      return 8;
  }
  return 0;
}

}  // namespace tilewise
