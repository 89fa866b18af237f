// A call's mask and bias tensors, block mask and user functions, and what they mean, pair by pair.
#pragma once

#include <memory>

#include "array.h"

namespace tilewise::test {

struct MaskSettings {
  bool tensor = false;
  bool bias = false;
  int block_queries = 0;  // 0: no block mask.
  int block_keys = 0;
  bool mask_function = false;
  bool score_function = false;

  static MaskSettings random(Random& random);
};

// A score's place is Index{sequence, query, head, key}.
struct Masking {
  Masking() = default;
  // The tensors broadcast along random axes of `scores`.
  Masking(const MaskSettings& of_settings, std::array<int, 4> scores, DType real, Random& random);

  void add_to(BackwardProblem& problem);

  bool sees(Index at) const;
  double bias_at(Index at) const { return settings.bias ? bias.get(bias.broadcast(at)) : 0; }

  // The score function is gains[head] * s + tanh(s) / 2 + table[(query - key) % 7], or minus
  // infinity where query + key is a multiple of 11.
  struct NewScore {
    double value;
    double slope;
  };
  NewScore new_score(double score, Index at) const;
  static Index gain_of(Index at) { return {0, 0, 0, at.head}; }
  static Index entry_of(Index at) { return {0, 0, 0, ((at.token - at.column) % 7 + 7) % 7}; }

  MaskSettings settings;
  Array tensor, bias, grad_bias;
  Array blocks;  // A BlockState for each block.
  Array grid;
  std::array<Array, 2> counts, indices;  // Of partial and of full blocks, if there is no grid.
  bool has_lists = false;
  Array documents, gains, table, grad_gains, grad_table;

 private:
  void make_blocks(std::array<int, 4> rows, int key_blocks, Random& random);
  void add_functions(BackwardProblem& problem);

  std::shared_ptr<const Programs> programs_;
};

}  // namespace tilewise::test
