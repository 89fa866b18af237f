// The latent kernel's shared memory, and the warps that fill it. One lists the pieces and two
// load them, since none has the registers for both.
#pragma once

#include "kernels/common/softmax.cuh"
#include "kernels/serving/gather.cuh"
#include "kernels/serving/shares.cuh"

namespace tilewise::serving {

TILEWISE_DEVICE u32 thread_in_group() { return threadIdx.x % kWarpgroupThreads; }

constexpr int kLister = 2;  // The warps before it load.

// A part is large, so few are merged in one place. Four levels serve 256 multiprocessors.
constexpr int kLatentRadix = 4;
constexpr int kMostChildren = 4 * (kLatentRadix - 1);

// What the summers do when a piece ends. They have no registers to work it out.
struct Ending {
  float factors[kSlabRows];  // For their own output.
  int children;
  bool is_root;
  Destination out;
};

struct Child {
  float factors[kSlabRows];
  int distance;
};

template <DecodeSpec kSpec>
struct LatentShared {
  static constexpr int kKeys = kSpec.block_keys;
  static constexpr int kLoaders = 2 * kWarpThreads;
  static_assert(2 * kKeys == kSlabRows, "Queries travel as two blocks.");

  struct Stage {
    Tile<kKeys, kPanelColumns> k;
    Tile<kKeys, kSpec.variant.value_dim> v;
  };

  Stage stages[kSpec.stages];
  Tile<kSlabRows, kPanelColumns> q;
  Tile<kSlabRows, kSpec.kLatentKeptColumns> last_of_qv;  // What the scorer has no registers for.
  Tile<kSlabRows, kSpec.stages * kKeys> weights;         // P, with columns for each stage.
  float2 factors[kSpec.stages][kSlabRows / 2];  // For the output so far: each quad's two rows.
  Ending endings[2];
  Child children[kMostChildren];  // Only a share's last piece has any.
  Assignment assignment;
  Piece pieces[2];
  PipeBarriers<kSpec.stages> load_barriers, weight_barriers;
  PipeBarriers<2> piece_barriers;
  ShareFinder<kSpec> finder;

  TILEWISE_DEVICE void init() {
    load_barriers.init(/*readers=*/1, kLoaders);
    weight_barriers.init(/*readers=*/8, /*writers=*/4);
    piece_barriers.init(/*readers=*/14);
  }

  // A stage goes from the loaders to the scorer, on to the summers, and back to the loaders.
  TILEWISE_DEVICE Pipe<Stage, kSpec.stages> loaded() { return {stages, load_barriers}; }
  TILEWISE_DEVICE Pipe<Stage, kSpec.stages> weighed() { return {stages, weight_barriers}; }
  TILEWISE_DEVICE Pipe<Piece, 2> listed() { return {pieces, piece_barriers}; }

  // Calls `visit(piece, ending)` for each piece, in a whole warp.
  template <class Visit>
  TILEWISE_DEVICE void follow(Visit visit) {
    for (auto pipe = listed(); warp_any(pipe.wait().blocks > 0); pipe.release()) {
      visit(pipe.slot(), endings[pipe.stage()]);
    }
  }
};

template <DecodeSpec kSpec>
TILEWISE_DEVICE void find_share(const DecodeParameters& p, LatentShared<kSpec>& shared) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  Assignment own{};
  if (!is_set(p.cleared))
    own = shared.finder.find(known<kSpec>(p.rule), is_set(p.faulty), p.report);
  if (threadIdx.x == kLister * kWarpThreads) shared.assignment = own;
  __syncwarp();
}

template <DecodeSpec kSpec>
TILEWISE_DEVICE void list_pieces(const DecodeParameters& p, LatentShared<kSpec>& shared) {
  auto listed = shared.listed();
  const auto announce = [&](const Piece& piece) {
    listed.wait_until_empty() = piece;
    listed.publish();
    return true;
  };
  const Assignment& own = shared.assignment;
  known<kSpec>(p.rule).template for_each_piece<kSlabRows, kSpec.block_keys>(own.share, own.member,
                                                                            own.faulty, announce);
  announce({});
}

template <DecodeSpec kSpec>
TILEWISE_DEVICE void load_pieces(const DecodeParameters& p, LatentShared<kSpec>& shared) {
  Gather<kSpec, LatentShared<kSpec>::kLoaders> gather(p);
  auto loaded = shared.loaded();
  auto weighed = shared.weighed();
  const auto free_stage = [&]() -> auto& {
    auto& stage = weighed.wait_until_empty();
    weighed.advance();
    return stage;
  };
  shared.follow([&](const Piece& piece, Ending&) {
#pragma unroll 1
    for (int row = 0; row < kSlabRows; row += kSpec.block_keys) {
      auto& stage = free_stage();
      gather.queries(stage.k, p.q, p.head_dim, piece, row);
      gather.queries(stage.v, p.qv, p.value_dim, piece, row);
      gather.publish(loaded);
    }
#pragma unroll 1
    for (int block = 0; block < piece.blocks; ++block) {
      gather.block(piece, block, free_stage);
      gather.publish(loaded);
    }
  });
  ptx::wait_for_copies();
}

}  // namespace tilewise::serving
