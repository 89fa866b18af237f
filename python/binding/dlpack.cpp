#include "dlpack.h"

#include <algorithm>
#include <string>

#include "problem/message.h"

namespace tilewise::python {
namespace {

using Code = nb::dlpack::dtype_code;

constexpr auto kFloat8E4M3 = static_cast<Code>(10);  // kDLFloat8_e4m3fn.

// DLPack's DLManagedTensorVersioned.
struct VersionedTensor {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  void* owner;
  void* deleter;
  std::uint64_t flags;
  nb::dlpack::dltensor description;
};

std::string name_of(nb::dlpack::dtype dtype) {
  const std::string bits = std::to_string(dtype.bits);
  switch (static_cast<Code>(dtype.code)) {
    case Code::Int:
      return "int" + bits;
    case Code::UInt:
      return "uint" + bits;
    case Code::Bool:
      return "bool";
    case Code::Complex:
      return "complex" + bits;
    default:
      return "float" + bits;
  }
}

DType to_dtype(nb::dlpack::dtype dtype, const char* name) {
  const auto is = [dtype](Code code, std::uint8_t bits) {
    return dtype == nb::dlpack::dtype{static_cast<std::uint8_t>(code), bits, 1};
  };
  if (is(Code::Bfloat, 16)) return DType::kBFloat16;
  if (is(Code::Float, 16)) return DType::kFloat16;
  if (is(Code::Float, 32)) return DType::kFloat32;
  if (is(Code::Float, 64)) return DType::kFloat64;
  if (is(kFloat8E4M3, 8)) return DType::kFloat8E4M3;
  if (is(Code::Bool, 8)) return DType::kBool;
  if (is(Code::Int, 32)) return DType::kInt32;
  if (is(Code::Int, 64)) return DType::kInt64;
  refuse<TypeError>(name, " is ", name_of(dtype),
                    ", but values must be float16, bfloat16, float32 or float64, indices int32 "
                    "or int64, and masks bool. The only 8-bit type is float8_e4m3fn.");
}

Device to_device(nb::dlpack::device device, const char* name) {
  switch (device.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
      return Device::cpu();
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value:
      return Device::cuda(device.device_id);
    default:
      refuse(name, " must be on the CPU or on a CUDA GPU, but its DLPack device type is ",
             device.device_type, ".");
  }
}

void require_known_version(std::uint32_t major_version) {
  if (major_version == kDlpackMajorVersion) return;
  refuse<UnsupportedError>("tilewise reads DLPack version 1, but was given version ", major_version,
                           ".");
}

const void* open_capsule(nb::handle capsule, const char* kind) {
  const void* contents = PyCapsule_GetPointer(capsule.ptr(), kind);
  if (contents == nullptr) throw nb::python_error();
  return contents;
}

}  // namespace

const ExchangeApi& exchange_api_of(nb::handle array_type) {
  const nb::object capsule = array_type.attr("__dlpack_c_exchange_api__");
  const auto& api = *static_cast<const ExchangeApi*>(open_capsule(capsule, "dlpack_exchange_api"));
  require_known_version(api.major_version);
  return api;
}

Tensor to_tensor(const nb::dlpack::dltensor& description, const char* name) {
  if (description.ndim > Tensor::kMaxRank) {
    refuse(name, " has ", description.ndim, " axes, but no argument has more than ",
           Tensor::kMaxRank, ".");
  }
  Tensor tensor{.data = static_cast<char*>(description.data) + description.byte_offset,
                .dtype = to_dtype(description.dtype, name),
                .device = to_device(description.device, name),
                .rank = description.ndim};
  std::copy_n(description.shape, tensor.rank, tensor.shape.begin());
  if (description.strides == nullptr) {
    tensor.strides = row_major_strides(shape_of(tensor));
  } else {
    std::copy_n(description.strides, tensor.rank, tensor.strides.begin());
  }
  return tensor;
}

Tensor view_capsule(nb::handle capsule, const char* name) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
    return to_tensor(*static_cast<const nb::dlpack::dltensor*>(open_capsule(capsule, "dltensor")),
                     name);
  }
  const auto& versioned =
      *static_cast<const VersionedTensor*>(open_capsule(capsule, "dltensor_versioned"));
  require_known_version(versioned.major_version);
  return to_tensor(versioned.description, name);
}

}  // namespace tilewise::python
