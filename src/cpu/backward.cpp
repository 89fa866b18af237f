// The backward pass: FlashAttention-2, Algorithm 2, with its loops exchanged. A tile's panels of Q,
// dO and dQ stay in the second-level cache while blocks of K, V, dK and dV stream past.
//
// Each key receives its panels' shares from the last panel to the first. Where threads share a
// group, a tile follows the one before it through the keys, a block behind, so the order and the
// bits are the same for any number of threads.
#include <atomic>
#include <numeric>
#include <span>
#include <vector>

#include "cpu/dispatch.h"
#include "cpu/panel.h"
#include "cpu/prefetch.h"
#include "cpu/schedule.h"
#include "cpu/threads.h"

namespace tilewise::cpu {
namespace {

template <class Real>
struct BackwardPanel : Panel<Real> {
  GradientLanes<Real> statistics;
  Matrix<Real> q_columns, grad_out_columns;  // [word along dim][query]
  Matrix<Real> q_rows, grad_out_rows;        // [word along queries][dim]
  Matrix<Real> grad_q;                       // [dim][query]
};

// One group's dK and dV while they are summed, before the scale and dropout's scale.
template <class Real>
struct KeySums {
  int rows;
  Matrix<Real> k, v;

  KeySums(const Problem& problem, const Engine<Real>& engine, Scratch& scratch, const Group& group)
      : rows(engine.padded(group.keys.length)),
        k(scratch.dense_matrix<Real>(rows, problem.head_dim)),
        v(scratch.dense_matrix<Real>(rows, problem.value_dim)) {}
};

template <class Real>
struct SharedGroup {
  KeySums<Real> sums;
  std::vector<Progress> progress;  // For each tile: it and all before it have done with these keys.
  i64 finished_tiles = 0;
};

// A tile's place in its group's line. A thread that is alone in a group never waits.
struct Turn {
  const TaskQueue* queue = nullptr;
  const Progress* ahead = nullptr;
  Progress* own = nullptr;

  void wait_for(int keys) const {
    if (ahead != nullptr) queue->wait_for(*ahead, keys);
  }
  void pass(int keys) const {
    if (own != nullptr) own->reached.store(keys, std::memory_order_release);
  }
  void skip_to(int keys) const {
    wait_for(keys);
    pass(keys);
  }
};

template <class Real>
class BackwardWorker {
 public:
  BackwardWorker(const BackwardProblem& problem, const Engine<Real>& engine, const View& sink_terms,
                 const BackwardSchedule& schedule, TaskQueue& queue)
      : problem_(problem),
        engine_(engine),
        sink_terms_(sink_terms),
        schedule_(schedule),
        queue_(queue),
        all_panels_(scratch_.take<BackwardPanel<Real>>(schedule.max_panels()),
                    schedule.max_panels()) {
    for (auto& panel : all_panels_) {
      panel.q_columns = panel_matrix<Real>(scratch_, engine.words(problem.head_dim));
      panel.grad_out_columns = panel_matrix<Real>(scratch_, engine.words(problem.value_dim));
      panel.q_rows = scratch_.matrix<Real>(engine.words(kPanelRows), problem.head_dim);
      panel.grad_out_rows = scratch_.matrix<Real>(engine.words(kPanelRows), problem.value_dim);
      panel.grad_q = panel_matrix<Real>(scratch_, problem.head_dim);
    }
    if (problem.softcap > 0) cap_slopes_ = panel_matrix<Real>(scratch_, engine.key_block);
    if (engine.per_word > 1) grad_scores_right_ = panel_matrix<Real>(scratch_, engine.key_block);
  }

  void run(std::span<SharedGroup<Real>> shared) {
    while (const auto index = queue_.take()) {
      const BackwardTask task = schedule_.task(*index);
      if (task.shared < 0) {
        run_alone(task);
      } else {
        run_shared(task, shared[task.shared]);
      }
    }
  }

 private:
  void run_alone(const BackwardTask& task) {
    Scratch scratch;
    const KeySums<Real> sums(problem_, engine_, scratch, task.group);
    for (i64 tile = 0; tile < task.tiles; ++tile) run_tile(task, tile, sums, {});
    store_key_sums(task.group, sums);
  }

