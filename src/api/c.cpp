#include "tilewise/c.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <new>

#include "problem/message.h"
#include "problem/programs.h"
#include "tilewise/attention.h"

struct tilewise_functions {  // NOLINT(readability-identifier-naming)
  tilewise::Functions functions;
};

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

DType convert_dtype(std::int32_t dtype) {
  constexpr std::array kDTypes{DType::kFloat16,    DType::kBFloat16, DType::kFloat32,
                               DType::kFloat64,    DType::kInt32,    DType::kInt64,
                               DType::kFloat8E4M3, DType::kBool};
  if (dtype < 1 || dtype > std::ssize(kDTypes)) {
    refuse<TypeError>("a tensor's dtype must be TILEWISE_FLOAT32 or the like, but is ", dtype, ".");
  }
  return kDTypes[dtype - 1];
}

Precision convert_precision(std::int64_t precision) {
  if (precision == TILEWISE_PRECISION_8BIT) return Precision::kEightBit;
  if (precision == TILEWISE_PRECISION_TF32) return Precision::kTf32;
  if (precision != TILEWISE_PRECISION_FULL)
    refuse("the precision must be TILEWISE_PRECISION_FULL, _8BIT or _TF32, but is ", precision,
           ".");
  return Precision::kFull;
}

Tensor convert(const tilewise_tensor& given) {
  if (given.rank == 0 && given.data == nullptr) return {};
  const DType dtype = convert_dtype(given.dtype);
  if (given.device != TILEWISE_CPU && given.device != TILEWISE_CUDA) {
    refuse("a tensor's device must be TILEWISE_CPU or TILEWISE_CUDA, but is ", given.device, ".");
  }
  if (given.rank < 0) refuse("a tensor's rank cannot be negative, but is ", given.rank, ".");
  return {
      .data = given.data,
      .dtype = dtype,
      .device = given.device == TILEWISE_CUDA ? Device::cuda(given.device_index) : Device::cpu(),
      .rank = given.rank,
      .shape = std::to_array(given.shape),
      .strides = std::to_array(given.strides)};
}

template <class T>
std::optional<T> optional_of(const T* value) {
  return value == nullptr ? std::nullopt : std::optional(*value);
}

template <class T>
std::span<const T> span_of(const char* name, const T* items, std::size_t count) {
  if (items == nullptr && count > 0) refuse(name, " is null, but its count is ", count, ".");
  return {items, count};
}

std::vector<Tensor> convert_all(std::span<const tilewise_tensor> given) {
  std::vector<Tensor> tensors(given.size());
  std::ranges::transform(given, tensors.begin(), convert);
  return tensors;
}

Graph convert_graph(const tilewise_graph& given) {
  Graph graph{.score = given.score, .mask = given.mask};
  for (const tilewise_node& node : span_of("nodes", given.nodes, given.node_count)) {
    if (node.op == nullptr || node.operand_count < 0 ||
        node.operand_count > std::ssize(node.operands)) {
      refuse("node ", graph.nodes.size(), " needs an operation, and 0 to 5 operands.");
    }
    graph.add({op_named(node.op),
               {node.operands, node.operands + node.operand_count},
               node.integer,
               node.real});
  }
  for (const tilewise_tensor& tensor : span_of("tensors", given.tensors, given.tensor_count)) {
    graph.tensors.push_back({convert_dtype(tensor.dtype), tensor.rank});
  }
  return graph;
}

// An older program's call is shorter. A newer one's can run here if its newer fields are zero.
tilewise_call checked(const tilewise_call* call) {
  if (call == nullptr) refuse("the call is null.");
  constexpr std::size_t kVersion1Size = offsetof(tilewise_call, qv);
  constexpr std::size_t kVersion2Size = offsetof(tilewise_call, q_descale);
  if (call->size < sizeof *call && call->size != kVersion1Size && call->size != kVersion2Size) {
    refuse("the call's size must be sizeof(tilewise_call), which is ", sizeof *call, ", but is ",
           call->size, ".");
  }
  const std::size_t known = std::min(call->size, sizeof *call);
  const auto* bytes = reinterpret_cast<const char*>(call);
  if (std::any_of(bytes + known, bytes + call->size, [](char byte) { return byte != 0; })) {
    refuse<UnsupportedError>(
        "the call sets fields that are newer than this library, whose C "
        "interface has version ",
        TILEWISE_C_VERSION, ".");
  }
  tilewise_call whole{};
  std::memcpy(&whole, call, known);
  return whole;
}

