// AVX-512: 32 registers of 512 bits.
#pragma once

#include <immintrin.h>

#include "cpu/vector/vectors.h"

namespace tilewise::cpu {

template <class V>
struct Avx512Floats : Vectors<V, float, 64> {
  using Vec = VectorOf<float, 16>::Type;
  using Bits = VectorOf<u32, 16>::Type;
  using Halves = VectorOf<u16, 16>::Type;
  static constexpr int kTileVectors = 4;

  static Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
  static Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
  static Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }

  template <class T>
  TILEWISE_INLINE static T load_start(const void* from, int bytes) {
    const __m512i all = _mm512_maskz_loadu_epi8(~u64{0} >> (64 - bytes), from);
    return V::template load<T>(&all);
  }

  static bool all_below(Vec x, float bound) {
    return _mm512_cmplt_ps_mask(x, V::splat(bound)) == 0xffff;
  }

  // vreduceps gives t - floor(t), or 0 for an infinity, and vscalefps multiplies by 2^floor(t).
  template <class Power>
  TILEWISE_INLINE static Vec exp2_by(Vec t, Power power) {
    const Vec fraction = _mm512_reduce_ps(t, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    return _mm512_scalef_ps(power(fraction), t);
  }

  static Bits widen(Halves x) {
    return V::template as<Bits>(_mm512_cvtepu16_epi32(V::template as<__m256i>(x)));
  }
  static Halves extend_sign(VectorOf<signed char, 16>::Type x) {
    return V::template as<Halves>(_mm256_cvtepi8_epi16(V::template as<__m128i>(x)));
  }
  // One shuffle, where widening and shifting would take two instructions.
  static Vec from_bfloat16(Halves x) {
    constexpr Bits kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    constexpr __mmask32 kUpperHalves = 0xaaaaaaaa;
    const __m512i halves = _mm512_castsi256_si512(V::template as<__m256i>(x));
    return V::template as<Vec>(
        _mm512_maskz_permutexvar_epi16(kUpperHalves, V::template as<__m512i>(kLane << 16), halves));
  }
  static Vec from_float16(Halves x) { return _mm512_cvtph_ps(V::template as<__m256i>(x)); }
  static Halves to_float16(Vec x) {
    return V::template as<Halves>(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }

  // Each lane takes that half of a, and then that half of b.
  TILEWISE_INLINE static Vec upper_halves(Vec a, Vec b) {
    return merge_swapped(b, 0x3333333333333333, a);
  }
  TILEWISE_INLINE static Vec lower_halves(Vec a, Vec b) {
    return merge_swapped(a, 0xcccccccccccccccc, b);
  }

 private:
  TILEWISE_INLINE static Vec merge_swapped(Vec kept, __mmask64 bytes, Vec swapped) {
    const __m512i swap = _mm512_set4_epi32(0x0d0c0f0e, 0x09080b0a, 0x05040706, 0x01000302);
    return V::template as<Vec>(_mm512_mask_shuffle_epi8(V::template as<__m512i>(kept), bytes,
                                                        V::template as<__m512i>(swapped), swap));
  }
};

}  // namespace tilewise::cpu
