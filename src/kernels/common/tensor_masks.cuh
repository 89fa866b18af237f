// Whether single scores are visible under masks that are given as data or as a function.
#pragma once

#include "kernels/common/fragment.cuh"
#include "kernels/parameters.h"

namespace tilewise {

struct UserFunctions;  // Its text comes before the kernel's (cuda/emit.h).

struct ScorePlace {
  int batch, head, query, key;
};

enum class Rows { kQueries, kKeys };

// A score of a tile's padding takes the place of the nearest real one.
template <Rows kRows>
TILEWISE_DEVICE ScorePlace nearest_place(const TensorMasks& masks, int batch, int head, int row,
                                         int column) {
  return {batch, head, lesser(kRows == Rows::kQueries ? row : column, masks.last_query),
          lesser(kRows == Rows::kQueries ? column : row, masks.last_key)};
}

// The score must lie within the tensors.
TILEWISE_DEVICE BlockState state_at(const TensorMasks& masks, ScorePlace at) {
  return masks.states.at(at.batch, at.head, quotient(at.query, masks.block_queries),
                         quotient(at.key, masks.block_keys));
}

template <bool kFunction, class Functions = UserFunctions>
TILEWISE_DEVICE bool function_allows(const Captures* captures, ScorePlace at) {
  if constexpr (kFunction)
    return Functions::visible(*captures, at.batch, at.head, at.query, at.key);
  return true;
}

template <bool kFunction, class Functions = UserFunctions>
TILEWISE_DEVICE bool blocks_allow(const TensorMasks& masks, const Captures* captures,
                                  ScorePlace at) {
  const BlockState state = state_at(masks, at);
  return state == BlockState::kFull ||
         (state == BlockState::kPartial && function_allows<kFunction, Functions>(captures, at));
}

// A lane's two rows of a block, against the cells that the block lies in: one, or two side by side.
// Loops over scores are left mostly rolled. Few blocks need them, and their body may be the user's.
template <Variant kVariant, Rows kRows, int kColumns, class Functions>
struct CellQuestions {
  static constexpr int kWidth = lesser(kColumns, kCellSize);
  static_assert(kCellSize % kWidth == 0 && kColumns <= 2 * kCellSize);

  const TensorMasks& masks;
  const Captures* captures;
  int batch, head;
  int first_row;  // The warp's.
  int first_column;
  int lane = ptx::lane_here();

  // A bit for each hidden slot of each row.
  TILEWISE_DEVICE PerRow<u32> hidden() const {
    const int own_cell = cell_at(first_column + lane % 2 * (kColumns - kWidth));
    PerRow<u32> all{};
#pragma unroll 1
    for (int part = kColumns / kWidth - 1; part >= 0; --part) {
      const int cell = __shfl_sync(ptx::kWholeWarp, own_cell, part);
      const PerRow<u32> bits = hidden_in_cell(cell, first_column + part * kWidth + lane % 4 * 2);
      for_both_rows([&](int r) { all[r] = all[r] << kWidth / 4 | bits[r]; });
    }
    return all;
  }

 private:
  static constexpr bool kByQueries = kRows == Rows::kQueries;

  TILEWISE_DEVICE int cell_at(int column) const {
    return masks.cells.at(batch, head, (kByQueries ? first_row : column) / kCellSize,
                          (kByQueries ? column : first_row) / kCellSize);
  }

  TILEWISE_DEVICE PerRow<u32> hidden_in_cell(int cell, int column) const {
    constexpr u32 kAll = (1u << kWidth / 4) - 1;
    if (cell == kHiddenCell) return {kAll, kAll};
    PerRow<u32> bits{};
    if ((cell & kAskTensor) != 0) {
      const auto* const plane = static_cast<const unsigned char*>(masks.tensor.data) +
                                masks.tensor.offset(batch, head, 0, 0);
      ask</*kUnrolled=*/2>(bits, column, [&](ScorePlace at) {
        return __ldg(plane + masks.tensor.offset(0, 0, at.query, at.key)) != 0;
      });
    }
    if (kVariant.mask_function && (cell & kAskFunction) != 0) {
      ask<2>(bits, column, [&](ScorePlace at) {
        return function_allows<kVariant.mask_function, Functions>(captures, at);
      });
    }
    if ((cell & kAskBlocks) != 0) {
      ask<1>(bits, column, [&](ScorePlace at) {
        return blocks_allow<kVariant.mask_function, Functions>(masks, captures, at);
      });
    }
    return bits;
  }

  // `kUnrolled` groups of 8 columns at a time.
  template <int kUnrolled, class Allows>
  TILEWISE_DEVICE void ask(PerRow<u32>& bits, int column, Allows allows) const {
    constexpr int kGroups = lesser(kUnrolled, kWidth / 8);
#pragma unroll 1
    for (int done = 0; done < kWidth; done += 8 * kGroups) {
      PerRow<u32> found{};
      unrolled<4 * kGroups>([&](int i) {
        const Place at{i};
        const ScorePlace place = nearest_place<kRows>(
            masks, batch, head, first_row + lane / 4 + 8 * at.row(), column + done + at.column());
        if (!allows(place)) found[at.row()] |= 1u << at.slot();
      });
      for_both_rows([&](int r) { bits[r] |= found[r] << done / 4; });
    }
  }
};

}  // namespace tilewise
