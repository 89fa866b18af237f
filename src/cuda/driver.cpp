#include "cuda/driver.h"

#include "cuda/shared_library.h"
#include "tilewise/error.h"

namespace tilewise::cuda {
namespace {

void* library() {
  static void* const handle = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
  return handle;
}

Driver bind() {
  if (library() == nullptr) {
    throw DeviceError(
        "the NVIDIA driver (libcuda.so.1) was not found. Install driver 550 or later; in a "
        "container, also pass the GPUs through (docker run --gpus all).");
  }
  const auto symbol = [](const char* name) { return Symbol(library(), name); };
  if (driver_version() / 1000 < kOldestCuda / 1000) {
    throw DeviceError("the NVIDIA driver supports CUDA " + spell_cuda_version(driver_version()) +
                      ", which is too old. Install driver 550 or later.");
  }
  return {.get_error_name = symbol("cuGetErrorName"),
          .get_error_string = symbol("cuGetErrorString"),
          .init = symbol("cuInit"),
          .device_get_count = symbol("cuDeviceGetCount"),
          .device_get = symbol("cuDeviceGet"),
          .device_get_name = symbol("cuDeviceGetName"),
          .device_get_attribute = symbol("cuDeviceGetAttribute"),
          .primary_context_retain = symbol("cuDevicePrimaryCtxRetain"),
          .context_get_current = symbol("cuCtxGetCurrent"),
          .context_push = symbol("cuCtxPushCurrent_v2"),
          .context_pop = symbol("cuCtxPopCurrent_v2"),
          .exchange_capture_mode = symbol("cuThreadExchangeStreamCaptureMode"),
          .module_load_data = symbol("cuModuleLoadData"),
          .module_get_function = symbol("cuModuleGetFunction"),
          .function_set_attribute = symbol("cuFuncSetAttribute"),
          .launch_kernel = symbol("cuLaunchKernelEx"),
          .tensor_map_encode_tiled = symbol("cuTensorMapEncodeTiled"),
          .stream_synchronize = symbol("cuStreamSynchronize"),
          .host_alloc = symbol("cuMemHostAlloc"),
          .set_bytes = symbol("cuMemsetD8Async")};
}

const Driver& functions() {
  static const Driver bound = bind();
  return bound;
}

const Driver& start() {
  check(functions().init(0), "start");
  return functions();
}

const char* advice(CUresult status) {
  switch (status) {
    case CUDA_ERROR_OUT_OF_MEMORY:
      return " Free some GPU memory (in PyTorch, torch.cuda.empty_cache()) and call again.";
    case CUDA_ERROR_NO_DEVICE:
      return " Check nvidia-smi and CUDA_VISIBLE_DEVICES.";
    case CUDA_ERROR_NOT_INITIALIZED:
      return " A process that was forked after CUDA started cannot use it: spawn it instead.";
    default:
      return "";
  }
}

}  // namespace

const Driver& driver() {
  static const Driver& started = start();
  return started;
}

int driver_version() {
  if (library() == nullptr) return 0;
  const decltype(&cuDriverGetVersion) get_version = Symbol(library(), "cuDriverGetVersion");
  int version = 0;
  return get_version(&version) == CUDA_SUCCESS ? version : 0;
}

std::string spell_cuda_version(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

void throw_driver_error(CUresult status, const std::string& action) {
  const char* name = nullptr;
  const char* meaning = nullptr;
  const bool known = functions().get_error_name(status, &name) == CUDA_SUCCESS &&
                     functions().get_error_string(status, &meaning) == CUDA_SUCCESS;
  const std::string cause = known ? std::string(meaning) + " (" + name + ")"
                                  : "error " + std::to_string(static_cast<int>(status));
  throw DeviceError("CUDA could not " + action + ": " + cause + "." + advice(status));
}

}  // namespace tilewise::cuda
