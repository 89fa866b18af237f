// The decode kernel's shared memory, and the four warps that fill it. They run ahead from one piece
// into the next, so memory stays busy while the other four merge and store.
#pragma once

#include "kernels/common/softmax.cuh"
#include "kernels/serving/gather.cuh"
#include "kernels/serving/rows.cuh"
#include "kernels/serving/shares.cuh"

namespace tilewise::serving {

template <int kRows, int kHeadDim, int kValueDim, bool kHasQv>
struct QueryTiles {
  Tile<kRows, kHeadDim> q;
  Tile<kRows, kValueDim> qv;
};
template <int kRows, int kHeadDim, int kValueDim>
struct QueryTiles<kRows, kHeadDim, kValueDim, false> {
  Tile<kRows, kHeadDim> q;
};

template <DecodeSpec kSpec>
struct DecodeShared {
  static constexpr Variant kVariant = kSpec.variant;
  static constexpr int kRows = kSpec.tile_rows();
  using Queries = QueryTiles<kRows, kVariant.head_dim, kVariant.value_dim, kSpec.qv>;

  union Stage {
    struct {
      Tile<kSpec.block_keys, kSpec.stored(kVariant.head_dim)> k;
      Tile<kSpec.block_keys, kSpec.stored(kVariant.value_dim)> v;
    } block;
    float4 outputs[kSpec.key_warps()][kRows][kVariant.value_dim / 4];
  };

  Stage stages[kSpec.stages];
  Queries query_stages[kSpec.query_stages];
  Piece pieces[2];
  OutputRow output_rows[2][kRows];
  RowPartial denominators[kSpec.key_warps()][kRows];
  float query_scales[2][kRows];  // Of q and qv, beside a float8 cache.
  PipeBarriers<kSpec.stages> stage_barriers;
  PipeBarriers<kSpec.query_stages> query_barriers;
  PipeBarriers<2> piece_barriers;
  ShareFinder<kSpec> finder;
  GuessedLengths guess;

  TILEWISE_DEVICE void init() {
    stage_barriers.init(DecodeSpec::kWarps, kRoleThreads);
    query_barriers.init(DecodeSpec::kWarps, kRoleThreads);
    piece_barriers.init(DecodeSpec::kWarps);
  }
  TILEWISE_DEVICE Pipe<Piece, 2> listed() { return {pieces, piece_barriers}; }
  TILEWISE_DEVICE Pipe<Stage, kSpec.stages> blocks() { return {stages, stage_barriers}; }
  TILEWISE_DEVICE Pipe<Queries, kSpec.query_stages> queries() {
    return {query_stages, query_barriers};
  }
};

template <DecodeSpec kSpec>
TILEWISE_DEVICE void load_share(const DecodeParameters& p, DecodeShared<kSpec>& shared) {
  Gather<kSpec, kRoleThreads> gather(p);
  auto listed = shared.listed();
  auto blocks = shared.blocks();
  auto queries = shared.queries();
  const auto announce = [&](const Piece& piece) {
    if (warp_any(threadIdx.x >= kWarpThreads)) return;
    listed.wait_until_empty() = piece;
    listed.publish();
  };
  const auto load = [&](const Piece& piece) {
    announce(piece);
#pragma unroll 1
    for (int block = 0; block < piece.blocks; ++block) {
      gather.block(piece, block, [&]() -> auto& { return blocks.wait_until_empty().block; });
      gather.publish(blocks);
      if (block > 0) continue;
      auto& tiles = queries.wait_until_empty();
      gather.queries(tiles.q, p.q, p.head_dim, piece);
      if constexpr (kSpec.qv) gather.queries(tiles.qv, p.qv, p.value_dim, piece);
      gather.publish(queries);
    }
  };

  if constexpr (kSpec.few_keys) {
    load(find_whole_piece<kSpec>(p));
  } else {
    plan_share(
        p, shared.finder, shared.guess, [&](const Piece& piece) { gather.prefetch(piece); }, load);
    announce({});
  }
  ptx::wait_for_copies();
}

}  // namespace tilewise::serving
