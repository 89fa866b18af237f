// PyTorch, through its DLPack exchange table and its Python functions: nothing links libtorch.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "library.h"

namespace tilewise::python {

// How a call has to run.
enum class Route { kDirect, kAutograd, kDispatcher };

class Torch final : public Library {
 public:
  // `draw_state(q)` is torch.randint(2**62, (2,)) on q's device.
  Torch(nb::handle torch, nb::callable draw_state);

  Tensor view(nb::handle array, const char* name) const override;
  void* current_stream(Device device) const override;
  bool allows_tf32() const override;
  Undo make_current(Device device) const override;
  NewArray empty(const Array& like, Shape shape, DType dtype) const override;
  NewArray empty_like(const Array& like) const override;
  Scratch scratch(const Array& like, std::size_t bytes, void* stream) const override;

  bool is_tensor(nb::handle object) const;
  bool requires_grad(nb::handle object) const;

  // Items that are not tensors are skipped.
  Route route(std::initializer_list<Items> groups) const;

  // A dropout seed from the generator of q's device: a tensor, or a pair where that saves a kernel.
  nb::object draw_seed(nb::handle q) const;

 private:
  NewArray empty_strided(Device device, Shape shape, Shape strides, DType dtype) const;
  std::array<std::uint64_t, 2> advance(nb::handle generator) const;
  bool is_plain_memory(nb::handle tensor) const;
  bool has_pre_dispatch_mode() const;
  bool is_intercepted() const;

  nb::object torch_, core_, cuda_, tensor_type_, parameter_type_, forward_ad_;
  nb::object matmul_settings_, allocators_, draw_state_, philox_state_;
  nb::object is_grad_enabled_, dispatch_modes_, has_function_mode_, has_transforms_,
      is_jit_tracing_, is_neg_;
  std::array<nb::object, static_cast<int>(DType::kBool) + 1> dtypes_;
  const ExchangeApi& exchange_;
};

}  // namespace tilewise::python
