// A block of a 16-bit bias in shared memory, queries by keys, read in the order of a fragment.
#pragma once

#include "kernels/common/hooks.cuh"
#include "kernels/common/pipe.cuh"
#include "kernels/common/tile.cuh"

namespace tilewise {

template <DType kType, Rows kRows, int kQueries, int kKeys>
class BiasTile {
 public:
  // For the warp whose rows start at `first_row` of the tile.
  TILEWISE_DEVICE BiasTile(Tile<kQueries, kKeys>& tile, int first_row,
                           ptx::Barrier* empty = nullptr)
      : empty_(empty) {
    if constexpr (kRows == Rows::kQueries) {
      address_ = tile.warp_rows(0, first_row).matrix_row(0);
    } else {  // The second and third 8 x 8 matrices change places when all are transposed.
      const int lane = ptx::lane_here();
      const int query = lane / 16 * 8 + lane % 8;
      address_ = ptx::shared_address(
          &tile.rows[0][query].chunks[(first_row / 8 + lane / 8 % 2) ^ query % 8]);
    }
  }

  // Places must come in order.
  TILEWISE_DEVICE float next(Place at) {
    const int step = at.column() / 16;
    if (at.index % 8 == 0) {
      if constexpr (kRows == Rows::kQueries) {
        ptx::load_matrices(pairs_,
                           (address_ ^ step % 4 * 32) + step / 4 * kQueries * sizeof(PanelRow));
      } else {
        ptx::load_matrices_transposed(pairs_, address_ + step * 16 * sizeof(PanelRow));
      }
    }
    return ptx::widen_half<kType>(pairs_[at.index % 8 / 2], at.index % 2);
  }

  TILEWISE_DEVICE void release() const { arrive_as_warp(*empty_); }

 private:
  ptx::Barrier* empty_;
  u32 address_;
  u32 pairs_[4];
};

}  // namespace tilewise
