// The real compiler and the real cache, over a fake driver.
#include "cuda/runtime.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <fstream>
#include <utility>

#include "../temporary_folder.h"
#include "cuda/nvrtc.h"
#include "cuda/tilings.h"
#include "fake_driver.h"
#include "tilewise/error.h"
#include "tilewise/info.h"

namespace tilewise::cuda {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;
using testing::ThrowsMessage;

// Only embedded files can be compiled, so this kernel rides between two includes of one.
KernelName small_kernel(int divisor) {
  return {.header =
              "rules/basics.h\"\n"
              "template <int kBy> __global__ void divide(int* x) { *x = tilewise::ceil_div(*x, "
              "kBy); }\n"
              "#include \"rules/rows.h",
          .expression = "divide<" + std::to_string(divisor) + ">"};
}

class Runtime : public testing::Test {
 protected:
  void SetUp() override {
    fake_driver() = {};
    setenv("TILEWISE_CACHE_DIR", cache.path().c_str(), 1);
    setenv("TILEWISE_LOG", "1", 1);
  }

  static std::string log_of_loading(int divisor, int device = 0) {
    testing::internal::CaptureStderr();
    load_kernel(small_kernel(divisor), device, 1234);
    return testing::internal::GetCapturedStderr();
  }

  TemporaryFolder cache;
};

TEST_F(Runtime, DescribesDevices) {
  const DeviceInfo& info = device_info(0);
  EXPECT_EQ(info.name, "Fake 0");
  EXPECT_EQ(info.compute_capability, 90);
  EXPECT_EQ(info.multiprocessors, 132);
  EXPECT_EQ(info.shared_bytes, 227 << 10);
  EXPECT_EQ(info.l2_bytes, 50 << 20);
  EXPECT_THAT([] { device_info(2); }, ThrowsMessage<ValueError>(HasSubstr("cuda:2")));
  EXPECT_THROW(DeviceScope(-1), ValueError);

  std::string report;
  for (const Fact& fact : describe_system()) report += fact.topic + ": " + fact.text + "\n";
  EXPECT_THAT(report, AllOf(HasSubstr("Driver: CUDA 13.0"), HasSubstr("GPU 0: Fake 0, sm_90"),
                            HasSubstr("libnvrtc"), HasSubstr(cache.path().string())));
}

TEST_F(Runtime, ScopesSwitchContextOnlyWhenNeededAndPutItBack) {
  const auto& stack = fake_driver().context_stack;
  {
    const DeviceScope outer(0);
    const DeviceScope same(0);
    {
      const DeviceScope inner(1);
      EXPECT_THAT(stack, ElementsAre(fake_context(0), fake_context(1)));
    }
    EXPECT_THAT(stack, ElementsAre(fake_context(0)));
  }
  EXPECT_TRUE(stack.empty());
}

TEST_F(Runtime, CompilesWithTheAssemblersReport) {
  const Compiled compiled = compile(small_kernel(3), 90);
  EXPECT_THAT(compiled.image, StartsWith("\177ELF"));
  EXPECT_THAT(compiled.log, AllOf(HasSubstr("sm_90a"), HasSubstr("0 bytes spill stores")));
}

TEST_F(Runtime, ReportsTheCompilersComplaint) {
  const auto missing = [] { compile({"rules/basics.h", "no_such_kernel"}, 90); };
  EXPECT_THAT(missing, ThrowsMessage<DeviceError>(HasSubstr("\"no_such_kernel\" is undefined")));
  EXPECT_THROW(compile(small_kernel(3), 20), UnsupportedError);
}

TEST_F(Runtime, IgnoresHeadersInTheWorkingDirectory) {
  const auto before = std::filesystem::current_path();
  std::filesystem::create_directory(cache.path() / "rules");
  std::ofstream(cache.path() / "rules/basics.h") << "#error not the embedded file\n";
  std::filesystem::current_path(cache.path());
  EXPECT_NO_THROW(compile(small_kernel(3), 90));
  std::filesystem::current_path(before);
}

TEST_F(Runtime, CompilesOnceThenLoadsFromDisk) {
  for (const char* expected : {"tilewise: compiled", "tilewise: loaded"}) {
    fake_driver() = {};
    EXPECT_THAT(log_of_loading(3), StartsWith(expected));
    EXPECT_EQ(fake_driver().image_start, "\177ELF");
    EXPECT_EQ(fake_driver().symbol, "_Z6divideILi3EEvPi");
    EXPECT_EQ(fake_driver().shared_bytes, 1234);
    EXPECT_EQ(fake_driver().loading_context, fake_context(0));
  }
  EXPECT_THAT(log_of_loading(5), StartsWith("tilewise: compiled"));
}

TEST_F(Runtime, GivesPtxToAGpuNewerThanTheCompiler) {
  log_of_loading(3, /*device=*/0);
  EXPECT_THAT(log_of_loading(3, /*device=*/1), StartsWith("tilewise: compiled"));
  EXPECT_THAT(fake_driver().image_start, StartsWith("//"));
}

TEST_F(Runtime, WorksWithNoUsableCache) {
  std::ofstream(cache.path() / "file") << "not a folder";
  setenv("TILEWISE_CACHE_DIR", (cache.path() / "file").c_str(), 1);
  EXPECT_THAT(log_of_loading(3), StartsWith("tilewise: compiled"));
  EXPECT_THAT(describe_system().back().text, HasSubstr("stay in memory"));
}

TEST_F(Runtime, RelaxesTheCaptureModeOnlyWhileLoadingOrAllocating) {
  log_of_loading(3);
  EXPECT_EQ(fake_driver().loading_capture_mode, CU_STREAM_CAPTURE_MODE_RELAXED);
  fake_driver().loading_capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  const auto* memory = static_cast<const char*>(allocate_mapped(32));
  EXPECT_THAT(std::string(memory, 32), Each(0));
  EXPECT_EQ(fake_driver().loading_capture_mode, CU_STREAM_CAPTURE_MODE_RELAXED);
  EXPECT_EQ(fake_driver().capture_mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
}

TEST_F(Runtime, RecoversFromRunningOutOfMemory) {
  fake_driver().load_status = CUDA_ERROR_OUT_OF_MEMORY;
  EXPECT_THAT([] { load_kernel(small_kernel(3), 0, 0); },
              ThrowsMessage<DeviceError>(HasSubstr("out of memory")));
  EXPECT_TRUE(fake_driver().context_stack.empty());
  EXPECT_EQ(fake_driver().capture_mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
  fake_driver().load_status = CUDA_SUCCESS;
  EXPECT_THAT(log_of_loading(3), StartsWith("tilewise: loaded"));
}

TEST_F(Runtime, LaunchesWithOnlyTheAttributesAskedFor) {
  int parameters = 0;
  auto* stream = reinterpret_cast<CUstream>(&parameters);
  launch(nullptr, {.blocks = 132, .threads = 384, .shared_bytes = 99}, &parameters, stream);
  const CUlaunchConfig& config = fake_driver().launch;
  EXPECT_THAT((std::array{config.gridDimX, config.gridDimY, config.gridDimZ, config.blockDimX,
                          config.blockDimY, config.blockDimZ, config.sharedMemBytes}),
              ElementsAre(132, 1, 1, 384, 1, 1, 99));
  EXPECT_EQ(config.hStream, stream);
  EXPECT_EQ(fake_driver().launch_argument, &parameters);
  const auto& attributes = fake_driver().launch_attributes;
  EXPECT_TRUE(attributes.empty());

  launch(nullptr, {.blocks = 4, .overlaps_previous = true}, &parameters, stream);
  ASSERT_EQ(attributes.size(), 1);
  EXPECT_EQ(attributes[0].id, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
  EXPECT_EQ(attributes[0].value.programmaticStreamSerializationAllowed, 1);

  fake_driver().launch_status = CUDA_ERROR_INVALID_VALUE;
  EXPECT_THAT([&] { launch(nullptr, {.blocks = 7}, &parameters, stream); },
              ThrowsMessage<DeviceError>(HasSubstr("launch 7 blocks")));
}

TEST_F(Runtime, EncodesTensorMapsAtAnyAddress) {
  alignas(64) std::array<char, 129> bytes{};
  TensorMapShape shape{
      .base = bytes.data(), .rank = 2, .sizes = {64, 100}, .byte_strides = {128}, .box = {64, 64}};
  encode_tensor_map(&bytes[1], shape);
  EXPECT_THAT(std::string(&bytes[1], 128), Each(0x5a));

  shape.byte_strides[0] = 130;
  EXPECT_THAT([&] { encode_tensor_map(bytes.data(), shape); },
              ThrowsMessage<DeviceError>(HasSubstr("sizes [64, 100] and byte strides [130]")));
}

TEST(Tilings, SpreadFewTilesOnlyWhereTheBitsMayChange) {
  const auto spread = [](const Problem& problem) {
    Tiling tiling = query_tiling(problem, {});
    const int parts = spread_tiles(problem, {}, tiling).parts;
    return std::pair{parts, tiling.slabs_per_tile};
  };
  const std::pair untouched{1, QueryTileSpec{}.warpgroups};
  Problem problem;
  problem.batch = problem.heads = 1;
  problem.queries.tokens = problem.keys.tokens = 2048;
  EXPECT_EQ(spread(problem), std::pair(1, 1));
  problem.mask.left = 1000;
  EXPECT_EQ(spread(problem), untouched);

  problem.mask = {};
  problem.queries.tokens = 128;
  EXPECT_GT(spread(problem).first, 2);
  problem.key_splits = 2;
  EXPECT_EQ(spread(problem).first, 2);
  problem.batch_invariant = true;
  EXPECT_EQ(spread(problem), untouched);
}

TEST(RuntimeDeathTest, SaysHowToInstallAMissingCompiler) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A new process, which has not found one yet.
  const auto search = [] {
    setenv("TILEWISE_NVRTC", "/nowhere/libnvrtc.so", 1);
    try {
      nvrtc();
    } catch (const DeviceError& error) {
      std::fputs(error.what(), stderr);
      std::_Exit(0);
    }
  };
  EXPECT_EXIT(search(), testing::ExitedWithCode(0), "pip install \"nvidia-cuda-nvrtc==13");
}

}  // namespace
}  // namespace tilewise::cuda
