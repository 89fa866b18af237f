// The GPUs that run the kernels on mma.sync, and a compile for each. This needs NVRTC, and no GPU.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "cuda/ampere_specs.h"
#include "cuda/architecture.h"
#include "cuda/decode.h"
#include "kernels/ampere/sizes.h"
#include "tilewise/error.h"

namespace tilewise::cuda {
namespace {

using Job = Kernel::Job;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int kSmall = 99 * 1024;
constexpr int kA100 = 163 * 1024;

Kernel forward(const Variant& variant, int bytes, bool paged = false) {
  return {.job = Job::kForward, .by_queries = ampere_forward_spec(variant, paged, bytes)};
}
Kernel backward(const Variant& variant, int bytes) {
  return {.job = Job::kBackward, .by_keys = ampere_backward_spec(variant, bytes)};
}
Kernel backward_queries(const Variant& variant, int bytes) {
  return {.job = Job::kBackwardQueries, .by_queries = ampere_backward_queries_spec(variant, bytes)};
}
Kernel decode(const DecodeSpec& spec, int bytes) {
  return {.job = Job::kDecode, .decode = decode_spec(spec, /*rows=*/4, bytes)};
}

// A kernel that fills the registers with results keeps a few other values in memory.
void expect_compiles(const Kernel& kernel, int architecture) {
  SCOPED_TRACE(kernel.name().expression + " for sm_" + std::to_string(architecture));
  const std::string log = compile(kernel.name(), architecture).log;
  EXPECT_THAT(log, testing::Not(HasSubstr("warning")));
  const std::string label = "stack frame, ";
  // There is no report where the GPU is newer than NVRTC.
  if (const auto at = log.find(label); at != std::string::npos) {
    EXPECT_LE(std::stoi(log.substr(at + label.size())), 192);
  }
}

// Each target gets other variants, so that together they cover the kernels' branches.
TEST(AmpereKernels, CompileForSm80) {
  expect_compiles(forward({}, kA100), 80);
  expect_compiles(backward({}, kA100), 80);
  const Variant narrow{.head_dim = 32, .value_dim = 32};
  expect_compiles(decode({.variant = narrow, .float8 = true, .plain = true}, kA100), 80);
  expect_compiles({.job = Job::kAppend, .append = {.float8 = true}}, 80);
}

TEST(AmpereKernels, CompileForSm86) {
  const Variant variant{.dtype = DType::kFloat32, .head_dim = 16, .value_dim = 16};
  Kernel cut = forward(variant, kSmall, /*paged=*/true);
  cut.by_queries.in_parts = true;
  expect_compiles(cut, 86);
  expect_compiles({.job = Job::kPrepareBackward, .dtype = DType::kFloat32}, 86);
}

TEST(AmpereKernels, CompileForSm89) {
  const Variant widest{.head_dim = 512, .value_dim = 512, .softcap = true};
  expect_compiles(backward_queries(widest, kSmall), 89);
}

TEST(AmpereKernels, CompileForSm100) {
  const Variant variant{.dtype = DType::kFloat16,
                        .head_dim = 16,
                        .value_dim = 16,
                        .dropout = true,
                        .masks = true,
                        .bias = true,
                        .bias_dtype = DType::kFloat16,
                        .bias_tiles = true};
  expect_compiles(forward(variant, kHopperSharedBytes), 100);
  expect_compiles(backward(variant, kHopperSharedBytes), 100);
}

TEST(AmpereKernels, CompileForSm120) {
  const Variant variant{.dtype = DType::kFloat32, .head_dim = 16, .value_dim = 16, .tf32 = true};
  expect_compiles(backward(variant, kSmall), 120);
}

void expect_fits(const Variant& variant, int bytes) {
  ASSERT_LE(forward(variant, bytes).shared_bytes(bytes), bytes);
  if (variant.head_dim > kMaxHeadDim) return;
  const Kernel by_keys = backward(variant, bytes);
  ASSERT_LE(by_keys.shared_bytes(bytes), bytes);
  ASSERT_LE(backward_queries(variant, bytes).shared_bytes(bytes), bytes);

  const KeyTileSpec& spec = by_keys.by_keys;
  if (!spec.fused()) return;
  ASSERT_NE(spec.key_home, Home::kGlobal);
  const auto pieces = ampere::QueryPieces::of(spec);
  ASSERT_EQ(pieces.kCount / pieces.across * pieces.fragments * kWarpRows, spec.block_queries);
  ASSERT_GE(pieces.across * pieces.columns, variant.head_dim);
}

TEST(AmpereKernels, EveryHeadSizeFitsSharedMemory) {
  for (int head_dim = 16; head_dim <= kMaxLatentDim; head_dim += 16) {
    for (int value_dim = 16; value_dim <= kMaxHeadDim; value_dim += 16) {
      for (int form = 0; form < 16; ++form) {
        const bool bias = form / 8 == 1;
        const bool narrow =
            form % 2 == 0 && greater(head_dim, value_dim) <= KeyTileSpec::kMaxFusedDim;
        expect_fits({.dtype = form % 2 == 0 ? DType::kBFloat16 : DType::kFloat32,
                     .head_dim = head_dim,
                     .value_dim = value_dim,
                     .softcap = form / 2 % 2 == 1,
                     .dropout = form / 2 % 2 == 1,
                     .masks = bias,
                     .bias = bias,
                     .bias_tiles = bias && narrow},
                    form / 4 % 2 == 0 ? kSmall : kA100);
        ASSERT_FALSE(HasFailure()) << head_dim << ", " << value_dim << ", " << form;
      }
    }
  }
}

DeviceInfo h100() { return {.name = "H100", .compute_capability = 90, .shared_bytes = 227 << 10}; }
DeviceInfo l4() { return {.name = "L4", .compute_capability = 89, .shared_bytes = 99 << 10}; }

TEST(Architecture, AnOlderGpuIsRefusedByName) {
  const auto call = [] { require_kernels({.name = "Tesla T4", .compute_capability = 75}); };
  EXPECT_THAT(call, ThrowsMessage<UnsupportedError>(HasSubstr("Tesla T4 has 7.5")));
  EXPECT_NO_THROW(require_kernels({.name = "A100", .compute_capability = 80}));
}

TEST(Architecture, AGpuRunsAsAnotherWithinTheLimitsOfBoth) {
  EXPECT_TRUE(running_as(h100(), "").is_hopper());
  EXPECT_TRUE(running_as(h100(), "sm_90").is_hopper());

  const DeviceInfo older = running_as(h100(), "sm_80");
  EXPECT_EQ(older.instructions(), 80);
  EXPECT_EQ(older.shared_bytes, 163 << 10);
  const DeviceInfo newer = running_as(l4(), "sm_100");
  EXPECT_EQ(newer.instructions(), 89);
  EXPECT_EQ(newer.shared_bytes, 99 << 10);
  EXPECT_FALSE(running_as(h100(), "sm_120").is_hopper());
}

TEST(Architecture, ABadSettingIsRefused) {
  EXPECT_THAT([] { running_as(h100(), "a100"); }, ThrowsMessage<DeviceError>(HasSubstr("is a100")));
  EXPECT_THROW(running_as(l4(), "sm_90"), DeviceError);
}

}  // namespace
}  // namespace tilewise::cuda
