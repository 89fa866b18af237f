#include "fake_driver.h"

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <mutex>

namespace {

std::mutex loading;  // Kernels load on several threads at once.

CUcontext current_context() {
  const auto& stack = FakeDriver::context_stack;
  return stack.empty() ? nullptr : stack.back();
}

}  // namespace

FakeDriver& fake_driver() {
  static FakeDriver state;
  return state;
}

CUcontext fake_context(int device) {
  static std::array<int, FakeDriver::kDevices> contexts;
  return reinterpret_cast<CUcontext>(&contexts.at(device));
}

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
CUresult cuDriverGetVersion(int* version) {
  *version = 13000;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult status, const char** name) {
  *name = status == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_OTHER";
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult status, const char** meaning) {
  *meaning = status == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "another error";
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned /*flags*/) { return CUDA_SUCCESS; }

CUresult cuDeviceGetCount(int* count) {
  *count = FakeDriver::kDevices;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  std::snprintf(name, size, "Fake %d", device);
  return CUDA_SUCCESS;
}

// Device 0 is a Hopper. Device 1 is newer than any compiler.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  *value = 0;
  if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = device == 0 ? 9 : 99;
  if (which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) *value = 132;
  if (which == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) *value = 227 << 10;
  if (which == CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE) *value = 50 << 20;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = fake_context(device);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current_context();
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  fake_driver().context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  cuCtxGetCurrent(context);
  fake_driver().context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, fake_driver().capture_mode);
  return CUDA_SUCCESS;
}

// The handle of a module, and of its function, is that of the context.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const std::lock_guard lock(loading);
  *module = reinterpret_cast<CUmodule>(fake_driver().loading_context = current_context());
  fake_driver().loading_capture_mode = fake_driver().capture_mode;
  fake_driver().image_start.assign(static_cast<const char*>(image), 4);
  return fake_driver().load_status;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* symbol) {
  const std::lock_guard lock(loading);
  fake_driver().symbol = symbol;
  *function = reinterpret_cast<CUfunction>(module);
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction /*function*/, CUfunction_attribute which, int value) {
  const std::lock_guard lock(loading);
  if (which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) fake_driver().shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void** /*extra*/) {
  if (reinterpret_cast<CUcontext>(function) != current_context()) return CUDA_ERROR_INVALID_HANDLE;
  fake_driver().used_contexts.push_back(current_context());
  fake_driver().launch = *config;
  fake_driver().launch_attributes.assign(config->attrs, config->attrs + config->numAttrs);
  fake_driver().launch_argument = arguments[0];
  return fake_driver().launch_status;
}

CUresult cuStreamSynchronize(CUstream /*stream*/) { return CUDA_SUCCESS; }

CUresult cuMemsetD8Async(CUdeviceptr /*first*/, unsigned char /*value*/, std::size_t /*count*/,
                         CUstream /*stream*/) {
  return CUDA_SUCCESS;
}

// Refuses what the real one does.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType /*type*/, cuuint32_t rank,
                                void* base, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* /*steps*/,
                                CUtensorMapInterleave /*interleave*/,
                                CUtensorMapSwizzle /*swizzle*/,
                                CUtensorMapL2promotion /*promotion*/,
                                CUtensorMapFloatOOBfill /*fill*/) {
  bool valid = reinterpret_cast<std::uintptr_t>(map) % 64 == 0 &&
               reinterpret_cast<std::uintptr_t>(base) % 16 == 0 && box[0] % 8 == 0 && box[0] <= 64;
  for (unsigned axis = 0; axis < rank; ++axis) {
    valid &= sizes[axis] >= 1 && sizes[axis] <= 1ULL << 32 && box[axis] >= 1 && box[axis] <= 256;
    if (axis > 0) valid &= strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ULL << 40;
  }
  fake_driver().used_contexts.push_back(current_context());
  std::memset(map, 0x5a, sizeof *map);
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemHostAlloc(void** memory, std::size_t bytes, unsigned flags) {
  alignas(64) static std::array<char, 4096> pool;
  fake_driver().loading_capture_mode = fake_driver().capture_mode;
  if (bytes > pool.size()) return CUDA_ERROR_OUT_OF_MEMORY;
  fake_driver().allocation_flags = flags;
  *memory = fake_driver().allocation = std::memset(pool.data(), 0xff, bytes);
  return CUDA_SUCCESS;
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
