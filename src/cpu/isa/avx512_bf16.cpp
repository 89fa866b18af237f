// AVX512-BF16: one instruction multiplies and adds two pairs of bfloat16 in each lane.
#include "cpu/isa/bfloat16_pairs.h"
#include "cpu/vector/products.h"

namespace tilewise::cpu {
namespace {

struct Pairs : Bfloat16Pairs<Pairs> {};

}  // namespace

KernelSet avx512_bf16_kernels() { return paired_kernels<Pairs>(multiply<Pairs>); }

}  // namespace tilewise::cpu
