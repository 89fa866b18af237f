// All the kernels for AMX.
#pragma once

#include "cpu/isa/amx_planes.h"
#include "cpu/isa/amx_strips.h"

namespace tilewise::cpu {

template <class Unit, class V>
Kernels<float> on_tiles(Kernels<float> kernels) {
  kernels.granule = 2 * kTileSide;
  kernels.granule_words = V::kPlanes * kTileSide;
  kernels.needs_contiguous_depth = true;
  kernels.softmax = softmax<V>;
  kernels.gradients = gradients<V>;
  kernels.weigh_dots = weigh_strips<Unit, V>;
  kernels.differentiate_dots = differentiate_strips<Unit, V>;
  kernels.enter = Unit::configure;
  kernels.leave = Unit::release;
  return kernels;
}

template <class Unit, int kPlanes>
Kernels<float> plane_kernels(const Kernels<float>& plain) {
  using V = AmxPlanes<Unit, kPlanes>;
  Kernels<float> kernels = on_tiles<Unit, V>(plain);
  kernels.key_block = 128;
  kernels.backward_key_block = 64;
  kernels.least_rows = 128;
  kernels.least_dims = 64;
  kernels.pack_rows = pack_planes_along<V>;
  kernels.pack_interleaved = pack_planes_across<V>;
  kernels.multiply = multiply_planes<Unit, kPlanes>;
  return kernels;
}

template <class Unit>
KernelSet tile_kernels() {
  KernelSet set = paired_kernels<AmxPairs<Unit>>(multiply_on_tiles<Unit>);
  set.bfloat16 = on_tiles<Unit, AmxPairs<Unit>>(set.bfloat16);
  set.bfloat16.key_block = 256;
  set.bfloat16.backward_key_block = 128;
  set.bfloat16.joined_panels = 4;
  set.float32 = plane_kernels<Unit, 3>(set.plain);
  set.float16 = plane_kernels<Unit, 2>(set.plain);
  return set;
}

}  // namespace tilewise::cpu
