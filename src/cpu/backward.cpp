// The backward pass: FlashAttention-2, Algorithm 2, with its loops exchanged. A tile's panels of Q,
// dO and dQ stay in the second-level cache while blocks of K, V, dK and dV stream past.
//
// Each key receives a band's shares from the last panel to the first. Where threads share a
// band, a tile follows the one before it through the keys, a block behind, so the order and the
// bits are the same for any number of threads.
#include <atomic>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "cpu/captured_gradients.h"
#include "cpu/dispatch.h"
#include "cpu/key_sums.h"
#include "cpu/pages.h"
#include "cpu/prefetch.h"
#include "cpu/schedule.h"
#include "cpu/score_gradients.h"
#include "cpu/threads.h"

namespace tilewise::cpu {
namespace {

template <class Real>
struct BackwardPanel : GradientPanel<Real> {
  Matrix<Real> grad_q;  // [dim][query]
};

template <class Real>
struct SharedBand {
  KeySums<Real> sums;
  std::vector<Progress> progress;  // For each tile: it and all before it have done with these keys.
  std::unique_ptr<Progress> ended = std::make_unique<Progress>(0);  // Counts tiles.
};

// A tile's place in its band's line. A thread that is alone in a band never waits.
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
                 const BackwardSchedule& schedule, MaskMemo& memo, TaskQueue& queue)
      : problem_(problem),
        engine_(engine),
        sink_terms_(sink_terms),
        schedule_(schedule),
        queue_(queue),
        all_panels_(scratch_.take<BackwardPanel<Real>>(schedule.max_panels()),
                    schedule.max_panels()),
        gradients_(problem, engine, ScoreGradients<Real>::kDots, memo, scratch_) {
    // Each panel's rows follow those of the one before, so that their products can be joined.
    const int words = engine.words(kPanelRows);
    const auto q_rows = scratch_.matrix<Real>(schedule.max_panels() * words, problem.head_dim);
    const auto grad_out_rows =
        scratch_.matrix<Real>(schedule.max_panels() * words, problem.value_dim);
    for (int row = 0; auto& panel : all_panels_) {
      gradients_.equip(panel);
      panel.q_rows = q_rows.from(row);
      panel.grad_out_rows = grad_out_rows.from(row);
      row += words;
      panel.grad_q = panel_matrix<Real>(scratch_, problem.head_dim);
    }
    if (!problem.has_score_function()) return;
    const bool scatters = !problem.captured_gradients.empty();
    gradients_.use_function(scatters ? problem.functions->gradients : problem.functions->slope,
                            [&](Interpreter<Real>& function) {
                              if (scatters)
                                captured_.attach(problem, function, engine.key_block, scratch_);
                            });
  }

  void run(std::span<SharedBand<Real>> shared) {
    while (const auto index = queue_.take()) {
      const BackwardTask task = schedule_.task(*index);
      if (task.kind == BackwardTask::kWholeGroup) {
        run_group(task.band);
      } else if (task.kind == BackwardTask::kSharedTile) {
        run_shared_tile(task, shared[task.shared]);
      } else {
        add_shared_bands(task, shared.subspan(task.shared, task.band.count));
      }
    }
    captured_.finish();
  }

 private:
  void run_group(const Band& first) {
    const auto run_band = [this](const Band& band, const KeySums<Real>& sums) {
      for (i64 tile = 0; tile < band.tiles(); ++tile) run_tile(band, tile, sums, {});
    };
    Scratch scratch;
    const KeySums<Real> total(problem_, engine_, scratch, first, /*is_shared=*/false);
    run_band(first, total);
    if (first.count == 1) return;
    const KeySums<Real> sums(problem_, engine_, scratch, first, /*is_shared=*/false);
    const Interval keys{0, first.group.keys.length};
    for (int index = 1; index < first.count; ++index) {
      run_band(first.other(index), sums);
      total.add(sums, keys);
    }
    for (int key = 0; key < keys.end; key += kMaxKeyBlock) {
      total.store(first.group, keys.within({key, key + kMaxKeyBlock}));
    }
  }

  void run_shared_tile(const BackwardTask& task, SharedBand<Real>& shared) {
    Progress* own = &shared.progress[task.tile];
    run_tile(task.band, task.tile, shared.sums, {&queue_, task.tile > 0 ? own - 1 : nullptr, own});
    ++shared.ended->reached;
  }

  void add_shared_bands(const BackwardTask& task, std::span<SharedBand<Real>> bands) {
    const KeySums<Real>& total = bands.front().sums;
    for (const SharedBand<Real>& band : bands) {
      queue_.wait_for(*band.ended, static_cast<int>(band.progress.size()));
      if (&band.sums != &total) total.add(band.sums, task.keys);
    }
    total.store(task.band.group, task.keys);
  }

