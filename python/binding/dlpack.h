// From DLPack's descriptions of memory to tilewise's.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>

#include "tilewise/tensor.h"

namespace tilewise::python {

namespace nb = nanobind;

constexpr std::int32_t kDlpackMajorVersion = 1;

// DLPack's DLPackExchangeAPI: a library's C functions for reading its arrays with no Python call.
struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  void* older_api;
  void* allocate;
  void* export_owned;
  void* import_owned;
  int (*describe)(void* array, nb::dlpack::dltensor* description);
  int (*current_stream)(std::int32_t device_type, std::int32_t device_index, void** stream);
};

const ExchangeApi& exchange_api_of(nb::handle array_type);

// In both, `name` is for error messages.
Tensor to_tensor(const nb::dlpack::dltensor& description, const char* name);

// The capsule is not consumed: the view is valid for as long as the capsule lives.
Tensor view_capsule(nb::handle capsule, const char* name);

}  // namespace tilewise::python
