// Products on AMX's eight tile registers, each of 16 x 16 words.
//
// `Unit` supplies the instructions: load<t>, store<t>, zero<t> and multiply_add<c, a, b>.
#pragma once

#include "cpu/isa/bfloat16_pairs.h"
#include "cpu/vector/products.h"

namespace tilewise::cpu {

constexpr int kTileSide = 16;

template <class Unit>
struct AmxPairs : Bfloat16Pairs<AmxPairs<Unit>> {
  // Rescaling the output is a pass of its own here, so it waits until a weight would pass e^4.
  static constexpr float kMaxSlack = 4;

  // The bfloat16 vector instructions are slow on these processors, so weights are rounded as
  // integers. A NaN that this loses still reaches the output through the exact sum.
  using Vec = VectorOf<float, 16>::Type;
  static Vec weights_to_words(const Vec* rows, Vec& rounded_sum) {
    using Bits = VectorOf<u32, 16>::Type;
    const Bits even = (__builtin_bit_cast(Bits, rows[0]) + 0x8000) & 0xffff0000;
    const Bits odd = (__builtin_bit_cast(Bits, rows[1]) + 0x8000) & 0xffff0000;
    rounded_sum += __builtin_bit_cast(Vec, even) + __builtin_bit_cast(Vec, odd);
    return __builtin_bit_cast(Vec, even >> 16 | odd);
  }
};

template <class Unit>
TILEWISE_INLINE void fetch_next_tiles(const Product<float>& product, int row, int column) {
  constexpr int kSide = 2 * kTileSide;
  const bool ends_row = product.columns - column <= kSide;
  if (ends_row && product.rows - row <= kSide) return;
  const auto next = ends_row ? product.c.from(row + kSide) : product.c.from(row, column + kSide);
  for (int i = 0; i < kSide; ++i) {
    AmxPairs<Unit>::prefetch_to_write(next[i]);
    AmxPairs<Unit>::prefetch_to_write(next[i] + kTileSide);
  }
}

// Up to 2 x 2 tiles of C in registers 0 to 3, with A in 4 and 5, and B in 6 and 7.
template <class Unit, int kRows, int kColumns>
TILEWISE_INLINE void multiply_tiles(const Product<float>& product, int row, int column) {
  const auto for_each_tile = [c = product.c.from(row, column)](auto visit) {
    using std::integral_constant;
    visit(integral_constant<int, 0>{}, c);
    if constexpr (kColumns == 2) visit(integral_constant<int, 1>{}, c.from(0, kTileSide));
    if constexpr (kRows == 2) visit(integral_constant<int, 2>{}, c.from(kTileSide));
    if constexpr (kRows * kColumns == 4) {
      visit(integral_constant<int, 3>{}, c.from(kTileSide, kTileSide));
    }
  };
  if (product.accumulate) {
    if (product.is_c_far) fetch_next_tiles<Unit>(product, row, column);
    for_each_tile([]<class T>(T, auto c) { Unit::template load<T::value>(c.data, c.stride); });
  } else {
    for_each_tile([]<class T>(T, auto) { Unit::template zero<T::value>(); });
  }

  const i64 a_stride = product.a.row_stride;
  const i64 b_stride = product.b.stride;
  const float* a = product.a.data + row * a_stride;
  const float* b = product.b.data + column;
  for (int left = product.depth; left > 0; left -= kTileSide) {
    Unit::template load<4>(a, a_stride);
    Unit::template load<6>(b, b_stride);
    Unit::template multiply_add<0, 4, 6>();
    if constexpr (kColumns == 2) {
      Unit::template load<7>(b + kTileSide, b_stride);
      Unit::template multiply_add<1, 4, 7>();
    }
    if constexpr (kRows == 2) {
      Unit::template load<5>(a + kTileSide * a_stride, a_stride);
      Unit::template multiply_add<2, 5, 6>();
      if constexpr (kColumns == 2) Unit::template multiply_add<3, 5, 7>();
    }
    a += kTileSide;
    b += kTileSide * b_stride;
  }
  fetch_some<AmxPairs<Unit>>(product.upcoming);
  for_each_tile([]<class T>(T, auto c) { Unit::template store<T::value>(c.data, c.stride); });
}

template <class Unit, int kRows>
TILEWISE_INLINE void multiply_tile_rows(const Product<float>& product, int row) {
  int column = 0;
  for (; product.columns - column > kTileSide; column += 2 * kTileSide) {
    multiply_tiles<Unit, kRows, 2>(product, row, column);
  }
  if (column < product.columns) multiply_tiles<Unit, kRows, 1>(product, row, column);
}

template <class V>
void rescale_columns(const Product<float>& product) {
  const Matrix<float> c = product.c;
  const int rows = product.rows;
  for (int column = 0; column < product.columns; column += V::kLanes) {
    const auto rescale = V::load(product.rescale + column);
    if (_mm512_cmpneq_ps_mask(rescale, V::splat(1)) == 0) continue;
    for (int row = 0; row < rows; ++row) {
      V::store(c[row] + column, V::load(c[row] + column) * rescale);
    }
  }
}

// Rows and columns are rounded up to whole tiles.
template <class Unit>
void multiply_on_tiles(const Product<float>& given) {
  const Product<float> product = given;
  if (product.accumulate && product.rescale) rescale_columns<AmxPairs<Unit>>(product);
  int row = 0;
  for (; product.rows - row > kTileSide; row += 2 * kTileSide) {
    multiply_tile_rows<Unit, 2>(product, row);
  }
  if (row < product.rows) multiply_tile_rows<Unit, 1>(product, row);
}

template <class Unit>
KernelSet tile_kernels() {
  KernelSet set = paired_kernels<AmxPairs<Unit>>(multiply_on_tiles<Unit>);
  Kernels<float>& kernels = set.bfloat16;
  kernels.granule = 2 * kTileSide;
  kernels.key_block = 128;
  kernels.needs_contiguous_depth = true;
  kernels.enter = Unit::configure;
  kernels.leave = Unit::release;
  return set;
}

}  // namespace tilewise::cpu
