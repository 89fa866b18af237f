// Whole calls on one GPU while the other is current, over the fake driver. Nothing reads the
// tensors.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "../temporary_folder.h"
#include "cuda/fault_report.h"
#include "cuda/runtime.h"
#include "fake_driver.h"
#include "tilewise/attention.h"

namespace tilewise::cuda {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::Not;

class TwoGpus : public testing::Test {
 protected:
  void SetUp() override { setenv("TILEWISE_CACHE_DIR", cache_.path().c_str(), 1); }

  // Calls `call()` with its tensors on `device`, and the other device current.
  template <class Call>
  void expect_runs_on(int device, Call call) {
    device_ = Device::cuda(device);
    fake_driver() = {};
    const DeviceScope callers(1 - device);
    call();
    EXPECT_THAT(fake_driver().used_contexts, AllOf(Not(IsEmpty()), Each(fake_context(device))));
    EXPECT_EQ(fake_driver().launch.hStream, resources.stream);
    EXPECT_THAT(FakeDriver::context_stack, ElementsAre(fake_context(1 - device)));
  }

  Tensor tensor(std::initializer_list<std::int64_t> shape, DType dtype = DType::kBFloat16) {
    return Tensor::contiguous(take(), dtype, shape, device_);
  }
  Tensor rows(int tokens) { return tensor({1, tokens, 2, 16}); }

 private:
  static constexpr std::uintptr_t kSpacing = 1 << 28;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  void* take() { return reinterpret_cast<void*>(address_ += kSpacing); }

  TemporaryFolder cache_;
  Device device_;
  std::uintptr_t address_ = 0;

 protected:
  const Resources resources{.stream = take(), .workspace = take(), .workspace_bytes = kSpacing};
};

TEST_F(TwoGpus, TheForwardAndBackwardRunWhereTheirTensorsAre) {
  const auto forward = [&] {
    attention({rows(200), rows(200), rows(200)}, {rows(200)}, {}, resources);
  };
  expect_runs_on(1, forward);
  expect_runs_on(0, forward);
  expect_runs_on(1, [&] {
    attention_backward({rows(200), rows(200), rows(200)},
                       {rows(200), tensor({1, 2, 200}, DType::kFloat32)}, {rows(200)},
                       {rows(200), rows(200), rows(200)}, {}, resources);
  });
}

TEST_F(TwoGpus, EachLoadsItsOwnCopyOfAKernelOnce) {
  const auto call = [&] {
    merge({tensor({3, 1, 9, 2, 16}), tensor({3, 1, 2, 9}, DType::kFloat32)}, {rows(9)}, resources);
  };
  for (const bool first : {true, false}) {
    for (const int device : {0, 1}) {
      expect_runs_on(device, call);
      EXPECT_EQ(fake_driver().loading_context, first ? fake_context(device) : nullptr);
    }
  }
}

// Lengths are checked on the GPU, which reports bad ones through the host's memory.
TEST_F(TwoGpus, BothCanReportAFault) {
  expect_runs_on(1, [&] {
    attention({rows(1), rows(200), rows(200)}, {rows(1)},
              {.keys = {.lengths = tensor({1}, DType::kInt32)}}, resources);
  });
  EXPECT_EQ(fake_driver().allocation, make_fault_report());
  EXPECT_EQ(fake_driver().allocation_flags, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
}

TEST_F(TwoGpus, AFailedLaunchPutsTheCallersContextBack) {
  expect_runs_on(1, [&] {
    fake_driver().launch_status = CUDA_ERROR_OUT_OF_MEMORY;
    EXPECT_THROW(attention({rows(200), rows(200), rows(200)}, {rows(200)}, {}, resources),
                 DeviceError);
  });
}

}  // namespace
}  // namespace tilewise::cuda
