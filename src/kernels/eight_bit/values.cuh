// V as the 8-bit tensor cores take it: transposed, and with its keys in the order of the weights.
#pragma once

#include "kernels/common/search.cuh"
#include "kernels/common/tile.cuh"
#include "kernels/eight_bit/parameters.h"

namespace tilewise::eight_bit {

template <int kRows, int kColumns>
using ByteTile = Tile<kRows, kColumns / 2>;

struct BlockScales {
  float keys;
  float values;
};

// A row for each column of V. Of every 16 keys, a lane holds the scores of 2c, 2c + 1, 2c + 8 and
// 2c + 9, but must supply the weights of four adjacent keys. So those four are stored side by side.
//
// Rows of ones follow, with which the product also sums the rounded weights. Each lane gets two
// such sums and needs one, so the first of those rows is free to hold the scales.
template <int kValueDim>
struct alignas(1024) ValueBlock {
  PanelRow rows[kValueDim];
  union {
    BlockScales scales;
    PanelRow spare;
  };
  PanelRow ones[kSumRows - 1];

  static constexpr u32 kStoredBytes = kValueDim * sizeof(PanelRow) + sizeof(uint4);

  TILEWISE_DEVICE void set_ones() {
    constexpr u32 kOnes = 0x38383838;
#pragma unroll 1
    for (PanelRow& row : ones) {
      for (uint4& chunk : row.chunks) chunk = {kOnes, kOnes, kOnes, kOnes};
    }
  }

  // By `warps` warps, which take turns at pieces of 16 columns.
  //
  // ldmatrix transposes pairs of bytes, so a lane gets two columns of its keys, and parts them.
  // Half of the lanes store the odd column first, which avoids bank conflicts.
  TILEWISE_DEVICE void transpose(const ByteTile<kBlockKeys, kValueDim>& from, int warp, int warps) {
    constexpr u32 kEvenBytes = 0x6420;
    constexpr u32 kOddBytes = 0x7531;
    constexpr u32 kChunkBytes = sizeof(uint4);
    const u32 lane = ptx::lane_here();
    const u32 row = lane % 8 * 2 + (lane / 8 ^ lane / 4) % 2;
    const u32 source = ptx::shared_address(&from.rows[0][lane].chunks[lane % 8]);
    const u32 target = ptx::shared_address(&rows[row].chunks[lane / 16 ^ row % 8]);
    const u32 first = lane < 16 ? kEvenBytes : kOddBytes;
#pragma unroll 1
    for (u32 piece = warp; piece < kValueDim / 16; piece += warps) {
      const u32 columns = (source ^ piece % 8 * kChunkBytes) + piece / 8 * from.kPanelBytes;
      u32 pairs[4][4];
      unrolled<4>([&](int step) {
        ptx::load_matrices_transposed(pairs[step], columns + 32 * step * sizeof(PanelRow));
      });
      unrolled<4>([&](int step) {
        u32 words[4];
        unrolled<4>([&](int i) {
          words[i] = __byte_perm(pairs[step][i & 2], pairs[step][i | 1],
                                 i % 2 == 0 ? first : first ^ kEvenBytes ^ kOddBytes);
        });
        ptx::store_matrices((target + 16 * piece * sizeof(PanelRow)) ^ 2 * step * kChunkBytes,
                            words);
      });
    }
  }
};

// The shared memory of a pass that lays V out.
template <int kValueDim>
struct ValueStaging {
  ByteTile<kBlockKeys, kValueDim> from;
  ValueBlock<kValueDim> to;

  // By the whole thread block, once `from` is filled.
  TILEWISE_DEVICE void transpose_and_store(char* destination) {
    to.transpose(from, threadIdx.x / kWarpThreads, blockDim.x / kWarpThreads);
    ptx::publish_shared_to_async();
    __syncthreads();
    if (threadIdx.x != 0) return;
    ptx::store_bytes(destination, &to, sizeof(to.rows));
    ptx::wait_until_stores_read();
  }
};

// One of the RowBlocks. Heads vary fastest, as they do in memory, and the first sequence comes
// last, so that it is in the cache when the forward starts.
struct RowBlock {
  int sequence;
  int head;
  Extent extent;
  int first_row;

  static TILEWISE_DEVICE RowBlock at(const RowBlocks& blocks, int batch, int job) {
    const Layout& layout = blocks.rows.layout;
    const int index = static_cast<int>(blocks.per_head) - 1 - blocks.heads.quotient(job);
    const int sequence = layout.packed()
                             ? blocks.rows.sequence_at(i64{index} * kBlockKeys, batch, WarpSearch{})
                             : blocks.per_sequence.quotient(index);
    const Extent extent = layout.plain_extent(sequence);
    return {sequence, blocks.heads.remainder(job), extent,
            (index - blocks.first(sequence, extent)) * kBlockKeys};
  }

  TILEWISE_DEVICE bool is_used() const { return first_row >= 0 && first_row < extent.length; }

  TILEWISE_DEVICE char* in(const LaidOutValues& values, int value_dim) const {
    return values.block(sequence, extent, head, first_row, value_dim);
  }
};

}  // namespace tilewise::eight_bit
