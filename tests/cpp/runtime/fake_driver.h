// A stand-in for libcuda that records what it is asked, so that the host side runs without a GPU.
#pragma once

#include <cuda.h>

#include <string>
#include <vector>

struct FakeDriver {
  static constexpr int kDevices = 2;

  CUresult load_status = CUDA_SUCCESS;
  CUresult launch_status = CUDA_SUCCESS;

  static inline thread_local std::vector<CUcontext> context_stack;
  static inline thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

  // As they were at the last load or allocation.
  CUcontext loading_context = nullptr;
  CUstreamCaptureMode loading_capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::string image_start;
  std::string symbol;
  int shared_bytes = 0;

  unsigned allocation_flags = 0;
  void* allocation = nullptr;

  // Of every launch and tensor map. A kernel launches only in the context that it was loaded into.
  std::vector<CUcontext> used_contexts;

  CUlaunchConfig launch = {};
  std::vector<CUlaunchAttribute> launch_attributes;
  const void* launch_argument = nullptr;
};

FakeDriver& fake_driver();
CUcontext fake_context(int device);
