// What every GPU call asks of the driver. No lock is taken, and nothing is allocated.
#include <array>
#include <cstring>

#include "cuda/driver.h"
#include "cuda/runtime.h"

namespace tilewise::cuda {
namespace {

template <class Integer>
std::string spell_list(const Integer* values, unsigned count) {
  std::string text = "[";
  for (unsigned i = 0; i < count; ++i) text += (i == 0 ? "" : ", ") + std::to_string(values[i]);
  return text + "]";
}

}  // namespace

void launch(CUfunction kernel, const LaunchShape& shape, const void* parameters, CUstream stream) {
  CUlaunchAttribute overlap{};
  overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  overlap.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{.gridDimX = shape.blocks,
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = shape.threads,
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = shape.shared_bytes,
                              .hStream = stream,
                              .attrs = &overlap,
                              .numAttrs = shape.overlaps_previous ? 1U : 0U};
  void* argument = const_cast<void*>(parameters);
  const CUresult status = driver().launch_kernel(&config, kernel, &argument, nullptr);
  if (status == CUDA_SUCCESS) return;
  throw_driver_error(status, "launch " + std::to_string(shape.blocks) + " blocks of " +
                                 std::to_string(shape.threads) + " threads and " +
                                 std::to_string(shape.shared_bytes) + " shared bytes");
}

void encode_tensor_map(void* map, const TensorMapShape& shape) {
  constexpr std::array<cuuint32_t, 5> kEveryElement{1, 1, 1, 1, 1};
  CUtensorMap aligned;
  const CUresult status = driver().tensor_map_encode_tiled(
      &aligned, CU_TENSOR_MAP_DATA_TYPE_UINT16, shape.rank, shape.base, shape.sizes,
      shape.byte_strides, shape.box, kEveryElement.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw_driver_error(status, "map a tensor of sizes " + spell_list(shape.sizes, shape.rank) +
                                   " and byte strides " +
                                   spell_list(shape.byte_strides, shape.rank - 1) +
                                   " in boxes of " + spell_list(shape.box, shape.rank));
  }
  std::memcpy(map, &aligned, sizeof aligned);
}

}  // namespace tilewise::cuda
