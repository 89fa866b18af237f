// Runs before the backward. It gathers each query's statistics, among them D = rowsum(dO o O),
// resets the turn counters, and zeroes the gradients of blocks that the backward will never visit.
#pragma once

#include "kernels/ampere/row_dots.cuh"
#include "kernels/common/hooks.cuh"
#include "kernels/common/tile.cuh"
#include "kernels/support/padded_rows.cuh"

namespace tilewise::support {

template <DType kType>
TILEWISE_DEVICE float dot(uint4 a, uint4 b) {
  const u32 left[] = {a.x, a.y, a.z, a.w};
  const u32 right[] = {b.x, b.y, b.z, b.w};
  float sum = 0;
  unrolled<8>([&](int i) {
    sum = fmaf(ptx::widen_half<kType>(left[i / 2], i % 2),
               ptx::widen_half<kType>(right[i / 2], i % 2), sum);
  });
  return sum;
}

// Eight lanes read each row. Lane r, of the first 16, returns the sum of row r.
template <DType kType>
TILEWISE_DEVICE float row_dots(const Destination& out, const Destination& grad_out) {
  if constexpr (kType == DType::kFloat32) return ampere::row_dots(out, grad_out);
  float sums[4] = {};
#pragma unroll 1
  for (int column = ptx::lane() % 8 * 8; column < out.columns; column += kPanelColumns) {
    uint4 o[4], grad[4];
    unrolled<4>([&](int i) {
      const int row = lesser(ptx::lane() / 8 + 4 * i, out.rows - 1);
      o[i] = __ldcs(reinterpret_cast<const uint4*>(out.first + row * out.row_stride + column));
      grad[i] = __ldcg(
          reinterpret_cast<const uint4*>(grad_out.first + row * grad_out.row_stride + column));
    });
    __syncwarp(__activemask());  // Keeps all the loads ahead of their uses.
    unrolled<4>([&](int i) { sums[i] += dot<kType>(o[i], grad[i]); });
  }
  float own = 0;
  unrolled<4>([&](int i) {
    const float sum = __shfl_sync(ptx::kWholeWarp, lane_sum<8>(sums[i]), ptx::lane() % 4 * 8);
    if (ptx::lane() / 4 == i) own = sum;
  });
  return own;
}

// Three bfloat16 whose sum is x, and a zero.
TILEWISE_DEVICE uint2 split_in_three(float x) {
  const auto leading = [](float y) { return __uint_as_float(__float_as_uint(y) & 0xffff0000); };
  const float rest = x - leading(x);
  return {ptx::pack<DType::kBFloat16>(leading(x), leading(rest)),
          ptx::pack<DType::kBFloat16>(rest - leading(rest), 0)};
}

template <DType kType, bool kDropout>
TILEWISE_DEVICE void prepare_queries(const PrepareParameters& p, const TracedRow& found, int head,
                                     i64 padded_row) {
  const Sequence& sequence = found.sequence;
  const int lane = ptx::lane();
  const bool has_row = found.used && lane < kWarpRows && found.row + lane < sequence.queries.length;
  const auto element = [&](const View& view) {
    return view.row<float>(sequence.index, sequence.queries.begin + found.row + lane, head);
  };
  const auto rows = [&](const Output& tensor) {
    return Destination::of(tensor, sequence.index, sequence.queries, head, found.row);
  };

  const float lse = has_row ? *element(p.lse) : -ptx::kInfinity;
  const float residual = has_row && p.lse_residual ? *element(p.lse_residual) : 0;
  float delta = has_row && p.grad_lse ? -*element(p.grad_lse) : 0;
  if (found.used) {
    delta += row_dots<kType>(rows(p.out), rows(p.grad_out));
    const int block = p.statistics.rows.block;
    const int first = p.statistics.rows.block_begin(found.row);
    if (found.visibility.keys_of_any({first, first + block}).empty() ||
        p.ranks.is_empty(sequence.index, head / p.ranks.group, first / block)) {
      rows(p.grad_q).zero(kWarpRows, lane, kWarpThreads);
    }
  }
  if (has_row && p.delta) *element(p.delta) = delta;
  if (lane >= kWarpRows) return;

  const i64 index = (head * p.statistics.rows_per_head + padded_row) / kWarpRows;
  const bool empty = lse == -ptx::kInfinity;
  const float peak = !empty && fabsf(lse) > largest_ordinary_score(kType) ? lse : 0;
  if (peak != 0) p.peak_flag.raise();
  if (p.statistics.data != nullptr) {
    auto& record = static_cast<Statistics<kDropout>*>(p.statistics.data)[index];
    record.peak[lane] = peak;
    record.log_sum[lane] = empty ? ptx::kInfinity : (lse - peak + residual) * ptx::kLog2E;
    record.delta[lane] = empty ? 0 : delta;
    if constexpr (kDropout) {
      record.ticket[lane] = dropout_tickets(p.scores, sequence.index, head)
                                .query(found.visibility.query_position(found.row + lane));
    }
  }
  if (p.folded != nullptr) {
    constexpr float kFarBelowAnyScore = -1e30f;
    const uint2 minus_lse =
        split_in_three(empty       ? kFarBelowAnyScore
                       : peak != 0 ? 0
                                   : -(lse + residual) / (p.scores.unit * p.scores.dot_factor));
    const uint2 minus_delta = split_in_three(empty ? 0 : -delta);
    reinterpret_cast<uint4&>(p.folded[index].rows[lane]) = {minus_lse.x, minus_lse.y, minus_delta.x,
                                                            minus_delta.y | u32{peak != 0} << 16};
  }
  if (lane < p.query_chains.count() && p.query_turns != nullptr)
    p.query_turns[p.query_chains.place(index, lane)] = 0;
}

TILEWISE_DEVICE void prepare_keys(const PrepareParameters& p, int head, i64 padded_row) {
  const int tile_keys = p.key_places.rows.block;
  if (p.key_turns != nullptr) {
    const i64 first = (head * p.key_places.rows_per_head + padded_row) / kWarpRows;
    const auto turn = [&](u64 place) { return KeySumPlaces::turn(p.key_chains.place(place, 0)); };
#pragma unroll 1
    for (int i = ptx::lane(); i < turn(tile_keys / kWarpRows); i += kWarpThreads)
      p.key_turns[turn(first) + i] = 0;
  }
  const TracedRow found = TracedRow::at(p, padded_row, /*of_keys=*/true);
  if (!found.used) return;
  if (!found.visibility.queries_of_any({found.row, found.row + tile_keys}).empty() &&
      !p.key_lists.is_empty(found.sequence.index, head, found.row / tile_keys)) {
    return;
  }
  for (int i = 0; i < 2; ++i) {
    Destination::of(i == 0 ? p.grad_k : p.grad_v, found.sequence.index, found.sequence.keys, head,
                    found.row)
        .zero(tile_keys, ptx::lane(), kWarpThreads);
  }
}

// A warp for each 16 queries of some heads, and for each tile of keys. Queries go last to first, so
// that the cache is left holding those that the backward starts with.
template <DType kType, bool kDropout>
__global__ void __launch_bounds__(PrepareParameters::kWarps* kWarpThreads, 3)
    prepare_backward(const __grid_constant__ PrepareParameters p) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const i64 job = ptx::warp_in_grid();
  if (job < p.key_jobs()) {
    prepare_keys(p, job % p.key_heads, job / p.key_heads * p.key_places.rows.block);
  } else if (const i64 rest = p.key_jobs() + p.query_jobs() - 1 - job; rest >= 0) {
    const i64 padded_row = rest / p.head_warps * kWarpRows;
    const TracedRow found = TracedRow::at(p, padded_row, /*of_keys=*/false);
#pragma unroll 1
    for (int head = rest % p.head_warps; head < p.heads; head += p.head_warps) {
      prepare_queries<kType, kDropout>(p, found, head, padded_row);
      __syncwarp();
    }
  }
}

}  // namespace tilewise::support
