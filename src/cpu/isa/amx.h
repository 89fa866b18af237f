// Products on AMX's eight tile registers, each of 16 x 16 words.
//
// `Unit` supplies the instructions: load, stream, store, zero and multiply_add.
#pragma once

#include "cpu/isa/bfloat16_pairs.h"
#include "cpu/vector/products.h"

namespace tilewise::cpu {

constexpr int kTileSide = 16;

template <class Unit>
struct AmxPairs : Bfloat16Pairs<AmxPairs<Unit>> {
  using V = AmxPairs;
  using Vec = VectorOf<float, 16>::Type;
  using Bits = VectorOf<u32, 16>::Type;
  using Words = Vec;

  // Rescaling the output is a pass of its own here, so it waits until a weight would pass e^4.
  static constexpr float kMaxSlack = 4;
  static constexpr int kPlanes = 1;  // See amx_planes.h.

  // The bfloat16 vector instructions are slow on these processors, so weights are rounded as
  // integers. A NaN that this loses still reaches the output through the exact sum.
  static Vec weights_to_words(const Vec* rows, Vec& rounded_sum) {
    const auto rounded = [](Vec x) {
      return __builtin_bit_cast(Vec, (__builtin_bit_cast(Bits, x) + 0x8000) & 0xffff0000);
    };
    rounded_sum += rounded(rows[0]) + rounded(rows[1]);
    return V::upper_halves(rounded(rows[0]), rounded(rows[1]));
  }

  // The words of 32 elements along a row.
  static Words words_along(const Vec* two) {
    return V::template as<Vec>(_mm512_cvtne2ps_pbh(two[1], two[0]));
  }
  static void store_words_along(float* row, u32 column, Words words) {
    V::store(row + column / 2, words);
  }
  // From those of two rows, the words across them for one half of the elements.
  static Words cross(Words first, Words second, int half) {
    constexpr Bits kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Bits element = kLane + half * kTileSide;
    return V::template as<Vec>(_mm512_permutex2var_epi16(
        V::template as<__m512i>(first), V::template as<__m512i>(element | (element + 32) << 16),
        V::template as<__m512i>(second)));
  }
};

// Up to 2 x 2 tiles of C in registers 0 to 3, with A in 4 and 5, and B in 6 and 7.
// A is streamed past the first-level cache. So is B, unless it is to be kept for the next rows.
template <class Unit, int kPlanes, int kRowTiles, int kColumnTiles, bool kKeepsRight = kPlanes == 1>
class TileBlock {
 public:
  static constexpr int kRows = kRowTiles;
  static constexpr int kColumns = kColumnTiles;

  TILEWISE_INLINE TileBlock(const Product<float>& product, int row, int column)
      : a_{product.a.data + row * product.a.row_stride, product.a.row_stride},
        b_{product.b.data + column, product.b.stride} {}

  TILEWISE_INLINE static void zero() {
    for_each({}, []<class T>(T, Matrix<float>) { Unit::template zero<T::value>(); });
  }
  TILEWISE_INLINE static void load(Matrix<float> c) {
    for_each(c, []<class T>(T, auto at) { Unit::template load<T::value>(at.data, at.stride); });
  }
  TILEWISE_INLINE static void store(Matrix<float> c) {
    for_each(c, []<class T>(T, auto at) { Unit::template store<T::value>(at.data, at.stride); });
  }
  TILEWISE_INLINE static void fetch(Matrix<float> c) {
    for (int i = 0; i < kRows * kTileSide; ++i) {
      for (int j = 0; j < kColumns; ++j) AmxPairs<Unit>::prefetch_to_write(c[i] + j * kTileSide);
    }
  }

  // All the products of one granule's planes. From each to the next, only one side is loaded anew.
  // It calls pause() kPauses times.
  static constexpr int kPauses = 4 * kPlanes;
  TILEWISE_INLINE void add_granule(auto pause) {
    with_both(kPlanes - 1, 0, pause);
    if constexpr (kPlanes > 1) {
      if constexpr (kPlanes == 3) with_left(1, pause);
      with_left(0, pause);
      if constexpr (kPlanes == 3) with_right(2, pause);
      with_right(1, pause);
      with_left(1, pause);
    }
    a_ = a_.from(0, kPlanes * kTileSide);
    b_ = b_.from(kPlanes * kTileSide);
  }

