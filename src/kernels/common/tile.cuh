// A 16-bit matrix in shared memory, and the way from registers through it to global memory.
#pragma once

#include "kernels/common/fragment.cuh"
#include "kernels/ptx/copy.cuh"

namespace tilewise {

// 64 elements, as eight chunks. Chunk c of row r is stored at c ^ (r % 8): the 128-byte swizzle.
struct PanelRow {
  uint4 chunks[8];
};

// One warp's 16 rows of a panel.
struct WarpRows {
  PanelRow* rows;
  int lane;

  // For ldmatrix and stmatrix over columns [16 step, 16 step + 16).
  TILEWISE_DEVICE u32 matrix_row(int step) const {
    const int row = lane % 16;
    return ptx::shared_address(&rows[row].chunks[lane / 16 ^ row % 8]) ^ 2 * step * sizeof(uint4);
  }

  // Scales and rounds one panel of the columns.
  template <DType kType, int kColumns>
  TILEWISE_DEVICE void write(const Fragment<kColumns>& from, PerRow<float> factor,
                             int panel) const {
    unrolled<4>([&](int step) {
      if (16 * (4 * panel + step) >= kColumns) return;
      const float* const x = from.registers + 8 * (4 * panel + step);
      u32 pairs[4];
      unrolled<4>([&](int i) {
        pairs[i] = ptx::pack<kType>(x[2 * i] * factor[i % 2], x[2 * i + 1] * factor[i % 2]);
      });
      ptx::store_matrices(matrix_row(step), pairs);
    });
  }
};

template <int kRows, int kColumns>
struct alignas(1024) Tile {
  static constexpr int kPanels = panels(kColumns);
  static constexpr u32 kPanelBytes = kRows * sizeof(PanelRow);
  PanelRow rows[kPanels][kRows];

  TILEWISE_DEVICE WarpRows warp_rows(int panel, int first_row) {
    return {&rows[panel][first_row], ptx::lane_here()};
  }

  // The tile's leading columns.
  template <int kCount>
  TILEWISE_DEVICE void read(NarrowFragment<kCount>& to, int first_row) {
    const WarpRows own = warp_rows(0, first_row);
    unrolled<kCount / 16>([&](int step) {
      ptx::load_matrices(to.sixteen_columns(step),
                         own.matrix_row(step % 4) + step / 4 * kPanelBytes);
    });
  }

  TILEWISE_DEVICE void write(const NarrowFragment<kColumns>& from, int first_row) {
    const WarpRows own = warp_rows(0, first_row);
    unrolled<kColumns / 16>([&](int step) {
      ptx::store_matrices(own.matrix_row(step % 4) + step / 4 * kPanelBytes,
                          from.sixteen_columns(step));
    });
  }
};

// Where a block of rows goes in global memory. Rows and columns past these counts are dropped.
struct Destination {
  u16* first;
  i64 row_stride;
  int rows;
  int columns;

  static TILEWISE_DEVICE Destination of(const Output& output, int sequence, Extent extent, int head,
                                        int row, int column = 0) {
    return {output.view.row<u16>(sequence, extent.begin + row, head) + column,
            output.view.token_stride, extent.length - row, output.columns - column};
  }

  TILEWISE_DEVICE Destination from_row(int row) const {
    return {first + row * row_stride, row_stride, rows - row, columns};
  }

  // The first `count` rows, by `threads` threads of which this is number `thread`.
  TILEWISE_DEVICE void zero(int count, int thread, int threads) const {
    const int chunks = columns / 8;
#pragma unroll 1
    for (int i = thread; i < lesser(count, rows) * chunks; i += threads) {
      reinterpret_cast<uint4*>(first + i / chunks * row_stride)[i % chunks] = {};
    }
  }
};

// A lane holds only 4 adjacent bytes. Passing each panel through shared memory gives whole lines.
template <DType kType, int kColumns>
TILEWISE_DEVICE void store_rows(const Fragment<kColumns>& from, PerRow<float> factor,
                                WarpRows scratch, const Destination& to) {
  const int chunk = scratch.lane % 8;
  const int first_row = scratch.lane / 8;
  u16* const start = to.first + first_row * to.row_stride + 8 * chunk;
  unrolled<panels(kColumns)>([&](int panel) {
    __syncwarp();
    scratch.write<kType>(from, factor, panel);
    __syncwarp();
    const bool wanted = panel * kPanelColumns + 8 * chunk < lesser(to.columns, kColumns);
    uint4 data[4];
    unrolled<4>([&](int i) {
      const int row = first_row + 4 * i;
      data[i] = scratch.rows[row].chunks[chunk ^ row % 8];
    });
    unrolled<4>([&](int i) {
      u16* const address = start + 4 * i * to.row_stride + panel * kPanelColumns;
      if (wanted && first_row + 4 * i < to.rows) __stcs(reinterpret_cast<uint4*>(address), data[i]);
    });
  });
}

}  // namespace tilewise
