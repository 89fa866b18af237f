// Plans and launches the backward.
#include "cuda/backend.h"
#include "cuda/pass.h"
#include "cuda/score_gradients.h"
#include "cuda/unbuilt.h"
#include "cuda/workload.h"
#include "kernels/ampere/sizes.h"

namespace tilewise::cuda {
namespace {

// What only a mask function reads has a gradient of zero.
bool wants_score_gradients(const BackwardProblem& problem) {
  if (!problem.has_scores()) return false;
  return problem.grad_bias || (problem.has_score_function() && !problem.captured_gradients.empty());
}

class BackwardPlan : public Pass {
 public:
  BackwardPlan(const BackwardProblem& problem, const Resources& resources)
      : Pass(problem, resources, wants_score_gradients(problem)), problem_(problem) {
    p_.split = key_split(problem, spec_);
    key_tiles_ = schedule.plan(key_tiling(problem, spec_, p_.split), workspace);
    key_lists_ = masks.plan_key_lists(spec_, workspace);
    if (spec_.fused()) {
      p_.ranks = masks.plan_ranks(spec_, workspace);
    } else {
      query_tiles_ = schedule.plan(query_tiling(problem, query_spec_), workspace);
      query_lists_ = masks.plan_query_lists(query_spec_, workspace);
    }
    counters_ = workspace.take<TicketCounter>(kMostLaunches);
    p_.peak_flag.word = workspace.take<u64>();
    plan_query_records();
    plan_key_records();
  }

  void run() {
    Queue queue(problem.device.index, resources.stream);
    if (problem.q && problem.k) {
      queue.foresee(key_kernel(), key_tiles_.blocks);
      queue.foresee(query_kernel(), query_tiles_.blocks);
    }
    begin(queue, p_);
    out.copy_in(queue);
    grad_out_.copy_in(queue);
    p_.peak_flag = new_flag(p_.peak_flag.word);
    p_.lse = problem.lse;
    p_.lse_residual = problem.lse_residual;
    p_.scale = static_cast<float>(problem.scale);
    p_.grad_q = schedule.queries().outputs[0] = grad_q_.output();
    p_.grad_k = schedule.keys().outputs[0] = grad_k_.output();
    p_.grad_v = schedule.keys().outputs[1] = grad_v_.output();
    schedule.queries().statistic = problem_.delta;
    schedule.prepare(queue);
    score_gradients_.begin(queue, p_);
    const PrepareParameters records = record_parameters();
    queue.launch(
        {.job = Kernel::Job::kPrepareBackward, .dtype = problem.dtype, .dropout = variant.dropout},
        ceil_div<i64>(records.query_jobs() + records.key_jobs(), records.kWarps), &records);

    if (problem.q && problem.k) {
      by_key_tiles(queue);
      if (!spec_.fused()) by_query_tiles(queue);
      sum_chains(queue, records);
    }
    score_gradients_.end(queue);
    if (problem_.grad_sinks) {
      const SinkGradientParameters sinks{p_.statistics, problem.sinks, problem_.grad_sinks};
      queue.launch({.job = Kernel::Job::kSinkGradient, .dropout = variant.dropout}, problem.heads,
                   &sinks);
    }
    for (const Operand* gradient : {&grad_q_, &grad_k_, &grad_v_}) gradient->copy_out(queue);
  }

 private:
  RowRecords padded(const Layout& layout, int block) const {
    const PaddedRows rows{layout, block};
    return {.rows = rows, .rows_per_head = rows.total(problem.batch)};
  }

  void plan_query_records() {
    p_.statistics = padded(problem.queries, spec_.block_queries);
    const i64 rows = problem.heads * p_.statistics.rows_per_head;
    const i64 records = rows / kWarpRows;
    if (variant.dropout) {
      p_.statistics.data = workspace.take<Statistics<true>>(records);
    } else if (!spec_.folds() || !spec_.fused() || problem_.grad_sinks) {
      p_.statistics.data = workspace.take<Statistics<false>>(records);
    }
    if (spec_.folds()) p_.folded = workspace.take<FoldedStatistics>(records);
    if (!spec_.fused() || problem.keys.tokens <= spec_.tile_keys()) return;
    p_.query_sum_places = query_sum_places();
    const i64 blocks = problem.heads * p_.query_sum_places.blocks_per_head;
    const int chains = p_.split.query_chains.count();
    const int floats = hopper
                           ? spec_.kWarpgroups * kSlabRows * spec_.staged_columns()
                           : ampere::QueryPieces::kCount * ampere::QueryPieces::of(spec_).floats();
    p_.query_sums = {workspace.take<float>(chains * blocks * floats),
                     workspace.take<int>(chains * records)};
  }

  QuerySumPlaces query_sum_places() const {
    const i64 by_sequences = p_.statistics.rows_per_head / spec_.block_queries;
    const i64 by_keys = QuerySumPlaces::begin_by_keys(problem.queries.tokens, problem.keys.tokens,
                                                      spec_.block_queries, spec_.tile_keys());
    if (problem.queries.packed() && problem.keys.packed() && p_.split.query_chains.count() == 1 &&
        by_keys < by_sequences)
      return {.by_keys = true, .blocks_per_head = by_keys};
    return {.blocks_per_head = by_sequences};
  }

  void plan_key_records() {
    p_.key_places = padded(problem.keys, spec_.tile_keys());
    if (p_.split.parts() == 1) return;
    const i64 places =
        problem.key_heads * p_.key_places.rows_per_head / kWarpRows * p_.split.key_chains.count();
    p_.key_sums = {workspace.take<float>(places * key_sum_places(spec_).floats()),
                   workspace.take<int>(static_cast<i64>(KeySumPlaces::turn(places)))};
  }

