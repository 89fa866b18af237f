// Runs before attention over a cache. It writes the new keys and values into their slots, and
// rotates the keys and the queries on the way. Every block first checks the whole batch, so nothing
// is written unless all of it can be.
#pragma once

#include "kernels/common/fragment.cuh"
#include "kernels/serving/elements.cuh"
#include "kernels/serving/faults.cuh"
#include "kernels/serving/parameters.h"

namespace tilewise::serving {

struct SidedFault : LayoutFault {
  bool of_keys = true;
};

TILEWISE_DEVICE SidedFault append_fault(const AppendParameters& p, int sequence) {
  if (const LayoutFault found = p.queries.size_fault(sequence)) return {found, false};
  if (const LayoutFault found = p.keys.size_fault(sequence)) return {found};
  return {p.rotary.fault(p.queries, p.keys, sequence)};
}

TILEWISE_DEVICE bool is_faulty(const AppendParameters& p) {
  SidedFault fault;
  int sequence = threadIdx.x;
#pragma unroll 1
  while (sequence < p.batch && !(fault = append_fault(p, sequence))) sequence += p.kThreads;
  const bool bad_page = threadIdx.x < p.page_checkers && p.page_verdicts[threadIdx.x] != 0;
  const bool faulty = __syncthreads_or(fault || bad_page);
  if (blockIdx.x == 0) {
    if (threadIdx.x == 0) *p.faulty = faulty;
    if (fault) report_once(*p.report, fault, sequence, fault.of_keys);
  }
  return faulty;
}

// A thread's eight columns of one row.
template <AppendSpec kSpec>
class Chunk {
 public:
  static constexpr int kColumns = AppendParameters::kChunkColumns;

  TILEWISE_DEVICE Chunk(const AppendSource& source, int sequence, int token, int head, int first)
      : source_(source),
        row_(source.from.row<typename Input::Stored>(sequence, token, head)),
        first_(first) {
    unrolled<kColumns>([&](int i) { x_[i] = first + i < source.columns ? read(first + i) : 0; });
  }

  TILEWISE_DEVICE void rotate(const RotaryRule& rotary, i64 position) {
    using Table = Element<kSpec.table_dtype>;
    const auto entry = [&](const View& table, int pair) {
      return static_cast<float>(
          Table::widen(table.row<typename Table::Stored>(0, position, 0)[pair * table.dim_stride]));
    };
    unrolled<kColumns>([&](int i) {
      if (first_ + i >= 2 * rotary.pairs) return;
      const RotaryRule::Partner with = rotary.partner(first_ + i);
      x_[i] = x_[i] * entry(rotary.cos, with.pair) +
              static_cast<float>(with.sign) * read(with.other) * entry(rotary.sin, with.pair);
    });
  }

  TILEWISE_DEVICE void divide(float descale) {
    unrolled<kColumns>([&](int i) { x_[i] = __fdiv_rn(x_[i], descale); });
  }

  template <DType kType>
  TILEWISE_DEVICE void store(Slot slot, int head) const {
    using Stored = typename Element<kType>::Stored;
    struct alignas(kColumns * sizeof(Stored)) Whole {
      Stored elements[kColumns];
    } whole;
    unrolled<kColumns>([&](int i) { whole.elements[i] = Element<kType>::round(x_[i]); });
    const i64 stride = source_.to.dim_stride;
    Stored* const to = source_.to.row<Stored>(slot.entry, slot.token, head) + first_ * stride;
    if (stride == 1 && first_ + kColumns <= source_.columns &&
        reinterpret_cast<u64>(to) % sizeof(Whole) == 0) {
      *reinterpret_cast<Whole*>(to) = whole;
    } else {
      unrolled<kColumns>([&](int i) {
        if (first_ + i < source_.columns) to[i * stride] = whole.elements[i];
      });
    }
  }

 private:
  using Input = Element<kSpec.source_type()>;

  TILEWISE_DEVICE float read(int column) const {
    return Input::widen(row_[column * source_.from.dim_stride]);
  }

  const AppendSource& source_;
  const typename Input::Stored* row_;
  int first_;
  float x_[kColumns];
};

template <AppendSpec kSpec>
TILEWISE_DEVICE void move_chunk(const AppendParameters& p, int which, i64 index) {
  const AppendSource& source = p.sources[which];
  const i64 row = index / source.token_chunks();
  const int within = static_cast<int>(index - row * source.token_chunks());
  const int head = source.row_chunks.quotient(within);
  const Layout& rows = source.layout;
  const int sequence = rows.packed()
                           ? BinarySearch{}(p.batch, [&](int i) { return rows.offsets[i] <= row; })
                           : static_cast<int>(row / rows.tokens);
  const int token = static_cast<int>(rows.packed() ? row : row - i64{sequence} * rows.tokens);
  const Extent extent = rows.extent(sequence);
  const int i = token - extent.begin;
  if (i < 0 || i >= extent.length) return;

  Chunk<kSpec> chunk(source, sequence, token, head,
                     source.row_chunks.remainder(within) * p.kChunkColumns);
  const bool is_query = which == p.kQueries;
  if (kSpec.rotary && which != p.kValues) {
    const i64 first = p.rotary.first_position(p.keys, sequence);
    chunk.rotate(p.rotary,
                 is_query ? p.rotary.query_position(first, i) : RotaryRule::key_position(first, i));
  }
  const Slot slot = is_query ? Slot{sequence, token}
                             : p.keys.slot(sequence, p.keys.append_extent(sequence).begin + i);
  if (!kSpec.float8 || is_query) return chunk.template store<kSpec.dtype>(slot, head);
  if (source.descale) chunk.divide(*source.descale.row<float>(sequence, 0, head));
  chunk.template store<DType::kFloat8E4M3>(slot, head);
}

template <AppendSpec kSpec>
__global__ void __launch_bounds__(AppendParameters::kThreads)
    append(const __grid_constant__ AppendParameters p) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (is_faulty(p)) return;
#pragma unroll 1
  for (i64 i = i64{blockIdx.x} * p.kThreads + threadIdx.x; i < p.first_chunk[p.kSources];
       i += i64{gridDim.x} * p.kThreads) {
    const int which = (i >= p.first_chunk[1]) + (i >= p.first_chunk[2]);
    move_chunk<kSpec>(p, which, i - p.first_chunk[which]);
  }
}

}  // namespace tilewise::serving
