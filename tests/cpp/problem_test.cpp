#include "problem/problem.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <deque>
#include <limits>

namespace tilewise {
namespace {

using testing::HasSubstr;
using Sizes = std::initializer_list<std::int64_t>;

// A valid call, to be spoilt. Validation reads no memory but offsets and lengths.
struct Call {
  std::deque<std::array<std::int64_t, 4>> memory;

  Tensor tensor(Sizes shape, DType dtype = DType::kBFloat16) {
    return Tensor::contiguous(memory.emplace_back().data(), dtype, shape);
  }
  Tensor floats(Sizes shape) { return tensor(shape, DType::kFloat32); }
  Tensor integers(Sizes values) {
    const Tensor made = tensor({std::ssize(values)}, DType::kInt64);
    std::copy(values.begin(), values.end(), memory.back().begin());
    return made;
  }

  void pack(Sizes query_offsets, Sizes key_offsets) {
    inputs = {tensor({5, 4, 8}), tensor({7, 2, 8}), tensor({7, 2, 16})};
    outputs = {tensor({5, 4, 16}), floats({4, 5})};
    options.queries.offsets = integers(query_offsets);
    options.keys.offsets = integers(key_offsets);
  }

  Problem forward() const { return make_problem(inputs, outputs, options); }
  BackwardProblem backward() const {
    return make_backward_problem(inputs, outputs, output_gradients, gradients, options);
  }

