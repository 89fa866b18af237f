// Compiles a covering set of the serving kernels. This needs NVRTC, and no GPU.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>
#include <string>
#include <vector>

#include "cuda/decode.h"

namespace tilewise::cuda {
namespace {

using Job = Kernel::Job;
using ::testing::HasSubstr;
using ::testing::Not;

int spilled_bytes(const std::string& log) {
  const std::string label = "stack frame, ";
  return std::stoi(log.substr(log.find(label) + label.size()));
}

// The assembler reports serialised wgmma, and an ignored register budget, only as notes (C75xx).
void expect_clean(const std::vector<Kernel>& kernels, int most_spilled_bytes = 0) {
  std::vector<std::future<Compiled>> results;
  results.reserve(kernels.size());
  for (const Kernel& kernel : kernels) {
    results.push_back(std::async(std::launch::async, compile, kernel.name(), 90));
  }
  for (std::size_t i = 0; i < kernels.size(); ++i) {
    const std::string log = results[i].get().log;
    EXPECT_LE(spilled_bytes(log), most_spilled_bytes) << kernels[i].name().expression;
    EXPECT_THAT(log, Not(AnyOf(HasSubstr("(C75"), HasSubstr("warning"))));
  }
}

Kernel decode(const DecodeSpec& spec, int rows) {
  return {.job = Job::kDecode, .decode = decode_spec(spec, rows)};
}

TEST(ServingKernels, Decode) {
  const Variant hooks{
      .dtype = DType::kFloat16, .head_dim = 80, .value_dim = 48, .softcap = true, .alibi = true};
  expect_clean(
      {decode({.plain = true}, 4), decode({.paged = true}, 64),
       decode({.variant = {.head_dim = 64, .value_dim = 64}, .plain = true, .few_keys = true}, 8),
       decode({.float8 = true, .paged = true, .plain = true}, 8),
       decode({.variant = hooks, .aligned = false}, 32),
       decode({.variant = {.head_dim = 256, .value_dim = 256}}, 2),
       decode({.variant = {.head_dim = 64, .value_dim = 512}, .float8 = true, .qv = true}, 16)});
}

// Its roles use all their registers, and keep a few values in memory from one piece to the next.
TEST(ServingKernels, Latent) {
  const Variant variant{.head_dim = 64, .value_dim = 512};
  expect_clean(
      {decode({.variant = variant, .qv = true, .paged = true, .plain = true, .latent = true}, 128)},
      /*most_spilled_bytes=*/192);
}

TEST(ServingKernels, AppendAndMerge) {
  expect_clean({{.job = Job::kCheckPages},
                {.job = Job::kAppend},
                {.job = Job::kAppend, .append = {.float8 = true, .rotary = true}},
                {.job = Job::kMerge, .dtype = DType::kFloat32},
                {.job = Job::kMerge, .dtype = DType::kFloat64, .out_dtype = DType::kFloat64}});
}

void expect_fits(const DecodeSpec& wanted, int rows, int bytes) {
  const DecodeSpec spec = decode_spec(wanted, rows, bytes);
  EXPECT_LE(spec.needed_bytes(), bytes);
  EXPECT_EQ(spec.row_warps * spec.key_warps() * spec.column_warps(), DecodeSpec::kWarps);
  EXPECT_EQ(spec.block_keys % (kWarpRows * spec.key_warps()), 0);
}

TEST(ServingKernels, EveryHeadSizeFitsSharedMemory) {
  constexpr int kSmallestBytes = 99 * 1024;
  for (int head_dim = 16; head_dim <= kMaxLatentDim; head_dim += 16) {
    for (int value_dim = 0; value_dim <= kMaxHeadDim; value_dim += 16) {
      for (int form = 0; form < 24; ++form) {
        DecodeSpec spec{.variant = {.head_dim = head_dim, .value_dim = value_dim},
                        .float8 = form % 2 == 1,
                        .qv = form / 2 % 2 == 1,
                        .few_keys = form / 4 % 2 == 1};
        const int rows = kWarpRows << form / 8;
        expect_fits(spec, rows, kHopperSharedBytes);
        spec.qv &= head_dim <= kMaxHeadDim;  // Wider heads are refused there.
        expect_fits(spec, rows, kSmallestBytes);
        ASSERT_FALSE(HasFailure()) << head_dim << ", " << value_dim << ", " << form;
      }
    }
  }
}

}  // namespace
}  // namespace tilewise::cuda
