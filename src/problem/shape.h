// A tensor's sizes or strides.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "tilewise/tensor.h"

namespace tilewise {

using Shape = std::span<const std::int64_t>;

inline Shape shape_of(const Tensor& tensor) {
  return {tensor.shape.data(), static_cast<std::size_t>(tensor.rank)};
}

inline Shape strides_of(const Tensor& tensor) {
  return {tensor.strides.data(), static_cast<std::size_t>(tensor.rank)};
}

// For a shape of at most Tensor::kMaxRank axes.
inline std::array<std::int64_t, Tensor::kMaxRank> row_major_strides(Shape shape) {
  std::array<std::int64_t, Tensor::kMaxRank> strides{};
  std::uint64_t stride = 1;  // Unsigned: an absurd shape wraps, and is refused later.
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = static_cast<std::int64_t>(stride);
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  return strides;
}

}  // namespace tilewise