struct Call {
  explicit Call(const tilewise_call& c)
      : inputs{convert(c.q), convert(c.k), convert(c.v), convert(c.qv)},
        outputs{convert(c.out), convert(c.lse), convert(c.lse_residual)},
        output_gradients{convert(c.grad_out), convert(c.grad_lse)},
        gradients{convert(c.grad_q),     convert(c.grad_k), convert(c.grad_v),
                  convert(c.grad_sinks), convert(c.delta),  convert(c.grad_bias)},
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
                .spare_multiprocessors = c.spare_multiprocessors,
                .precision = convert_precision(c.precision)},
        resources{c.stream, c.workspace, c.workspace_bytes} {
    read_serving(c);
    read_masks(c);
  }

  void read_serving(const tilewise_call& c) {
    options.cache = {convert(c.cache_entries), convert(c.left_padding), convert(c.page_table),
                     convert(c.k_descale),     convert(c.v_descale),    convert(c.q_descale)};
    options.append = {convert(c.new_k), convert(c.new_v), convert(c.new_offsets)};
    options.rotary = {convert(c.rotary_cos), convert(c.rotary_sin), c.rotary_interleaved != 0,
                      convert(c.rotary_positions), c.rotary_queries_stay == 0};
    options.key_splits = c.key_splits;
    options.batch_invariant = c.batch_invariant != 0;
  }

  void read_masks(const tilewise_call& c) {
    options.mask = convert(c.mask);
    options.bias = convert(c.bias);
    BlockMask& blocks = options.block_mask;
    if (c.block_queries != 0) blocks.block_queries = c.block_queries;
    if (c.block_keys != 0) blocks.block_keys = c.block_keys;
    blocks.grid = convert(c.block_grid);
    blocks.partial = {convert(c.partial_counts), convert(c.partial_indices)};
    blocks.full = {convert(c.full_counts), convert(c.full_indices)};
    if (c.functions != nullptr) options.functions = c.functions->functions;
    captured =
        convert_all(span_of("captured_tensors", c.captured_tensors, c.captured_tensor_count));
    options.captured = {
        captured, span_of("captured_reals", c.captured_reals, c.captured_real_count),
        span_of("captured_integers", c.captured_integers, c.captured_integer_count)};
    if (c.grad_captured != nullptr) grad_captured = convert_all({c.grad_captured, captured.size()});
    gradients.captured = grad_captured;
  }

  Inputs inputs;
  Outputs outputs;
  OutputGradients output_gradients;
  InputGradients gradients;
  Options options;
  Resources resources;
  std::vector<Tensor> captured, grad_captured;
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
  if (rank < 0 || rank > Tensor::kMaxRank) return tensor;  // The call that gets it will refuse it.
  const Shape sizes(shape, rank);
  std::ranges::copy(sizes, tensor.shape);
  std::ranges::copy(row_major_strides(sizes), tensor.strides);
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

tilewise_status tilewise_merge(const tilewise_tensor* partial_out,
                               const tilewise_tensor* partial_lse, const tilewise_tensor* out,
                               const tilewise_tensor* lse, void* stream) {
  const auto given = [](const tilewise_tensor* x) { return x != nullptr ? convert(*x) : Tensor{}; };
  return guarded(
      [&] { merge({given(partial_out), given(partial_lse)}, {given(out), given(lse)}, {stream}); });
}

tilewise_status tilewise_functions_create(const tilewise_graph* graph,
                                          tilewise_functions** functions) {
  return guarded([&] {
    if (graph == nullptr || functions == nullptr)
      refuse("the graph, or the place for the result, is null.");
    *functions = new tilewise_functions{Functions(convert_graph(*graph))};
  });
}

void tilewise_functions_destroy(tilewise_functions* functions) { delete functions; }

tilewise_status tilewise_check_device_errors() { return guarded(check_device_errors); }

const char* tilewise_last_error() { return last_error.data(); }

}  // extern "C"

}  // namespace tilewise
