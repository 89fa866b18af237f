#include "problem/problem.h"

#include <array>

#include "problem/argument.h"
#include "problem/steps.h"

namespace tilewise {
namespace {

enum class Access { kRead, kWrite };

// Reads the tensors whose shapes and types follow from the inputs'.
class Results {
 public:
  Results(const Inputs& inputs, Access access) : inputs_(inputs), access_(access) {}

  View like(const Tensor& input, const char* name, const Tensor& tensor) const {
    return argument(name, tensor)
        .require_dtype(input.dtype, "like q")
        .require_shape(shape_of(input), "like its input")
        .as_rows();
  }

  View output(const char* name, const Tensor& tensor) const {
    auto shape = inputs_.q.shape;
    shape[inputs_.q.rank - 1] = shape_of(inputs_.v).back();
    const bool float8 = inputs_.q.dtype == DType::kFloat8E4M3;
    const DType narrow = tensor.dtype == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
    return argument(name, tensor)
        .require_dtype(float8 ? narrow : inputs_.q.dtype,
                       float8 ? "or float16, as q is float8" : "like q")
        .require_shape(Shape(shape).first(inputs_.q.rank), "like q, with the head size of v")
        .as_rows();
  }

  View statistic(const char* name, const Tensor& tensor) const {
    const Shape q = shape_of(inputs_.q);
    const std::array shape{q[0], q[q.size() - 2], q[q.size() - 3]};
    return in_statistics_type(name, tensor)
        .require_shape(Shape(shape).last(q.size() - 1),
                       q.size() == 4 ? "[batch, heads, tokens]" : "[heads, tokens]")
        .as_statistic();
  }

  View optional_statistic(const char* name, const Tensor& tensor) const {
    return tensor ? statistic(name, tensor) : View{};
  }

  Argument in_statistics_type(const char* name, const Tensor& tensor) const {
    return argument(name, tensor)
        .require_dtype(statistics_type(inputs_.q.dtype), "the type of the row statistics");
  }

 private:
  Argument argument(const char* name, const Tensor& tensor) const {
    const Argument checked(name, tensor, inputs_.q.device);
    return access_ == Access::kWrite ? checked.require_no_overlap() : checked;
  }

