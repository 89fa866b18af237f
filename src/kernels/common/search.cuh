// A search by a whole warp, for keys in global memory: each trip there narrows it 32 times.
#pragma once

#include "kernels/ptx/thread.cuh"

namespace tilewise {

// See BinarySearch.
struct WarpSearch {
  template <class Predicate>
  TILEWISE_DEVICE int operator()(int count, Predicate holds) const {
    int low = 0;
    while (count > 1) {
      const int step = ceil_div<u32>(count, kWarpThreads);
      const int own = (ptx::lane() + 1) * step;
      const int passed =
          step * __popc(__ballot_sync(ptx::kWholeWarp, own < count && holds(low + own)));
      low += passed;
      count = lesser(step, count - passed);
    }
    return low;
  }
};

}  // namespace tilewise