  void run_shared(const BackwardTask& task, SharedGroup<Real>& shared) {
    Progress* own = &shared.progress[task.first_tile];
    const Turn turn{&queue_, task.first_tile > 0 ? own - 1 : nullptr, own};
    run_tile(task, task.first_tile, shared.sums, turn);
    if (++std::atomic_ref(shared.finished_tiles) == task.tiles) {
      store_key_sums(task.group, shared.sums);
    }
  }

  void run_tile(const BackwardTask& task, i64 index, const KeySums<Real>& sums, Turn turn) {
    const Tile tile = task.tile(index);
    const Group& group = tile.group;
    if (index == 0) {
      clear(sums.k, sums.rows);
      clear(sums.v, sums.rows);
    }
    const auto panels = all_panels_.first(tile.panels());
    for (int i = tile.panels(); auto& panel : panels) start(panel, group, tile.panel(--i));

    const int size = engine_.key_block;
    turn.skip_to(round_down(tile.keys.begin, size));
    for (int block = 0; block < tile.blocks(size).count; ++block) {
      queue_.checkpoint(engine_.enter);
      const Interval keys = widen(tile.keys_at(block, size), engine_.granule);
      k_.load(group, keys);
      v_.load(group, keys);
      tickets_.draw(group, keys);
      look_ahead(task, index, block);
      turn.wait_for(round_up(keys.end, size));
      for (auto& panel : panels) {
        step(panel, widen(keys.within(panel.keys_of_any), engine_.granule), sums);
      }
      turn.pass(round_up(keys.end, size));
    }
    turn.skip_to(round_up(tile.keys.end, size));
    for (const auto& panel : panels) store_grad_q(panel);
  }

  void look_ahead(const BackwardTask& task, i64 index, int block) {
    const Tile tile = task.tile(index);
    if (!prefetcher_.begin_block(tile, block)) return;
    const auto add_inputs = [&](const Tile& next) {
      prefetcher_.add_queries(problem_.q, problem_.head_dim, next);
      prefetcher_.add_queries(problem_.grad_out, problem_.value_dim, next);
      prefetcher_.add_queries(problem_.out, problem_.value_dim, next);
      prefetcher_.add_keys(next, 0);
    };
    if (index + 1 < task.end_tile) {
      add_inputs(task.tile(index + 1));
    } else if (const auto next_index = queue_.peek()) {
      const BackwardTask next = schedule_.task(*next_index);
      add_inputs(next.tile(next.first_tile));
    }
    prefetcher_.add_queries(problem_.grad_q, problem_.head_dim, tile);
  }

  void step(BackwardPanel<Real>& panel, Interval keys, const KeySums<Real>& sums) {
    if (keys.empty()) return;
    const int count = keys.size();
    const int queries = engine_.padded(panel.rows.count);
    const int dim = problem_.head_dim;
    const int value_dim = problem_.value_dim;

    // S^T = K Q^T and dP^T = V dO^T
    ScoreTile<Real> tile{scores_, count, queries, static_cast<Real>(problem_.scale)};
    engine_.multiply(
        {k_.rows_from(keys.begin), panel.q_columns, scores_, count, queries, engine_.words(dim)});
    if (panel.group.has_few_rows()) redo_as_the_forward_did(panel, keys);
    panel.score(problem_, engine_, keys, tile, cap_slopes_);
    engine_.multiply({v_.rows_from(keys.begin), panel.grad_out_columns, grad_weights_, count,
                      queries, engine_.words(value_dim)});

    engine_.gradients({tile, grad_weights_, cap_slopes_, &panel.statistics, grad_scores_right_},
                      tickets_.tile(panel, keys));
    const LeftOperand<Real> weights{scores_.data, scores_.stride};
    const LeftOperand<Real> grad_scores{grad_weights_.data, grad_weights_.stride};

    // dV += P^T dO,  dK += dS^T Q  and  dQ^T += K^T dS^T
    const auto add = [&](LeftOperand<Real> a, Matrix<Real> b, Matrix<Real> c, int rows, int columns,
                         int depth) {
      engine_.multiply({a, b, c, rows, columns, engine_.words(depth), /*accumulate=*/true,
                        /*rescale=*/nullptr, prefetcher_.upcoming()});
    };
    add(weights, panel.grad_out_rows, sums.v.from(keys.begin), count, value_dim, queries);
    add(grad_scores, panel.q_rows, sums.k.from(keys.begin), count, dim, queries);
    add(k_.transposed_from(keys.begin), grad_scores_right_, panel.grad_q, dim, queries, count);
  }

