// All the kernels, for one instruction set's vectors.
#pragma once

#include "cpu/kernels.h"
#include "cpu/vector/execute.h"
#include "cpu/vector/one_query.h"
#include "cpu/vector/packing.h"
#include "cpu/vector/products.h"
#include "cpu/vector/scores.h"
#include "cpu/vector/softmax.h"

namespace tilewise::cpu {

template <class V>
void decode_scores(const FewQueries& keys, Matrix<typename V::Real> queries,
                   Matrix<typename V::Real> scores) {
  (keys.is_one_stream ? one_query_scores<V> : few_scores<V>)(keys, queries, scores);
}

template <class V>
void decode_outputs(const FewQueries& values, Matrix<typename V::Real> weights,
                    const typename V::Real* rescale, Matrix<typename V::Real> sums,
                    Matrix<typename V::Real> outputs) {
  if (values.is_one_stream) return one_query_outputs<V>(values, weights, rescale, outputs);
  few_outputs<V>(values, weights, rescale, sums, outputs);
}

template <class V>
constexpr Kernels<typename V::Real> kernels_for() {
  return {.granule = 1,
          .granule_words = 1,
          .key_block = 64,
          .backward_key_block = 64,
          .pack_rows = pack_rows<V>,
          .pack_interleaved = pack_rows<V>,
          .transpose = transpose<V>,
          .store_rows = store_rows<V>,
          .multiply = multiply<V>,
          .needs_contiguous_depth = false,
          .transform = transform<V>,
          .add_bias = add_bias<V>,
          .hide_ends = hide_ends<V>,
          .hide = hide<V>,
          .execute = Execution<V>::run,
          .softmax = softmax<V>,
          .gradients = gradients<V>,
          .logarithms = logarithms<V>,
          .few_scores = decode_scores<V>,
          .few_outputs = decode_outputs<V>};
}

template <class Floats, class Doubles>
constexpr KernelSet kernel_set_for() {
  constexpr Kernels<float> kPlain = kernels_for<Floats>();
  return {kernels_for<Doubles>(), kPlain, kPlain, kPlain, kPlain};
}

}  // namespace tilewise::cpu
