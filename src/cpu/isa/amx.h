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
};

// Up to 2 x 2 tiles of C in registers 0 to 3, with A in 4 and 5, and B in 6 and 7.
template <class Unit, int kRows, int kColumns>
struct TileBlock {
  TILEWISE_INLINE static void begin(Matrix<float> c, bool accumulate) {
    if (accumulate) {
      each(c, []<class T>(T, auto tile) { Unit::template load<T::value>(tile.data, tile.stride); });
    } else {
      each(c, []<class T>(T, auto) { Unit::template zero<T::value>(); });
    }
  }

  // Adds the product of 16 words of depth, from `word` on.
  TILEWISE_INLINE static void add(const Product<float>& product, int row, int column, int word) {
    const i64 a_stride = product.a.row_stride;
    const float* a = product.a.data + row * a_stride + word;
    const auto b = product.b.from(word, column);
    Unit::template load<4>(a, a_stride);
    Unit::template load<6>(b.data, b.stride);
    Unit::template multiply_add<0, 4, 6>();
    if constexpr (kColumns == 2) {
      Unit::template load<7>(b.data + kTileSide, b.stride);
      Unit::template multiply_add<1, 4, 7>();
    }
    if constexpr (kRows == 2) {
      Unit::template load<5>(a + kTileSide * a_stride, a_stride);
      Unit::template multiply_add<2, 5, 6>();
      if constexpr (kColumns == 2) Unit::template multiply_add<3, 5, 7>();
    }
  }

  TILEWISE_INLINE static void end(Matrix<float> c) {
    each(c, []<class T>(T, auto tile) { Unit::template store<T::value>(tile.data, tile.stride); });
  }

  TILEWISE_INLINE static void multiply(const Product<float>& product, int row, int column) {
    begin(product.c.from(row, column), product.accumulate);
    for (int word = 0; word < product.depth; word += kTileSide) add(product, row, column, word);
    fetch_some<AmxPairs<Unit>>(product.upcoming);
    end(product.c.from(row, column));
  }

 private:
  template <class Visit>
  TILEWISE_INLINE static void each(Matrix<float> c, Visit visit) {
    using std::integral_constant;
    visit(integral_constant<int, 0>{}, c);
    if constexpr (kColumns == 2) visit(integral_constant<int, 1>{}, c.from(0, kTileSide));
    if constexpr (kRows == 2) visit(integral_constant<int, 2>{}, c.from(kTileSide));
    if constexpr (kRows * kColumns == 4) {
      visit(integral_constant<int, 3>{}, c.from(kTileSide, kTileSide));
    }
  }
};

template <class Unit, int kRows>
TILEWISE_INLINE void multiply_tile_rows(const Product<float>& product, int row) {
  int column = 0;
  for (; product.columns - column > kTileSide; column += 2 * kTileSide) {
    TileBlock<Unit, kRows, 2>::multiply(product, row, column);
  }
  if (column < product.columns) TileBlock<Unit, kRows, 1>::multiply(product, row, column);
}

template <class V>
void rescale_columns(const Product<float>& product, Interval columns) {
  if (!product.accumulate || product.rescale == nullptr) return;
  const Matrix<float> c = product.c;
  const int rows = product.rows;
  for (int column = columns.begin; column < columns.end; column += V::kLanes) {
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
  rescale_columns<AmxPairs<Unit>>(product, {0, product.columns});
  int row = 0;
  for (; product.rows - row > kTileSide; row += 2 * kTileSide) {
    multiply_tile_rows<Unit, 2>(product, row);
  }
  if (row < product.rows) multiply_tile_rows<Unit, 1>(product, row);
}

// Half a panel's columns of a product, in small pieces that vector work can go between.
template <class Unit>
class HalfProduct {
 public:
  static constexpr int kColumns = 2 * kTileSide;

  // It is spread over this many calls of operator().
  TILEWISE_INLINE HalfProduct(const Product<float>& product, int half, int calls = 0)
      : product_(product),
        column_(half * kColumns),
        period_(greater(1, calls / (product.rows / kColumns * (product.depth / kTileSide + 1)))) {
    rescale_columns<AmxPairs<Unit>>(product, {column_, column_ + kColumns});
  }

  TILEWISE_INLINE void operator()() {
    if (--wait_ > 0) return;
    wait_ = period_;
    if (row_ < product_.rows) advance();
  }

  TILEWISE_INLINE void finish() {
    while (row_ < product_.rows) advance();
  }

 private:
  using Block = TileBlock<Unit, 2, 2>;

  TILEWISE_INLINE void advance() {
    const auto c = product_.c.from(row_, column_);
    if (word_ == 0) Block::begin(c, product_.accumulate);
    if (word_ < product_.depth) {
      Block::add(product_, row_, column_, word_);
      word_ += kTileSide;
      return;
    }
    fetch_some<AmxPairs<Unit>>(product_.upcoming);
    Block::end(c);
    word_ = 0;
    row_ += 2 * kTileSide;
  }

  const Product<float>& product_;
  int column_;
  int period_;
  int wait_ = 0;
  int row_ = 0;
  int word_ = 0;
};

// As in FlashAttention-3, one half of the queries' softmax runs during the other half's product.
template <class Unit>
bool overlapped_step(const Product<float>& scores, const ScoreTile<float>& tile,
                     const DropoutTile& dropout, SoftmaxLanes<float>& lanes,
                     const Product<float>& outputs) {
  constexpr int kHalf = HalfProduct<Unit>::kColumns;
  if (tile.queries != kPanelRows || outputs.rows == 0 || outputs.rows % kHalf != 0) return false;
  HalfProduct<Unit>(scores, 0).finish();
  for (int half = 0; half < 2; ++half) {
    HalfProduct<Unit> other(half == 0 ? scores : outputs, 1 - half, tile.keys);
    for (int lane = half * kHalf; lane < (half + 1) * kHalf; lane += kTileSide) {
      softmax_column<AmxPairs<Unit>>(tile, dropout, lanes, lane, other);
    }
    other.finish();
  }
  HalfProduct<Unit>(outputs, 1).finish();
  return true;
}

template <class Unit>
KernelSet tile_kernels() {
  KernelSet set = paired_kernels<AmxPairs<Unit>>(multiply_on_tiles<Unit>);
  Kernels<float>& kernels = set.bfloat16;
  kernels.granule = 2 * kTileSide;
  kernels.key_block = 128;
  kernels.needs_contiguous_depth = true;
  kernels.overlapped_step = overlapped_step<Unit>;
  kernels.enter = Unit::configure;
  kernels.leave = Unit::release;
  return set;
}

}  // namespace tilewise::cpu
