// Where the parts of a cut tile meet (rules/work_order.h), warp by warp. Each leaves its result in
// memory, and the last to come merges them all, in their own order. So no part waits for another,
// and the bits do not depend on which is last.
#pragma once

#include "kernels/common/softmax.cuh"
#include "rules/query_tile.h"

namespace tilewise {

// Whether this warp is the last of `count` to call. A counter of any contents reads as zero unless
// it bears a mark that no data is likely to, and the last caller takes the mark off.
TILEWISE_DEVICE bool arrives_last(u64* counter, int count) {
  constexpr u64 kMark = 0x7ff7'5be1'ffc4'9a00;
  __syncwarp();
  u64 raised = 0;
  if (ptx::lane() == 0) {
    __threadfence();
    for (u64 guess = 0, seen = 0;; guess = seen) {
      raised = (guess - kMark < TileCut::kMostParts ? guess : kMark) + 1;
      seen = atomicCAS(counter, guess, raised == kMark + count ? 0 : raised);
      if (seen == guess) break;
    }
    __threadfence();
  }
  return warp_any(raised == kMark + count);
}

// It lies past the end of every sequence, so nothing is stored there.
constexpr int kNoRow = kMaxTokens;

// For the slab's 16 rows from `first_row` on. Returns that row if `o` and `total` are now those of
// all the parts, and kNoRow if another part will have them.
template <int kColumns>
TILEWISE_DEVICE int merge_parts(Fragment<kColumns>& o, PerRow<RowPartial>& total,
                                const RowParts& memory, const QuerySlab& slab, int first_row) {
  const TileCut::Part part = slab.part;
  const int rows = quotient(slab.place * kSlabRows + first_row, kWarpRows);
  struct Record {
    StoredFragment<kColumns> o;
    float4 totals[kWarpThreads];
  };
  static_assert(sizeof(Record) == RowParts::record_bytes(kColumns));
  Record* const records = static_cast<Record*>(memory.records) + rows * memory.most_parts;
  const int lane = ptx::lane_here();
  unrolled<Fragment<kColumns>::kVectors>(
      [&](int i) { __stcg(&records[part.index].o.vectors[i][lane], o.vector(i)); });
  __stcg(&records[part.index].totals[lane],
         {total[0].max, total[0].sum, total[1].max, total[1].sum});
  if (!arrives_last(memory.arrivals + rows, part.count)) return kNoRow;

  total = {};
  o = {};
#pragma unroll 1
  for (const Record* record = records; record < records + part.count; ++record) {
    const float4 other = __ldcg(&record->totals[lane]);
    const PerRow<RowPartial::Factors> factors{total[0].merge({other.x, other.y}),
                                              total[1].merge({other.z, other.w})};
    float4 vector;
    o.each([&](float& x, Place at) {
      if (at.index % 4 == 0) vector = __ldcg(&record->o.vectors[at.index / 4][lane]);
      const float elements[] = {vector.x, vector.y, vector.z, vector.w};
      x = fmaf(x, factors[at.row()].own, elements[at.index % 4] * factors[at.row()].other);
    });
  }
  return first_row;
}

}  // namespace tilewise
