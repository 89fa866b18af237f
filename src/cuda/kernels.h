// The kernels by name, and the queue that a call launches them on.
#pragma once

#include "cuda/runtime.h"
#include "kernels/parameters.h"

namespace tilewise::cuda {

// One compiled instance of a kernel. Fields that the kernel does not use keep their defaults.
struct Kernel {
  enum class Job {
    kForward,
    kBackward,
    kBackwardKeys,
    kBackwardQueries,
    kPrepareBackward,
    kSinkGradient,
    kPrepareRagged,
    kCopy,
  };

  Job job = Job::kCopy;
  QueryTileSpec by_queries = {};
  KeyTileSpec by_keys = {};
  DType dtype = DType::kBFloat16;
  bool dropout = false;

  KernelName name() const;
  int threads() const;
  int shared_bytes() const;
  bool operator==(const Kernel&) const = default;
};

// A stream, with its device made current.
class Queue {
 public:
  Queue(int device, void* stream)
      : scope_(device), device_(device), stream_(static_cast<CUstream>(stream)) {}

  // Compiles the kernel at its first use. Nothing is launched for no blocks.
  void launch(const Kernel& kernel, i64 blocks, const void* parameters) const;

  const DeviceInfo& device() const { return device_info(device_); }

 private:
  DeviceScope scope_;
  int device_;
  CUstream stream_;
};

}  // namespace tilewise::cuda
