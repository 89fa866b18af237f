// Runs after a backward that has summed in several chains (rules/key_tile.h), and adds them up.
#pragma once

#include "kernels/common/tile.cuh"
#include "kernels/support/padded_rows.cuh"

namespace tilewise::support {

// Sixteen rows of a gradient, as each chain has stored them: in a fragment's order.
struct ChainedRows {
  const float* first;
  int floats_apart;
  int columns;
  int count;  // Of the chains that have had a turn, and so have a sum. They come first.

  // How many chains have a sum. Their counts of turns lie `apart` from each other.
  static TILEWISE_DEVICE int used(const int* turns, int apart, Chains chains) {
    const bool has_sum = ptx::lane() < chains.count() && turns[ptx::lane() * apart] > 0;
    return __popc(__ballot_sync(ptx::kWholeWarp, has_sum));
  }

  // The warps share out the columns, so that all the loads are on their way at once.
  template <DType kType>
  TILEWISE_DEVICE void add_up(float scale, const Destination& to) const {
#pragma unroll 1
    for (int column = threadIdx.x / kWarpThreads * 8; column < lesser(columns, to.columns);
         column += ChainParameters::kWarps * 8) {
      float4 shares[1 << Chains::kMostBits] = {};
      unrolled<1 << Chains::kMostBits>([&](int chain) {
        const float* const from = first + chain * floats_apart + column * kWarpRows;
        if (chain < count)
          shares[chain] = __ldcs(reinterpret_cast<const float4*>(from) + ptx::lane());
      });
      Fragment<8> sum{};
      for (const float4& share : shares) sum.add_vector(0, share);
      sum.scale_rows({scale, scale});
      for_both_rows([&](int r) {
        const int row = lane_row() + 8 * r;
        if (row >= to.rows) return;
        *reinterpret_cast<u32*>(to.first + row * to.row_stride + column + lane_column()) =
            sum.narrow<kType>().registers[r];
      });
    }
  }
};

// A block of dQ is two pieces, side by side or else one above the other: see hopper::QueryPieces.
template <DType kType>
TILEWISE_DEVICE void add_up_queries(const ChainParameters& p, i64 row) {
  const TracedRow found = TracedRow::at(p, row % p.statistics.rows_per_head, /*of_keys=*/false);
  if (!found.used) return;
  const int head = static_cast<int>(row / p.statistics.rows_per_head);
  const int block = p.statistics.rows.block;
  const int within = found.row % block;
  const int count = ChainedRows::used(
      p.query_turns + p.query_chains.place((row - within) / kWarpRows, 0), 1, p.query_chains);
  const int piece_floats = kSlabRows * p.staged_columns;
  const float* const first = p.query_sums + within * p.staged_columns +
                             p.query_chains.place(row / block, 0) * 2 * piece_floats;
#pragma unroll 1
  for (int panel = 0; panel < (block == kSlabRows ? 2 : 1); ++panel) {
    ChainedRows{first + panel * piece_floats, 2 * piece_floats, kPanelColumns, count}.add_up<kType>(
        p.scale, Destination::of(p.grad_q, found.sequence.index, found.sequence.queries, head,
                                 found.row, panel * kPanelColumns));
  }
}

template <DType kType>
TILEWISE_DEVICE void add_up_keys(const ChainParameters& p, i64 row, Gradient gradient) {
  const bool of_values = gradient == Gradient::kValues;
  const TracedRow found = TracedRow::at(p, row % p.key_places.rows_per_head, /*of_keys=*/true);
  if (!found.used) return;
  const int head = static_cast<int>(row / p.key_places.rows_per_head);
  const u64 place = p.key_chains.place(row / kWarpRows, 0);
  const KeySumPlaces& places = p.key_sum_places;
  const ChainedRows rows{
      p.key_sums + places.sum(place, gradient), places.floats(),
      of_values ? places.value_columns : places.key_columns,
      ChainedRows::used(p.key_turns + places.turn(place, gradient), places.turn(1), p.key_chains)};
  rows.add_up<kType>(scale_of(gradient, p),
                     Destination::of(of_values ? p.grad_v : p.grad_k, found.sequence.index,
                                     found.sequence.keys, head, found.row));
}

// A thread block for each 16 rows of a head of a gradient.
template <DType kType>
__global__ void __launch_bounds__(ChainParameters::kWarps* kWarpThreads, 2)
    sum_chains(const __grid_constant__ ChainParameters p) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (const i64 rest = blockIdx.x - p.query_blocks(); rest < 0) {
    add_up_queries<kType>(p, i64{blockIdx.x} * kWarpRows);
  } else {
    add_up_keys<kType>(p, rest / 2 * kWarpRows,
                       rest % 2 == 0 ? Gradient::kKeys : Gradient::kValues);
  }
}

}  // namespace tilewise::support
