#include "tilewise/tensor.h"

#include <algorithm>

#include "problem/message.h"

namespace tilewise {

Tensor Tensor::contiguous(const void* data, DType dtype, std::initializer_list<std::int64_t> shape,
                          Device device) {
  if (shape.size() > kMaxRank) {
    refuse("a tensor has at most ", kMaxRank, " axes, but the shape is ", Shape(shape), ".");
  }
  Tensor tensor{const_cast<void*>(data), dtype, device, static_cast<int>(shape.size())};
  std::ranges::copy(shape, tensor.shape.begin());
  tensor.strides = row_major_strides(shape);
  return tensor;
}

}  // namespace tilewise
