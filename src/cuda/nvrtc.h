// The run-time compiler. libnvrtc is found and opened at first use.
#pragma once

#include <nvrtc.h>

#include <filesystem>
#include <string>

#include "cuda/runtime.h"

namespace tilewise::cuda {

struct Nvrtc {
  std::filesystem::path path;
  int version = 0;  // Such as 12040 for 12.4.

  decltype(&nvrtcGetErrorString) get_error_string;
  decltype(&nvrtcGetNumSupportedArchs) get_num_supported_archs;
  decltype(&nvrtcGetSupportedArchs) get_supported_archs;
  decltype(&nvrtcCreateProgram) create_program;
  decltype(&nvrtcDestroyProgram) destroy_program;
  decltype(&nvrtcAddNameExpression) add_name_expression;
  decltype(&nvrtcCompileProgram) compile_program;
  decltype(&nvrtcGetLoweredName) get_lowered_name;
  decltype(&nvrtcGetProgramLogSize) get_log_size;
  decltype(&nvrtcGetProgramLog) get_log;
  decltype(&nvrtcGetCUBINSize) get_cubin_size;
  decltype(&nvrtcGetCUBIN) get_cubin;
  decltype(&nvrtcGetPTXSize) get_ptx_size;
  decltype(&nvrtcGetPTX) get_ptx;
};

// Throws a DeviceError that says what to install, and searches again at the next call.
const Nvrtc& nvrtc();

// Everything that the result of `compile` depends on.
std::string compilation_key(const KernelName& name, int compute_capability);

}  // namespace tilewise::cuda
