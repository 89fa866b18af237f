// Masks and biases that the caller gives as tensors. Indices are rows of q and k, counted from 0.
#pragma once

#include "rules/rows.h"

namespace tilewise {

// A tensor with an element for each score, or for each block of scores, as [batch, heads, queries,
// keys]. A broadcast axis has a stride of 0.
struct ScoreView {
  void* data = nullptr;  // Null: not given, or no elements.
  DType dtype = DType::kFloat32;
  i64 batch_stride = 0;
  i64 head_stride = 0;
  i64 query_stride = 0;
  i64 key_stride = 0;

  constexpr explicit operator bool() const { return data != nullptr; }
  constexpr i64 offset(i64 batch, i64 head, i64 query, i64 key) const {
    return batch * batch_stride + head * head_stride + query * query_stride + key * key_stride;
  }
  constexpr bool is_true(i64 batch, i64 head, i64 query, i64 key) const {
    return static_cast<const unsigned char*>(data)[offset(batch, head, query, key)] != 0;
  }
  constexpr i64 integer(i64 batch, i64 head, i64 query, i64 key) const {
    return Indices{data, 1, dtype}[offset(batch, head, query, key)];
  }
};

// For each row of blocks, the first `counts` of `indices` name blocks of keys, in any order.
struct BlockListView {
  ScoreView counts = {};  // Null: no list.
  ScoreView indices = {};
  int capacity = 0;  // The last axis of indices.
};

// A block that is named more than once takes the greatest of its states.
enum class BlockState : unsigned char {
  kHidden,
  kPartial,  // The mask function decides. If there is none, the same as kFull.
  kFull,     // The mask function is not asked. Mask tensors, causality and windows still apply.
};

// Either a boolean grid, whose true blocks are kPartial, or two lists. All else is kHidden.
struct BlockMaskRule {
  int block_queries = 0;  // In [1, 2^28]. 0: no block mask.
  int block_keys = 0;
  int query_blocks = 0;  // The last one may be short.
  int key_blocks = 0;
  ScoreView grid = {};
  BlockListView partial = {};
  BlockListView full = {};

  constexpr explicit operator bool() const { return block_queries > 0; }

  // Whether all sequences, or all heads, have the same blocks.
  constexpr bool same_across_batch() const { return same_across(&ScoreView::batch_stride); }
  constexpr bool same_across_heads() const { return same_across(&ScoreView::head_stride); }

  // Calls visit(key block, state) for the blocks of one row that are not hidden: the partial ones
  // first. Skips what fault() finds. Threads can share a row: each passes its `lane` of `lanes`,
  // and then has no such order.
  template <class Visit>
  constexpr void for_each_block(int batch, int head, int row, Visit visit, int lane = 0,
                                int lanes = 1) const {
    for (int block = lane; grid && block < key_blocks; block += lanes) {
      if (grid.is_true(batch, head, row, block)) visit(block, BlockState::kPartial);
    }
    const auto walk = [&](const BlockListView& list, BlockState state) {
      if (!list.counts) return;
      const i64 count = lesser<i64>(list.counts.integer(batch, head, row, 0), list.capacity);
      for (i64 i = lane; i < count; i += lanes) {
        const i64 block = list.indices.integer(batch, head, row, i);
        if (block >= 0 && block < key_blocks) visit(static_cast<int>(block), state);
      }
    };
    walk(partial, BlockState::kPartial);
    walk(full, BlockState::kFull);
  }

  constexpr LayoutFault fault(int batch, int head, int row, int lane = 0, int lanes = 1) const {
    const auto check = [&](const BlockListView& list) -> LayoutFault {
      const i64 count = list.counts ? list.counts.integer(batch, head, row, 0) : 0;
      if (count < 0 || count > list.capacity) {
        return {LayoutFault::kBlockCountOutside, count, list.capacity};
      }
      for (i64 i = lane; i < count; i += lanes) {
        const i64 block = list.indices.integer(batch, head, row, i);
        if (block < 0 || block >= key_blocks)
          return {LayoutFault::kBlockOutside, block, key_blocks};
      }
      return {};
    };
    const LayoutFault found = check(partial);
    return found ? found : check(full);
  }

 private:
  constexpr bool same_across(i64 ScoreView::* stride) const {
    return grid.*stride == 0 && partial.counts.*stride == 0 && partial.indices.*stride == 0 &&
           full.counts.*stride == 0 && full.indices.*stride == 0;
  }
};

}  // namespace tilewise
