// How much shared memory the kernels of this folder take. The host chooses tiles by it.
#pragma once

#include "kernels/spec.h"

namespace tilewise::ampere {

constexpr int kRecordBytes = 3 * 1024;  // Tiles' descriptions, statistics and dropout's tickets.

// Tiles count columns of 16 bits. The slices of a wide result read whole panels.
constexpr int stored_columns(DType dtype, int columns) {
  const int read = slice_count(columns) == 1 ? columns : round_up(columns, kPanelColumns);
  return read * size_of(dtype) / 2;
}

constexpr int matrix_bytes(DType dtype, int rows, int columns, Home home = Home::kShared) {
  if (home == Home::kGlobal) return 0;
  return rows * panels(stored_columns(dtype, columns)) * kPanelColumns * 2;
}

// For these rows of both q and dO, or of both k and v.
constexpr int pair_bytes(const Variant& variant, int rows, Home home = Home::kShared) {
  return matrix_bytes(variant.dtype, rows, variant.head_dim, home) +
         matrix_bytes(variant.dtype, rows, variant.value_dim, home);
}

constexpr int bias_bytes(const Variant& variant, int queries, int keys) {
  return variant.bias_tiles ? matrix_bytes(variant.dtype, queries, keys) : 0;
}

constexpr int shared_bytes(const QueryTileSpec& spec, bool backward) {
  const Variant& variant = spec.variant;
  const int rows = spec.warpgroups * kSlabRows;
  const int held = backward ? pair_bytes(variant, rows, spec.home)
                            : matrix_bytes(variant.dtype, rows, variant.head_dim, spec.home);
  const int bias = backward ? 0 : bias_bytes(variant, rows, spec.block_keys);
  return spec.teams * (held + bias + spec.key_stages * pair_bytes(variant, spec.block_keys)) +
         kRecordBytes;
}

// dQ trails by a step, so it needs two blocks of scores, side by side.
constexpr int score_columns(const KeyTileSpec& spec) {
  return (spec.fused() ? 2 : 1) * spec.block_queries;
}

constexpr int shared_bytes(const KeyTileSpec& spec) {
  const Variant& variant = spec.variant;
  const int keys = spec.tile_keys();
  return matrix_bytes(variant.dtype, keys, variant.head_dim, spec.key_home) +
         matrix_bytes(variant.dtype, keys, variant.value_dim, spec.value_home) +
         spec.query_stages * pair_bytes(variant, spec.block_queries) +
         spec.query_stages * bias_bytes(variant, spec.block_queries, keys) +
         matrix_bytes(variant.dtype, keys, score_columns(spec)) +
         kRecordBytes * ceil_div(spec.block_queries, kSlabRows);
}

// Four warps share a block of dQ, in pieces that are as square as can be.
struct QueryPieces {
  static constexpr int kCount = 4;
  int across;     // Pieces side by side.
  int fragments;  // In each.
  int columns;    // Likewise.

  static constexpr QueryPieces of(const KeyTileSpec& spec) {
    const int fragments = spec.block_queries / kWarpRows;
    const int dim = spec.variant.head_dim;
    const bool whole_rows = fragments % 4 == 0 && (dim % 32 != 0 || dim <= 8 * fragments);
    const int across = whole_rows ? 1 : fragments > 2 || (fragments == 2 && dim % 64 != 0) ? 2 : 4;
    return {across, fragments * across / kCount, round_up(dim, 16 * across) / across};
  }

  constexpr int floats() const { return fragments * kWarpRows * columns; }
};

}  // namespace tilewise::ampere