  // Finding its rows takes a warp as long as reading them, so it serves several heads, as long as
  // that leaves warps enough to keep the memory busy.
  int head_warps() const {
    constexpr int kMostHeads = 4;
    constexpr int kWarpsWanted = 96;  // For each multiprocessor.
    const i64 records = problem.heads * p_.statistics.rows_per_head / kWarpRows;
    const i64 heads = records / kWarpsWanted / usable_multiprocessors(problem);
    return ceil_div(problem.heads, static_cast<int>(clamp<i64>(heads, 1, kMostHeads)));
  }

  PrepareParameters record_parameters() const {
    return {
        .batch = problem.batch,
        .heads = problem.heads,
        .head_warps = head_warps(),
        .key_heads = problem.key_heads,
        .faulty = schedule.faulty(),
        .mask = problem.mask,
        .scores = p_.scores,
        .out = out.output(),
        .grad_out = grad_out_.output(),
        .grad_q = p_.grad_q,
        .grad_k = p_.grad_k,
        .grad_v = p_.grad_v,
        .lse = problem.lse,
        .lse_residual = problem.lse_residual,
        .grad_lse = problem_.grad_lse,
        .delta = problem_.delta,
        .statistics = p_.statistics,
        .key_places = p_.key_places,
        .folded = p_.folded,
        .peak_flag = p_.peak_flag,
        .key_lists = key_lists_,
        .ranks = p_.ranks,
        .query_turns = p_.query_sums.turns,
        .key_turns = p_.key_sums.turns,
        .query_chains = p_.split.query_chains,
        .key_chains = p_.split.key_chains,
    };
  }

  void sum_chains(const Queue& queue, const PrepareParameters& records) const {
    const ChainParameters p{records,
                            p_.query_sums.sums,
                            p_.key_sums.sums,
                            spec_.staged_columns(),
                            key_sum_places(spec_),
                            p_.scale};
    queue.launch({.job = Kernel::Job::kSumChains, .dtype = problem.dtype},
                 p.query_blocks() + p.key_blocks(), &p);
  }

  Kernel key_kernel() const {
    const auto job = spec_.fused() ? Kernel::Job::kBackward : Kernel::Job::kBackwardKeys;
    return {.job = job, .by_keys = spec_, .functions = functions()};
  }

  Kernel query_kernel() const {
    return {
        .job = Kernel::Job::kBackwardQueries, .by_queries = query_spec_, .functions = functions()};
  }

  void by_key_tiles(const Queue& queue) {
    p_.lists = key_lists_;
    encode_bias(p_.bias, spec_.block_queries);
    if (hopper && spec_.fused()) {
      grad_q_.encode(p_.grad_q_map, kWarpRows);
      grad_k_.encode(p_.grad_k_map, spec_.tile_keys());
      grad_v_.encode(p_.grad_v_map, spec_.tile_keys());
    }
    launch(queue, key_kernel(), key_tiles_, spec_.block_queries, spec_.tile_keys(),
           slice_count(greater(variant.head_dim, variant.value_dim)));
  }

  void by_query_tiles(const Queue& queue) {
    p_.lists = query_lists_;
    launch(queue, query_kernel(), query_tiles_, kSlabRows, query_spec_.block_keys,
           slice_count(variant.head_dim));
  }

  void launch(const Queue& queue, const Kernel& kernel, const Schedule::Launch& tiles,
              int query_rows, int key_rows, int slices) {
    p_.order = tiles.order;
    describe(q, p_.q, query_rows);
    describe(grad_out_, p_.grad_out, query_rows);
    describe(k, p_.k, key_rows);
    describe(v, p_.v, key_rows);
    for (p_.slice = 0; p_.slice < slices; ++p_.slice) {
      p_.counter = counters_++;
      queue.launch(kernel, tiles.blocks, &p_);
    }
  }

  static constexpr int kMostLaunches = 4;  // Two slices of two kernels.

  WithCaptures<BackwardParameters> p_;
  TicketCounter* counters_ = nullptr;  // Launches may overlap, so each has its own.
  const BackwardProblem& problem_;
  const KeyTileSpec spec_ =
      hopper ? backward_spec(variant) : ampere_backward_spec(variant, shared_bytes);
  const QueryTileSpec query_spec_ =
      hopper ? backward_queries_spec(variant) : ampere_backward_queries_spec(variant, shared_bytes);
  const Operand grad_out_ = by_queries(problem_.grad_out, problem.value_dim);
  const Operand grad_q_ = by_queries(problem_.grad_q, problem.head_dim);
  const Operand grad_k_ = by_keys(problem_.grad_k, problem.head_dim);
  const Operand grad_v_ = by_keys(problem_.grad_v, problem.value_dim);
  Schedule::Launch key_tiles_;
  Schedule::Launch query_tiles_;
  BlockLists key_lists_;
  BlockLists query_lists_;
  const ScoreGradients score_gradients_{problem_, workspace};
};

}  // namespace

std::size_t backward_workspace_bytes(const BackwardProblem& problem) {
  refuse_unbuilt(problem);
  const Resources none;
  return BackwardPlan(problem, none).workspace.bytes();
}

void backward(const BackwardProblem& problem, const Resources& resources) {
  refuse_unbuilt(problem);
  BackwardPlan(problem, resources).run();
}

}  // namespace tilewise::cuda
