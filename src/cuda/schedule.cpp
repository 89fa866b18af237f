#include "cuda/schedule.h"

#include <climits>

#include "cuda/fault_report.h"
#include "cuda/workload.h"

namespace tilewise::cuda {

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
  constexpr int kLeastBlocks = 2 * 3;  // For each side, one to list, one to report and one to fill.
  queue.launch(
      {Kernel::Job::kPrepareRagged},
      round_up(greater(usable_multiprocessors(problem_), kLeastBlocks), ragged_.side_count),
      &ragged_);
}

}  // namespace tilewise::cuda
