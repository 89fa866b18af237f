#include "tilewise/attention.h"

#include <vector>

#include "api/run.h"
#include "cpu/cpu.h"
#include "cuda/backend.h"
#include "cuda/workspace.h"

namespace tilewise {
namespace {

bool on_cpu(const Problem& problem) { return problem.device.kind == Device::Kind::kCpu; }

void forward(const Problem& problem, const Resources& resources) {
  if (on_cpu(problem)) return cpu::forward(problem);
  cuda::forward(problem, resources);
}

void backward(const BackwardProblem& problem, const Resources& resources) {
  if (on_cpu(problem)) return cpu::backward(problem);
  cuda::backward(problem, resources);
}

// The backward of an 8-bit call. It keeps the results of a full-precision forward at the start of
// its memory, and a GPU's two passes use the rest in turn.
class BackwardAfterEightBit {
 public:
  BackwardAfterEightBit(const BackwardProblem& problem, const Resources& resources)
      : problem_(problem), memory_(resources) {
    problem_.quantizes = false;
    problem_.out = take_like(problem.out, round_up(problem.value_dim, 8));
    problem_.lse = take_like(problem.lse, 1);
    problem_.lse_residual = take_like(problem.lse, 1);
    if (on_cpu(problem)) return;
    const std::size_t bytes =
        greater(cuda::forward_workspace_bytes(problem_), cuda::backward_workspace_bytes(problem_));
    rest_ = {resources.stream, memory_.take<char>(static_cast<i64>(bytes)), bytes};
  }

  std::size_t bytes() const { return memory_.bytes(); }

  void run() const {
    memory_.check_size();
    forward(problem_, rest_);
    backward(problem_, rest_);
  }

 private:
  View take_like(const View& view, int columns) {
    if (!view) return view;
    const Layout& rows = problem_.queries;
    const i64 token_stride = i64{problem_.heads} * columns;
    const i64 span = rows.tokens * token_stride;
    const i64 elements = rows.packed() ? span : span * problem_.batch;
    return {memory_.take<char>(elements * size_of(view.dtype)),
            view.dtype,
            rows.packed() ? 0 : span,
            token_stride,
            columns,
            1};
  }

  BackwardProblem problem_;
  cuda::Workspace memory_;
  Resources rest_;
};

}  // namespace

std::size_t workspace_bytes(const Problem& problem) {
  return on_cpu(problem) ? 0 : cuda::forward_workspace_bytes(problem);
}

std::size_t workspace_bytes(const BackwardProblem& problem) {
  if (on_cpu(problem)) return 0;
  if (problem.quantizes) return BackwardAfterEightBit(problem, {}).bytes();
  return cuda::backward_workspace_bytes(problem);
}

void run(const Problem& problem, const Resources& resources) {
  if (!on_cpu(problem)) cuda::throw_reported_fault();
  forward(problem, resources);
}

void run(const BackwardProblem& problem, const Resources& resources) {
  if (!on_cpu(problem)) cuda::throw_reported_fault();
  if (!problem.quantizes) return backward(problem, resources);
  if (!on_cpu(problem)) return BackwardAfterEightBit(problem, resources).run();
  std::vector<char> memory(BackwardAfterEightBit(problem, {}).bytes());
  BackwardAfterEightBit(problem, {nullptr, memory.data(), memory.size()}).run();
}

void run(const MergeProblem& problem, const Resources& resources) {
  if (problem.device.kind == Device::Kind::kCpu) return cpu::merge(problem);
  cuda::throw_reported_fault();
  cuda::merge(problem, resources);
}

void attention(const Inputs& inputs, const Outputs& outputs, const Options& options,
               const Resources& resources) {
  run(make_problem(inputs, outputs, options), resources);
}

void attention_backward(const Inputs& inputs, const Outputs& outputs,
                        const OutputGradients& output_gradients, const InputGradients& gradients,
                        const Options& options, const Resources& resources) {
  run(make_backward_problem(inputs, outputs, output_gradients, gradients, options), resources);
}

std::size_t attention_workspace_bytes(const Inputs& inputs, const Outputs& outputs,
                                      const Options& options) {
  return workspace_bytes(make_problem(inputs, outputs, options));
}

std::size_t attention_backward_workspace_bytes(const Inputs& inputs, const Outputs& outputs,
                                               const OutputGradients& output_gradients,
                                               const InputGradients& gradients,
                                               const Options& options) {
  return workspace_bytes(
      make_backward_problem(inputs, outputs, output_gradients, gradients, options));
}

void merge(const Partials& partials, const Outputs& outputs, const Resources& resources) {
  run(make_merge_problem(partials, outputs), resources);
}

void check_device_errors() { cuda::throw_reported_fault(); }

}  // namespace tilewise