  const Inputs& inputs_;
  Access access_;
};

// Rewrites two kinds of empty call as ones that back ends need no special case for.
void normalize_empty(Problem& problem) {
  if (problem.key_heads == 0) {  // No tensor has an element.
    problem.batch = 0;
    problem.key_heads = 1;
    problem.queries = problem.keys = {};
    problem.rotary = {};
  } else if (problem.batch == 0 && (problem.queries.packed() || problem.keys.packed())) {
    // Packed rows that no sequence uses must still be zeroed. Reading the only offset twice gives
    // one empty sequence, whose padding they are.
    problem.batch = 1;
    problem.alibi_slopes = problem.q_descale = problem.k_descale = problem.v_descale = {};
    problem.new_k = problem.new_v = {};
    problem.rotary = {};
    for (Layout* layout : {&problem.queries, &problem.keys}) {
      layout->offsets.stride = 0;
      if (!layout->packed()) *layout = {};
    }
  }
}

void check_sequences(const Layout& layout, int batch, bool of_keys) {
  if (!layout.ragged()) return;
  for (int sequence = 0; sequence < batch; ++sequence) {
    if (const LayoutFault fault = layout.fault(sequence)) {
      throw_layout_fault(fault, sequence, of_keys);
    }
  }
}

void finish(Problem& problem) {
  normalize_empty(problem);
  if (problem.device.kind != Device::Kind::kCpu) return;
  check_sequences(problem.queries, problem.batch, /*of_keys=*/false);
  check_sequences(problem.keys, problem.batch, /*of_keys=*/true);
  check_block_lists(problem);
  for (int sequence = 0; problem.rotary && sequence < problem.batch; ++sequence) {
    if (const LayoutFault fault = problem.rotary.fault(problem.queries, problem.keys, sequence)) {
      throw_layout_fault(fault, sequence, /*of_keys=*/true);
    }
  }
}

}  // namespace

void read_arguments(const Inputs& inputs, const Options& options, Problem& problem) {
  read_inputs(inputs, options, problem);
  read_cache(inputs, options, problem);
  read_options(options, problem);
  read_masks(inputs, options, problem);
  read_precision(inputs, options, problem);
}

void read_outputs(const Inputs& inputs, const Outputs& outputs, Problem& problem) {
  const Results written(inputs, Access::kWrite);
  if (outputs.lse_residual && !outputs.lse) refuse("lse_residual was given without lse.");
  problem.out = written.output("out", outputs.out);
  problem.dtype = outputs.out.dtype;
  problem.lse = written.optional_statistic("lse", outputs.lse);
  problem.lse_residual = written.optional_statistic("lse_residual", outputs.lse_residual);
  require_own_memory(
      {{"out", problem.out}, {"lse", problem.lse}, {"lse_residual", problem.lse_residual}},
      {{"q", problem.q},
       {"k", problem.k},
       {"v", problem.v},
       {"qv", problem.qv},
       {"bias", {problem.bias.data}},
       {"the new k", problem.new_k},
       {"the new v", problem.new_v}});
  finish(problem);
}

void read_backward_arguments(const Inputs& inputs, const Outputs& outputs,
                             const OutputGradients& output_gradients, const Options& options,
                             BackwardProblem& problem) {
  if (const char* feature = forward_only_feature(inputs, options)) {
    refuse<UnsupportedError>("there is no backward with ", feature, ".");
  }
  read_arguments(inputs, options, problem);
  if (problem.head_dim > kMaxHeadDim) {
    refuse("the backward's head size can be at most ", kMaxHeadDim, ", but that of q is ",
           problem.head_dim, ".");
  }
  const Results read(inputs, Access::kRead);
  problem.out = read.output("out", outputs.out);
  problem.lse = read.statistic("lse", outputs.lse);
  problem.lse_residual = read.optional_statistic("lse_residual", outputs.lse_residual);
  problem.grad_out = read.output("grad_out", output_gradients.out);
  problem.grad_lse = read.optional_statistic("grad_lse", output_gradients.lse);
}

void read_gradients(const Inputs& inputs, const InputGradients& gradients, const Options& options,
                    BackwardProblem& problem) {
  const Results written(inputs, Access::kWrite);
  problem.grad_q = written.like(inputs.q, "grad_q", gradients.q);
  problem.grad_k = written.like(inputs.k, "grad_k", gradients.k);
  problem.grad_v = written.like(inputs.v, "grad_v", gradients.v);
  problem.delta = written.optional_statistic("delta", gradients.delta);
  if (gradients.sinks) {
    if (!options.sinks) refuse("grad_sinks was given without sinks.");
    problem.grad_sinks = written.in_statistics_type("grad_sinks", gradients.sinks)
                             .require_vector(problem.heads, "one for each query head")
                             .as_per_head();
  }
  read_mask_gradients(gradients, options, problem);
  require_own_memory({{"grad_q", problem.grad_q},
                      {"grad_k", problem.grad_k},
                      {"grad_v", problem.grad_v},
                      {"grad_sinks", problem.grad_sinks},
                      {"delta", problem.delta},
                      {"grad_bias", {problem.grad_bias.data}}},
                     {{"q", problem.q},
                      {"k", problem.k},
                      {"v", problem.v},
                      {"sinks", problem.sinks},
                      {"bias", {problem.bias.data}},
                      {"out", problem.out},
                      {"lse", problem.lse},
                      {"lse_residual", problem.lse_residual},
                      {"grad_out", problem.grad_out},
                      {"grad_lse", problem.grad_lse}});
  finish(problem);
}

Problem make_problem(const Inputs& inputs, const Outputs& outputs, const Options& options) {
  Problem problem;
  read_arguments(inputs, options, problem);
  read_outputs(inputs, outputs, problem);
  return problem;
}

BackwardProblem make_backward_problem(const Inputs& inputs, const Outputs& outputs,
                                      const OutputGradients& output_gradients,
                                      const InputGradients& gradients, const Options& options) {
  BackwardProblem problem;
  read_backward_arguments(inputs, outputs, output_gradients, options, problem);
  read_gradients(inputs, gradients, options, problem);
  return problem;
}

}  // namespace tilewise