 private:
  // C += A B, after loading one side or both from so many tiles further along the sum.
  TILEWISE_INLINE void with_both(int left, int right, auto pause) const {
    load_left<0>(left);
    load_right<0>(right);
    multiply_add<0, 0>();
    if constexpr (kPlanes == 1) pause();
    load_right<1>(right);
    multiply_add<0, 1>();
    pause();
    load_left<1>(left);
    multiply_add<1, 0>();
    if constexpr (kPlanes == 1) pause();
    multiply_add<1, 1>();
    pause();
  }
  TILEWISE_INLINE void with_left(int step, auto pause) const {
    load_left<0>(step);
    multiply_add<0, 0>();
    multiply_add<0, 1>();
    pause();
    load_left<1>(step);
    multiply_add<1, 0>();
    multiply_add<1, 1>();
    pause();
  }
  TILEWISE_INLINE void with_right(int step, auto pause) const {
    load_right<0>(step);
    multiply_add<0, 0>();
    multiply_add<1, 0>();
    pause();
    load_right<1>(step);
    multiply_add<0, 1>();
    multiply_add<1, 1>();
    pause();
  }

  template <class Visit>
  TILEWISE_INLINE static void for_each(Matrix<float> c, Visit visit) {
    using std::integral_constant;
    const auto at = [c](int i, int j) { return c.data ? c.from(i * kTileSide, j * kTileSide) : c; };
    visit(integral_constant<int, 0>{}, c);
    if constexpr (kColumns == 2) visit(integral_constant<int, 1>{}, at(0, 1));
    if constexpr (kRows == 2) visit(integral_constant<int, 2>{}, at(1, 0));
    if constexpr (kRows * kColumns == 4) visit(integral_constant<int, 3>{}, at(1, 1));
  }
  template <int kRow>
  TILEWISE_INLINE void load_left(int step) const {
    if constexpr (kRow < kRows) {
      Unit::template stream<4 + kRow>(a_[kRow * kTileSide] + step * kTileSide, a_.stride);
    }
  }
  template <int kColumn>
  TILEWISE_INLINE void load_right(int step) const {
    if constexpr (kColumn < kColumns) {
      constexpr auto kLoad =
          kKeepsRight ? Unit::template load<6 + kColumn> : Unit::template stream<6 + kColumn>;
      kLoad(b_[step * kTileSide] + kColumn * kTileSide, b_.stride);
    }
  }
  template <int kRow, int kColumn>
  TILEWISE_INLINE static void multiply_add() {
    if constexpr (kRow < kRows && kColumn < kColumns) {
      Unit::template multiply_add<2 * kRow + kColumn, 4 + kRow, 6 + kColumn>();
    }
  }

  Matrix<const float> a_, b_;
};

// Calls visit(TileBlock, row, column) for all of C, which is rounded up to whole tiles.
template <class Unit, int kPlanes, class Visit>
TILEWISE_INLINE void for_each_tile_block(const Product<float>& product, Visit visit) {
  const auto along_row = [&]<int kRows>(std::integral_constant<int, kRows>,
                                        int row) TILEWISE_INLINE_LAMBDA {
    int column = 0;
    for (; product.columns - column > kTileSide; column += 2 * kTileSide) {
      visit(TileBlock<Unit, kPlanes, kRows, 2>(product, row, column), row, column);
    }
    if (column < product.columns)
      visit(TileBlock<Unit, kPlanes, kRows, 1>(product, row, column), row, column);
  };
  int row = 0;
  for (; product.rows - row > kTileSide; row += 2 * kTileSide) {
    along_row(std::integral_constant<int, 2>{}, row);
  }
  if (row < product.rows) along_row(std::integral_constant<int, 1>{}, row);
}

template <class Unit>
TILEWISE_INLINE void fetch_next_block(const Product<float>& product, int row, int column) {
  constexpr int kSide = 2 * kTileSide;
  const bool ends_row = product.columns - column <= kSide;
  if (ends_row && product.rows - row <= kSide) return;
  TileBlock<Unit, 1, 2, 2>::fetch(ends_row ? product.c.from(row + kSide)
                                           : product.c.from(row, column + kSide));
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

template <class Unit>
void multiply_on_tiles(const Product<float>& given) {
  const Product<float> product = given;
  if (product.accumulate && product.rescale) rescale_columns<AmxPairs<Unit>>(product);
  for_each_tile_block<Unit, 1>(
      product, [&](auto tiles, int row, int column) TILEWISE_INLINE_LAMBDA {
        if (product.is_c_far) fetch_next_block<Unit>(product, row, column);
        product.accumulate ? tiles.load(product.c.from(row, column)) : tiles.zero();
        for (int word = 0; word < product.depth; word += kTileSide) {
          tiles.add_granule([] {});
          if (word % (4 * kTileSide) == 0) fetch_some<AmxPairs<Unit>>(product.upcoming);
        }
        tiles.store(product.c.from(row, column));
      });
}

}  // namespace tilewise::cpu
