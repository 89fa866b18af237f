#include "cpu/isa/avx512.h"

#include "cpu/vector/table.h"

namespace tilewise::cpu {
namespace {

struct Floats : Avx512Floats<Floats> {};

struct Doubles : Vectors<Doubles, double, 64> {
  static constexpr int kTileVectors = 4;
  static Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_pd(a, b, c); }
};

}  // namespace

KernelSet avx512_kernels() { return kernel_set_for<Floats, Doubles>(); }

}  // namespace tilewise::cpu
