// 128-bit vectors, with whatever instructions the compiler may assume.
#include "cpu/vector/table.h"

namespace tilewise::cpu {
namespace {

struct Floats : Vectors<Floats, float, 16> {};
struct Doubles : Vectors<Doubles, double, 16> {};

}  // namespace

KernelSet portable_kernels() { return kernel_set_for<Floats, Doubles>(); }

}  // namespace tilewise::cpu
