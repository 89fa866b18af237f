// The specs and parameters of the 8-bit kernels.
#pragma once

#include "kernels/parameters.h"
#include "rules/divisor.h"
#include "rules/eight_bit.h"

namespace tilewise::eight_bit {

constexpr int kSumRows = 8;  // See ValueBlock.
constexpr int kRowBytes = 128;

// Of the 8-bit matrix in shared memory. The copy engine sees pairs of columns.
constexpr int tile_bytes(int rows, int columns) { return rows * panels(columns / 2) * kRowBytes; }
constexpr int value_block_bytes(int value_dim) { return (value_dim + kSumRows) * kRowBytes; }

struct Spec {
  QueryTileSpec tiles = {};
  bool quantized = false;  // Q and K are int8, and all three have scales by block. Otherwise e4m3.
  int transposed_stages = 0;  // If V is transposed on its way. Otherwise a pass has laid it out.

  constexpr bool laid_out() const { return transposed_stages == 0; }

  // The producer moves pairs of bytes as if they were 16-bit elements.
  constexpr QueryTileSpec in_pairs() const {
    QueryTileSpec pairs = tiles;
    pairs.variant.head_dim /= 2;
    pairs.variant.value_dim /= 2;
    return pairs;
  }
  bool operator==(const Spec&) const = default;
};

// The passes before the forward hold a block of V as it comes, and transposed.
constexpr int layout_shared_bytes(int value_dim) {
  return tile_bytes(kBlockKeys, value_dim) + value_block_bytes(value_dim);
}

// Blocks of 128 rows of one head, which begin where their sequence does.
struct RowBlocks {
  PaddedRows rows = {};
  i64 per_head = 0;
  i64 count = 0;
  Divisor heads = {};
  Divisor per_sequence = {};  // Unless the rows are packed.

  static constexpr RowBlocks of(const Layout& layout, int batch, int heads) {
    const PaddedRows rows{layout, kBlockKeys};
    const i64 per_head = layout.tokens == 0 ? 0 : rows.total(batch) / kBlockKeys;
    return {rows, per_head, heads * per_head, Divisor::of(heads),
            Divisor::of(ceil_div(layout.tokens, kBlockKeys))};
  }

  // A sequence's first block. Packed ones are placed as in PaddedRows.
  constexpr int first(int sequence, Extent extent) const {
    if (rows.layout.packed()) return quotient(extent.begin, kBlockKeys) + sequence;
    return sequence * quotient(rows.layout.tokens + kBlockKeys - 1, kBlockKeys);
  }
};

// V in the workspace, as the leading bytes of a ValueBlock for each block of keys.
struct LaidOutValues {
  char* data = nullptr;
  RowBlocks blocks = {};

  static constexpr int stride(int value_dim) { return (value_dim + 1) * kRowBytes; }

  constexpr char* block(int sequence, Extent keys, int head, int row, int value_dim) const {
    const int index = blocks.first(sequence, keys) + quotient(row, kBlockKeys);
    return data + (head * blocks.per_head + index) * stride(value_dim);
  }
};

struct ForwardParameters : tilewise::ForwardParameters {
  LaidOutValues values;
  View q_scales;                         // For each row, if quantized.
  View q_descale, k_descale, v_descale;  // Otherwise, and optional.
};

struct LayOutParameters {
  MappedTensor v;
  LaidOutValues values;
  int batch = 0;
  const int* faulty = nullptr;  // Null, or whether the layouts are bad.

  static constexpr int kThreads = 128;
};

// How many of its thread blocks a multiprocessor has registers for.
constexpr int resident_quantizers(const Variant& sizes) {
  return greater(sizes.head_dim, sizes.value_dim) <= 128 ? 2 : 1;
}

struct QuantizeParameters {
  Output q, k, v;  // Read.
  View q_integers, q_scales, k_integers;
  RowBlocks query_blocks;
  LaidOutValues values;
  int batch = 0;
  const int* faulty = nullptr;
  int query_jobs = 0;  // They come first. Then K and V take turns.
  int lead = 0;        // A job prefetches the one that is this much later.

  static constexpr int kRowLanes = 4;
  static constexpr int kThreads = kBlockKeys * kRowLanes;
};

}  // namespace tilewise::eight_bit
