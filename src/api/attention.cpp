#include "tilewise/attention.h"

#include "cpu/cpu.h"
#include "cuda/backend.h"
#include "problem/problem.h"

namespace tilewise {
namespace {

bool on_cpu(const Problem& problem) { return problem.device.kind == Device::Kind::kCpu; }

}  // namespace

void attention(const Inputs& inputs, const Outputs& outputs, const Options& options,
               const Resources& resources) {
  const Problem problem = make_problem(inputs, outputs, options);
  if (on_cpu(problem)) {
    cpu::forward(problem);
  } else {
    cuda::throw_reported_fault();
    cuda::forward(problem, resources);
  }
}

void attention_backward(const Inputs& inputs, const Outputs& outputs,
                        const OutputGradients& output_gradients, const InputGradients& gradients,
                        const Options& options, const Resources& resources) {
  const BackwardProblem problem =
      make_backward_problem(inputs, outputs, output_gradients, gradients, options);
  if (on_cpu(problem)) {
    cpu::backward(problem);
  } else {
    cuda::throw_reported_fault();
    cuda::backward(problem, resources);
  }
}

std::size_t attention_workspace_bytes(const Inputs& inputs, const Outputs& outputs,
                                      const Options& options) {
  const Problem problem = make_problem(inputs, outputs, options);
  return on_cpu(problem) ? 0 : cuda::forward_workspace_bytes(problem);
}

std::size_t attention_backward_workspace_bytes(const Inputs& inputs, const Outputs& outputs,
                                               const OutputGradients& output_gradients,
                                               const InputGradients& gradients,
                                               const Options& options) {
  const BackwardProblem problem =
      make_backward_problem(inputs, outputs, output_gradients, gradients, options);
  return on_cpu(problem) ? 0 : cuda::backward_workspace_bytes(problem);
}

void merge(const Partials& partials, const Outputs& outputs, const Resources& resources) {
  const MergeProblem problem = make_merge_problem(partials, outputs);
  if (problem.device.kind == Device::Kind::kCpu) {
    cpu::merge(problem);
  } else {
    cuda::throw_reported_fault();
    cuda::merge(problem, resources);
  }
}

void check_device_errors() { cuda::throw_reported_fault(); }

}  // namespace tilewise
