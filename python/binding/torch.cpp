#include "torch.h"

#include <cstdint>
#include <utility>

#include "philox.h"

namespace tilewise::python {
namespace {

bool is_true(nb::handle value) { return value.ptr() == Py_True; }

// Whether the elements fill their memory, in any order of the axes.
bool is_dense(const Tensor& tensor) {
  for (int axis = 0; axis < tensor.rank; ++axis) {
    std::int64_t inner_elements = 1;
    for (int other = 0; other < tensor.rank; ++other) {
      if (std::pair(tensor.strides[other], other) < std::pair(tensor.strides[axis], axis))
        inner_elements *= tensor.shape[other];
    }
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != inner_elements) return false;
  }
  return true;
}

}  // namespace

Torch::Torch(nb::handle torch, nb::callable draw_state)
    : torch_(nb::borrow(torch)),
      core_(torch.attr("_C")),
      cuda_(torch.attr("cuda")),
      tensor_type_(torch.attr("Tensor")),
      parameter_type_(torch.attr("nn").attr("Parameter")),
      forward_ad_(torch.attr("autograd").attr("forward_ad")),
      matmul_settings_(torch.attr("backends").attr("cuda").attr("matmul")),
      allocators_(core_.attr("_dynamo").attr("guards")),
      draw_state_(std::move(draw_state)),
      philox_state_(nb::getattr(torch.attr("Generator"), "philox_state", nb::none())),
      is_grad_enabled_(torch.attr("is_grad_enabled")),
      dispatch_modes_(core_.attr("_len_torch_dispatch_stack")),
      has_function_mode_(core_.attr("_is_torch_function_mode_enabled")),
      has_transforms_(core_.attr("_are_functorch_transforms_active")),
      is_jit_tracing_(core_.attr("_is_tracing")),
      is_neg_(tensor_type_.attr("is_neg")),
      exchange_(exchange_api_of(tensor_type_)) {
  for (std::size_t i = 0; i < dtypes_.size(); ++i)
    dtypes_[i] = torch.attr(spell(static_cast<DType>(i)).c_str());
}

Tensor Torch::view(nb::handle array, const char* name) const {
  if (!is_tensor(array))
    refuse<TypeError>(name, " must be a torch.Tensor, but is ", nb::inst_name(array).c_str(), ".");
  nb::dlpack::dltensor description;
  if (exchange_.describe(array.ptr(), &description) != 0) {
    PyErr_Clear();
    const nb::str kind = nb::str("{0.layout} {0.dtype} on {0.device}").format(array);
    refuse<TypeError>(name, " must be a strided tensor on the CPU or a CUDA GPU, but is ",
                      kind.c_str(), ".");
  }
  return to_tensor(description, name);
}