  Inputs inputs{tensor({2, 5, 4, 8}), tensor({2, 7, 2, 8}), tensor({2, 7, 2, 16})};
  Outputs outputs{tensor({2, 5, 4, 16}), floats({2, 4, 5})};
  OutputGradients output_gradients{tensor({2, 5, 4, 16})};
  InputGradients gradients{tensor({2, 5, 4, 8}), tensor({2, 7, 2, 8}), tensor({2, 7, 2, 16})};
  Options options;
};

std::array<i64, 4> strides_of(const View& view) {
  return {view.batch_stride, view.token_stride, view.head_stride, view.dim_stride};
}

struct Refusal {
  void (*spoil)(Call&);
  const char* message;
};

template <class Exception, class Made>
void expect_refusals(Made (Call::*make)() const, std::initializer_list<Refusal> refusals) {
  for (const Refusal& refusal : refusals) {
    Call call;
    refusal.spoil(call);
    EXPECT_THAT([&] { (call.*make)(); },
                testing::ThrowsMessage<Exception>(HasSubstr(refusal.message)));
  }
}

TEST(Problem, AGpuCallTakesTheValuesOfADropoutStateOnTheCpu) {
  Call call;
  for (Tensor* tensor :
       {&call.inputs.q, &call.inputs.k, &call.inputs.v, &call.outputs.out, &call.outputs.lse}) {
    tensor->device = Device::cuda();
  }
  call.options.dropout = {0.5, call.integers({7, -9})};
  const DropoutState state = call.forward().dropout_state;
  EXPECT_FALSE(state.stored);
  EXPECT_EQ(state[0], 7);
  EXPECT_EQ(state[1], -9);

  call.options.dropout.state.device = Device::cuda();
  EXPECT_EQ(call.forward().dropout_state.stored.data, call.options.dropout.state.data);
}

TEST(Problem, NormalisesADenseCall) {
  Call call;
  call.options.causal = true;
  call.options.window = {.left = std::numeric_limits<std::int64_t>::max(), .right = 3};
  call.options.chunk = std::int64_t{1} << 40;
  call.options.alibi_slopes = call.floats({4});
  const BackwardProblem problem = call.backward();
  EXPECT_EQ((std::array{problem.batch, problem.heads, problem.key_heads, problem.head_dim,
                        problem.value_dim, problem.queries.tokens, problem.keys.tokens}),
            (std::array{2, 4, 2, 8, 16, 5, 7}));
  EXPECT_DOUBLE_EQ(problem.scale, 1 / std::sqrt(8));
  EXPECT_EQ((std::array{problem.mask.left, problem.mask.right, problem.mask.chunk}),
            (std::array{kUnbounded, 0, kUnbounded}));
  EXPECT_EQ(strides_of(problem.grad_v), (std::array<i64, 4>{224, 32, 16, 1}));
  EXPECT_EQ(strides_of(problem.lse), (std::array<i64, 4>{20, 1, 5, 0}));
  EXPECT_EQ(strides_of(problem.alibi_slopes), (std::array<i64, 4>{0, 0, 1, 0}));
  EXPECT_FALSE(problem.dropout || problem.sinks || problem.delta || problem.lse_residual);
}

TEST(Problem, PacksQueriesAndKeysIndependently) {
  Call call;
  call.inputs.q = call.tensor({5, 4, 8});
  call.outputs = {call.tensor({5, 4, 16}), call.floats({4, 5})};
  call.options.queries.offsets = call.integers({0, 1, 5});
  call.options.keys.lengths = call.integers({7, 0});
  const Problem problem = call.forward();
  EXPECT_EQ(problem.batch, 2);
  EXPECT_EQ(problem.queries.extent(1).length, 4);
  EXPECT_EQ(problem.keys.extent(1).length, 0);
  EXPECT_EQ(strides_of(problem.q), (std::array<i64, 4>{0, 32, 8, 1}));
  EXPECT_EQ(strides_of(problem.lse), (std::array<i64, 4>{0, 1, 5, 0}));
}

TEST(Problem, MakesPaddingOfPackedRowsWithNoSequence) {
  Call call;
  call.pack({2}, {0});
  const Problem problem = call.forward();
  EXPECT_EQ(problem.queries.extent(0).length, 0);
  EXPECT_EQ(problem.queries.padding_before_first().size() +
                problem.queries.padding_after(0, problem.batch).size(),
            5);
}

TEST(Problem, AcceptsEmptyTensorsWithNoData) {
  Call call;
  const Tensor none = Tensor::contiguous(nullptr, DType::kBFloat16, {2, 5, 0, 8});
  call.inputs = {none, none, none};
  call.outputs = {none};
  EXPECT_EQ(call.forward().batch, 0);
  EXPECT_EQ(call.forward().key_heads, 1);
}

TEST(Problem, AcceptsBroadcastInputsAndInterleavedOutputs) {
  Call call;
  call.inputs.k.strides = call.output_gradients.out.strides = {};
  call.gradients.q.strides = {-1, 2, 80, 10};
  EXPECT_EQ(call.backward().grad_q.batch_stride, -1);
}

TEST(Problem, LeavesOffsetsOnAGpuUnread) {
  Call call;
  call.pack({0, 9, 1}, {0, 3, 7});
  for (Tensor* tensor :
       {&call.inputs.q, &call.inputs.k, &call.inputs.v, &call.outputs.out, &call.outputs.lse,
        &call.options.queries.offsets, &call.options.keys.offsets}) {
    tensor->device = Device::cuda(1);
  }
  EXPECT_EQ(call.forward().device, Device::cuda(1));
}

// clang-format off
TEST(Problem, RefusesBadTensors) {
  expect_refusals<ValueError>(&Call::forward, {
    {[](Call& c) { c.inputs.v = {}; }, "v is required"},
    {[](Call& c) { c.inputs.q.rank = 99; }, "q has 99 axes"},
    {[](Call& c) { c.inputs.k.shape[1] = -7; }, "negative, but k is [2, -7, 2, 8]"},
    {[](Call& c) { c.inputs.k.data = nullptr; }, "data pointer is null"},
    {[](Call& c) { c.inputs.q.data = static_cast<char*>(c.inputs.q.data) + 1; }, "multiple of 2"},
    {[](Call& c) { c.inputs.v.device = Device::cuda(1); }, "q is on cpu and v is on cuda:1"},
    {[](Call& c) { c.inputs.q = c.tensor({5, 4, 8}); }, "is [5, 4, 8]. Add a batch axis"},
    {[](Call& c) { c.inputs.k = c.tensor({2, 2, 7, 8}); }, "q has 4 and k has 7"},
    {[](Call& c) { c.inputs.k.shape[2] = 0; }, "q has 4 and k has 0"},
    {[](Call& c) { c.inputs.k.shape[3] = 9; }, "same head size, but have 8 and 9"},
    {[](Call& c) { c.inputs.q.shape[3] = c.inputs.k.shape[3] = 0; }, "at least 1"},
    {[](Call& c) { c.inputs.v.shape[1] = 6; }, "(k is [2, 7, 2, 8], v is [2, 6, 2, 16])"},
    {[](Call& c) { c.inputs.q.shape[0] = 3; }, "sequences, but hold 3 and 2"},
    {[](Call& c) { c.outputs.out.shape[3] = 8; }, "out must be [2, 5, 4, 16]"},
    {[](Call& c) { c.outputs.lse = c.floats({2, 5, 4}); }, "lse must be [2, 4, 5]"},
    {[](Call& c) { std::swap(c.outputs.lse, c.outputs.lse_residual); }, "without lse"},
    {[](Call& c) { c.outputs.out.strides[0] = 0; }, "strides [0, 64, 16, 1]"},
    {[](Call& c) { c.outputs.out.strides[2] = 8; }, "must not overlap"},
    {[](Call& c) { c.outputs.out.data = c.inputs.v.data; }, "shares that of v"},
  });
  expect_refusals<TypeError>(&Call::forward, {
    {[](Call& c) { c.inputs.q.dtype = DType::kInt32; }, "float64, but is int32"},
    {[](Call& c) { c.inputs.q.dtype = static_cast<DType>(77); }, "unknown type 77"},
    {[](Call& c) { c.inputs.k.dtype = DType::kFloat16; }, "bfloat16 (like q), but is float16"},
    {[](Call& c) { c.outputs.lse.dtype = DType::kFloat64; }, "lse must be float32"},
    {[](Call& c) { c.options.keys.lengths = c.floats({2}); }, "int64, but is float32"},
    {[](Call& c) { c.options.sinks = c.integers({1, 2, 3, 4}); }, "sinks must be float16"},
    {[](Call& c) { c.options.dropout = {0.1, c.floats({2})}; }, "the dropout state must be int"},
  });
}

TEST(Problem, RefusesSizesPastTheLimits) {
  expect_refusals<ValueError>(&Call::forward, {
    {[](Call& c) { c.inputs.v.shape[3] = 513; }, "at most 512, but that of v is 513"},
    {[](Call& c) { c.inputs.q.shape[1] = (1LL << 32) + 5; }, "at most 268435456 tokens"},
    {[](Call& c) { c.inputs.q.shape[2] = 1LL << 62; }, "sequences times heads"},
    {[](Call& c) { c.inputs.q.shape[0] = c.inputs.k.shape[0] = c.inputs.v.shape[0] = 1 << 29; },
     "536870912 sequences and 4 heads"},
  });
}

TEST(Problem, RefusesBadSequences) {
  expect_refusals<ValueError>(&Call::forward, {
    {[](Call& c) { c.options.keys.offsets = c.integers({0, 3, 7}); }, "k must be packed"},
    {[](Call& c) { c.pack({}, {}); }, "[batch + 1], but are [0]"},
    {[](Call& c) { c.pack({0, 5}, {0, 3, 7}); }, "hold 1 and 2"},
    {[](Call& c) { c.pack({0, 4, 3}, {0, 3, 7}); }, "sequence 1 begins at 4 and ends at 3"},
    {[](Call& c) { c.pack({0, 2, 5}, {0, 3, 8}); }, "7 tokens of k, but sequence 1 has the offset 8"},
    {[](Call& c) { c.pack({-1}, {0}); }, "the offset -1"},
    {[](Call& c) { c.options.keys.lengths = c.integers({7}); }, "key lengths must be [2]"},
    {[](Call& c) { c.options.queries.lengths = c.integers({5, 6}); }, "5 tokens and the length 6"},
  });
}

TEST(Problem, RefusesBadOptions) {
  expect_refusals<ValueError>(&Call::forward, {
    {[](Call& c) { c.options.scale = std::nan(""); }, "scale must be finite"},
    {[](Call& c) { c.options.scale = 1e300; }, "but is 1e+300"},
    {[](Call& c) { c.options.softcap = -0.5; }, "0 for none, but is -0.5"},
    {[](Call& c) { c.options.window.left = -1; }, "left side cannot be negative, but is -1"},
    {[](Call& c) { c.options.window.right = -2; }, "right side cannot be negative, but is -2"},
    {[](Call& c) { c.options.chunk = -3; }, "chunk cannot be negative"},
    {[](Call& c) { c.options.shard.key_offset = 1LL << 32; }, "key offset must be between"},
    {[](Call& c) { c.options.shard.head_offset = -1; }, "head offset must be between"},
    {[](Call& c) { c.options.alibi_slopes = c.floats({3, 4}); }, "alibi_slopes must be [2, 4]"},
    {[](Call& c) { c.options.sinks = c.floats({2}); }, "sinks must be [4]"},
    {[](Call& c) { c.options.dropout.rate = 1.5; }, "between 0 and 1, but is 1.5"},
    {[](Call& c) { c.options.dropout.rate = std::nan(""); }, "between 0 and 1, but is nan"},
    {[](Call& c) { c.options.dropout.rate = 0.1; }, "dropout needs a seed"},
    {[](Call& c) { c.options.spare_multiprocessors = -1; }, "cannot be negative"},
  });
}

TEST(Problem, RefusesBadGradients) {
  expect_refusals<ValueError>(&Call::backward, {
    {[](Call& c) { c.outputs.lse = {}; }, "lse is required"},
    {[](Call& c) { c.output_gradients.out.shape[1] = 4; }, "grad_out must be [2, 5, 4, 16]"},
    {[](Call& c) { c.gradients.k = c.tensor({2, 7, 4, 8}); }, "grad_k must be [2, 7, 2, 8]"},
    {[](Call& c) { c.gradients.v.strides[1] = 0; }, "grad_v is written"},
    {[](Call& c) { c.gradients.q.data = c.gradients.k.data; }, "shares that of grad_k"},
    {[](Call& c) { c.gradients.sinks = c.floats({4}); }, "without sinks"},
    {[](Call& c) { c.gradients.delta = c.floats({2, 4}); }, "delta must be [2, 4, 5]"},
  });
}
// clang-format on

}  // namespace
}  // namespace tilewise
