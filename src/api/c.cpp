#include "tilewise/c.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <new>

#include "problem/message.h"
#include "tilewise/attention.h"

namespace tilewise {
namespace {

// Not a std::string: reporting that memory ran out must not need any.
thread_local std::array<char, 4096> last_error{};

tilewise_status fail(tilewise_status status, const char* message) {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

template <class Body>
tilewise_status guarded(const Body& body) {
  try {
    body();
    return TILEWISE_OK;
  } catch (const ValueError& error) {
    return fail(TILEWISE_VALUE_ERROR, error.what());
  } catch (const TypeError& error) {
    return fail(TILEWISE_TYPE_ERROR, error.what());
  } catch (const UnsupportedError& error) {
    return fail(TILEWISE_UNSUPPORTED, error.what());
  } catch (const DeviceError& error) {
    return fail(TILEWISE_DEVICE_ERROR, error.what());
  } catch (const std::bad_alloc&) {
    return fail(TILEWISE_OUT_OF_HOST_MEMORY, "attention: out of host memory.");
  } catch (const std::exception& error) {
    return fail(TILEWISE_INTERNAL_ERROR, error.what());
  }
}

Tensor convert(const tilewise_tensor& given) {
  constexpr std::array kDTypes{DType::kFloat16, DType::kBFloat16, DType::kFloat32,
                               DType::kFloat64, DType::kInt32,    DType::kInt64};
  if (given.rank == 0 && given.data == nullptr) return {};
  if (given.dtype < 1 || given.dtype > std::ssize(kDTypes)) {
    refuse<TypeError>("a tensor's dtype must be TILEWISE_FLOAT32 or the like, but is ", given.dtype,
                      ".");
  }
  if (given.device != TILEWISE_CPU && given.device != TILEWISE_CUDA) {
    refuse("a tensor's device must be TILEWISE_CPU or TILEWISE_CUDA, but is ", given.device, ".");
  }
  if (given.rank < 0) refuse("a tensor's rank cannot be negative, but is ", given.rank, ".");
  return {
      .data = given.data,
      .dtype = kDTypes[given.dtype - 1],
      .device = given.device == TILEWISE_CUDA ? Device::cuda(given.device_index) : Device::cpu(),
      .rank = given.rank,
      .shape = std::to_array(given.shape),
      .strides = std::to_array(given.strides)};
}

template <class T>
std::optional<T> optional_of(const T* value) {
  return value == nullptr ? std::nullopt : std::optional(*value);
}

// A newer program's call is longer. It can run here if it leaves the newer fields at zero.
const tilewise_call& checked(const tilewise_call* call) {
  if (call == nullptr) refuse("the call is null.");
  if (call->size < sizeof *call) {
    refuse("the call's size must be sizeof(tilewise_call), which is ", sizeof *call, ", but is ",
           call->size, ".");
  }
  const auto* bytes = reinterpret_cast<const char*>(call);
  if (std::any_of(bytes + sizeof *call, bytes + call->size, [](char byte) { return byte != 0; })) {
    refuse<UnsupportedError>(
        "the call sets fields that are newer than this library, whose C "
        "interface has version ",
        TILEWISE_C_VERSION, ".");
  }
  return *call;
}

struct Call {
  explicit Call(const tilewise_call& c)
      : inputs{convert(c.q), convert(c.k), convert(c.v)},
        outputs{convert(c.out), convert(c.lse), convert(c.lse_residual)},
        output_gradients{convert(c.grad_out), convert(c.grad_lse)},
        gradients{convert(c.grad_q), convert(c.grad_k), convert(c.grad_v), convert(c.grad_sinks),
                  convert(c.delta)},
        options{.scale = optional_of(c.scale),
                .causal = c.causal != 0,
                .alignment = c.align_top_left != 0 ? Alignment::kTopLeft : Alignment::kBottomRight,
                .window = {optional_of(c.window_left), optional_of(c.window_right)},
                .chunk = c.chunk,
                .softcap = c.softcap,
                .alibi_slopes = convert(c.alibi_slopes),
                .sinks = convert(c.sinks),
                .dropout = {c.dropout_rate, convert(c.dropout_state)},
                .queries = {convert(c.query_offsets), convert(c.query_lengths)},
                .keys = {convert(c.key_offsets), convert(c.key_lengths)},
                .shard = {c.shard_query_offset, c.shard_key_offset, c.shard_head_offset},
                .spare_multiprocessors = c.spare_multiprocessors},
        resources{c.stream, c.workspace, c.workspace_bytes} {}

  Inputs inputs;
  Outputs outputs;
  OutputGradients output_gradients;
  InputGradients gradients;
  Options options;
  Resources resources;
};

template <class Body>
tilewise_status with_call(const tilewise_call* call, const Body& body) {
  return guarded([&] { body(Call(checked(call))); });
}

void answer(std::size_t* place, std::size_t bytes) {
  if (place == nullptr) refuse("the place for the workspace's size is null.");
  *place = bytes;
}

}  // namespace

extern "C" {

int tilewise_c_version() { return TILEWISE_C_VERSION; }

tilewise_tensor tilewise_contiguous(const void* data, int32_t dtype, int32_t rank,
                                    const int64_t* shape) {
  tilewise_tensor tensor{const_cast<void*>(data), dtype, TILEWISE_CPU, 0, rank, {}, {}};
  if (rank > Tensor::kMaxRank) return tensor;  // The call that gets it will refuse it.
  std::uint64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = static_cast<std::int64_t>(stride);
    stride *= shape[axis];
  }
  return tensor;
}

tilewise_status tilewise_attention(const tilewise_call* call) {
  return with_call(call,
                   [](const Call& c) { attention(c.inputs, c.outputs, c.options, c.resources); });
}

tilewise_status tilewise_attention_backward(const tilewise_call* call) {
  return with_call(call, [](const Call& c) {
    attention_backward(c.inputs, c.outputs, c.output_gradients, c.gradients, c.options,
                       c.resources);
  });
}

tilewise_status tilewise_attention_workspace_bytes(const tilewise_call* call, size_t* bytes) {
  return with_call(call, [&](const Call& c) {
    answer(bytes, attention_workspace_bytes(c.inputs, c.outputs, c.options));
  });
}

tilewise_status tilewise_attention_backward_workspace_bytes(const tilewise_call* call,
                                                            size_t* bytes) {
  return with_call(call, [&](const Call& c) {
    answer(bytes, attention_backward_workspace_bytes(c.inputs, c.outputs, c.output_gradients,
                                                     c.gradients, c.options));
  });
}

tilewise_status tilewise_check_device_errors() { return guarded(check_device_errors); }

const char* tilewise_last_error() { return last_error.data(); }

}  // extern "C"

}  // namespace tilewise
