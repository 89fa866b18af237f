// Views of memory that the caller owns.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "tilewise/dtype.h"

namespace tilewise {

struct Device {
  enum class Kind { kCpu, kCuda };
  Kind kind = Kind::kCpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::kCuda, index}; }
  bool operator==(const Device&) const = default;
};

// Any strides and any alignment work. A default-constructed tensor means "not given".
struct Tensor {
  static constexpr int kMaxRank = 5;
  static constexpr int kAbsent = -1;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device = {};
  int rank = kAbsent;
  std::array<std::int64_t, kMaxRank> shape = {};
  std::array<std::int64_t, kMaxRank> strides = {};  // In elements.

  // A row-major tensor with no gaps.
  static Tensor contiguous(const void* data, DType dtype, std::initializer_list<std::int64_t> shape,
                           Device device = Device::cpu());

  explicit operator bool() const { return rank != kAbsent; }
};

}  // namespace tilewise
