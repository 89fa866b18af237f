// Loading and storing tiles with the copy engine (TMA).
#pragma once

#include "kernels/common/pipe.cuh"
#include "kernels/common/tile.cuh"

namespace tilewise::hopper {

// Rows of one head of one sequence.
struct MappedRows {
  const TensorMap& map;
  BoxOrigin origin;

  TILEWISE_DEVICE MappedRows(const MappedTensor& tensor, int entry, Extent extent, int head,
                             int row)
      : map(tensor.map), origin(tensor.origin(entry, extent, head, row)) {}

  TILEWISE_DEVICE MappedRows(const TensorMap& map, BoxOrigin origin) : map(map), origin(origin) {}

  TILEWISE_DEVICE MappedRows from_row(int row) const {
    return {map, {origin.row + row, origin.head, origin.low, origin.high}};
  }

  template <int kRows, int kColumns>
  TILEWISE_DEVICE void load(Tile<kRows, kColumns>& tile, ptx::Barrier& done, ptx::Keep keep,
                            int first_row = 0, int first_column = 0) const {
    unrolled<panels(kColumns)>([&](int panel) {
      ptx::load_box(&tile.rows[panel][first_row], map, first_column + panel * kPanelColumns, origin,
                    done, keep);
    });
  }

  template <int kRows, int kColumns>
  TILEWISE_DEVICE void store(const Tile<kRows, kColumns>& tile) const {
#pragma unroll 1
    for (int panel = 0; panel < panels(kColumns); ++panel)
      ptx::store_box(tile.rows[panel], map, panel * kPanelColumns, origin);
  }

  // Into the pipe's next free slot.
  template <class Slot, int kStages>
  TILEWISE_DEVICE void feed(Pipe<Slot, kStages>& pipe, ptx::Keep keep) const {
    Slot& tile = pipe.wait_until_empty();
    pipe.full().arrive_expecting(sizeof(tile));
    load(tile, pipe.full(), keep);
    pipe.advance();
  }
};

}  // namespace tilewise::hopper
