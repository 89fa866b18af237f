#include "call.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "api/run.h"
#include "arguments.h"

namespace tilewise::python {
namespace {

void validate(const Arguments& arguments, const auto& read) try {
  read();
} catch (const ValueError& error) {
  const std::string message = error.what();
  const bool shows_a_shape = message.find('[') != std::string::npos;
  if (!arguments.heads_first || !shows_a_shape) throw;
  throw ValueError(
      message + " (The call had heads first, but q, k and v are shown with tokens before heads.)");
}

// The workspace is given back as soon as the work is queued, which is safe because its allocator
// reuses memory in stream order.
void run_beside(const Library& library, const Array& input, const auto& problem) {
  Resources resources{.workspace_bytes = workspace_bytes(problem)};
  nb::object workspace;
  if (resources.workspace_bytes > 0) {
    const std::array words{static_cast<std::int64_t>((resources.workspace_bytes + 3) / 4)};
    workspace = library.empty(input, words, DType::kInt32);
    resources.workspace = library.view(workspace, "workspace").data;
  }
  if (problem.device.kind == Device::Kind::kCuda)
    resources.stream = library.current_stream(problem.device);
  const nb::gil_scoped_release unlocked;  // A GPU call may have to compile.
  run(problem, resources);
}

// With heads first it follows q's strides, as that of PyTorch's own attention does.
nb::object new_output(const Library& library, const Arguments& arguments, const Problem& problem) {
  const Tensor& q = arguments.q.tensor;
  const bool is_like_q = problem.dtype == q.dtype && problem.value_dim == problem.head_dim;
  if (is_like_q && arguments.heads_first && q.strides[q.rank - 1] == 1)
    return library.empty_like(arguments.q);
  auto shape = q.shape;
  shape[q.rank - 1] = problem.value_dim;
  return library.empty(arguments.q, Shape(shape).first(q.rank), problem.dtype);
}

nb::object new_statistic(const Library& library, const Arguments& arguments, const Problem& problem,
                         bool stacked = false) {
  const bool packed = problem.queries.packed();
  const std::array<std::int64_t, 4> shape{2, packed ? 2 : problem.batch, problem.heads,
                                          problem.queries.tokens};
  return library.empty(arguments.q, Shape(shape).last((packed ? 2 : 3) + (stacked ? 1 : 0)),
                       statistics_type(problem.dtype));
}

// One entry of a tensor's first axis.
Tensor entry_of(const Tensor& stack, int index) {
  Tensor entry = stack;
  entry.data = static_cast<char*>(stack.data) + index * stack.strides[0] * size_of(stack.dtype);
  --entry.rank;
  std::shift_left(entry.shape.begin(), entry.shape.end(), 1);
  std::shift_left(entry.strides.begin(), entry.strides.end(), 1);
  return entry;
}

Outputs view_outputs(const Arguments& arguments, nb::handle out, nb::handle lse,
                     nb::handle residual) {
  const Tensor rows = arguments.rows(out, "out");
  const Tensor statistic = arguments.optional(lse, "lse");
  if (!residual.is(Py_Ellipsis))
    return {rows, statistic, arguments.optional(residual, "lse_residual")};
  if (statistic.rank < 1 || statistic.shape[0] != 2)
    refuse("the stacked statistics must have a first axis of 2.");
  return {rows, entry_of(statistic, 0), entry_of(statistic, 1)};
}

// A backward whose arguments are valid. It is told its results in order, and then run.
class Backward {
 public:
  Backward(const Library& library, const nb::tuple& given, const nb::tuple& settings)
      : library_(library), settings_(settings), arguments_(library, given, settings, nb::none()) {
    const Outputs outputs = view_outputs(arguments_, given[3], given[4], given[5]);
    const OutputGradients gradients{arguments_.rows(given[6], "grad_out"),
                                    arguments_.optional(given[7], "grad_lse")};
    validate(arguments_, [&] {
      read_backward_arguments(arguments_.inputs, outputs, gradients, arguments_.options, problem_);
    });
  }

