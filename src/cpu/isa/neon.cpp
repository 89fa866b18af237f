// NEON: 32 registers of 128 bits.
#ifdef __aarch64__
#include <arm_neon.h>

#include "cpu/vector/table.h"

namespace tilewise::cpu {
namespace {

struct Floats : Vectors<Floats, float, 16> {
  static constexpr int kTileVectors = 4;
  static Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
  static Bits widen(Halves x) { return vmovl_u16(x); }
  static Halves narrow(Bits x) { return vmovn_u32(x); }
  static Vec from_float16(Halves x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
  static Halves to_float16(Vec x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }
};

struct Doubles : Vectors<Doubles, double, 16> {
  static constexpr int kTileVectors = 4;
  static Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f64(c, a, b); }
};

}  // namespace

KernelSet neon_kernels() { return kernel_set_for<Floats, Doubles>(); }

}  // namespace tilewise::cpu
#endif
