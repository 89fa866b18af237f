// The driver's functions. libcuda is opened at first use, so that the library loads without it.
#pragma once

#include <cuda.h>

#include <string>

namespace tilewise::cuda {

// Each is bound by the exact name that it has in CUDA 12.4, whatever header the build saw.
struct Driver {
  decltype(&cuGetErrorName) get_error_name;
  decltype(&cuGetErrorString) get_error_string;
  decltype(&cuInit) init;
  decltype(&cuDeviceGetCount) device_get_count;
  decltype(&cuDeviceGet) device_get;
  decltype(&cuDeviceGetName) device_get_name;
  decltype(&cuDeviceGetAttribute) device_get_attribute;
  decltype(&cuDevicePrimaryCtxRetain) primary_context_retain;
  decltype(&cuCtxGetCurrent) context_get_current;
  decltype(&cuCtxPushCurrent_v2) context_push;
  decltype(&cuCtxPopCurrent_v2) context_pop;
  decltype(&cuThreadExchangeStreamCaptureMode) exchange_capture_mode;
  decltype(&cuModuleLoadData) module_load_data;
  decltype(&cuModuleGetFunction) module_get_function;
  decltype(&cuFuncSetAttribute) function_set_attribute;
  decltype(&cuLaunchKernelEx) launch_kernel;
  decltype(&cuTensorMapEncodeTiled) tensor_map_encode_tiled;
  decltype(&cuStreamSynchronize) stream_synchronize;
  decltype(&cuMemHostAlloc) host_alloc;
  decltype(&cuMemsetD8Async) set_bytes;
};

// Starts CUDA. Throws DeviceError, and tries again at the next call.
const Driver& driver();

// Such as 12040 for 12.4, or 0 without a driver. Does not start CUDA.
int driver_version();
constexpr int kOldestCuda = 12040;
std::string spell_cuda_version(int version);

int device_count();

// `action` completes "could not ...".
[[noreturn]] void throw_driver_error(CUresult status, const std::string& action);

inline void check(CUresult status, const char* action) {
  if (status != CUDA_SUCCESS) throw_driver_error(status, action);
}

}  // namespace tilewise::cuda
