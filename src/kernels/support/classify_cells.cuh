// Finds the cells that the masks hide wholly, and those that they leave whole.
#pragma once

#include "kernels/common/tensor_masks.cuh"

namespace tilewise::support {

struct CellPlace {
  int batch, head;
  Interval queries, keys;  // Cut off at the tensors' ends.
};

TILEWISE_DEVICE int ask_rule(const Visibility& visibility, const CellPlace& at) {
  if (visibility.keys_of_any(at.queries).within(at.keys).empty()) return kHiddenCell;
  const bool whole = at.queries.size() == kCellSize && at.keys.size() == kCellSize &&
                     visibility.keys_of_all(at.queries).contains(at.keys);
  return kKeptCell | (whole ? 0 : kAskRule);
}

template <bool kFunction>
TILEWISE_DEVICE int ask_blocks(const TensorMasks& masks, const CellPlace& at) {
  constexpr int kPartialCell = kKeptCell | (kFunction ? kAskFunction : 0);
  if (masks.states.data == nullptr) return kPartialCell;
  u32 met = 0;  // A bit for each state.
  for (int i = at.queries.begin / masks.block_queries; i * masks.block_queries < at.queries.end;
       ++i) {
    for (int j = at.keys.begin / masks.block_keys; j * masks.block_keys < at.keys.end; ++j) {
      met |= 1 << static_cast<int>(masks.states.at(at.batch, at.head, i, j));
    }
  }
  const auto only = [&](BlockState state) { return met == 1u << static_cast<int>(state); };
  if (only(BlockState::kHidden)) return kHiddenCell;
  if (only(BlockState::kFull)) return kKeptCell;
  return only(BlockState::kPartial) ? kPartialCell : kKeptCell | kAskBlocks;
}

// The common tensor, read 16 booleans at a time.
TILEWISE_DEVICE Coverage read_whole_rows(const ScoreView& tensor, const CellPlace& at) {
  Coverage found;
  const auto* const first =
      static_cast<const unsigned char*>(tensor.data) +
      tensor.offset(at.batch, at.head, 0, at.keys.begin + ptx::lane() % 4 * 16);
  unrolled<kCellSize / 8>([&](int i) {
    const int query = lesser(at.queries.begin + 8 * i + ptx::lane() / 4, at.queries.end - 1);
    const uint4 bytes = __ldg(reinterpret_cast<const uint4*>(first + query * tensor.query_stride));
    const u32 words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
    unrolled<4>([&](int word) {
      found.any |= words[word] != 0;
      found.all &= ((words[word] - 0x01010101) & ~words[word] & 0x80808080) == 0;  // No zero byte.
    });
  });
  return found;
}

// A lane's share of the cell's scores.
template <bool kFunction>
TILEWISE_DEVICE Coverage ask_scores(const TensorMasks& masks, const Captures* captures, int cell,
                                    CellPlace at) {
  const ScoreView& tensor = masks.tensor;
  if ((cell & (kAskFunction | kAskBlocks)) == 0) {
    if (tensor.query_stride == 0) at.queries.end = at.queries.begin + 1;
    const i64 misaligned = reinterpret_cast<i64>(tensor.data) | tensor.batch_stride |
                           tensor.head_stride | tensor.query_stride;
    if (tensor.key_stride == 1 && misaligned % 16 == 0 && at.keys.size() == kCellSize)
      return read_whole_rows(tensor, at);
  }
  Coverage found;
#pragma unroll 4
  for (int query = at.queries.begin; query < at.queries.end; ++query) {
    unrolled<kCellSize / kWarpThreads>([&](int i) {
      const int key = lesser(at.keys.begin + i * kWarpThreads + ptx::lane(), at.keys.end - 1);
      const ScorePlace place{at.batch, at.head, query, key};
      bool allowed = !tensor || tensor.is_true(at.batch, at.head, query, key);
      if ((cell & kAskFunction) != 0) allowed &= function_allows<kFunction>(captures, place);
      if ((cell & kAskBlocks) != 0) allowed &= blocks_allow<kFunction>(masks, captures, place);
      found.any |= allowed;
      found.all &= allowed;
    });
  }
  return found;
}

// A warp for each cell if scores are asked, and else a thread.
template <bool kFunction>
__global__ void __launch_bounds__(kMaskThreads)
    classify_cells(const __grid_constant__ Capturing<ClassifyParameters, kFunction> p) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const Grid<unsigned char>& cells = p.masks.cells;
  const i64 job =
      p.asks_scores ? ptx::warp_in_grid() : ptx::warp_in_grid() * kWarpThreads + ptx::lane();
  if (job >= cells.size()) return;
  const auto [batch, head, row] = grid_row(cells, job / cells.columns);
  const int column = static_cast<int>(job % cells.columns);
  const CellPlace at{
      batch, head,
      Interval{row * kCellSize, (row + 1) * kCellSize}.within({0, p.visibility.queries}),
      Interval{column * kCellSize, (column + 1) * kCellSize}.within({0, p.visibility.keys})};

  const int by_rule = ask_rule(p.visibility, at);
  int cell = by_rule == kHiddenCell ? kHiddenCell : ask_blocks<kFunction>(p.masks, at);
  if (cell != kHiddenCell && p.masks.tensor) cell |= kAskTensor;
  if (p.asks_scores && cell > kKeptCell) {
    const Coverage found = ask_scores<kFunction>(p.masks, captures_of(p), cell, at);
    if (!warp_any(!found.all)) cell = kKeptCell;
    if (!warp_any(found.any)) cell = kHiddenCell;
  }
  cells.data[job] = cell == kHiddenCell ? kHiddenCell : cell | by_rule;
}

}  // namespace tilewise::support
