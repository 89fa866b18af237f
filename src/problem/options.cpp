// Scale, masks, score transforms and dropout.
#include <array>
#include <cmath>
#include <limits>

#include "problem/argument.h"
#include "problem/steps.h"
#include "rules/eight_bit.h"

namespace tilewise {
namespace {

// Scores are float32 unless the inputs are float64.
bool fits_scores(double value, DType dtype) {
  return std::abs(value) <= (dtype == DType::kFloat64 ? std::numeric_limits<double>::max()
                                                      : std::numeric_limits<float>::max());
}

// No two positions lie kUnbounded apart, so any longer reach means the same.
int read_reach(const char* name, std::int64_t reach, const char* when_unused) {
  if (reach < 0) refuse(name, " cannot be negative, but is ", reach, ". ", when_unused);
  return static_cast<int>(lesser<std::int64_t>(reach, kUnbounded));
}

int read_shard_offset(const char* name, std::int64_t offset) {
  if (offset < 0 || offset > kMaxTokens) {
    refuse("the shard's ", name, " must be between 0 and ", kMaxTokens, ", but is ", offset, ".");
  }
  return static_cast<int>(offset);
}

MaskRule read_mask(const Options& options) {
  constexpr const char* kNoBound = "For no bound, give that side no value.";
  const int left =
      read_reach("the window's left side", options.window.left.value_or(kUnbounded), kNoBound);
  const int right =
      read_reach("the window's right side", options.window.right.value_or(kUnbounded), kNoBound);
  return {.left = left,
          .right = options.causal ? 0 : right,
          .chunk = read_reach("chunk", options.chunk, "For no chunks, pass 0."),
          .bottom_right = options.alignment == Alignment::kBottomRight,
          .query_offset = read_shard_offset("query offset", options.shard.query_offset),
          .key_offset = read_shard_offset("key offset", options.shard.key_offset)};
}

View read_alibi_slopes(const Tensor& tensor, const Problem& problem) {
  const Argument slopes("alibi_slopes", tensor, problem.device);
  const std::array<std::int64_t, 2> full{problem.batch, problem.heads};
  return slopes.require_floating()
      .require_shape(Shape(full).last(tensor.rank == 2 ? 2 : 1), "[heads] or [batch, heads]")
      .as_per_head();
}

void read_dropout(const Options& options, Problem& problem) {
  const double rate = options.dropout.rate;
  if (std::isnan(rate) || rate < 0 || rate > 1) {
    refuse("the dropout rate must be between 0 and 1, but is ", rate, ".");
  }
  const DropoutRule rule =
      DropoutRule::of(rate, read_shard_offset("head offset", options.shard.head_offset));
  const Tensor& tensor = options.dropout.state;
  if (rate == 0 && !tensor) return;
  if (!tensor) {
    refuse("dropout needs a seed, but none was given. A backward needs that of its forward.");
  }
  const bool on_cpu = tensor.device.kind == Device::Kind::kCpu;
  const Indices state =
      Argument("the dropout state", tensor, on_cpu ? tensor.device : problem.device)
          .require_integer()
          .require_vector(2, "a seed and an offset")
          .as_indices();
  if (!rule) return;
  problem.dropout = rule;
  problem.dropout_state = on_cpu ? DropoutState{{}, state[0], state[1]} : DropoutState{state};
}

// Scores are divided by the cap. Near the ends of their type's range, the quotients would be lost.
double read_softcap(double softcap, DType dtype) {
  const double largest = dtype == DType::kFloat64 ? 1e300 : 1e30;
  const double smallest = dtype == DType::kFloat64 ? 1e-300 : 1e-30;
  const bool is_in_range = softcap >= smallest && softcap <= largest;
  if (softcap != 0 && !is_in_range) {
    refuse("softcap must be positive, from ", smallest, " to ", largest, ", or 0 for none, but is ",
           softcap, ".");
  }
  return softcap;
}

}  // namespace

void read_options(const Options& options, Problem& problem) {
  const int depth = problem.head_dim + (problem.qv ? problem.value_dim : 0);
  problem.scale = options.scale ? *options.scale : 1 / std::sqrt(depth);
  if (!fits_scores(problem.scale, problem.dtype)) {
    refuse("scale must be finite in the scores' type, but is ", problem.scale, ".");
  }
  problem.softcap = read_softcap(options.softcap, problem.dtype);
  problem.spare_multiprocessors = options.spare_multiprocessors;
  if (options.spare_multiprocessors < 0) {
    refuse("spare_multiprocessors cannot be negative, but is ", options.spare_multiprocessors, ".");
  }
  problem.key_splits = options.key_splits;
  if (options.key_splits < 0) {
    refuse("key_splits cannot be negative, but is ", options.key_splits, ". Pass 0 for automatic.");
  }
  problem.batch_invariant = options.batch_invariant;
  problem.mask = read_mask(options);
  if (options.alibi_slopes) problem.alibi_slopes = read_alibi_slopes(options.alibi_slopes, problem);
  if (options.sinks) {
    problem.sinks = Argument("sinks", options.sinks, problem.device)
                        .require_floating()
                        .require_vector(problem.heads, "one for each query head")
                        .as_per_head();
  }
  read_dropout(options, problem);
}

void read_precision(const Inputs& inputs, const Options& options, Problem& problem) {
  if (problem.float8_queries) {  // It is 8-bit already, whatever the precision.
    if (problem.dropout) refuse<UnsupportedError>("dropout cannot be combined with a float8 q.");
    return;
  }
  problem.allows_tf32 = options.precision == Precision::kTf32 && problem.dtype == DType::kFloat32;
  if (options.precision != Precision::kEightBit) return;
  for (const char* feature : {forward_only_feature(inputs, options), mask_feature(options),
                              problem.dropout ? "dropout" : nullptr,
                              problem.dtype == DType::kFloat64 ? "float64 inputs" : nullptr}) {
    if (feature != nullptr)
      refuse<UnsupportedError>("8-bit precision cannot be combined with ", feature, ".");
  }
  if (greater(problem.head_dim, problem.value_dim) > eight_bit::kMaxDim) {
    refuse<UnsupportedError>("8-bit precision takes head sizes up to ", eight_bit::kMaxDim,
                             ", but those of q and v are ", problem.head_dim, " and ",
                             problem.value_dim, ".");
  }
  problem.quantizes = true;
}

}  // namespace tilewise