  // The forward sums the dot products of few rows in another order. A huge score that differs from
  // the forward's in its last place would get a weight of zero or infinity.
  void redo_as_the_forward_did(const Panel<Real>& panel, Interval keys) {
    const Kernels<Real>& plain = engine_.plain;
    plain.pack_rows(rows_of(problem_.q, problem_.head_dim, panel), kFewRows, staging_);
    plain.few_scores(staging_, k_in_place_.find(panel.group, keys),
                     {scores_, keys.size(), panel.rows.count}, {});
  }

  void start(BackwardPanel<Real>& panel, const Group& group, RowRange range) {
    panel.assign(problem_, group, range);
    const auto pack = [&](const View& view, int dim, Matrix<Real> columns, Matrix<Real> rows) {
      const Rows source = rows_of(view, dim, panel);
      pack_columns(engine_, source, staging_, columns);
      engine_.pack_interleaved(source, engine_.padded(range.count), rows);
    };
    pack(problem_.q, problem_.head_dim, panel.q_columns, panel.q_rows);
    pack(problem_.grad_out, problem_.value_dim, panel.grad_out_columns, panel.grad_out_rows);
    clear(panel.grad_q, round_up(problem_.head_dim, kMaxLanes));
    load_statistics(panel);
  }

  // delta = rowsum(dO * O) - dLSE. The sum is the diagonal of O dO^T, taken by the product that
  // makes dP, so that the two cancel exactly in a row that gives all its weight to one key.
  void load_statistics(BackwardPanel<Real>& panel) {
    const int count = round_up(panel.rows.count, kMaxLanes);
    engine_.pack_rows(rows_of(problem_.out, problem_.value_dim, panel), count, staging_);
    for (int i = 0; i < count; i += kMaxLanes) {
      engine_.multiply({{staging_[i], staging_.stride},
                        panel.grad_out_columns.from(0, i),
                        scores_.from(i, i),
                        kMaxLanes,
                        kMaxLanes,
                        engine_.words(problem_.value_dim)});
    }

    constexpr Real kInfinity = ScalarMath<Real>::kInfinity;
    const Group& group = panel.group;
    GradientLanes<Real>& lanes = panel.statistics;
    lanes = {};
    std::ranges::fill(lanes.lse, kInfinity);
    group.for_each_row(panel.rows, [&](int i, int token, int head) {
      const Real delta =
          scores_[i][i] - read_statistic<Real>(problem_.grad_lse, group, token, head);
      write_statistic(problem_.delta, group, token, head, delta);
      // A row with no weights passes nothing on, not even the NaN that a merge makes of its dLSE.
      const auto lse = read_statistic<Real>(problem_.lse, group, token, head);
      if (lse == -kInfinity) return;
      const auto residual = read_statistic<Real>(problem_.lse_residual, group, token, head);
      lanes.lse[i] = lse;
      lanes.lse_residual[i] = residual;
      lanes.delta[i] = delta;
      if (sink_terms_) {  // A sink is a key with no value: its dP is 0, so its dS is -P delta.
        const auto sink = static_cast<Real>(read_head_value(problem_.sinks, 0, head));
        write_statistic(sink_terms_, group, token, head,
                        -std::exp((sink - lse) - residual) * delta);
      }
    });
  }

  void store_grad_q(const BackwardPanel<Real>& panel) {
    engine_.transpose(panel.grad_q, problem_.head_dim, panel.rows.count, staging_);
    store(staging_, problem_.scale, rows_of(problem_.grad_q, problem_.head_dim, panel));
  }

  void store_key_sums(const Group& group, const KeySums<Real>& sums) {
    for (int key = 0; key < group.keys.length; key += kPanelRows) {
      const Interval keys{key, key + kPanelRows};
      store(sums.k.from(key), problem_.scale,
            finder_.keys(problem_.grad_k, problem_.head_dim, group, keys));
      store(sums.v.from(key), problem_.dropout.keep_scale,
            finder_.keys(problem_.grad_v, problem_.value_dim, group, keys));
    }
  }

  void store(Matrix<Real> from, double factor, const Rows& rows) {
    std::array<Real, kPanelRows> factors;
    factors.fill(static_cast<Real>(factor));
    engine_.store_rows(from, factors.data(), rows);
  }

