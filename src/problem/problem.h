// A call, validated and normalised. Back ends see nothing else, and check nothing again.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "problem/programs.h"
#include "rules/dropout.h"
#include "rules/masks.h"
#include "rules/rotary.h"
#include "rules/rows.h"
#include "rules/visibility.h"
#include "tilewise/attention.h"

namespace tilewise {

constexpr int kMaxHeadDim = 512;
constexpr int kMaxLatentDim = 576;  // The forward's q and k may be this wide.

constexpr DType statistics_type(DType inputs) {
  return inputs == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

struct Problem {
  Device device;
  DType dtype = DType::kFloat32;  // Of out, and of q unless that is float8.
  int batch = 0;  // Sequences. Any count here may be 0, except key_heads and head_dim.
  int heads = 0;  // A multiple of key_heads.
  int key_heads = 1;
  int head_dim = 1;   // Of q and k.
  int value_dim = 1;  // Of v and out.
  Layout queries;
  Layout keys;

  View q, k, v, out;
  View lse, lse_residual;  // Optional, but the backward has lse.

  double scale = 1;  // Finite; may be zero or negative.
  MaskRule mask;
  double softcap = 0;
  View alibi_slopes;  // Optional; by batch and head.
  View sinks;         // Optional; by head.
  DropoutRule dropout;
  DropoutState dropout_state;
  int spare_multiprocessors = 0;
  bool allows_tf32 = false;
  bool quantizes = false;  // Precision::kEightBit: see rules/eight_bit.h.

  // Serving. The backward has none of this.
  DType key_dtype = DType::kFloat32;  // Of k and v: dtype, or float8 if that has 16 bits.
  View k_descale, v_descale;          // Optional, for float8: float32, by sequence and key head.
  bool float8_queries = false;
  View q_descale;           // Likewise, if q is float8 too. There is then no qv or dropout.
  View qv;                  // Optional; like q, with value_dim columns. Never rotated.
  bool v_within_k = false;  // v is the first value_dim columns of k.
  // In dtype. Row i of keys.appended.extent(b), at batch index b, goes to row i of
  // keys.append_extent(b), even in a call with no queries. A float8 cache stores x / descale,
  // rounded to nearest and saturated. Attention then sees what was stored.
  View new_k, new_v;  // new_v is null if v_within_k.
  RotaryRule rotary;  // Comes with keys.lengths. Applies to q and new_k.
  int key_splits = 0;
  bool batch_invariant = false;

  // All optional. With any of these, no layout is ragged and there is no qv or float8 cache.
  // Scores go: scale, softcap, ALiBi, bias, score function, masks. Add the bias before converting
  // to base 2: a row of the lowest finite float averages v. A hidden key's score is replaced by
  // minus infinity, even if it is NaN.
  ScoreView mask_tensor;
  ScoreView bias;
  BlockMaskRule block_mask;  // A GPU reports fault() with the batch index as its sequence.
  const Programs* functions = nullptr;
  std::shared_ptr<Captures> captures;  // Comes with functions.
  bool large_captures = false;         // Some tensor's offsets need more than 32 bits.

  bool has_mask_function() const { return functions != nullptr && functions->mask; }
  bool has_score_function() const { return functions != nullptr && functions->score; }
  bool has_scores() const {
    return batch > 0 && heads > 0 && queries.tokens > 0 && keys.tokens > 0;
  }
  bool eight_bit() const { return quantizes || float8_queries; }
  // What appended rows are divided by. With float8 queries they are float8 already.
  View divisor(const View& descale) const { return float8_queries ? View{} : descale; }
  int group_size() const { return heads / key_heads; }
  bool appends() const { return static_cast<bool>(keys.appended); }
};

struct BackwardProblem : Problem {
  View grad_out;
  View grad_lse;  // Optional.
  View grad_q, grad_k, grad_v;
  View grad_sinks, delta;  // Optional.

  // Optional, in the bias's type. Sum in the statistics' type over each axis where bias_shape is 1,
  // and write every element: those of hidden keys are 0. The bias may have more zero strides.
  ScoreView grad_bias;
  std::array<i64, 4> bias_shape = {};

  // Each Capture::gradient that is not null, for the back end to zero before it adds to them.
  struct Buffer {
    void* data;
    i64 elements;
  };
  std::vector<Buffer> captured_gradients;
};

// out = sum over parts of exp(part_lse - lse) * part_out, where lse = log(sum of exp(part_lse)).
// A part with part_lse = -infinity is not read. With no other, out is 0 and lse is -infinity.
struct MergeProblem {
  Device device;
  int parts = 0;  // Any count here may be 0.
  int batch = 0;
  int tokens = 0;
  int heads = 0;
  int dim = 0;
  View part_out = {};  // The first part, of any float type.
  View part_lse = {};  // In statistics_type(part_out.dtype), as is lse.
  i64 out_part_stride = 0;
  i64 lse_part_stride = 0;
  View out = {};  // Of any float type.
  View lse = {};  // Optional.
};

// These throw ValueError or TypeError. Offsets and lengths are checked too, if they are on the CPU.
Problem make_problem(const Inputs& inputs, const Outputs& outputs, const Options& options);
BackwardProblem make_backward_problem(const Inputs& inputs, const Outputs& outputs,
                                      const OutputGradients& output_gradients,
                                      const InputGradients& gradients, const Options& options);
MergeProblem make_merge_problem(const Partials& partials, const Outputs& outputs);

// Each of those in two halves, for a caller that allocates results only for valid arguments.
void read_arguments(const Inputs& inputs, const Options& options, Problem& problem);
void read_outputs(const Inputs& inputs, const Outputs& outputs, Problem& problem);
void read_backward_arguments(const Inputs& inputs, const Outputs& outputs,
                             const OutputGradients& output_gradients, const Options& options,
                             BackwardProblem& problem);
void read_gradients(const Inputs& inputs, const InputGradients& gradients, const Options& options,
                    BackwardProblem& problem);
MergeProblem read_partials(const Partials& partials);

// The ValueError for a fault of a Layout, RotaryRule or BlockMaskRule, wherever it was found.
[[noreturn]] void throw_layout_fault(const LayoutFault& fault, int sequence, bool of_keys);

}  // namespace tilewise
