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
// The sums start from zero and join C at the end, which keeps long sums accurate.
template <class V, int kRows, int kVectors>
TILEWISE_INLINE void multiply_tile(const Product<typename V::Real>& product, int row, int column) {
  fetch_some<V>(product.upcoming);
  if (product.is_c_far) {
    TILEWISE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      TILEWISE_UNROLL
      for (int j = 0; j < kVectors; ++j)
        V::prefetch_to_write(product.c[row + i] + column + j * V::kLanes);
    }
  }
  typename V::Vec sums[kRows][kVectors] = {};
  const auto [a_data, a_row_stride, a_depth_stride] = product.a;
  const auto* a = a_data + row * a_row_stride;
  const auto* b = product.b.data + column;
  for (int step = product.depth; step > 0; --step, a += a_depth_stride, b += product.b.stride) {
    typename V::Vec right[kVectors];
    TILEWISE_UNROLL
    for (int j = 0; j < kVectors; ++j) right[j] = V::load(b + j * V::kLanes);
    TILEWISE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const auto left = V::splat(a[i * a_row_stride]);
      TILEWISE_UNROLL
      for (int j = 0; j < kVectors; ++j) sums[i][j] = V::multiply_add(left, right[j], sums[i][j]);
    }
  }

  const auto c = product.c.from(row, column);
  if (product.accumulate) {
    TILEWISE_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      const int lane = j * V::kLanes;
      const auto rescale = product.rescale ? V::load(product.rescale + column + lane) : V::splat(1);
      TILEWISE_UNROLL
      for (int i = 0; i < kRows; ++i)
        sums[i][j] = V::fma(V::load(c[i] + lane), rescale, sums[i][j]);
    }
  }
  TILEWISE_UNROLL
  for (int i = 0; i < kRows; ++i) {
    TILEWISE_UNROLL
    for (int j = 0; j < kVectors; ++j) V::store(c[i] + j * V::kLanes, sums[i][j]);
  }
}

// Six rows at a time, and fours where that avoids ending on single rows.
template <class V, int kVectors>
void multiply_strip(const Product<typename V::Real>& product, int column) {
  const int rows = product.rows;
  int row = 0;
  for (; rows - row >= 6 && rows - row != 8; row += 6) {
    multiply_tile<V, 6, kVectors>(product, row, column);
  }
  for (; rows - row >= 4; row += 4) multiply_tile<V, 4, kVectors>(product, row, column);
  for (; row < rows; ++row) multiply_tile<V, 1, kVectors>(product, row, column);
}

template <class V, int kVectors = V::kTileVectors>
void multiply_from(const Product<typename V::Real>& product, int column) {
  for (; product.columns - column > (kVectors - 1) * V::kLanes; column += kVectors * V::kLanes) {
    multiply_strip<V, kVectors>(product, column);
  }
  if constexpr (kVectors > 1) multiply_from<V, kVectors - 1>(product, column);
}

// A deep product goes in slices: the error of one long chain of additions grows with its length,
// and a slice of B stays in the first-level cache.
template <class V>
void multiply(const Product<typename V::Real>& product) {
  constexpr int kSlice = 128;
  auto slice = product;
  for (int word = 0; word == 0 || word < product.depth; word += kSlice) {
    slice.a.data = product.a.data + word * product.a.depth_stride;
    slice.b = product.b.from(word);
    slice.depth = lesser(kSlice, product.depth - word);
    multiply_from<V>(slice, 0);
    slice.accumulate = true;
    slice.rescale = nullptr;
  }
}

}  // namespace tilewise::cpu
