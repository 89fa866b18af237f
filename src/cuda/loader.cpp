// What happens once: loading a kernel, and allocating mapped memory.
#include <chrono>
#include <cstdio>
#include <cstring>
#include <optional>

#include "cuda/disk_cache.h"
#include "cuda/driver.h"
#include "cuda/environment.h"
#include "cuda/nvrtc.h"
#include "cuda/runtime.h"

namespace tilewise::cuda {
namespace {

// While any stream is captured into a graph, the driver refuses some calls that have nothing to do
// with that stream, unless the thread says that it knows.
class RelaxedCapture {
 public:
  RelaxedCapture() { check(driver().exchange_capture_mode(&mode_), "relax the capture mode"); }
  ~RelaxedCapture() { driver().exchange_capture_mode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// A cache entry is the symbol, a line break, and the image.
std::string pack(const Compiled& compiled) { return compiled.symbol + '\n' + compiled.image; }

Compiled unpack(const std::string& entry) {
  const std::size_t line_break = entry.find('\n');
  return {.image = entry.substr(line_break + 1), .symbol = entry.substr(0, line_break), .log = {}};
}

CUfunction load(const Compiled& compiled, int device, int shared_bytes) {
  const DeviceScope scope(device);
  const RelaxedCapture relaxed;
  CUmodule module = nullptr;  // It stays loaded: a captured graph may launch it at any time.
  CUfunction kernel = nullptr;
  check(driver().module_load_data(&module, compiled.image.c_str()), "load a kernel");
  check(driver().module_get_function(&kernel, module, compiled.symbol.c_str()), "find a kernel");
  check(driver().function_set_attribute(kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                        shared_bytes),
        "reserve a kernel's shared memory");
  return kernel;
}

}  // namespace

CUfunction load_kernel(const KernelName& name, int device, int shared_bytes) {
  const auto start = std::chrono::steady_clock::now();
  const int capability = device_info(device).compute_capability;
  const std::string key = compilation_key(name, capability);
  const DiskCache cache(default_cache_root());

  const std::optional<std::string> entry = cache.find(key);
  const Compiled compiled = entry ? unpack(*entry) : compile(name, capability);
  if (!entry) cache.store(key, pack(compiled));
  CUfunction kernel = load(compiled, device, shared_bytes);

  if (environment("TILEWISE_LOG") == "1") {
    const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
    std::fprintf(stderr, "tilewise: %s in %.1f ms: %s\n", entry ? "loaded" : "compiled",
                 took.count(), name.expression.c_str());
  }
  return kernel;
}

void* allocate_mapped(std::size_t bytes) {
  const RelaxedCapture relaxed;
  void* memory = nullptr;
  check(driver().host_alloc(&memory, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP),
        "allocate mapped host memory");
  return std::memset(memory, 0, bytes);
}

}  // namespace tilewise::cuda
