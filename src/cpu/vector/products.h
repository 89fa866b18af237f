// The matrix product behind all seven of attention's: two forward and five backward.
#pragma once

#include "cpu/kernels.h"
#include "cpu/vector/vectors.h"

namespace tilewise::cpu {

// No more cache lines at once than a core can have in flight.
template <class V>
TILEWISE_INLINE void fetch_some(Upcoming* upcoming) {
  constexpr int kLines = 16;
  if (upcoming == nullptr || upcoming->next == upcoming->end) return;
  Upcoming::Run run = *upcoming->next;
  for (int lines = 0; lines < kLines && run.rows > 0;) {
    for (int byte = 0; byte < run.row_bytes; byte += 64, ++lines) V::prefetch(run.start + byte);
    if (--run.rows > 0) run.start += run.step;
  }
  *upcoming->next = run;
  if (run.rows == 0) ++upcoming->next;
}

// One tile of C, held in registers. Each step loads kVectors of B and broadcasts kRows words of A.
// Past the `rows` that there are, the last is repeated. The sums start from zero and join C at the
// end, which keeps long sums accurate.
template <class V, int kRows, int kVectors>
TILEWISE_INLINE void multiply_tile(const Product<typename V::Real>& product, int row, int rows,
                                   int column) {
  using Real = typename V::Real;
  using Vec = typename V::Vec;
  Vec sums[kRows][kVectors] = {};
  const auto for_each_sum = [&](auto visit) TILEWISE_INLINE_LAMBDA {
    const Matrix<Real> c = product.c.from(row, column);
    TILEWISE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      if (i == rows) break;
      TILEWISE_UNROLL
      for (int j = 0; j < kVectors; ++j) visit(sums[i][j], c[i] + j * V::kLanes, j * V::kLanes);
    }
  };
  fetch_some<V>(product.upcoming);
  if (product.is_c_far) for_each_sum([](Vec, Real* c, int) { V::prefetch_to_write(c); });

  LeftOperand<Real> a = product.a.from(row, 0);
  Matrix<Real> b = product.b.from(0, column);
  for (int step = product.depth; step > 0; --step, a = a.from(0, 1), b = b.from(1)) {
    Vec right[kVectors];
    TILEWISE_UNROLL
    for (int j = 0; j < kVectors; ++j) right[j] = V::load(b.data + j * V::kLanes);
    TILEWISE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Vec left = V::splat(a.data[lesser(i, rows - 1) * a.row_stride]);
      TILEWISE_UNROLL
      for (int j = 0; j < kVectors; ++j) sums[i][j] = V::multiply_add(left, right[j], sums[i][j]);
    }
  }

  if (product.accumulate && product.rescale) {
    for_each_sum([rescale = product.rescale + column](Vec& sum, Real* c, int lane) {
      sum = V::fma(V::load(c), V::load(rescale + lane), sum);
    });
  } else if (product.accumulate) {
    for_each_sum([](Vec& sum, Real* c, int) { sum += V::load(c); });
  }
  for_each_sum([](Vec sum, Real* c, int) { V::store(c, sum); });
}

// Six rows at a time, and fours where that wastes less. Fewer sums would wait for each other.
// Inlined, its loops would run out of registers for their addresses.
template <class V, int kVectors>
[[gnu::noinline]] void multiply_strip(const Product<typename V::Real>& product, int column) {
  int row = 0;
  for (int left = product.rows; left == 6 || left > 8; left -= 6, row += 6) {
    multiply_tile<V, 6, kVectors>(product, row, 6, column);
  }
  for (; row < product.rows; row += 4) {
    multiply_tile<V, 4, kVectors>(product, row, lesser(product.rows - row, 4), column);
  }
}

// Likewise, the last two strips share their columns rather than leave the last a single vector.
template <class V, int kVectors = V::kTileVectors>
void multiply_from(const Product<typename V::Real>& product, int column) {
  for (;; column += kVectors * V::kLanes) {
    const int left = ceil_div(greater(product.columns - column, 0), V::kLanes);
    if (left < kVectors || (kVectors > 2 && left == kVectors + 1)) break;
    multiply_strip<V, kVectors>(product, column);
  }
  if constexpr (kVectors > 1) multiply_from<V, kVectors - 1>(product, column);
}

// A deep product goes in slices: the error of a chain of additions grows with its length.
template <class V>
void multiply(const Product<typename V::Real>& product) {
  auto slice = product;
  for (int word = 0; word == 0 || word < product.depth; word += product.chain) {
    slice.a = product.a.from(0, word);
    slice.b = product.b.from(word);
    slice.depth = lesser(product.chain, product.depth - word);
    multiply_from<V>(slice, 0);
    slice.accumulate = true;
    slice.rescale = nullptr;
  }
}

}  // namespace tilewise::cpu
