// A warp's 16 rows of a matrix, spread over its registers as the tensor cores want them.
//
// Lane l holds rows l / 4 and l / 4 + 8. Of every 8 columns it holds two, from column 2 (l % 4).
// The four lanes that share a row are a quad.
#pragma once

#include "kernels/ptx/math.cuh"

namespace tilewise {

TILEWISE_DEVICE int lane_row() { return ptx::lane() / 4; }
TILEWISE_DEVICE int lane_column() { return ptx::lane() % 4 * 2; }

// Where a register's element lies. Once loops are unrolled, these are constants.
struct Place {
  int index;

  static constexpr Place of(int row, int slot) { return {slot / 2 * 4 + row * 2 + slot % 2}; }

  constexpr int row() const { return index / 2 % 2; }                 // Of the lane's two.
  constexpr int slot() const { return index / 4 * 2 + index % 2; }    // Among the lane's columns.
  constexpr int column() const { return index / 4 * 8 + index % 2; }  // From lane_column().
};

// A value for each of the lane's two rows.
template <class T>
struct PerRow {
  T of[2];

  TILEWISE_DEVICE T& operator[](int row) { return of[row]; }
  TILEWISE_DEVICE const T& operator[](int row) const { return of[row]; }
};

template <int kCount, class Function>
TILEWISE_DEVICE void unrolled(Function function) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) function(i);
}

template <class Function>
TILEWISE_DEVICE void for_both_rows(Function function) {
  unrolled<2>(function);
}

// 16-bit elements in pairs: the left operand of a product.
template <int kColumns>
struct NarrowFragment {
  u32 registers[greater(kColumns / 4, 1)];

  TILEWISE_DEVICE const u32* sixteen_columns(int step) const { return registers + 4 * step; }
  TILEWISE_DEVICE u32* sixteen_columns(int step) { return registers + 4 * step; }
};

// Float32 elements: the result of a product.
template <int kColumns>
struct alignas(16) Fragment {
  static constexpr int kSize = kColumns / 2;
  float registers[kSize];

  TILEWISE_DEVICE float& operator[](Place at) { return registers[at.index]; }
  TILEWISE_DEVICE float operator[](Place at) const { return registers[at.index]; }

  // For the columns in [kBegin, kEnd).
  template <int kBegin = 0, int kEnd = kColumns, class Function>
  TILEWISE_DEVICE void each(Function function) {
#pragma unroll
    for (int i = kBegin / 2; i < kEnd / 2; ++i) function(registers[i], Place{i});
  }

  TILEWISE_DEVICE void scale_rows(PerRow<float> factor) {
    each([&](float& x, Place at) { x *= factor[at.row()]; });
  }

  template <DType kType>
  TILEWISE_DEVICE NarrowFragment<kColumns> narrow() const {
    NarrowFragment<kColumns> pairs;
    narrow<kType, 0, kColumns>(pairs);
    return pairs;
  }

  template <DType kType>
  TILEWISE_DEVICE NarrowFragment<kColumns> narrow(PerRow<float> factor) const {
    Fragment scaled = *this;
    scaled.scale_rows(factor);
    return scaled.template narrow<kType>();
  }

  template <DType kType, int kBegin, int kEnd>
  TILEWISE_DEVICE void narrow(NarrowFragment<kColumns>& pairs) const {
#pragma unroll
    for (int i = kBegin / 4; i < kEnd / 4; ++i)
      pairs.registers[i] = ptx::pack<kType>(registers[2 * i], registers[2 * i + 1]);
  }

  // Four registers at a time, for passing a fragment through memory in its own order.
  static constexpr int kVectors = kSize / 4;
  TILEWISE_DEVICE float4 vector(int i) const {
    return {registers[4 * i], registers[4 * i + 1], registers[4 * i + 2], registers[4 * i + 3]};
  }
  TILEWISE_DEVICE void set_vector(int i, float4 x) { reinterpret_cast<float4*>(registers)[i] = x; }
  TILEWISE_DEVICE void add_vector(int i, float4 x) {
    registers[4 * i] += x.x;
    registers[4 * i + 1] += x.y;
    registers[4 * i + 2] += x.z;
    registers[4 * i + 3] += x.w;
  }
};

// A fragment in memory, lane by lane, so that every access is coalesced and free of conflicts.
template <int kColumns>
struct StoredFragment {
  static constexpr int kVectors = Fragment<kColumns>::kVectors;
  float4 vectors[kVectors][kWarpThreads];

  TILEWISE_DEVICE void store(const Fragment<kColumns>& from) {
    unrolled<kVectors>([&](int i) { vectors[i][ptx::lane()] = from.vector(i); });
  }
  TILEWISE_DEVICE void add_to(Fragment<kColumns>& sum) const {
    unrolled<kVectors>([&](int i) { sum.add_vector(i, vectors[i][ptx::lane()]); });
  }
  TILEWISE_DEVICE float operator[](Place at) const {
    const float4 x = vectors[at.index / 4][ptx::lane()];
    const float elements[] = {x.x, x.y, x.z, x.w};
    return elements[at.index % 4];
  }
};

// Elements `column` and `column + 1` of an array are read together.
template <class T>
TILEWISE_DEVICE T lane_element(const T* array, int column) {
  struct alignas(2 * sizeof(T)) Pair {
    T elements[2];
  };
  const Pair pair = reinterpret_cast<const Pair*>(array + lane_column())[column / 2];
  return pair.elements[column % 2];
}

TILEWISE_DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(ptx::kWholeWarp, x, 1));
  return fmaxf(x, __shfl_xor_sync(ptx::kWholeWarp, x, 2));
}

// Over each aligned group of kLanes lanes.
template <int kLanes>
TILEWISE_DEVICE float lane_sum(float x) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) x += __shfl_xor_sync(ptx::kWholeWarp, x, step);
  return x;
}

TILEWISE_DEVICE bool warp_any(bool vote) { return __any_sync(ptx::kWholeWarp, vote); }

// Whether `holds(column)` for any column of a block. The lanes share them out.
template <int kColumns, class Predicate>
TILEWISE_DEVICE bool any_column(Predicate holds) {
  const int lane = ptx::lane_here();
  bool found = false;
  unrolled<ceil_div(kColumns, kWarpThreads)>(
      [&](int i) { found |= holds((i * kWarpThreads + lane) % kColumns); });
  return warp_any(found);
}

}  // namespace tilewise