  // Panels are read as the first block reaches them, and results are written as they are finished.
  // So the traffic with memory is spread among the products, which hide it.
  void run_tile(const Band& band, i64 index, const KeySums<Real>& sums, Turn turn) {
    const Tile tile = band.tile(index);
    const int size = engine_.key_block;
    const auto [visits, zeroes, stores] = band.duties(index, size);
    turn.skip_to(visits.begin);
    for (int first = visits.begin; first == visits.begin || first < visits.end; first += size) {
      queue_.checkpoint(engine_.enter);
      const Interval block = visits.within({first, first + size});
      const Interval keys = widen(block.within(tile.keys), engine_.granule);
      prefetcher_.begin_block();
      if (block.end < visits.end) {
        prefetcher_.add_keys(tile.group, visits.within({first + size, first + 2 * size}));
      } else if (const auto next = next_tile(band, index, sums.is_shared())) {
        fetch_start(*next);
      }
      if (zeroes.contains(first)) sums.zero(block);
      bool loaded = false;
      for (int i = tile.panels(); auto& panel : all_panels_.first(tile.panels())) {
        prefetcher_.begin_step();
        if (first == visits.begin) start(panel, tile, --i);
        if (const Interval seen = gradients_.visible(panel, keys); !seen.empty()) {
          if (!std::exchange(loaded, true)) {
            gradients_.load(tile.group, keys);
            turn.wait_for(first + size);
          }
          step(panel, seen, sums);
        }
        if (block.end == visits.end) store_grad_q(panel);
      }
      finish_shares();
      turn.skip_to(first + size);
      if (stores.contains(first)) sums.store(tile.group, block);
    }
  }

  std::optional<Tile> next_tile(const Band& band, i64 index, bool is_shared) const {
    if (!is_shared && index + 1 < band.tiles()) return band.tile(index + 1);
    if (!is_shared && band.index + 1 < band.count) return band.other(band.index + 1).tile(0);
    const auto next = queue_.peek();
    if (!next) return {};
    const BackwardTask task = schedule_.task(*next);
    return task.band.tile(task.tile);
  }

  void fetch_start(const Tile& tile) {
    const RowRange rows = tile.panel(greater(tile.panels() - 1, 0));
    prefetcher_.add_queries(problem_.q, problem_.head_dim, tile.group, rows);
    prefetcher_.add_queries(problem_.grad_out, problem_.value_dim, tile.group, rows);
    prefetcher_.add_queries(problem_.out, problem_.value_dim, tile.group, rows);
    prefetcher_.add_keys(tile.group, tile.keys_at(0, engine_.key_block));
  }

  void step(BackwardPanel<Real>& panel, Interval keys, const KeySums<Real>& sums) {
    prefetcher_.rush_bias(panel.group, panel.rows, keys);
    gradients_.compute(panel, keys, joined_, prefetcher_.upcoming());
    captured_.add(gradients_.grad_new_scores(), keys.size(), panel.rows.count);
    panel.for_each_piece(keys, engine_.granule, [&](Piece piece) {
      add_products(panel, piece, piece.keys.begin - keys.begin, sums);
    });
    if (++joined_ == engine_.joined_panels) finish_shares();
  }

  void finish_shares() {
    to_v_.finish();
    to_k_.finish();
    joined_ = 0;
  }

  // dV += P^T dO,  dK += dS^T Q  and  dQ^T += K^T dS^T. The piece begins at this row of the tile.
  void add_products(BackwardPanel<Real>& panel, Piece piece, int row, const KeySums<Real>& sums) {
    const auto [keys, lane] = piece;
    const int queries = engine_.padded(panel.rows.count) - lane;
    const auto share = [&](LeftOperand<Real> a, Matrix<Real> b, Matrix<Real> c, int dim) {
      return Product<Real>{.a = a,
                           .b = b.from(engine_.words(lane)),
                           .c = c,
                           .rows = keys.size(),
                           .columns = dim,
                           .depth = engine_.words(queries),
                           .accumulate = true,
                           .upcoming = prefetcher_.upcoming(),
                           .is_c_far = sums.is_shared()};
    };
    to_v_.add(share(gradients_.weights(row, lane), panel.grad_out_rows, sums.v(keys.begin),
                    problem_.value_dim));
    to_k_.add(share(gradients_.grad_scores(row, lane), panel.q_rows, sums.k(keys.begin),
                    problem_.head_dim));
    engine_.multiply({.a = gradients_.k().transposed_from(keys.begin),
                      .b = gradients_.grad_scores_right(row, lane),
                      .c = panel.grad_q.from(0, lane),
                      .rows = problem_.head_dim,
                      .columns = queries,
                      .depth = engine_.words(keys.size()),
                      .accumulate = true,
                      .upcoming = prefetcher_.upcoming()});
  }

