#include "problem/argument.h"

#include <algorithm>
#include <cstdlib>

namespace tilewise {
namespace {

bool is_integer(DType dtype) { return dtype == DType::kInt32 || dtype == DType::kInt64; }

bool is_floating(DType dtype) { return size_of(dtype) > 1 && !is_integer(dtype); }

// Whether one step along some axis lands where a few steps along another do.
bool overlaps_itself(const Tensor& tensor) {
  for (int inner = 0; inner < tensor.rank; ++inner) {
    if (tensor.shape[inner] < 2) continue;
    const auto step = static_cast<std::uint64_t>(std::abs(tensor.strides[inner]));
    if (step == 0) return true;
    for (int outer = 0; outer < tensor.rank; ++outer) {
      if (outer == inner || tensor.shape[outer] < 2) continue;
      const auto jump = static_cast<std::uint64_t>(std::abs(tensor.strides[outer]));
      if (step <= jump && jump < step * tensor.shape[inner] && jump % step == 0) return true;
    }
  }
  return false;
}

}  // namespace

Argument::Argument(const char* name, const Tensor& tensor, Device device)
    : name_(name), tensor_(tensor) {
  if (!tensor) refuse(name, " is required, but was not given.");
  if (tensor.rank < 0 || tensor.rank > Tensor::kMaxRank) {
    refuse(name, " has ", tensor.rank, " axes, but a tensor has at most ", Tensor::kMaxRank, ".");
  }
  if (tensor.device.kind != device.kind ||
      (device.kind != Device::Kind::kCpu && tensor.device.index != device.index)) {
    refuse("all tensors must be on one device, but q is on ", device, " and ", name, " is on ",
           tensor.device, ".");
  }
  const int element_bytes = size_of(tensor.dtype);
  if (element_bytes == 0) refuse<TypeError>(name, " is ", tensor.dtype, ".");
  for (const std::int64_t size : shape()) {
    if (size < 0) refuse("sizes cannot be negative, but ", name, " is ", shape(), ".");
    empty_ |= size == 0;
  }
  if (empty_) return;
  if (tensor.data == nullptr) refuse(name, " is ", shape(), ", but its data pointer is null.");
  if ((reinterpret_cast<std::uintptr_t>(tensor.data) & (element_bytes - 1)) != 0) {
    refuse(name, " is ", tensor.dtype, ", but its address is not a multiple of ", element_bytes,
           ". Pass a copy.");
  }
}

const Argument& Argument::require_shape(Shape expected, const char* meaning) const {
  if (!std::ranges::equal(shape(), expected)) {
    refuse(name_, " must be ", expected, " (", meaning, "), but is ", shape(), ".");
  }
  return *this;
}

const Argument& Argument::require_broadcast(Shape full, const char* meaning) const {
  const auto fits = [](std::int64_t size, std::int64_t whole) {
    return size == 1 || size == whole;
  };
  if (shape().size() > full.size() ||
      !std::ranges::equal(shape(), full.last(shape().size()), fits)) {
    refuse(name_, " must broadcast to ", full, " (", meaning, "), but is ", shape(), ".");
  }
  return *this;
}

const Argument& Argument::require_vector(std::int64_t size, const char* meaning) const {
  return require_shape({&size, 1}, meaning);
}

const Argument& Argument::require_dtype(DType expected, const char* reason) const {
  if (tensor_.dtype != expected) {
    refuse<TypeError>(name_, " must be ", expected, " (", reason, "), but is ", tensor_.dtype, ".");
  }
  return *this;
}

const Argument& Argument::require_floating() const {
  if (!is_floating(tensor_.dtype)) {
    refuse<TypeError>(name_, " must be float16, bfloat16, float32 or float64, but is ",
                      tensor_.dtype, ".");
  }
  return *this;
}

const Argument& Argument::require_integer() const {
  if (!is_integer(tensor_.dtype)) {
    refuse<TypeError>(name_, " must be int32 or int64, but is ", tensor_.dtype, ".");
  }
  return *this;
}

const Argument& Argument::require_no_overlap() const {
  if (!empty_ && overlaps_itself(tensor_)) {
    refuse(name_, " is written, so its elements must not overlap, but it is ", shape(),
           " with strides ", strides_of(tensor_),
           ". Pass a tensor that was not expanded or broadcast.");
  }
  return *this;
}

View Argument::as_rows() const {
  return {.data = data(),
          .dtype = tensor_.dtype,
          .batch_stride = stride_from_end(4),
          .token_stride = stride_from_end(3),
          .head_stride = stride_from_end(2),
          .dim_stride = stride_from_end(1)};
}

View Argument::as_statistic() const {
  return {.data = data(),
          .dtype = tensor_.dtype,
          .batch_stride = stride_from_end(3),
          .token_stride = stride_from_end(1),
          .head_stride = stride_from_end(2)};
}

View Argument::as_per_head() const {
  return {.data = data(),
          .dtype = tensor_.dtype,
          .batch_stride = broadcast_stride(2),
          .head_stride = broadcast_stride(1)};
}

View Argument::as_table() const {
  return {.data = data(),
          .dtype = tensor_.dtype,
          .token_stride = stride_from_end(2),
          .dim_stride = stride_from_end(1)};
}

ScoreView Argument::as_scores() const {
  return {.data = data(),
          .dtype = tensor_.dtype,
          .batch_stride = broadcast_stride(4),
          .head_stride = broadcast_stride(3),
          .query_stride = broadcast_stride(2),
          .key_stride = broadcast_stride(1)};
}

ScoreView Argument::as_score_rows() const {
  return {.data = data(),
          .dtype = tensor_.dtype,
          .batch_stride = broadcast_stride(3),
          .head_stride = broadcast_stride(2),
          .query_stride = broadcast_stride(1)};
}

Indices Argument::as_indices() const {
  return {.data = data(), .stride = stride_from_end(1), .dtype = tensor_.dtype};
}

void require_own_memory(std::initializer_list<NamedView> written,
                        std::initializer_list<NamedView> read) {
  for (const NamedView& result : written) {
    if (!result.view) continue;
    for (const auto& others : {written, read}) {
      for (const NamedView& other : others) {
        if (&other == &result || other.view.data != result.view.data) continue;
        refuse(result.name, " is written, so it needs memory of its own, but it shares that of ",
               other.name, ".");
      }
    }
  }
}

}  // namespace tilewise
