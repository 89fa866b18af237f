#include "call.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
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
  const bool on_gpu = problem.device.kind == Device::Kind::kCuda;
  void* const stream = on_gpu ? library.current_stream(problem.device) : nullptr;
  const std::size_t bytes = workspace_bytes(problem);
  const Scratch workspace = bytes > 0 ? library.scratch(input, bytes, stream) : Scratch{};
  const nb::gil_scoped_release unlocked;  // A GPU call may have to compile.
  run(problem, {stream, workspace.data, bytes});
}

// With heads first it follows q's strides, as that of PyTorch's own attention does.
NewArray new_output(const Library& library, const Arguments& arguments, const Problem& problem) {
  const Tensor& q = arguments.q.tensor;
  const bool is_like_q = problem.dtype == q.dtype && problem.value_dim == problem.head_dim;
  if (is_like_q && arguments.heads_first && q.strides[q.rank - 1] == 1)
    return library.empty_like(arguments.q);
  auto shape = q.shape;
  shape[q.rank - 1] = problem.value_dim;
  return library.empty(arguments.q, Shape(shape).first(q.rank), problem.dtype);
}

NewArray new_statistic(const Library& library, const Arguments& arguments, const Problem& problem,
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

Outputs unstacked(const Tensor& out, const Tensor& statistics) {
  if (statistics.rank < 1 || statistics.shape[0] != 2)
    refuse("the stacked statistics must have a first axis of 2.");
  return {out, entry_of(statistics, 0), entry_of(statistics, 1)};
}

// A backward whose arguments are valid. It is told its results in order, and then run.
class Backward {
 public:
  Backward(const Library& library, Items given, Items settings)
      : library_(library), settings_(settings), arguments_(library, given, settings) {
    const Tensor out = rows(given[3], "out");
    const Tensor lse = arguments_.optional(given[4], "lse");
    const Outputs outputs = given[5] == Py_Ellipsis
                                ? unstacked(out, lse)
                                : Outputs{out, lse, arguments_.optional(given[5], "lse_residual")};
    const OutputGradients gradients{rows(given[6], "grad_out"),
                                    arguments_.optional(given[7], "grad_lse")};
    validate(arguments_, [&] {
      read_backward_arguments(arguments_.inputs, outputs, gradients, arguments_.options, problem_);
    });
    results_.reserve(5);
  }

  Device device() const { return problem_.device; }

  void add_qkv(Items targets) {
    const auto target = [&](int i) { return targets.empty() ? Py_None : targets[i]; };
    gradients_.q = add_rows(target(0), arguments_.q, "grad_q");
    gradients_.k = add_rows(target(1), arguments_.k, "grad_k");
    gradients_.v = add_rows(target(2), arguments_.v, "grad_v");
  }

  void add_wanted(Items wanted) {
    const Options& options = arguments_.options;
    const DType real = statistics_type(problem_.dtype);
    if (!wanted.empty()) gradients_.sinks = add_if(wanted[0], kSinks, options.sinks, real);
    if (wanted.size() > 1)
      gradients_.bias = add_if(wanted[1], kBias, options.bias, options.bias.dtype);
    const auto tensors = options.captured.tensors;
    captured_.resize(wanted.size() > 2 ? tensors.size() : 0);
    for (std::size_t i = 0; i < tensors.size() && i + 2 < wanted.size(); ++i)
      captured_[i] = add_if(wanted[i + 2], kFirstCaptured + i, tensors[i], real);
    gradients_.captured = captured_;
  }

  void add_delta() { gradients_.delta = add(new_statistic(library_, arguments_, problem_)); }

  std::vector<nb::object> run() {
    read_gradients(arguments_.inputs, gradients_, arguments_.options, problem_);
    run_beside(library_, arguments_.q, problem_);
    return std::move(results_);
  }

 private:
  Tensor rows(nb::handle array, const char* name) const {
    return arguments_.tokens_first(library_.view(array, name));
  }

  Tensor add(NewArray result) {
    results_.push_back(std::move(result.object));
    return result.tensor;
  }

  Tensor add_rows(nb::handle target, const Array& input, const char* name) {
    if (target.is_none()) return arguments_.tokens_first(add(library_.empty_like(input)));
    return add({nb::borrow(target), rows(target, name)});
  }

  Tensor add_if(nb::handle is_wanted, std::size_t place, const Tensor& tensor, DType dtype) {
    if (!tensor || !is_truthy(is_wanted)) return add({});
    return add(library_.empty({settings_[place], tensor}, shape_of(tensor), dtype));
  }

  const Library& library_;
  Items settings_;
  const Arguments arguments_;
  BackwardProblem problem_;
  InputGradients gradients_;
  std::vector<Tensor> captured_;
  std::vector<nb::object> results_;
};

}  // namespace

Results forward(const Library& library, Items qkv, Items settings, Statistics statistics,
                Items cache) {
  const Arguments arguments(library, qkv, settings, cache);
  Problem problem;
  validate(arguments, [&] { read_arguments(arguments.inputs, arguments.options, problem); });

  const Undo scope = library.make_current(problem.device);
  const bool stacked = statistics == Statistics::kStacked;
  NewArray out = new_output(library, arguments, problem);
  NewArray lse, residual;
  if (statistics != Statistics::kNone) lse = new_statistic(library, arguments, problem, stacked);
  if (statistics == Statistics::kBoth) residual = new_statistic(library, arguments, problem);
  const Tensor rows = arguments.tokens_first(out.tensor);
  read_outputs(arguments.inputs,
               stacked ? unstacked(rows, lse.tensor) : Outputs{rows, lse.tensor, residual.tensor},
               problem);
  run_beside(library, arguments.q, problem);
  return {std::move(out.object), std::move(lse.object), std::move(residual.object)};
}

std::vector<nb::object> backward(const Library& library, Items given, Items settings, Items wanted,
                                 Items targets, bool with_delta) {
  Backward call(library, given, settings);
  const Undo scope = library.make_current(call.device());
  call.add_qkv(targets);
  call.add_wanted(wanted);
  if (with_delta) call.add_delta();
  return call.run();
}

nb::tuple merge_partials(const Library& library, nb::handle outs, nb::handle lses,
                         nb::handle like) {
  const Partials partials{library.view(outs, "outs"), library.view(lses, "lses")};
  const Undo scope = library.make_current(read_partials(partials).device);
  const auto one_part = [&](const Array& typed, const Tensor& parts) {
    return library.empty(typed, shape_of(parts).subspan(1), typed.tensor.dtype);
  };
  const NewArray out = one_part({like, library.view(like, "out")}, partials.out);
  const NewArray lse = one_part({lses, partials.lse}, partials.lse);
  run_beside(library, {outs, partials.out}, make_merge_problem(partials, {out.tensor, lse.tensor}));
  return nb::make_tuple(out.object, lse.object);
}

}  // namespace tilewise::python