  void start(BackwardPanel<Real>& panel, const Tile& tile, int index) {
    const Group& group = tile.group;
    gradients_.start(panel, group, tile.panel(index));
    panel.grad_q.stride = engine_.lanes(panel.rows.count);
    clear(panel.grad_q, round_up(problem_.head_dim, kMaxLanes));
    if (problem_.delta || sink_terms_) write_statistics(panel);
    if (index == 0) return;
    prefetcher_.rush_queries(problem_.out, problem_.value_dim, group, tile.panel(index - 1));
    prefetcher_.rush_queries(problem_.grad_out, problem_.value_dim, group, tile.panel(index - 1));
    prefetcher_.rush_queries(problem_.q, problem_.head_dim, group, tile.panel(index - 1));
  }

  // A sink is a key with no value: its dP is 0, so its dS is -P delta.
  void write_statistics(const BackwardPanel<Real>& panel) {
    const GradientLanes<Real>& lanes = panel.statistics;
    const Statistic<Real> deltas(problem_.delta, panel.group);
    const Statistic<Real> sink_terms(sink_terms_, panel.group);
    panel.group.for_each_row(panel.rows, [&](int i, int token, int head) {
      deltas.set(token, head, gradients_.delta(i));
      if (!sink_terms_) return;
      const auto sink = static_cast<Real>(read_head_value(problem_.sinks, 0, head));
      const Real weight = std::exp((sink - lanes.lse[i]) - lanes.lse_residual[i]);
      sink_terms.set(token, head, -weight * lanes.delta[i]);
    });
  }

  void store_grad_q(const BackwardPanel<Real>& panel) {
    const Matrix<Real> rows = gradients_.staging();
    engine_.transpose(panel.grad_q, problem_.head_dim, panel.rows.count, rows);
    std::array<Real, kPanelRows> factors;
    factors.fill(static_cast<Real>(problem_.scale));
    engine_.store_rows(rows, factors.data(),
                       gradients_.rows_of(problem_.grad_q, problem_.head_dim, panel));
  }

  const BackwardProblem& problem_;
  const Engine<Real>& engine_;
  const View& sink_terms_;  // Each row's share of its sink's gradient, if that is wanted.
  const BackwardSchedule& schedule_;
  TaskQueue& queue_;
  EngineLease lease_{engine_};
  Scratch scratch_;
  std::span<BackwardPanel<Real>> all_panels_;
  ScoreGradients<Real> gradients_;
  CapturedGradients<Real> captured_;
  Prefetcher prefetcher_{problem_};
  JoinedProduct<Real> to_k_{engine_}, to_v_{engine_};
  int joined_ = 0;  // Panels whose shares they may hold.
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
void run_pass(const BackwardProblem& problem, const Engine<Real>& engine,
              const Selection& selection, const View& sink_terms) {
  const int operand_words = engine.words(problem.head_dim) + engine.words(problem.value_dim);
  const i64 panel_words = i64{kPanelRows} * (2 * operand_words + problem.head_dim);
  const BackwardSchedule schedule(
      problem, selection, panels_in_cache(panel_words * i64{sizeof(Real)}), engine.key_block);
  Scratch scratch;
  std::vector<SharedBand<Real>> shared;
  for (const Band& band : schedule.shared_bands()) {
    shared.push_back({{problem, engine, scratch, band, /*is_shared=*/true},
                      std::vector<Progress>(band.tiles())});
  }
  MaskMemo memo(problem);
  run_workers(schedule.threads(), schedule.tasks(), schedule.deal(), [&](TaskQueue& queue) {
    BackwardWorker<Real>(problem, engine, sink_terms, schedule, memo, queue).run(shared);
  });
}

template <class Real>
void run_backward(const BackwardProblem& problem, const Engine<Real>& preferred) {
  SinkTerms<Real> sink_terms(problem);
  for (const auto& [data, elements] : problem.captured_gradients) {
    std::fill_n(static_cast<Real*>(data), elements, Real{0});
  }
  for_each_pass(problem, preferred, [&](Engine<Real> engine, const Selection& selection) {
    engine.key_block = engine.backward_key_block;
    run_pass(problem, engine, selection, sink_terms.view());
  });
  sink_terms.write_sums();
}

}  // namespace

void backward(const BackwardProblem& problem, const KernelSet& kernels) {
  map_pages(problem.batch, {{problem.grad_q, problem.queries, problem.heads, problem.head_dim},
                            {problem.grad_k, problem.keys, problem.key_heads, problem.head_dim},
                            {problem.grad_v, problem.keys, problem.key_heads, problem.value_dim}});
  fill_padding(problem.grad_q, problem.queries, problem.batch, problem.heads, problem.head_dim);
  fill_padding(problem.delta, problem.queries, problem.batch, problem.heads, 1);
  fill_padding(problem.grad_k, problem.keys, problem.batch, problem.key_heads, problem.head_dim);
  fill_padding(problem.grad_v, problem.keys, problem.batch, problem.key_heads, problem.value_dim);
  with_engine(kernels, problem.dtype, [&](const auto& engine) { run_backward(problem, engine); });
  if (problem.grad_bias) bias_gradient(problem, kernels);
}

}  // namespace tilewise::cpu
