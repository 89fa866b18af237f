// Products of tiles on the tensor cores. Each start_ function returns while its product runs.
#pragma once

#include "kernels/common/tile.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace tilewise::hopper {

template <class... Fragments>
TILEWISE_DEVICE void pin(Fragments&... fragments) {
  (unrolled<sizeof(fragments.registers) / 4>([&](int i) { ptx::pin(fragments.registers[i]); }),
   ...);
}

// Until all but the last `kStillRunning` products have ended. These fragments are then free to use.
template <int kStillRunning, class... Fragments>
TILEWISE_DEVICE void wait_for(Fragments&... fragments) {
  ptx::wgmma_wait<kStillRunning>();
  pin(fragments...);
}

// A warpgroup's 64 rows of a tile that is multiplied again and again. Leading panels can be held in
// registers, which spares shared memory's bandwidth.
template <int kRows, int kColumns, int kRegisterPanels = 0>
struct HeldSlab {
  static constexpr int kInRegisters = lesser(kRegisterPanels * kPanelColumns, kColumns);
  static constexpr bool kWhollyInRegisters = kInRegisters == kColumns;

  ptx::Descriptor shared;
  NarrowFragment<kInRegisters> leading;

  TILEWISE_DEVICE void hold(Tile<kRows, kColumns>& tile, int first_row, int warp) {
    shared = ptx::Descriptor::of(&tile.rows[0][first_row], 0);
    tile.read(leading, first_row + warp * kWarpRows);
  }
};

// From a tile's start to its columns [16 step, 16 step + 16).
template <int kRows>
constexpr u32 column_step_bytes(int step) {
  return step / 4 * kRows * sizeof(PanelRow) + step % 4 * 32;
}

constexpr u32 kRowStepBytes = 16 * sizeof(PanelRow);

// A left operand that sums some of the 8 bfloat16 in each of B's rows.
struct ColumnSum {
  NarrowFragment<16> ones;

  TILEWISE_DEVICE explicit ColumnSum(Interval columns) {
    const u32 pair = ptx::pack<DType::kBFloat16>(columns.contains(lane_column()) ? 1 : 0,
                                                 columns.contains(lane_column() + 1) ? 1 : 0);
    ones = {{pair, pair, 0, 0}};
  }
};

struct ProductOptions {
  bool again = false;  // The same product was started just before.
  // One more step, which adds these columns of `short_rows`[j] to every element of column j.
  const ColumnSum* plus = nullptr;
  const void* short_rows = nullptr;
};

// D = A B^T
template <DType kType, int kN, int kRows, int kDepth, int kRegisterPanels>
TILEWISE_DEVICE void start_a_bt(Fragment<kN>& d, const HeldSlab<kRows, kDepth, kRegisterPanels>& a,
                                const Tile<kN, kDepth>& b, const ProductOptions& options = {}) {
  using Wgmma = ptx::Wgmma<kN>;
  auto b_start = ptx::Descriptor::of(&b, 0);
  ptx::Descriptor a_start = a.shared;
  ptx::pin(a_start.low);  // Or every step's descriptor is hoisted, and takes two registers.
  if (options.again) {    // Or they are all kept from the first time.
    a_start.low = ptx::uniform(a_start.low);
    b_start.low = ptx::uniform(b_start.low);
  }
  ptx::wgmma_begin();
  unrolled<kDepth / 16>([&](int step) {
    const ptx::Descriptor b_step = b_start + column_step_bytes<kN>(step);
    if (16 * step < a.kInRegisters) {
      Wgmma::template run<kType, false>(d.registers, a.leading.sixteen_columns(step), b_step,
                                        step > 0);
    } else {
      Wgmma::template run<kType, false, false>(
          d.registers, a_start + column_step_bytes<kRows>(step), b_step, step > 0);
    }
  });
  if (options.plus != nullptr) {
    Wgmma::template run<DType::kBFloat16, false>(d.registers, options.plus->ones.registers,
                                                 ptx::Descriptor::of_short_rows(options.short_rows),
                                                 true);
  }
  ptx::wgmma_commit();
}

// D = A B, or D += A B, over B's columns from `first_panel` on.
template <DType kType, int kN, int kDepth, int kColumns>
TILEWISE_DEVICE void start_a_b(Fragment<kN>& d, NarrowFragment<kDepth>& a,
                               const Tile<kDepth, kColumns>& b, bool accumulate,
                               int first_panel = 0) {
  const auto b_start = ptx::Descriptor::of(b.rows[first_panel], b.kPanelBytes);
  ptx::wgmma_begin();
  unrolled<kDepth / 16>([&](int step) {
    ptx::Wgmma<kN>::template run<kType, true>(d.registers, a.sixteen_columns(step),
                                              b_start + step * kRowStepBytes,
                                              step > 0 || accumulate);
  });
  ptx::wgmma_commit();
}

// D = A^T B, for one panel of each.
template <DType kType, int kN, int kDepth>
TILEWISE_DEVICE void start_at_b(Fragment<kN>& d, const PanelRow (&a)[kDepth],
                                const PanelRow (&b)[kDepth]) {
  const auto a_start = ptx::Descriptor::of(a, 0);
  const auto b_start = ptx::Descriptor::of(b, 0);
  ptx::wgmma_begin();
  unrolled<kDepth / 16>([&](int step) {
    ptx::Wgmma<kN>::template run<kType, true, true>(d.registers, a_start + step * kRowStepBytes,
                                                    b_start + step * kRowStepBytes, step > 0);
  });
  ptx::wgmma_commit();
}

}  // namespace tilewise::hopper