  void add_qkv(nb::handle targets) {
    const auto target = [&](int i) -> nb::object {
      return targets.is_none() ? nb::borrow(targets) : nb::object(targets[i]);
    };
    gradients_.q = add_rows(target(0), arguments_.q, "grad_q");
    gradients_.k = add_rows(target(1), arguments_.k, "grad_k");
    gradients_.v = add_rows(target(2), arguments_.v, "grad_v");
  }

  void add_wanted(const nb::tuple& wanted) {
    const Options& options = arguments_.options;
    const DType real = statistics_type(problem_.dtype);
    if (!wanted.empty()) gradients_.sinks = add_if(wanted[0], kSinks, options.sinks, real);
    if (wanted.size() > 1)
      gradients_.bias = add_if(wanted[1], kBias, options.bias, options.bias.dtype);
    for (std::size_t i = 0; i + 2 < wanted.size(); ++i) {
      const Tensor tensor =
          i < options.captured.tensors.size() ? options.captured.tensors[i] : Tensor{};
      captured_.push_back(add_if(wanted[i + 2], kFirstCaptured + i, tensor, real));
    }
    gradients_.captured = captured_;
  }

  void add_delta() { gradients_.delta = add(new_statistic(library_, arguments_, problem_)); }

  nb::list run() {
    read_gradients(arguments_.inputs, gradients_, arguments_.options, problem_);
    run_beside(library_, arguments_.q, problem_);
    return results_;
  }

 private:
  Tensor add(nb::handle result) {
    results_.append(result);
    return arguments_.optional(result, "a gradient");
  }

  Tensor add_rows(nb::handle target, const Array& input, const char* name) {
    const nb::object result = target.is_none() ? library_.empty_like(input) : nb::borrow(target);
    results_.append(result);
    return arguments_.rows(result, name);
  }

  Tensor add_if(nb::handle is_wanted, std::size_t place, const Tensor& tensor, DType dtype) {
    if (!tensor || !is_truthy(is_wanted)) return add(nb::none());
    return add(library_.empty({settings_[place], tensor}, shape_of(tensor), dtype));
  }

  const Library& library_;
  const nb::tuple& settings_;
  const Arguments arguments_;
  BackwardProblem problem_;
  InputGradients gradients_;
  std::vector<Tensor> captured_;
  nb::list results_;
};

}  // namespace

nb::tuple forward(const Library& library, const nb::tuple& qkv, const nb::tuple& settings,
                  Statistics statistics, nb::handle cache) {
  const Arguments arguments(library, qkv, settings, cache);
  Problem problem;
  validate(arguments, [&] { read_arguments(arguments.inputs, arguments.options, problem); });

  const bool stacked = statistics == Statistics::kStacked;
  const nb::object out = new_output(library, arguments, problem);
  nb::object lse = nb::none();
  nb::object residual = nb::none();
  if (statistics != Statistics::kNone) lse = new_statistic(library, arguments, problem, stacked);
  if (statistics == Statistics::kBoth) residual = new_statistic(library, arguments, problem);
  const Outputs outputs = view_outputs(arguments, out, lse, stacked ? Py_Ellipsis : residual.ptr());
  read_outputs(arguments.inputs, outputs, problem);
  run_beside(library, arguments.q, problem);
  return nb::make_tuple(out, lse, residual);
}

nb::list backward(const Library& library, const nb::tuple& given, const nb::tuple& settings,
                  const nb::tuple& wanted, nb::handle targets, bool with_delta) {
  Backward call(library, given, settings);
  call.add_qkv(targets);
  call.add_wanted(wanted);
  if (with_delta) call.add_delta();
  return call.run();
}

nb::tuple merge_partials(const Library& library, nb::handle outs, nb::handle lses,
                         nb::handle like) {
  const Partials partials{library.view(outs, "outs"), library.view(lses, "lses")};
  read_partials(partials);
  const auto one_part = [&](const Array& typed, const Tensor& parts) {
    return library.empty(typed, shape_of(parts).subspan(1), typed.tensor.dtype);
  };
  const nb::object out = one_part({like, library.view(like, "out")}, partials.out);
  const nb::object lse = one_part({lses, partials.lse}, partials.lse);
  const Outputs outputs{library.view(out, "out"), library.view(lse, "lse")};
  run_beside(library, {outs, partials.out}, make_merge_problem(partials, outputs));
  return nb::make_tuple(out, lse);
}

}  // namespace tilewise::python
