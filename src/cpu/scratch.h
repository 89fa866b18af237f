// Working memory, uninitialised and aligned to cache lines.
#pragma once

#include <cstddef>
#include <memory>
#include <type_traits>
#include <vector>

#include "cpu/kernels.h"

namespace tilewise::cpu {

// What is taken lives as long as the Scratch, and those of one thread must nest. Each thread keeps
// a few megabytes from call to call, so that a short call allocates nothing and faults no page.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <class T>
  T* take(i64 count) {
    static_assert(std::is_trivially_destructible_v<T>);
    return static_cast<T*>(take_bytes(static_cast<std::size_t>(count) * sizeof(T)));
  }

  // Both sides are padded.
  template <class T>
  Matrix<T> dense_matrix(i64 rows, i64 columns) {
    const i64 stride = round_up<i64>(columns, kMaxLanes);
    return {take<T>(round_up<i64>(rows, kMaxLanes) * stride), stride};
  }

  // Its rows lie an odd number of cache lines apart, so a walk down a column uses every cache set.
  template <class T>
  Matrix<T> matrix(i64 rows, i64 columns) {
    const i64 stride = round_up<i64>(columns, kMaxLanes) | 64 / i64{sizeof(T)};
    return {take<T>(round_up<i64>(rows, kMaxLanes) * stride), stride};
  }

 private:
  struct Free {
    void operator()(std::byte* block) const;
  };
  using Block = std::unique_ptr<std::byte, Free>;
  struct Store;

  static Store& thread_store();
  void* take_bytes(std::size_t bytes);

  Store& store_;
  std::size_t used_before_;
  std::vector<Block> overflow_;
};

}  // namespace tilewise::cpu
