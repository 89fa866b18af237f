// Float32 and float16 products on AMX, which multiplies only bfloat16.
//
// A float32 is exactly the sum of three bfloat16 values, x0 + x1 + x2, each about 2^-8 of the one
// before. Of the nine products of two such sums, three are below float32's last place. The other
// six take 3/8 of the time of one product on the vector units. A float16 needs two planes, and
// four products.
//
// A granule of 32 elements becomes 16 words of the first plane, then 16 of the second, and so on.
// Word j holds the elements j and j + 16, so no value has to change lanes.
#pragma once

#include "cpu/isa/amx.h"

namespace tilewise::cpu {

template <class Unit, int kPlaneCount>
struct AmxPlanes : Avx512Floats<AmxPlanes<Unit, kPlaneCount>> {
  using V = AmxPlanes;
  using Vec = VectorOf<float, 16>::Type;
  using Bits = VectorOf<u32, 16>::Type;
  static constexpr int kPlanes = kPlaneCount;
  static constexpr int kPerWord = 2;
  static constexpr int kPairSpacing = kTileSide;

  // Only the upper half of each lane counts.
  struct Words {
    Vec planes[kPlanes];
  };

  // The first plane is cut off, which cannot overflow. The second is rounded, so that what the
  // products leave out has no bias.
  TILEWISE_INLINE static Words split(Vec x) {
    const Vec rest = x - upper_half(x);
    const auto second = V::template as<Vec>(V::template as<Bits>(rest) + 0x8000);
    if constexpr (kPlanes == 2) {
      return {{x, second}};
    } else {
      return {{x, second, rest - upper_half(second)}};
    }
  }

  TILEWISE_INLINE static Words words_across(const Vec* rows) {
    const Words first = split(rows[0]);
    Words words = split(rows[1]);
    TILEWISE_UNROLL
    for (int i = 0; i < kPlanes; ++i)
      words.planes[i] = V::upper_halves(first.planes[i], words.planes[i]);
    return words;
  }

  TILEWISE_INLINE static Words weights_to_words(const Vec* rows, Vec& /*rounded_sum*/) {
    return words_across(rows);
  }

  TILEWISE_INLINE static void store_across(Matrix<float> to, int row, int column, Words words) {
    TILEWISE_UNROLL
    for (int i = 0; i < kPlanes; ++i) V::store(to[word_of(row, i)] + column, words.planes[i]);
  }

  TILEWISE_INLINE static void store_along(float* row, int column, Vec x) {
    const bool is_upper = (column & kTileSide) != 0;
    const Words words = split(x);
    TILEWISE_UNROLL
    for (int i = 0; i < kPlanes; ++i) {
      const auto bits = V::template as<Bits>(words.planes[i]);
      _mm512_mask_storeu_epi16(row + word_of(column, i), is_upper ? 0xaaaaaaaa : 0x55555555,
                               V::template as<__m512i>(is_upper ? bits : bits >> 16));
    }
  }

  TILEWISE_INLINE static Words words_along(const Vec* two) { return words_across(two); }
  TILEWISE_INLINE static void store_words_along(float* row, int column, Words words) {
    TILEWISE_UNROLL
    for (int i = 0; i < kPlanes; ++i) V::store(row + word_of(column, i), words.planes[i]);
  }
  TILEWISE_INLINE static Words cross(Words first, Words second, int half) {
    TILEWISE_UNROLL
    for (int i = 0; i < kPlanes; ++i) {
      second.planes[i] = half == 0 ? V::lower_halves(first.planes[i], second.planes[i])
                                   : V::upper_halves(first.planes[i], second.planes[i]);
    }
    return second;
  }

 private:
  TILEWISE_INLINE static Vec upper_half(Vec x) {
    return V::template as<Vec>(V::template as<Bits>(x) & 0xffff0000);
  }
  TILEWISE_INLINE static i64 word_of(u32 element, int plane) {
    return element % kTileSide + i64{element / (2 * kTileSide) * kPlanes + plane} * kTileSide;
  }
};

template <class V>
void pack_planes_along(const Rows& rows, int count, Matrix<float> packed) {
  with_key_element<V>(rows.dtype, [&]<class E>(E) {
    E::template read<2>(rows, count,
                        [=](int row, int column, auto first, auto second) TILEWISE_INLINE_LAMBDA {
                          const typename V::Vec two[] = {E::decode(first), E::decode(second)};
                          V::store_words_along(packed[row], column, V::words_along(two));
                        });
  });
}

template <class V>
void pack_planes_across(const Rows& rows, int count, Matrix<float> packed) {
  with_key_element<V>(rows.dtype, [&]<class E>(E) {
    E::read_pairs(rows, count,
                  [=](int row, int column, auto first, auto second) TILEWISE_INLINE_LAMBDA {
                    const typename V::Vec pair[] = {E::decode(first), E::decode(second)};
                    V::store_across(packed, row, column, V::words_across(pair));
                  });
  });
}

// Finished tiles that have yet to join C. Sums start from zero, which keeps long ones accurate.
template <class V>
struct PendingSums {
  static constexpr int kSide = 2 * kTileSide;
  alignas(64) float values[kSide][kSide];
  int row = 0;
  int column = 0;
  int rows = 0;
  int columns = 0;

  TILEWISE_INLINE void add_to(const Product<float>& product) const {
    const Matrix<float> c = product.c.from(row, column);
    for (int lane = 0; lane < columns; lane += V::kLanes) {
      const auto rescale = product.rescale ? V::load(product.rescale + column + lane) : V::splat(1);
      for (int first = 0; first < rows; first += kTileSide) {
        TILEWISE_UNROLL
        for (int i = first; i < first + kTileSide; ++i) {
          V::store(c[i] + lane, V::fma(V::load(c[i] + lane), rescale, V::load(values[i] + lane)));
        }
      }
    }
  }
};

template <class Unit, int kPlanes>
void multiply_planes(const Product<float>& given) {
  using V = AmxPlanes<Unit, kPlanes>;
  const Product<float> product = given;
  PendingSums<V> pending;
  for_each_tile_block<Unit, kPlanes>(
      product, [&](auto tiles, int row, int column) TILEWISE_INLINE_LAMBDA {
        if (product.is_c_far) tiles.fetch(product.c.from(row, column));
        tiles.zero();
        for (int word = 0; word < product.depth; word += kPlanes * kTileSide) {
          tiles.add_granule([] {});
          fetch_some<V>(product.upcoming);
        }
        if (!product.accumulate) return tiles.store(product.c.from(row, column));
        pending.add_to(product);  // While the tile unit works.
        tiles.store({pending.values[0], pending.kSide});
        pending.row = row;
        pending.column = column;
        pending.rows = tiles.kRows * kTileSide;
        pending.columns = tiles.kColumns * kTileSide;
      });
  pending.add_to(product);
}

}  // namespace tilewise::cpu
