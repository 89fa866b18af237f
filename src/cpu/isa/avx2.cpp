// AVX2 with FMA and F16C: 16 registers of 256 bits.
#include <immintrin.h>

#include "cpu/vector/table.h"

namespace tilewise::cpu {
namespace {

struct Floats : Vectors<Floats, float, 32> {
  static Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
  static Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
  static Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
  static Vec floor(Vec x) { return _mm256_floor_ps(x); }
  static Bits widen(Halves x) { return as<Bits>(_mm256_cvtepu16_epi32(as<__m128i>(x))); }
  static Halves extend_sign(Bytes x) {
    return as<Halves>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(as<i64>(x))));
  }
  static Vec from_float16(Halves x) { return _mm256_cvtph_ps(as<__m128i>(x)); }
  static Halves to_float16(Vec x) {
    return as<Halves>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
};

struct Doubles : Vectors<Doubles, double, 32> {
  static Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_pd(a, b, c); }
};

}  // namespace

KernelSet avx2_kernels() { return kernel_set_for<Floats, Doubles>(); }

}  // namespace tilewise::cpu
