// Which of a lane's scores in a block are visible: a bit for each slot of each row. Hiding a score
// then costs one select.
#pragma once

#include "kernels/common/fragment.cuh"

namespace tilewise {

template <int kColumns>
struct BlockMask {
  static constexpr int kWords = ceil_div(kColumns / 4, 32);
  bool partial;
  PerRow<u32> words[kWords];  // Set only for a partial block.

  // `visible` counts columns from the block's first, and may reach outside it.
  TILEWISE_DEVICE void set_row(int r, Interval visible) {
    const int begin = slots_before(visible.begin);
    const int end = slots_before(visible.end);
    unrolled<kWords>([&](int word) {
      words[word][r] = low_bits(end - 32 * word) & ~low_bits(begin - 32 * word);
    });
  }

  TILEWISE_DEVICE bool hides(Place at) const {
    return partial && (words[at.slot() / 32][at.row()] & 1u << at.slot() % 32) == 0;
  }

  // Row by row, so that the bits move to predicates eight at a time.
  TILEWISE_DEVICE void hide(Fragment<kColumns>& s) const {
    if (!partial) return;
    for_both_rows([&](int r) {
      s.each([&](float& x, Place at) {
        if (at.row() == r && hides(at)) x = -ptx::kInfinity;
      });
    });
  }

 private:
  static TILEWISE_DEVICE int slots_before(int column) {
    const int from_lane = column - lane_column();
    return 2 * (from_lane >> 3) + lesser(from_lane & 7, 2);
  }

  static TILEWISE_DEVICE u32 low_bits(int count) {
    return __funnelshift_lc(~0u, 0u, greater(count, 0));
  }
};

}  // namespace tilewise