  Rows rows_of(const View& view, int dim, const Panel<Real>& panel) {
    return finder_.queries(view, dim, panel.group, panel.rows);
  }

  const BackwardProblem& problem_;
  const Engine<Real>& engine_;
  const View& sink_terms_;  // Each row's share of its sink's gradient, if that is wanted.
  const BackwardSchedule& schedule_;
  TaskQueue& queue_;
  EngineLease lease_{engine_};
  Scratch scratch_;
  std::span<BackwardPanel<Real>> all_panels_;
  Prefetcher prefetcher_{problem_, engine_.key_block};
  Matrix<Real> scores_ = panel_matrix<Real>(scratch_, engine_.key_block);
  Matrix<Real> grad_weights_ = panel_matrix<Real>(scratch_, engine_.key_block);
  Matrix<Real> grad_scores_right_ = grad_weights_;  // Unless words hold pairs.
  Matrix<Real> cap_slopes_;
  Matrix<Real> staging_ =
      scratch_.matrix<Real>(kPanelRows, greater(problem_.head_dim, problem_.value_dim));
  KeyOperand<Real> k_{engine_, scratch_, problem_.k, problem_.head_dim, KeyOperand<Real>::kBoth};
  KeyOperand<Real> v_{engine_, scratch_, problem_.v, problem_.value_dim, KeyOperand<Real>::kRows};
  KeysInPlace<Real> k_in_place_{engine_, scratch_, problem_.k, problem_.head_dim};
  KeyTickets tickets_{problem_};
  RowFinder finder_;
};

// A row statistic of zeros, [head][batch][token].
template <class Real>
class SinkTerms {
 public:
  explicit SinkTerms(const BackwardProblem& problem) : problem_(problem) {
    if (!problem.sinks || !problem.grad_sinks) return;
    const i64 tokens = problem.queries.tokens;
    const bool packed = problem.queries.packed();
    const i64 rows = packed ? tokens : tokens * problem.batch;
    terms_.resize(rows * problem.heads);
    view_ = {terms_.data(), kRealType<Real>, packed ? 0 : tokens, 1, rows};
  }

  const View& view() const { return view_; }

  void write_sums() const {
    for (int head = 0; problem_.grad_sinks && head < problem_.heads; ++head) {
      const Real* first = terms_.data() + head * view_.head_stride;
      const auto sum = static_cast<Real>(std::accumulate(first, first + view_.head_stride, 0.0));
      write(address(problem_.grad_sinks, 0, 0, head), sum);
    }
  }

 private:
  const BackwardProblem& problem_;
  std::vector<Real> terms_;
  View view_;
};

template <class Real>
void run_backward(const BackwardProblem& problem, const Engine<Real>& engine) {
  const int operand_words = engine.words(problem.head_dim) + engine.words(problem.value_dim);
  const i64 panel_words = i64{kPanelRows} * (2 * operand_words + problem.head_dim);
  const BackwardSchedule schedule(problem, panels_in_cache(panel_words * i64{sizeof(Real)}));
  SinkTerms<Real> sink_terms(problem);
  Scratch scratch;
  std::vector<SharedGroup<Real>> shared;
  for (const BackwardTask& task : schedule.shared_groups()) {
    shared.push_back({{problem, engine, scratch, task.group}, std::vector<Progress>(task.tiles)});
  }

  run_workers(schedule.threads(), schedule.tasks(), schedule.deal(), [&](TaskQueue& queue) {
    BackwardWorker<Real>(problem, engine, sink_terms.view(), schedule, queue).run(shared);
  });
  sink_terms.write_sums();
}

}  // namespace

void backward(const BackwardProblem& problem, const KernelSet& kernels) {
  fill_padding(problem.grad_q, problem.queries, problem.batch, problem.heads, problem.head_dim);
  fill_padding(problem.delta, problem.queries, problem.batch, problem.heads, 1);
  fill_padding(problem.grad_k, problem.keys, problem.batch, problem.key_heads, problem.head_dim);
  fill_padding(problem.grad_v, problem.keys, problem.batch, problem.key_heads, problem.value_dim);
  with_engine(kernels, problem.dtype, [&](const auto& engine) { run_backward(problem, engine); });
}

}  // namespace tilewise::cpu
