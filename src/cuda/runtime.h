// The driver and the run-time compiler, opened at first use. Failures throw DeviceError.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <string>

namespace tilewise::cuda {

struct DeviceInfo {
  std::string name;
  int compute_capability = 0;  // 90 for an H100.
  int multiprocessors = 0;
  int shared_bytes = 0;  // The most that one thread block can have.
  int l2_bytes = 0;
  // Whose kernels it runs. TILEWISE_GPU_ARCH can make that another GPU's, and lower shared_bytes.
  int architecture = 0;

  bool is_hopper() const { return architecture == 90; }
  // The newest instructions that it may use.
  int instructions() const { return std::min(architecture, compute_capability); }
};

const DeviceInfo& device_info(int device);

// Makes a device's primary context current, and puts back what was there.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  bool pushed_ = false;
};

// One instance of a kernel template.
struct KernelName {
  std::string header;        // An embedded file, such as "kernels/hopper/forward.cuh".
  std::string expression;    // Such as "tilewise::hopper::forward<tilewise::ForwardSpec{...}>".
  std::string prelude = {};  // Text that comes before the header.
};

struct Compiled {
  std::string image;   // A cubin.
  std::string symbol;  // The kernel's mangled name.
  std::string log;     // With the assembler's report on registers and spills.
};

// Needs no GPU and no driver, and skips the cache.
Compiled compile(const KernelName& name, int compute_capability);

// Loads a kernel into the device's primary context, from the disk cache or by compiling it.
CUfunction load_kernel(const KernelName& name, int device, int shared_bytes);

struct LaunchShape {
  unsigned blocks = 1;
  unsigned threads = 1;
  unsigned shared_bytes = 0;
  bool overlaps_previous = false;  // Programmatic dependent launch.
};

// Every kernel takes one struct.
void launch(CUfunction kernel, const LaunchShape& shape, const void* parameters, CUstream stream);

// The arguments of cuTensorMapEncodeTiled, for 16-bit elements, the 128-byte swizzle and zero fill.
struct TensorMapShape {
  void* base = nullptr;
  unsigned rank = 0;
  cuuint64_t sizes[5] = {};
  cuuint64_t byte_strides[4] = {};  // Of every dimension but the first.
  cuuint32_t box[5] = {};
};
void encode_tensor_map(void* map, const TensorMapShape& shape);

// Zeroed host memory that every device can write at the same address. It is never freed.
// Like load_kernel, it is safe while a stream is being captured.
void* allocate_mapped(std::size_t bytes);

}  // namespace tilewise::cuda
