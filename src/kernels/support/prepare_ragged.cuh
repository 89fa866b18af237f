// Runs before a pass over a batch whose lengths only the device knows. It checks the offsets and
// lengths, lists the sequences for the scheduler, and fills the rows that belong to none.
//
// It runs once, so its time goes into fetching its own code. Loops stay rolled for that reason.
#pragma once

#include "kernels/common/faults.cuh"
#include "kernels/common/fragment.cuh"
#include "kernels/parameters.h"

namespace tilewise::support {

constexpr int kRaggedThreads = RaggedParameters::kThreads;

// The first sequence whose offsets or lengths are bad, or else the batch's size.
TILEWISE_DEVICE void find_bad_sizes(const RaggedParameters& p, int& first) {
  constexpr int kSideThreads = kRaggedThreads / 2;
  const Layout& layout = p.sides[ptx::uniform(threadIdx.x / kSideThreads)].layout;
#pragma unroll 1
  for (int sequence = threadIdx.x % kSideThreads; sequence < p.batch; sequence += kSideThreads) {
    if (layout.size_fault(sequence)) atomicMin(&first, sequence);
  }
}

TILEWISE_DEVICE void find_bad_pages(const RaggedParameters& p, int& first) {
  const int lanes = greater(kRaggedThreads / greater(p.batch, 1), 1);
#pragma unroll 1
  for (i64 i = threadIdx.x; i < i64{p.batch} * lanes; i += kRaggedThreads) {
    const int sequence = quotient(i, lanes);
    if (p.sides[1].layout.fault(sequence, i - sequence * lanes, lanes)) atomicMin(&first, sequence);
  }
}

TILEWISE_DEVICE void report_first(const RaggedParameters& p, int sequence) {
#pragma unroll 1
  for (int side = 0; side < 2; ++side) {
    if (const LayoutFault fault = p.sides[side].layout.fault(sequence))
      return report_fault(p.report, fault, sequence, /*of_keys=*/side == 1);
  }
}

// Whether any sequence's layout is bad. Only one block looks at page numbers, and reports.
TILEWISE_DEVICE bool check_layouts(const RaggedParameters& p, bool report) {
  __shared__ int first;
  if (threadIdx.x == 0) first = p.batch;
  __syncthreads();
  find_bad_sizes(p, first);
  if (report && p.sides[1].layout.paged()) [[unlikely]]
    find_bad_pages(p, first);
  __syncthreads();
  const bool faulty = first < p.batch;
  if (report && threadIdx.x == 0) {
    *p.faulty = faulty;
    if (faulty) [[unlikely]]
      report_first(p, first);
  }
  return faulty;
}

// A sequence's line, and its first ticket, follow from counting the sequences that go before it.
// Large batches are sorted a block's worth at a time. This does not wait for the check: bad lengths
// give nonsense, but only within the table.
TILEWISE_DEVICE void list_sequences(const RaggedParameters& p, const RaggedSide& side) {
  __shared__ int2 entries[kRaggedThreads];  // Streamed rows, tickets.
  int earlier_tickets = 0;
  for (int start = 0; start < p.batch; start += kRaggedThreads) {
    const int count = lesser(p.batch - start, kRaggedThreads);
    const int own = threadIdx.x;
    Sequence sequence{start + own};
    if (own < count) {
      sequence.queries = p.sides[0].layout.extent(sequence.index);
      sequence.keys = p.sides[1].layout.extent(sequence.index);
      sequence.entry = p.sides[1].layout.entry(sequence.index);
    }
    const int rows = side.tiling.streamed_rows(sequence);
    __syncthreads();
    entries[own] = {rows, side.tiling.tickets(sequence)};
    __syncthreads();

    int line = start;
    int first_ticket = earlier_tickets;
#pragma unroll 4
    for (int other = 0; other < count; ++other) {
      const int2 entry = entries[other];
      earlier_tickets += entry.y;
      if (entry.x > rows || (entry.x == rows && other < own)) {
        ++line;
        first_ticket += entry.y;
      }
    }
    const int later_tickets = start + count < p.batch
                                  ? side.tiling.closing_tickets
                                  : earlier_tickets - first_ticket - entries[own].y;
    if (own < count) {
      side.table[line] = {sequence,
                          Sections::of(side.tiling, sequence, side.tiling.units, later_tickets),
                          first_ticket};
    }
  }
  if (threadIdx.x == 0) side.table[p.batch].first_ticket = earlier_tickets;
}

TILEWISE_DEVICE void fill_row(const RaggedSide& side, int batch, int token) {
#pragma unroll 1
  for (const Output& output : side.outputs) {
    const int chunks = output.columns / 8;
#pragma unroll 1
    for (int i = ptx::lane(); i < side.heads * chunks; i += kWarpThreads) {
      reinterpret_cast<uint4*>(output.view.row<u16>(batch, token, i / chunks))[i % chunks] = {};
    }
  }
#pragma unroll 1
  for (int head = ptx::lane(); head < side.heads; head += kWarpThreads) {
    if (side.lse) *side.lse.row<float>(batch, token, head) = -ptx::kInfinity;
    if (side.statistic) *side.statistic.row<float>(batch, token, head) = 0;
  }
}

// Each lane looks at one row, and the warp then fills those that are padding. A warp's rows lie far
// apart, since padding comes in runs.
TILEWISE_DEVICE void fill_padding(const RaggedSide& side, int batch, bool faulty, int warp,
                                  int warps) {
  const Layout& layout = side.layout;
  const i64 rows = i64{layout.tokens} * (layout.packed() ? 1 : batch);
  for (i64 start = warp; start < rows; start += i64{warps} * kWarpThreads) {
    const i64 row = start + i64{ptx::lane()} * warps;
    const int entry = static_cast<int>(row / layout.tokens);
    const int token = static_cast<int>(row % layout.tokens);
    const bool padding = row < rows && (faulty || !layout.uses(entry, token, batch));
    for (u32 lanes = __ballot_sync(ptx::kWholeWarp, padding); lanes != 0; lanes &= lanes - 1) {
      const int source = __ffs(lanes) - 1;
      fill_row(side, __shfl_sync(ptx::kWholeWarp, entry, source),
               __shfl_sync(ptx::kWholeWarp, token, source));
    }
  }
}

// Blocks take the sides in turn. Each holds up a block of the next kernel, so it ends when it can.
__global__ void __launch_bounds__(kRaggedThreads, 1)
    prepare_ragged(const __grid_constant__ RaggedParameters p) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int more_sides = p.side_count - 1;  // 0 or 1.
  const RaggedSide& side = p.sides[blockIdx.x & more_sides];
  const int role = blockIdx.x >> more_sides;
  if (role == p.kLister) {
    if (side.table != nullptr) list_sequences(p, side);
    return;
  }
  // The checker clears the outputs of a faulty batch. The fillers see to the padding of any other.
  const bool checker = role == p.kChecker;
  if (!checker && side.layout.uses_every_row(p.batch)) return;
  const bool faulty = check_layouts(p, /*report=*/checker && (blockIdx.x & more_sides) == 0);
  if (faulty != checker) return;
  constexpr int kWarps = kRaggedThreads / kWarpThreads;
  const int filler = checker ? 0 : role - p.kFirstFiller;
  const int fillers = checker ? 1 : (gridDim.x >> more_sides) - p.kFirstFiller;
  fill_padding(side, p.batch, faulty, filler * kWarps + threadIdx.x / kWarpThreads,
               fillers * kWarps);
}

}  // namespace tilewise::support
