#include "cuda/schedule.h"

#include <climits>

#include "cuda/fault_report.h"
#include "cuda/workload.h"

namespace tilewise::cuda {
namespace {

// Enough for outputs that are all padding. Each more may delay the next kernel.
int fillers_wanted(const RaggedParameters& p, int most) {
  constexpr i64 kElementsEach = 1 << 17;
  i64 elements = 0;
  for (const RaggedSide& side : p.sides) {
    const i64 rows = i64{side.layout.packed() ? 1 : p.batch} * side.layout.tokens * side.heads;
    elements = greater(elements, rows * (side.outputs[0].columns + side.outputs[1].columns));
  }
  return static_cast<int>(greater<i64>(lesser<i64>(elements / kElementsEach, most), 1));
}

}  // namespace

Schedule::Schedule(const Problem& problem, Workspace& workspace) : problem_(problem) {
  if (!problem.queries.ragged() && !problem.keys.ragged()) return;
  ragged_.batch = problem.batch;
  ragged_.faulty = workspace.take<int>();
  queries().layout = problem.queries;
  queries().heads = problem.heads;
  keys().layout = problem.keys;
  keys().heads = problem.key_heads;
}

Schedule::Launch Schedule::plan(const Tiling& tiling, Workspace& workspace, TileCut cut) {
  const i64 tiles = most_tiles(problem_, tiling);
  if (tiles > INT_MAX / 2) {
    throw UnsupportedError("attention: a GPU call has at most 2^30 tiles, but this one has " +
                           std::to_string(tiles) + ". Split the batch.");
  }
  WorkOrder order =
      WorkOrder::of(tiling, problem_.batch, problem_.queries.tokens, problem_.keys.tokens);
  order.cut = cut;
  if (faulty() != nullptr) {
    RaggedSide& side = tiling.by_keys ? keys() : queries();
    side.tiling = tiling;
    order.table = side.table = workspace.take<ScheduledSequence>(problem_.batch + i64{1});
    order.faulty = faulty();
    if (tiling.by_keys) ragged_.side_count = 2;
  }
  const int multiprocessors = usable_multiprocessors(problem_);
  const int tickets = cut.tickets(static_cast<int>(tiles));
  return {order, lesser(tickets, multiprocessors), tickets <= multiprocessors};
}

void Schedule::prepare(const Queue& queue) {
  if (faulty() == nullptr) return;
  ragged_.report = make_fault_report();
  const int side_blocks = usable_multiprocessors(problem_) / ragged_.side_count;
  const int fillers = fillers_wanted(ragged_, side_blocks - ragged_.kFirstFiller);
  queue.launch({Kernel::Job::kPrepareRagged},
               i64{ragged_.side_count} * (ragged_.kFirstFiller + fillers), &ragged_);
}

}  // namespace tilewise::cuda