void* Torch::current_stream(Device device) const {
  void* stream = nullptr;
  if (exchange_.current_stream(nb::device::cuda::value, device.index, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

// PyTorch's older switches show in this one too.
bool Torch::allows_tf32() const {
  return nb::getattr(matmul_settings_, "fp32_precision").equal(nb::str("tf32"));
}

// As torch.cuda.device does.
Undo Torch::make_current(Device device) const {
  if (device.kind == Device::Kind::kCpu) return {};
  nb::object previous = core_.attr("_cuda_exchangeDevice")(device.index);
  if (nb::cast<int>(previous) == device.index) return {};
  return {core_.attr("_cuda_maybeExchangeDevice"), std::move(previous)};
}

NewArray Torch::empty(const Array& like, Shape shape, DType dtype) const {
  const auto strides = row_major_strides(shape);
  return empty_strided(like.tensor.device, shape, Shape(strides).first(shape.size()), dtype);
}

NewArray Torch::empty_like(const Array& like) const {
  const Tensor& tensor = like.tensor;
  if (!is_dense(tensor)) return viewed(torch_.attr("empty_like")(like.object));
  return empty_strided(tensor.device, shape_of(tensor), strides_of(tensor), tensor.dtype);
}

// The allocators of Inductor's programs skip the dispatcher, and take a third of the time.
NewArray Torch::empty_strided(Device device, Shape shape, Shape strides, DType dtype) const {
  const nb::object allocate = device.kind == Device::Kind::kCpu
                                  ? nb::getattr(allocators_, "_empty_strided_cpu")
                                  : nb::getattr(allocators_, "_empty_strided_cuda");
  return viewed(allocate(to_tuple(shape), to_tuple(strides), dtypes_[static_cast<int>(dtype)]));
}

// As torch.cuda.caching_allocator_alloc does. It saves making a tensor.
Scratch Torch::scratch(const Array& /*like*/, std::size_t bytes, void* stream) const {
  const nb::object address = core_.attr("_cuda_cudaCachingAllocator_raw_alloc")(
      bytes, reinterpret_cast<std::uintptr_t>(stream));
  return {.data = PyLong_AsVoidPtr(address.ptr()),
          .allocation = {core_.attr("_cuda_cudaCachingAllocator_raw_delete"), address}};
}

// The pair equals the kernel's draw, so that a checkpoint may be replayed by another route.
nb::object Torch::draw_seed(nb::handle q) const {
  const Device device = view(q, "q").device;
  const Undo scope = make_current(device);
  if (device.kind == Device::Kind::kCpu || is_true(core_.attr("_cuda_isCurrentStreamCapturing")()))
    return draw_state_(q);
  const nb::object generator = cuda_.attr("default_generators")[device.index];
  const auto [seed, offset] = advance(generator);
  constexpr std::uint64_t kRange = std::uint64_t{1} << 62;
  return nb::make_tuple(philox(seed, offset, 0) % kRange, philox(seed, offset, 1) % kRange);
}

// Takes one draw from a GPU's generator, and gives its seed and offset. Older versions of PyTorch
// cannot do that in one step.
std::array<std::uint64_t, 2> Torch::advance(nb::handle generator) const {
  if (!philox_state_.is_none()) {
    const auto state = nb::cast<nb::tuple>(philox_state_(generator, kPhiloxWords));
    const auto bits = [&](int i) {
      return *static_cast<const std::uint64_t*>(view(state[i], "the generator's state").data);
    };
    return {bits(0), bits(1)};
  }
  const auto seed = nb::cast<std::uint64_t>(generator.attr("initial_seed")());
  const auto offset = nb::cast<std::uint64_t>(generator.attr("get_offset")());
  generator.attr("set_offset")(offset + kPhiloxWords);
  return {seed, offset};
}

Route Torch::route(std::initializer_list<Items> groups) const {
  if (is_intercepted()) return Route::kDispatcher;
  const bool records = is_true(is_grad_enabled_());
  Route route = Route::kDirect;
  for (const Items group : groups) {
    for (const nb::handle item : group) {
      if (!is_tensor(item)) continue;
      if (!is_plain_memory(item)) return Route::kDispatcher;
      if (records && route == Route::kDirect && requires_grad(item)) route = Route::kAutograd;
    }
  }
  return route;
}

bool Torch::is_tensor(nb::handle object) const {
  // Every tensor type is a Python class. Most settings are not, and their bases need no search.
  return PyType_HasFeature(Py_TYPE(object.ptr()), Py_TPFLAGS_HEAPTYPE) != 0 &&
         PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())) != 0;
}

bool Torch::requires_grad(nb::handle object) const {
  return is_tensor(object) && is_true(nb::getattr(object, "requires_grad"));
}

// Whether the tensor's values are what its pointer and strides say.
bool Torch::is_plain_memory(nb::handle tensor) const {
  if (!tensor.type().is(tensor_type_) && !tensor.type().is(parameter_type_)) return false;
  nb::dlpack::dltensor description;
  if (exchange_.describe(tensor.ptr(), &description) != 0) {  // A transform's wrapper.
    PyErr_Clear();
    return false;
  }
  // Meta tensors and symbolic zeros have no pointer.
  return description.data != nullptr && !is_true(is_neg_(tensor));
}

// Such a mode is on a stack of its own. It comes with a function mode, which is quicker to ask for.
bool Torch::has_pre_dispatch_mode() const {
  return is_true(has_function_mode_()) &&
         is_true(core_.attr("_dispatch_tls_is_dispatch_key_included")(
             core_.attr("DispatchKey").attr("PreDispatch")));
}

// Whether a mode, a transform, a tracer or forward-mode differentiation has to see the call.
bool Torch::is_intercepted() const {
  return nb::cast<int>(dispatch_modes_()) > 0 || has_pre_dispatch_mode() ||
         is_true(has_transforms_()) || is_true(is_jit_tracing_()) ||
         nb::cast<int>(nb::getattr(forward_ad_, "_current_level")) >= 0;
}

}  // namespace tilewise::python
