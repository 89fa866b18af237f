// From a place in the backward's records to the rows that it stands for.
#pragma once

#include "kernels/common/search.cuh"
#include "kernels/parameters.h"

namespace tilewise::support {

// A padded row, traced back to its sequence by a whole warp.
struct TracedRow {
  Sequence sequence;
  Visibility visibility;
  int row = 0;  // Within the sequence.
  bool used = false;

  static TILEWISE_DEVICE TracedRow at(const PrepareParameters& p, i64 padded_row, bool of_keys) {
    if (p.batch == 0 || (p.faulty != nullptr && *p.faulty != 0)) return {};
    const PaddedRows& rows = (of_keys ? p.key_places : p.statistics).rows;
    const int index = rows.sequence_at(padded_row, p.batch, WarpSearch{});
    const Sequence sequence{index, p.statistics.rows.layout.plain_extent(index),
                            p.key_places.rows.layout.plain_extent(index)};
    const Extent extent = of_keys ? sequence.keys : sequence.queries;
    const i64 row = padded_row - rows.begin(index, extent.begin);
    if (row < 0 || row >= extent.length) return {};
    const int queries = p.heads > 0 ? sequence.queries.length : 0;
    return {sequence, Visibility::of(p.mask, queries, sequence.keys.length), static_cast<int>(row),
            true};
  }
};

}  // namespace tilewise::support
