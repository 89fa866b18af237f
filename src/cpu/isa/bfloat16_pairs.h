// Words that hold two bfloat16 values: the operands of both AVX512-BF16 and AMX.
#pragma once

#include "cpu/isa/avx512.h"
#include "cpu/kernels.h"
#include "cpu/vector/packing.h"
#include "cpu/vector/softmax.h"

namespace tilewise::cpu {

template <class V>
struct Bfloat16Pairs : Avx512Floats<V> {
  using typename Avx512Floats<V>::Vec;
  using typename Avx512Floats<V>::Bits;
  using typename Avx512Floats<V>::Halves;
  static constexpr int kPerWord = 2;
  static constexpr bool kRoundsWeights = true;

  static Vec multiply_add(Vec a, Vec b, Vec c) {
    return _mm512_dpbf16_ps(c, V::template as<__m512bh>(a), V::template as<__m512bh>(b));
  }

  static Vec words_across(const Vec* rows) {
    constexpr VectorOf<u16, 32>::Type kZip = {0,  16, 1,  17, 2,  18, 3,  19, 4,  20, 5,
                                              21, 6,  22, 7,  23, 8,  24, 9,  25, 10, 26,
                                              11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    const auto halves = V::template as<__m512i>(_mm512_cvtne2ps_pbh(rows[1], rows[0]));
    return V::template as<Vec>(_mm512_permutexvar_epi16(V::template as<__m512i>(kZip), halves));
  }

  static Vec weights_to_words(const Vec* rows, Vec& rounded_sum) {
    constexpr u32 kTwoOnes = 0x3f803f80;
    const Vec words = words_across(rows);
    rounded_sum = multiply_add(words, V::template as<Vec>(Bits{} + kTwoOnes), rounded_sum);
    return words;
  }

  static Halves to_bfloat16(Vec x) { return V::template as<Halves>(_mm512_cvtneps_pbh(x)); }

  static void store_along(float* row, int column, Vec x) {
    V::store(row + column / 2, to_bfloat16(x));
  }
};

// Calls visit(element, what gives its bfloat16 bits). Every float8 is a bfloat16 too.
template <class V, class Visit>
TILEWISE_INLINE void with_paired_element(DType dtype, Visit visit) {
  if (dtype == DType::kFloat8E4M3) {
    visit(Element<V, DType::kFloat8E4M3>{}, [](auto x) {
      return V::template as<typename V::Halves>(_mm512_cvtneps_pbh(V::from_float8(x)));
    });
  } else {
    visit(Element<V, DType::kBFloat16>{}, [](auto x) { return x; });
  }
}

template <class V>
void pack_paired_rows(const Rows& rows, int count, Matrix<float> packed) {
  with_paired_element<V>(rows.dtype, [&]<class E>(E, auto bits) {
    E::template read<2>(rows, count, [=](int row, u32 column, auto first, auto second) {
      const auto low = _mm512_castsi256_si512(V::template as<__m256i>(bits(first)));
      V::store(packed[row] + column / 2,
               _mm512_inserti64x4(low, V::template as<__m256i>(bits(second)), 1));
    });
  });
}

template <class V>
void pack_paired_interleaved(const Rows& rows, int count, Matrix<float> packed) {
  with_paired_element<V>(rows.dtype, [&]<class E>(E, auto bits) {
    E::read_pairs(rows, count, [=](int row, int column, auto even, auto odd) {
      V::store_across(
          packed, row, column,
          V::template as<typename V::Vec>(V::widen(bits(even)) | V::widen(bits(odd)) << 16));
    });
  });
}

// The AVX-512 kernels, with bfloat16 operands left in pairs. The caller supplies the product.
template <class V>
KernelSet paired_kernels(void (*multiply)(const Product<float>&)) {
  KernelSet set = avx512_kernels();
  Kernels<float>& kernels = set.bfloat16;
  kernels.granule = 2;
  kernels.pack_rows = pack_paired_rows<V>;
  kernels.pack_interleaved = pack_paired_interleaved<V>;
  kernels.store_rows = store_rows<V>;
  kernels.multiply = multiply;
  kernels.softmax = softmax<V>;
  kernels.gradients = gradients<V>;
  return set;
}

}  // namespace tilewise::cpu
