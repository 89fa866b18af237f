// The arguments of a merge.
#include <algorithm>
#include <array>
#include <climits>

#include "problem/argument.h"
#include "problem/problem.h"

namespace tilewise {

MergeProblem read_partials(const Partials& partials) {
  const Device device = partials.out.device;
  const Argument parts("the partial outputs", partials.out, device);
  const Shape shape = parts.require_floating().shape();
  if (shape.size() < 4) {
    refuse(parts.name(),
           " must be [parts, batch, tokens, heads, dim], or [parts, tokens, heads, "
           "dim] when packed, but are ",
           shape, ".");
  }
  if (std::ranges::max(shape) > INT_MAX) {
    refuse("no axis of ", parts.name(), " can exceed ", INT_MAX, ", but they are ", shape, ".");
  }
  const bool packed = shape.size() == 4;
  const auto size = [&](int place) { return static_cast<int>(parts.size_from_end(place)); };
  MergeProblem problem{.device = device,
                       .parts = static_cast<int>(shape[0]),
                       .batch = packed ? 1 : size(4),
                       .tokens = size(3),
                       .heads = size(2),
                       .dim = size(1)};

  const DType statistic = statistics_type(partials.out.dtype);
  const std::array<std::int64_t, 4> sizes{shape[0], shape[packed ? 0 : 1], size(2), size(3)};
  const Shape lse_shape = Shape(sizes).last(shape.size() - 1);
  problem.part_out = parts.as_rows();
  problem.part_lse = Argument("the partial lse", partials.lse, device)
                         .require_dtype(statistic, "the type of the row statistics")
                         .require_shape(lse_shape, "heads before tokens, and no dim")
                         .as_statistic();
  if (packed) problem.part_out.batch_stride = problem.part_lse.batch_stride = 0;
  problem.out_part_stride = partials.out.strides[0];
  problem.lse_part_stride = partials.lse.strides[0];
  return problem;
}

MergeProblem make_merge_problem(const Partials& partials, const Outputs& outputs) {
  MergeProblem problem = read_partials(partials);
  if (outputs.lse_residual) refuse("a merge gives no lse_residual.");
  const Device device = problem.device;
  problem.out = Argument("out", outputs.out, device)
                    .require_floating()
                    .require_shape(shape_of(partials.out).subspan(1), "like one part")
                    .require_no_overlap()
                    .as_rows();
  if (outputs.lse) {
    problem.lse = Argument("lse", outputs.lse, device)
                      .require_dtype(partials.lse.dtype, "the type of the row statistics")
                      .require_shape(shape_of(partials.lse).subspan(1), "like one part's")
                      .require_no_overlap()
                      .as_statistic();
  }
  require_own_memory(
      {{"out", problem.out}, {"lse", problem.lse}},
      {{"the partial outputs", problem.part_out}, {"the partial lse", problem.part_lse}});
  return problem;
}

}  // namespace tilewise
