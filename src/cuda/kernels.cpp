#include "cuda/kernels.h"

#include <atomic>
#include <limits>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "kernels/ampere/sizes.h"
#include "problem/message.h"

namespace tilewise::cuda {
namespace {

// Threads that want different kernels compile them at the same time.
CUfunction load_once(const Kernel& kernel, int device) {
  struct Loaded {
    std::mutex mutex;
    CUfunction function = nullptr;
  };
  static std::mutex mutex;
  static std::map<std::pair<int, std::string>, Loaded> all;
  const DeviceInfo& gpu = device_info(device);
  KernelName name = kernel.name();
  if (gpu.instructions() < gpu.compute_capability)
    name.prelude.insert(
        0, "#define TILEWISE_ARCHITECTURE " + std::to_string(gpu.instructions()) + "\n");
  std::unique_lock all_lock(mutex);
  Loaded& loaded = all[{device, name.expression + name.prelude}];
  all_lock.unlock();
  const std::lock_guard lock(loaded.mutex);
  if (loaded.function == nullptr)
    loaded.function = load_kernel(name, device, kernel.shared_bytes(gpu.shared_bytes));
  return loaded.function;
}

// A thread uses few kernels, and finds them again with no lock and no text.
struct Known {
  int device;
  Kernel kernel;
  CUfunction function;
};
thread_local std::vector<Known> known_kernels;

CUfunction known(const Kernel& kernel, int device) {
  for (const Known& entry : known_kernels) {
    if (entry.device == device && entry.kernel == kernel) return entry.function;
  }
  return nullptr;
}

CUfunction find(const Kernel& kernel, int device) {
  if (CUfunction function = known(kernel, device)) return function;
  known_kernels.push_back({device, kernel, load_once(kernel, device)});
  return known_kernels.back().function;
}

}  // namespace

LaunchFlag new_flag(u64* word) {
  static std::atomic<u64> marks{0x7ff1'9e37'0000'0000};
  return {word, marks++};
}

int Kernel::threads() const {
  switch (job) {
    case Job::kForward:
    case Job::kBackwardQueries:
      return by_queries.threads();
    case Job::kEightBitForward:
      return eight_bit.tiles.threads();
    case Job::kQuantize:
      return eight_bit::QuantizeParameters::kThreads;
    case Job::kLayOut:
      return eight_bit::LayOutParameters::kThreads;
    case Job::kBackward:
    case Job::kBackwardKeys:
      return by_keys.threads();
    case Job::kPrepareBackward:
    case Job::kSumChains:
      return PrepareParameters::kWarps * kWarpThreads;
    case Job::kSinkGradient:
      return SinkGradientParameters::kThreads;
    case Job::kPrepareRagged:
      return RaggedParameters::kThreads;
    case Job::kExpandBlocks:
    case Job::kClassifyCells:
    case Job::kListBlocks:
    case Job::kConvertScores:
      return kMaskThreads;
    case Job::kDecode:
      return decode.threads();
    case Job::kCheckPages:
    case Job::kAppend:
      return AppendParameters::kThreads;
    case Job::kMerge:
      return MergeParameters::kThreads;
    case Job::kCopy:
      break;
  }
  return CopyParameters::kThreads;
}

// The attention kernels have a multiprocessor each. Hopper's take all of its shared memory.
int Kernel::shared_bytes(int limit) const {
  switch (job) {
    case Job::kForward:
    case Job::kBackwardQueries:
      return is_ampere() ? ampere::shared_bytes(by_queries, job != Job::kForward)
                         : kHopperSharedBytes;
    case Job::kBackward:
    case Job::kBackwardKeys:
      return is_ampere() ? ampere::shared_bytes(by_keys) : kHopperSharedBytes;
    case Job::kEightBitForward:
      return kHopperSharedBytes;
    case Job::kQuantize:
    case Job::kLayOut:
      return eight_bit::layout_shared_bytes(eight_bit.tiles.variant.value_dim);
    case Job::kDecode:
      return decode.shared_bytes(limit);
    default:
      return 0;
  }
}

// A failure is left for the launch, which tries again and reports it.
void Queue::foresee(const Kernel& kernel, i64 blocks) {
  if (blocks > 0 && known(kernel, device_) == nullptr)
    loading_.push_back(std::async(load_once, kernel, device_));
}

void Queue::launch(const Kernel& kernel, i64 blocks, const void* parameters) const {
  if (blocks == 0) return;
  if (blocks > std::numeric_limits<int>::max())
    refuse<UnsupportedError>("the call needs ", blocks,
                             " thread blocks, but a GPU takes 2^31 - 1.");
  const DeviceInfo& gpu = device();
  const LaunchShape shape{
      .blocks = static_cast<unsigned>(blocks),
      .threads = static_cast<unsigned>(kernel.threads()),
      .shared_bytes = static_cast<unsigned>(kernel.shared_bytes(gpu.shared_bytes)),
      .overlaps_previous = gpu.instructions() >= 90};
  cuda::launch(find(kernel, device_), shape, parameters, stream_);
}

}  // namespace tilewise::cuda
