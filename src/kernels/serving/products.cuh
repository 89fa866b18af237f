// One warp's products with 16-bit or float8 keys and values in shared memory.
//
// Float8 is widened to float16 on its way from ldmatrix to the product. A lane's register then
// holds four adjacent columns where the product expects two pairs, eight apart. Sums over columns
// do not care, if the queries are put in the same order. Outputs come out in that order.
#pragma once

#include "kernels/common/tile.cuh"
#include "kernels/ptx/warp_mma.cuh"

namespace tilewise::serving {

// The four matrices of 16 rows by 32 bytes, starting `step` times 32 bytes into the rows.
template <bool kTransposed, int kRows, int kColumns>
TILEWISE_DEVICE NarrowFragment<16> read_step(Tile<kRows, kColumns>& tile, int first_row, int step) {
  const u32 address = WarpRows{&tile.rows[0][first_row], ptx::lane()}.matrix_row(step % 4) +
                      step / 4 * tile.kPanelBytes;
  NarrowFragment<16> matrices;
  if constexpr (kTransposed) {
    ptx::load_transposed(matrices.registers, address);
  } else {
    ptx::load_matrices(matrices.registers, address);
  }
  return matrices;
}

// Q K^T, for 16 rows and kKeys keys.
template <DType kType, bool kFloat8, int kKeys, int kRows, int kDepth, class KeyTile>
TILEWISE_DEVICE Fragment<kKeys> dot_products(Tile<kRows, kDepth>& q, int first_row, KeyTile& k,
                                             int first_key) {
  Fragment<kKeys> sums[2] = {};  // With few keys, two chains of products hide each other's latency.
  constexpr int kChains = kKeys > 16 ? 1 : 2;
  unrolled<kDepth / (kFloat8 ? 32 : 16)>([&](int step) {
    NarrowFragment<16> a[2];
    unrolled<kFloat8 ? 2 : 1>(
        [&](int i) { a[i] = read_step<false>(q, first_row, kFloat8 ? 2 * step + i : step); });
    unrolled<kKeys / 16>([&](int keys) {
      const NarrowFragment<16> b = read_step<false>(k, first_key + 16 * keys, step);
      float* const d = sums[step % kChains].registers + 8 * keys;
      if constexpr (kFloat8) {
        unrolled<4>([&](int i) {
          const ptx::FourHalves wide = ptx::widen_float8(b.registers[i]);
          ptx::mma<kType>(d + 4 * (i % 2), a[i / 2].registers, wide.low, wide.high);
        });
      } else {
        unrolled<2>([&](int i) {
          ptx::mma<kType>(d + 4 * i, a[0].registers, b.registers[i], b.registers[i + 2]);
        });
      }
    });
  });
  if constexpr (kChains > 1) sums[0].each([&](float& x, Place at) { x += sums[1][at]; });
  return sums[0];
}

// O += P V, over V's columns from `first_column` on.
template <DType kType, bool kFloat8, int kColumns, int kKeys, class ValueTile>
TILEWISE_DEVICE void add_values(Fragment<kColumns>& o, const NarrowFragment<kKeys>& p, ValueTile& v,
                                int first_key, int first_column) {
  constexpr int kStepColumns = kFloat8 ? 32 : 16;
  unrolled<kKeys / 16>([&](int keys) {
    unrolled<kColumns / kStepColumns>([&](int step) {
      const auto b = read_step<true>(v, first_key + 16 * keys,
                                     static_cast<u32>(first_column) / kStepColumns + step);
      const u32* const a = p.sixteen_columns(keys);
      float* const d = o.registers + step * kStepColumns / 2;
      unrolled<2>([&](int i) {
        if constexpr (kFloat8) {
          // Two columns of two keys, sorted by column.
          const auto early = ptx::widen_float8(__byte_perm(b.registers[2 * i], 0, 0x3120));
          const auto late = ptx::widen_float8(__byte_perm(b.registers[2 * i + 1], 0, 0x3120));
          ptx::mma<kType>(d + 8 * i, a, early.low, late.low);
          ptx::mma<kType>(d + 8 * i + 4, a, early.high, late.high);
        } else {
          ptx::mma<kType>(d + 4 * i, a, b.registers[2 * i], b.registers[2 * i + 1]);
        }
      });
    });
  });
}

// Of every 16 columns of an output row, a lane has four: two pairs. Quads are numbered along the
// row.
template <bool kFloat8>
struct OutputQuad {
  template <int kColumns>
  static TILEWISE_DEVICE float4 of(const Fragment<kColumns>& o, int r, int sixteen) {
    const float* const x = o.registers + 8 * sixteen + 2 * r;
    return kFloat8 ? float4{x[0], x[4], x[1], x[5]} : float4{x[0], x[1], x[4], x[5]};
  }

  static constexpr int column(int quad, int pair) {
    return kFloat8 ? 4 * quad + 2 * pair : quad / 4 * 16 + quad % 4 * 2 + 8 * pair;
  }
};

// Makes a row of queries ready for float8 keys, in place. Eight adjacent lanes share the row.
// bfloat16 fits float16 once a power of two is taken out of it, which is returned.
template <DType kType, int kRows, int kColumns>
TILEWISE_DEVICE float match_float8_keys(Tile<kRows, kColumns>& tile, int row) {
  const auto chunk = [&](int i) -> uint4& { return tile.rows[i / 8][row].chunks[i % 8 ^ row % 8]; };
  u32 exponent = 15;
  if constexpr (kType == DType::kBFloat16) {
    u32 largest = 0;
    for (int i = ptx::lane() % 8; i < kColumns / 8; i += 8) {
      const uint4 x = chunk(i);
      const u32 pairs[] = {x.x, x.y, x.z, x.w};
      for (const u32 pair : pairs)
        largest = greater(largest, greater(pair >> 23 & 0xff, pair >> 7 & 0xff));
    }
    unrolled<3>([&](int i) {
      largest = greater(largest, __shfl_xor_sync(ptx::kWholeWarp, largest, 1 << i));
    });
    exponent = clamp(largest, 15u, 254u);
  }
  const float up =
      __uint_as_float((127 + 141 - exponent) << 23);  // The largest is then below 2^15.
  const auto convert = [&](u32 pair) {
    if constexpr (kType == DType::kFloat16) return pair;
    return ptx::pack<DType::kFloat16>(ptx::widen<kType>(pair) * up,
                                      ptx::widen<kType>(pair >> 16) * up);
  };
  for (int i = ptx::lane() % 8 * 2; i < kColumns / 8; i += 16) {
    const uint4 low = chunk(i);
    const uint4 high = chunk(i + 1);
    chunk(i) = {convert(low.x), convert(low.z), convert(high.x), convert(high.z)};
    chunk(i + 1) = {convert(low.y), convert(low.w), convert(high.y), convert(high.w)};
  }
  return kType == DType::kFloat16 ? 1 : __uint_as_float((exponent - 14) << 23);
}

}  // namespace tilewise::serving
