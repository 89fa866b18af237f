// The way from global memory to a warp's operands. Whatever lies past a sequence's end, or a row's,
// arrives as zeros and is never read.
#pragma once

#include "kernels/ampere/matrices.cuh"
#include "kernels/common/bias_tile.cuh"
#include "kernels/ptx/thread_copy.cuh"

namespace tilewise::ampere {

// Rows of one head of one sequence.
struct Source {
  const uint4* first;
  int rows;

  static TILEWISE_DEVICE Source of(const MappedTensor& tensor, int entry, Extent extent, int head,
                                   int row = 0) {
    return {static_cast<const uint4*>(tensor.data) + entry * tensor.batch_step +
                head * tensor.head_step + (i64{extent.begin} + row) * tensor.row_step,
            extent.length - row};
  }

  TILEWISE_DEVICE Source from_row(const MappedTensor& tensor, u32 row, u32 heads_on = 0) const {
    return {first + (row * tensor.row_step + heads_on * tensor.head_step),
            rows - static_cast<int>(row)};
  }
};

// kThreads copy kCount rows into a tile, from its row `first_row` on. Eight share each 128 bytes.
template <DType kType, int kThreads>
class Copier {
 public:
  // Only a tile of one panel may begin past the first column.
  TILEWISE_DEVICE explicit Copier(const MappedTensor& tensor, bool active = true,
                                  u32 first_column = 0)
      : tensor_(tensor), active_(active), first_chunk_(first_column * size_of(kType) / 16) {}

  template <int kCount, int kRows, int kStored>
  TILEWISE_DEVICE void rows(Tile<kRows, kStored>& tile, Source from, u32 from_row = 0,
                            int first_row = 0) const {
    const Source own = from.from_row(tensor_, from_row + thread_ / 8);
    const uint4* next = own.first + (first_chunk_ + thread_ % 8);
    for_each_pass<kCount>([&](int row) {
      next = ptx::settled(next);
      copy_row(tile, first_row + row, next, row < own.rows);
      next += kPassRows * tensor_.row_step;
    });
  }

  // From a paged cache. `head` is the place of the head in page 0.
  template <int kRows, int kStored>
  TILEWISE_DEVICE void pages(Tile<kRows, kStored>& tile, const uint4* head, const PageTable& table,
                             const Sequence& sequence, int first_key) const {
    for_each_pass<kRows>([&](int row) {
      const PagePart part =
          table.part(sequence.entry, sequence.keys, first_key + row + thread_ / 8);
      const i64 offset = part.page * tensor_.batch_step + part.row * tensor_.row_step;
      copy_row(tile, row, ptx::settled(head + offset + thread_ % 8), part.used > 0);
    });
  }

 private:
  static constexpr int kPassRows = kThreads / 8;

  template <int kCount, class Function>
  TILEWISE_DEVICE void for_each_pass(Function function) const {
    unrolled<ceil_div(kCount, kPassRows)>([&](int pass) {
      const int row = pass * kPassRows;
      if (row + kPassRows <= kCount || row + thread_ / 8 < kCount) function(row);
    });
  }

  // `from` is the thread's chunk of the first panel.
  template <int kRows, int kStored>
  TILEWISE_DEVICE void copy_row(Tile<kRows, kStored>& tile, int pass_row, const uint4* from,
                                bool wanted) const {
    constexpr int kSureChunks = (kStored - kPanelColumns * size_of(kType) / 2) / 8;
    const int chunk = thread_ % 8;
    const int swizzle = (pass_row + thread_ / 8) % 8;
    uint4* const to = &tile.rows[0][pass_row + thread_ / 8].chunks[chunk ^ swizzle];
    unrolled<panels(kStored)>([&](int panel) {
      if (8 * panel + 8 > kStored / 8 && 8 * panel + chunk >= kStored / 8) return;
      const bool within =
          8 * panel + 8 <= kSureChunks || first_chunk_ + 8 * panel + chunk < tensor_.chunks;
      ptx::copy_chunk(to + panel * kRows * 8, from + 8 * panel, wanted && within, active_);
    });
  }

  const MappedTensor& tensor_;
  const bool active_;  // Otherwise nothing happens, and yet there is no branch.
  const int first_chunk_;
  const u32 thread_ = ptx::thread_here() % kThreads;
};

struct NoTile {};

// A block of the bias whose place is free again at the next meeting, with nothing to release.
template <DType kType, Rows kRows, int kQueries, int kKeys>
struct CopiedBias : BiasTile<kType, kRows, kQueries, kKeys> {
  using BiasTile<kType, kRows, kQueries, kKeys>::BiasTile;
  static TILEWISE_DEVICE void release() {}
};

template <DType kType, int kRows, int kColumns, Home kHome>
using HeldTile = Either<kHome == Home::kGlobal, NoTile, Matrix<kType, kRows, kColumns>>;

// A warp's own rows of a tile, which are the left operand at every step.
template <DType kType, int kRows, int kColumns, int kFragments, Home kHome>
class HeldRows {
 public:
  static constexpr int kDepth = kColumns;
  static constexpr bool kInRegisters = kHome == Home::kRegisters;

  TILEWISE_DEVICE HeldRows(HeldTile<kType, kRows, kColumns, kHome>& tile, u32 first_row,
                           const MappedTensor& tensor)
      : tile_(tile), first_row_(first_row), tensor_(tensor) {}

  // Once the tile has come. `source` begins at the warp's first row.
  TILEWISE_DEVICE void hold(Source source) {
    if constexpr (kHome == Home::kGlobal) source_ = source.from_row(tensor_, lane_row());
    if constexpr (kInRegisters) {
      unrolled<kSquares>([&](int i) { squares_[i] = read_tile(i % kFragments, i / kFragments); });
    }
  }

  TILEWISE_DEVICE Square<kType> read(int fragment, int step) const {
    if constexpr (kInRegisters) {
      return squares_[step * kFragments + fragment];
    } else if constexpr (kHome == Home::kShared) {
      return read_tile(fragment, step);
    } else {
      return read_source(fragment, step);
    }
  }

 private:
  static constexpr int kSquares = kInRegisters ? kFragments * kColumns / 16 : 1;

  TILEWISE_DEVICE Square<kType> read_tile(int fragment, int step) const {
    return SharedRows<kType, kRows>(tile_, first_row_).template read<Side::kLeft>(fragment, step);
  }

  TILEWISE_DEVICE Square<kType> read_source(int fragment, int step) const {
    Square<kType> square;
    unrolled<4 * square.kParts>([&](int i) {
      const int row = fragment * kWarpRows + i % 2 * 8;
      const int chunk = 2 * square.kParts * step + i / 2;
      const auto* const words = ptx::settled(
          reinterpret_cast<const u32*>(source_.first + row * tensor_.row_step) + ptx::lane() % 4);
      const bool within = step + 1 < kColumns / 16 || chunk < tensor_.chunks;
      square.parts[i / 4][i % 4] =
          ptx::load_or_zero(words + 4 * chunk, row < source_.rows && within);
    });
    return square;
  }

  HeldTile<kType, kRows, kColumns, kHome>& tile_;
  const u32 first_row_;
  const MappedTensor& tensor_;
  Source source_;
  Square<kType> squares_[kSquares];
};

}  // namespace tilewise::ampere
