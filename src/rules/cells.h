// Masks that are given as data, cut into cells of 64 queries by 64 keys, and the lists of blocks
// that the GPU kernels visit under them.
#pragma once

#include "rules/blocks.h"
#include "rules/masks.h"
#include "rules/work_order.h"

namespace tilewise {

constexpr int kCellSize = kSlabRows;

// What must be asked to learn whether a cell's score is visible, besides the positional rule.
enum Cell : unsigned char {
  kHiddenCell = 0,
  kKeptCell = 1,  // Set in all the others. Alone: every score is visible, by every rule.
  kAskRule = 2,
  kAskTensor = 4,
  kAskFunction = 8,
  kAskBlocks = 16,  // The cell spans blocks of different states.
};

// An array with a part for each sequence and head, or one part that they share.
struct Sharing {
  int batches = 1;
  int heads = 1;

  constexpr i64 parts() const { return i64{batches} * heads; }
  constexpr i64 part(int batch, int head) const {
    return i64{batches > 1 ? batch : 0} * heads + (heads > 1 ? head : 0);
  }
};

// The same for a matrix of small values. Outside it, all are 0.
template <class T>
struct Grid {
  T* data = nullptr;
  Sharing sharing = {};
  int rows = 0;
  int columns = 0;

  constexpr i64 size() const { return sharing.parts() * rows * columns; }
  constexpr T* row(int batch, int head, int i) const {
    return data + (sharing.part(batch, head) * rows + i) * columns;
  }
  constexpr T at(int batch, int head, int i, int j) const {
    return i < rows && j < columns ? row(batch, head, i)[j] : T{};
  }
};

struct GridRow {
  int batch, head, row;
};

// Rows are numbered through all the parts.
template <class T>
constexpr GridRow grid_row(const Grid<T>& grid, i64 number) {
  const i64 part = number / grid.rows;
  return {static_cast<int>(part / grid.sharing.heads), static_cast<int>(part % grid.sharing.heads),
          static_cast<int>(number % grid.rows)};
}

// Whether any score of some cells is visible, and whether all are.
struct Coverage {
  bool any = false;
  bool all = true;

  static constexpr Coverage of(const Grid<unsigned char>& cells, int batch, Interval heads,
                               Interval queries, Interval keys) {
    Coverage found;
    for (int head = heads.begin; head < heads.end; ++head) {
      for (int i = queries.begin / kCellSize; i * kCellSize < queries.end; ++i) {
        for (int j = keys.begin / kCellSize; j * kCellSize < keys.end; ++j) {
          const unsigned char cell = cells.at(batch, head, i, j);
          found.any |= cell != kHiddenCell;
          found.all &= cell == kKeptCell;
        }
      }
    }
    return found;
  }
};

// A tile's blocks, from a list: a count, how many of the first are partial, and then each block's
// first row. Blocks begin at even rows, so the lowest bit says whether one is partial.
struct ListedBlocks {
  static constexpr int kHeader = 2;

  const int* entries = nullptr;
  int count = 0;
  int leading_partial = 0;

  static constexpr ListedBlocks from(const int* list) { return {list + kHeader, list[0], list[1]}; }
  static constexpr int entry(Block block) { return block.begin | (block.partial ? 1 : 0); }
  static constexpr Block block(int entry) { return {entry & ~1, (entry & 1) != 0}; }

  // For a list whose partial blocks all come first.
  constexpr Block operator[](int step) const {
    return {block(entries[step]).begin, step < leading_partial};
  }
  constexpr int last_unmasked_step() const { return count - 1; }
};

// A list for each tile. Under grouped heads, a block is listed if any head of the group needs it.
struct BlockLists {
  Grid<int> grid = {};  // A row for each tile; none if there are no lists.
  int group = 1;        // Query heads for each list.
  bool by_keys = false;
  int tile_rows = 1;
  int block_rows = 1;

  constexpr i64 count() const { return grid.sharing.parts() * grid.rows; }
  constexpr bool is_empty(int batch, int head, int tile) const {
    return grid.rows > 0 && *grid.row(batch, head, tile) == 0;
  }
};

}  // namespace tilewise
