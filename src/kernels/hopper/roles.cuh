// Warp specialisation. A block's first warpgroup moves data, and gives its registers to the others,
// which compute.
#pragma once

#include "kernels/common/pipe.cuh"
#include "kernels/common/tile.cuh"
#include "kernels/common/uniform.cuh"

namespace tilewise::hopper {

constexpr int kWarpgroupWarps = kWarpgroupThreads / kWarpThreads;

// One warp of one of the computing warpgroups.
template <int kWarpgroups, bool kTakesTurns>
class Consumer {
 public:
  static constexpr int kGroups = kWarpgroups;

  TILEWISE_DEVICE explicit Consumer(int warp_in_block)
      : group(warp_in_block / kWarpgroupWarps - 1), warp(warp_in_block % kWarpgroupWarps) {
    if (group == kWarpgroups - 1) pass_turn();
  }

  // Ping-pong (FlashAttention-3, section 3.1): warpgroups issue their products in turn, so that one
  // computes exponentials while another has the tensor cores.
  TILEWISE_DEVICE void take_turn() const {
    if constexpr (kTakesTurns) ptx::named_wait<2 * kWarpgroupThreads>(kTurns + group);
  }
  TILEWISE_DEVICE void pass_turn() const {
    const int next = group + 1 == kWarpgroups ? 0 : group + 1;
    if constexpr (kTakesTurns) ptx::named_arrive<2 * kWarpgroupThreads>(kTurns + next);
  }

  TILEWISE_DEVICE bool any_in_warpgroup(bool vote) const {
    return warp_any(ptx::named_any<kWarpgroupThreads>(kVotes + group, vote));
  }

  TILEWISE_DEVICE void meet() const { ptx::named_wait<kWarpgroups * kWarpgroupThreads>(kMeeting); }

  // Within the warpgroup's slab.
  TILEWISE_DEVICE int first_row() const { return warp * kWarpRows; }

  const int group;
  const int warp;

 private:
  static constexpr int kTurns = 1;
  static constexpr int kVotes = kTurns + kWarpgroups;
  static constexpr int kMeeting = kVotes + kWarpgroups;
};

// How a kernel follows the one before it in the stream.
enum class Start {
  kAfterPrevious,
  kLoaderFirst,     // The first warp does its own waiting.
  kBesidePrevious,  // It needs none of its results, and only ends after it.
};

// Runs `produce(shared, warp)` on the first four warps and `consume(shared, consumer)` on the rest.
template <class Shared, class Self, int kProducerRegisters, Start kStart = Start::kAfterPrevious,
          class Produce, class Consume>
TILEWISE_DEVICE void specialise_warps(const AttentionParameters& p, Produce produce,
                                      Consume consume) {
  constexpr int kWarpgroups = Self::kGroups;
  static_assert(sizeof(Shared) <= kHopperSharedBytes);
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = ptx::uniform<int>(threadIdx.x / kWarpThreads);
  if (warp == 0 && ptx::elected()) {
    ptx::prefetch_map(p.q.map);
    ptx::prefetch_map(p.k.map);
    ptx::prefetch_map(p.v.map);
  }
  if (warp == 1 && ptx::elected()) {
    shared.init();
    ptx::publish_shared_to_async();
  }
  __syncthreads();
  const bool leads = kStart == Start::kLoaderFirst && warp == 0;
  if (leads || kStart == Start::kBesidePrevious) {
    __threadfence();  // The kernels before the previous one have ended. This shows their results.
  } else {
    ptx::wait_for_previous_kernel();
  }
  if (!leads) ptx::let_next_kernel_start();

  // A thread of each warpgroup shares out 512 registers, in eights. A lone consumer has its 255.
  constexpr int kPool = 512 / (kWarpgroups + 1) / 8 * 8 * (kWarpgroups + 1);
  constexpr int kConsumerRegisters = (kPool - kProducerRegisters) / kWarpgroups / 8 * 8;
  if (warp < kWarpgroupWarps) {
    if constexpr (kWarpgroups > 1) ptx::shrink_registers<kProducerRegisters>();
    produce(shared, warp);
    if constexpr (kStart == Start::kBesidePrevious) ptx::wait_for_previous_kernel();
  } else {
    if constexpr (kWarpgroups > 1) ptx::grow_registers<kConsumerRegisters>();
    consume(shared, Self(warp));
  }
}

template <class Work, int kStages>
TILEWISE_DEVICE bool has_work(const Pipe<Work, kStages>& work) {
  return warp_any(!work.wait().is_end());
}

// Calls `function(tile)` for each tile that the scheduler publishes, in a thread that works alone.
template <class Work, int kStages, class Function>
TILEWISE_DEVICE void follow_alone(Pipe<Work, kStages> work, Function function) {
  for (; !work.doze().is_end(); work.release_alone()) function(work.slot());
}

// The same, in a whole warp.
template <class Work, int kStages, class Function>
TILEWISE_DEVICE void follow(Pipe<Work, kStages> work, Function function) {
  for (; has_work(work); work.release()) function(work.slot());
}

}  // namespace tilewise::hopper
