// Shares out the caller's workspace. A plan is made once with none, to find how much it needs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "cuda/sanitizer.h"
#include "rules/basics.h"
#include "tilewise/attention.h"

namespace tilewise::cuda {

class Workspace {
 public:
  explicit Workspace(const Resources& resources = {})
      : start_(round_up(reinterpret_cast<std::uintptr_t>(resources.workspace), kAlignment)),
        given_(resources.workspace == nullptr ? 0 : resources.workspace_bytes),
        stream_(resources.stream) {}

  // Never null, even while measuring, so that a plan takes the same branches both times.
  template <class T>
  T* take(i64 count = 1) {
    const std::uintptr_t address = (start_ == 0 ? kAlignment : start_) + used_;
    used_ += round_up<std::size_t>(count * sizeof(T), kAlignment);
    if constexpr (kHoldsMarks<T>) {
      if (under_sanitizer() && bytes() <= given_) clear(address, count * sizeof(T), stream_);
    }
    return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  // With room to align any pointer.
  std::size_t bytes() const { return used_ == 0 ? 0 : used_ + kAlignment; }

  void check_size() const {
    if (given_ >= bytes()) return;
    throw ValueError("attention: this call needs " + std::to_string(bytes()) +
                     " bytes of workspace, but was given " + std::to_string(given_) +
                     ". attention_workspace_bytes and attention_backward_workspace_bytes tell "
                     "how much a call needs.");
  }

 private:
  static constexpr std::uintptr_t kAlignment = 256;

  std::uintptr_t start_;
  std::size_t given_;
  void* stream_;
  std::size_t used_ = 0;
};

}  // namespace tilewise::cuda
