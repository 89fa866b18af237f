// The forward pass: FlashAttention-2, Algorithm 1. A task's panels of Q and O stay in the
// second-level cache while blocks of K and V stream past, each packed once for all the panels.
#include <optional>
#include <span>
#include <utility>

#include "cpu/cache.h"
#include "cpu/dispatch.h"
#include "cpu/eight_bit.h"
#include "cpu/pages.h"
#include "cpu/prefetch.h"
#include "cpu/relief.h"
#include "cpu/results.h"
#include "cpu/schedule.h"
#include "cpu/scorer.h"
#include "cpu/threads.h"

namespace tilewise::cpu {
namespace {

// Its q, qv and o are [dim][query], or [query][dim] where the group has few rows.
template <class Real>
struct ForwardPanel : Panel<Real> {
  SoftmaxLanes<Real> softmax;
  Matrix<Real> q, qv;
  Matrix<Real> o;
  bool has_output;  // Until then, o may hold anything.
};

// What is left of a task for some of its panels.
template <class Real>
struct Stint {
  const ForwardTask& task;
  std::span<ForwardPanel<Real>> panels;
  int first_block = 0;
};

template <class Real>
class ForwardWorker {
 public:
  ForwardWorker(const Problem& problem, const Engine<Real>& engine, const Parts<Real>& parts,
                const Overflows& overflows, const ForwardSchedule& schedule, MaskMemo& memo,
                Relief<Stint<Real>>& relief, TaskQueue& queue)
      : problem_(problem),
        engine_(engine),
        writer_(problem, engine, parts, overflows),
        schedule_(schedule),
        relief_(relief),
        queue_(queue),
        all_panels_(scratch_.take<ForwardPanel<Real>>(schedule.max_panels()),
                    schedule.max_panels()),
        scorer_(problem, engine, memo, scratch_) {
    for (auto& panel : all_panels_) {
      scorer_.equip(panel);
      // Decoding uses the first panel, and its queries are plain numbers even if words hold pairs.
      const bool decodes = &panel == &all_panels_.front();
      const auto room = [&](int dim) { return greater(decodes ? dim : 0, engine.words(dim)); };
      panel.q = panel_matrix<Real>(scratch_, room(problem.head_dim));
      if (problem.qv) panel.qv = panel_matrix<Real>(scratch_, room(problem.value_dim));
      panel.o = panel_matrix<Real>(scratch_, problem.value_dim);
    }
    weights_ =
        engine.packs_in_place()
            ? Matrix<Real>{scores_.data, scores_.stride * engine.granule / engine.granule_words}
            : panel_matrix<Real>(scratch_, engine.words(engine.key_block));
    if (problem.qv) value_scores_ = panel_matrix<Real>(scratch_, engine.key_block);
    if (problem.has_score_function()) {
      Interpreter<Real>& function = scorer_.use_function(problem.functions->score);
      function.store_scores(function.step(problem.functions->score.value));
    }
  }

  void run() {
    while (const auto index = queue_.take()) {
      const ForwardTask task = schedule_.task(*index);
      if (task.tile.group.has_few_rows) {
        decode(task);
      } else {
        attend(task);
      }
    }
    if (!schedule_.has_long_tiles()) return;
    if (!lease_) lease_.emplace(engine_);
    relief_.serve(queue_, engine_.enter, [this](const Stint<Real>& stint) { finish(stint); });
  }

 private:
  void attend(const ForwardTask& task) {
    if (!lease_) lease_.emplace(engine_);
    const Tile& tile = task.tile;
    const auto panels = all_panels_.first(tile.panels());
    for (int index = 0; auto& panel : panels) {
      start(panel, tile.group, tile.panel(index++));
      panel.q.stride = panel.qv.stride = panel.o.stride = engine_.lanes(panel.rows.count);
      pack_columns(engine_, queries_of(panel), staging_, panel.q);
      if (problem_.qv) pack_columns(engine_, qv_of(panel), staging_, panel.qv);
      panel.has_output = false;
    }
    finish({task, panels});
  }

  void finish(const Stint<Real>& stint) {
    constexpr int kLeastBlocks = 3;  // Fewer do not repay moving panels to another core.
    const auto& [task, panels, first_block] = stint;
    const Tile& tile = task.tile;
    const int blocks = tile.blocks(engine_.key_block).count;
    for (int block = first_block; block < blocks; ++block) {
      queue_.checkpoint(engine_.enter);
      if (panels.size() > 1 && blocks - block >= kLeastBlocks && relief_.is_on_hand()) {
        const std::size_t half = panels.size() / 2;
        return relief_.split(queue_, {task, panels.first(half), block},
                             {task, panels.subspan(half), block},
                             [this](const Stint<Real>& part) { finish(part); });
      }
      const Interval keys = widen(tile.keys_at(block, engine_.key_block), engine_.granule);
      bool loaded = false;
      for (auto& panel : panels) {
        const Interval seen = scorer_.visible(panel, keys, engine_.granule);
        if (seen.empty()) continue;
        if (!std::exchange(loaded, true)) load(tile, block, keys);
        const Interval rest{seen.begin + step_at_once(panel, seen), seen.end};
        if (!rest.empty()) step(panel, rest);
      }
    }

    for (auto& panel : panels) {
      if (!panel.has_output) clear(panel.o, problem_.value_dim);
      engine_.transpose(panel.o, problem_.value_dim, panel.rows.count, staging_);
      writer_.write(panel.group, panel.rows, task.split, panel.softmax, staging_);
    }
  }

  void load(const Tile& tile, int block, Interval keys) {
    k_.load(tile.group, keys);
    v_.load(tile.group, keys);
    tickets_.draw(tile.group, keys);
    look_ahead(tile, block);
  }

  void look_ahead(const Tile& tile, int block) {
    const auto add_keys = [&](const Tile& of, int step) {
      const Interval keys = of.keys_at(step, engine_.key_block);
      if (!k_.holds(of.group, keys)) prefetcher_.add_keys(of.group, keys);
    };
    const int last_call = greater(0, tile.blocks(engine_.key_block).count - 2);
    if (block > last_call) return;
    prefetcher_.begin_block();
    add_keys(tile, block + 1);
    if (block < last_call) return;
    if (const auto index = queue_.peek()) {
      const Tile next = schedule_.task(*index).tile;
      prefetcher_.add_queries(problem_.q, problem_.head_dim, next.group, next.rows);
      add_keys(next, 0);
    }
  }

  // S^T = K Q^T
  Product<Real> dots_of(const ForwardPanel<Real>& panel, Piece piece, Matrix<Real> scores,
                        Upcoming* upcoming) const {
    return {.a = k_.rows_from(piece.keys.begin),
            .b = panel.q.from(0, piece.lane),
            .c = scores,
            .rows = piece.keys.size(),
            .columns = panel.rows.count - piece.lane,
            .depth = engine_.words(problem_.head_dim),
            .chain = score_chain(problem_, problem_.head_dim),
            .upcoming = upcoming};
  }

  // O^T = O^T diag(rescale) + V^T P^T
  void add_values(ForwardPanel<Real>& panel, Piece piece, int first_key, const Real* rescale) {
    engine_.multiply({.a = v_.transposed_from(piece.keys.begin),
                      .b = weights_.from(engine_.words(piece.keys.begin - first_key), piece.lane),
                      .c = panel.o.from(0, piece.lane),
                      .rows = problem_.value_dim,
                      .columns = panel.rows.count - piece.lane,
                      .depth = engine_.words(piece.keys.size()),
                      .accumulate = std::exchange(panel.has_output, true),
                      .rescale = rescale,
                      .upcoming = prefetcher_.upcoming()});
  }

  // A step for as many of the leading keys as the engine can weigh while it multiplies. Gives their
  // number.
  int step_at_once(ForwardPanel<Real>& panel, Interval among) {
    if (engine_.weigh_dots == nullptr || problem_.qv || problem_.k_descale) return 0;
    const Interval keys = scorer_.untouched(panel, among, engine_.granule);
    if (keys.size() < lesser(among.size(), 2 * engine_.granule)) return 0;
    if (!engine_.weigh_dots(dots_of(panel, {keys}, {}, prefetcher_.upcoming()),
                            static_cast<Real>(problem_.scale), panel.softmax, weights_)) {
      return 0;
    }
    add_values(panel, {keys}, keys.begin, nullptr);
    return keys.size();
  }

  void step(ForwardPanel<Real>& panel, Interval keys) {
    const Group& group = panel.group;
    const double k_descale = descale(problem_.k_descale, group.sequence, group.key_head);
    const auto scale = static_cast<Real>(problem_.scale * (problem_.qv ? 1 : k_descale));
    ScoreTile<Real> tile{scores_, keys.size(), panel.rows.count, scale};
    prefetcher_.begin_step();
    prefetcher_.rush_bias(group, panel.rows, keys);
    Upcoming* const upcoming = prefetcher_.upcoming();
    panel.for_each_piece(keys, engine_.granule, [&](Piece piece) {
      engine_.multiply(
          dots_of(panel, piece, scores_.from(piece.keys.begin - keys.begin, piece.lane), upcoming));
    });
    if (problem_.qv) {
      engine_.multiply({v_.rows_from(keys.begin), panel.qv, value_scores_, tile.keys, tile.queries,
                        engine_.words(problem_.value_dim),
                        score_chain(problem_, problem_.value_dim)});
      add_value_scores(tile, k_descale,
                       descale(problem_.v_descale, group.sequence, group.key_head));
    }
    scorer_.score(panel, keys, tile);
    engine_.softmax(tile, tickets_.tile(panel, keys), panel.softmax, weights_);
    if (engine_.is_rescue) shrink_weights(tile);
    panel.for_each_piece(keys, engine_.granule, [&](Piece piece) {
      add_values(panel, piece, keys.begin, piece.lane == 0 ? panel.softmax.rescale : nullptr);
    });
  }

  // The same steps for few rows. The groups of a run of key heads share one panel.
  void decode(const ForwardTask& task) {
    const Kernels<Real>& plain = engine_.plain;
    ForwardPanel<Real>& panel = all_panels_.front();
    const Group group = task.tile.group.widened(task.key_heads);
    start(panel, group, group.run(0, kPanelRows));
    panel.q.stride = round_up(problem_.head_dim, kMaxLanes);
    panel.qv.stride = panel.o.stride = round_up(problem_.value_dim, kMaxLanes);
    pack_few(panel, queries_of(panel), problem_.k_descale, panel.q);
    if (problem_.qv) pack_few(panel, qv_of(panel), problem_.v_descale, panel.qv);
    clear(panel.o, panel.rows.count);
    clear(staging_, panel.rows.count);

    // Blocks are skipped or taken whole, so that no head's bits depend on its panel mates' masks.
    const int size = plain.key_block;
    for (int step = 0; step < task.tile.blocks(size).count; ++step) {
      queue_.checkpoint(lease_ ? engine_.enter : nullptr);
      const Interval keys = task.tile.keys_at(step, size);
      if (scorer_.visible(panel, keys, size).empty()) continue;
      decode_step(panel, task.key_heads, keys, task.tile.keys_at(step + 1, size));
    }
    writer_.write(group, panel.rows, task.split, panel.softmax, panel.o);
  }

  void decode_step(ForwardPanel<Real>& panel, int key_heads, Interval keys, Interval next_keys) {
    const Kernels<Real>& plain = engine_.plain;
    FewQueries k = k_in_place_.find(panel.group, key_heads, keys);
    FewQueries v = v_in_place_.find(panel.group, key_heads, keys);
    k.upcoming = v.rows;
    v.upcoming = finder_.keys(problem_.k, problem_.head_dim, panel.group, next_keys);
    tickets_.draw(panel.group, keys);

    ScoreTile<Real> tile{scores_, keys.size(), panel.rows.count, static_cast<Real>(problem_.scale)};
    plain.few_scores(k, panel.q, scores_);
    if (problem_.qv) {
      plain.few_scores(v, panel.qv, value_scores_);
      add_value_scores(tile, 1, 1);
    }
    scorer_.score(panel, keys, tile);
    plain.softmax(tile, tickets_.tile(panel, keys), panel.softmax, scores_);
    if (engine_.is_rescue) shrink_weights(tile);
    plain.few_outputs(v, scores_, panel.softmax.rescale, staging_, panel.o);
  }

  // Each key head has descales of its own, so they go into its queries.
  void pack_few(const Panel<Real>& panel, const Rows& rows, const View& descales, Matrix<Real> to) {
    engine_.plain.pack_rows(rows, rows.count, to);
    if (!descales) return;
    panel.group.for_each_row(panel.rows, [&](int lane, int /*token*/, int head) {
      const auto factor =
          static_cast<Real>(descale(descales, panel.group.sequence, head / problem_.group_size()));
      for (int column = 0; column < rows.dim; ++column) to[lane][column] *= factor;
    });
  }

  // q . k + qv . v
  void add_value_scores(const ScoreTile<Real>& tile, double k_descale, double v_descale) const {
    const auto sum = [of_k = static_cast<Real>(k_descale), of_v = static_cast<Real>(v_descale)](
                         Real with_k, Real with_v) { return with_k * of_k + with_v * of_v; };
    for (int key = 0; key < tile.keys; ++key) {
      Real* dots = tile.values[key];
      std::transform(dots, dots + tile.queries, value_scores_[key], dots, sum);
    }
  }

  static void shrink_weights(const ScoreTile<Real>& tile) {
    for (int key = 0; key < tile.keys; ++key) {
      for (int query = 0; query < tile.queries; ++query)
        tile.values[key][query] *= kRescueWeightScale;
    }
  }

  void start(ForwardPanel<Real>& panel, const Group& group, RowRange rows) {
    scorer_.start(panel, group, rows);
    reset(panel.softmax);
  }

  Rows queries_of(const Panel<Real>& panel) {
    return finder_.queries(problem_.q, problem_.head_dim, panel.group, panel.rows);
  }

  Rows qv_of(const Panel<Real>& panel) {
    return finder_.queries(problem_.qv, problem_.value_dim, panel.group, panel.rows);
  }

  const Problem& problem_;
  const Engine<Real>& engine_;
  ResultWriter<Real> writer_;
  const ForwardSchedule& schedule_;
  Relief<Stint<Real>>& relief_;
  TaskQueue& queue_;
  std::optional<EngineLease> lease_;  // Decoding needs none.
  Scratch scratch_;
  std::span<ForwardPanel<Real>> all_panels_;
  Scorer<Real> scorer_;
  Prefetcher prefetcher_{problem_};
  Matrix<Real> scores_ = panel_matrix<Real>(scratch_, engine_.key_block);
  Matrix<Real> weights_, value_scores_;
  Matrix<Real> staging_ = staging_matrix(scratch_, engine_, problem_);
  KeyOperand<Real> k_{engine_,
                      scratch_,
                      problem_.k,
                      problem_.head_dim,
                      KeyOperand<Real>::kRows,
                      schedule_.kept_blocks()};
  KeyOperand<Real> v_{engine_,
                      scratch_,
                      problem_.v,
                      problem_.value_dim,
                      problem_.qv ? KeyOperand<Real>::kBoth : KeyOperand<Real>::kTransposed,
                      schedule_.kept_blocks()};
  KeysInPlace<Real> k_in_place_{engine_, scratch_, problem_.k, problem_.head_dim};
  KeysInPlace<Real> v_in_place_{engine_, scratch_, problem_.v, problem_.value_dim};
  KeyTickets tickets_{problem_};
  RowFinder finder_;
};

template <class Real>
void run_pass(const Problem& problem, const Engine<Real>& engine, const Selection& selection,
              const Overflows& overflows) {
  const int qv_words = problem.qv ? engine.words(problem.value_dim) : 0;
  const i64 panel_words =
      i64{kPanelRows} * (engine.words(problem.head_dim) + qv_words + problem.value_dim);
  const bool in_place = reads_in_place(problem.k) && reads_in_place(problem.v) && !engine.is_rescue;
  const i64 block_words = i64{engine.key_block} * (engine.words(problem.head_dim) + qv_words +
                                                   engine.words(problem.value_dim));
  const ForwardSchedule schedule(problem, selection,
                                 {.panel_bytes = panel_words * i64{sizeof(Real)},
                                  .block_bytes = block_words * i64{sizeof(Real)},
                                  .key_block = engine.key_block,
                                  .in_place = in_place});
  Scratch scratch;
  const Parts<Real> parts(scratch, schedule.parts(), problem.value_dim);
  MaskMemo memo(problem);
  Relief<Stint<Real>> relief;
  run_workers(schedule.threads(), schedule.tasks(), schedule.deal(), [&](TaskQueue& queue) {
    ForwardWorker<Real>(problem, engine, parts, overflows, schedule, memo, relief, queue).run();
  });
}

void run_forward(const Problem& problem, const KernelSet& kernels) {
  if (problem.eight_bit()) return eight_bit_forward(problem, kernels);
  Scratch scratch;
  const Overflows overflows(scratch, problem.batch);
  with_engine(kernels, problem.dtype, [&](const auto& preferred) {
    for_each_pass(problem, preferred, [&](const auto& engine, const Selection& selection) {
      run_pass(problem, engine, selection, overflows);
    });
  });
  if (!overflows.any()) return;
  Problem unsplit = problem;
  unsplit.key_splits = 1;
  run_pass(unsplit, rescue_engine(kernels), [&](int i) { return overflows.has(i); }, overflows);
}

}  // namespace

void forward(const Problem& problem, const KernelSet& kernels) {
  if (problem.appends()) append_to_cache(problem, kernels);
  map_pages(problem.batch, {{problem.out, problem.queries, problem.heads, problem.value_dim}});
  fill_padding(problem.out, problem.queries, problem.batch, problem.heads, problem.value_dim);
  fill_padding(problem.lse, problem.queries, problem.batch, problem.heads, 1, -HUGE_VAL);
  fill_padding(problem.lse_residual, problem.queries, problem.batch, problem.heads, 1);
  if (!problem.rotary) return run_forward(problem, kernels);
  Scratch scratch;
  Problem rotated = problem;
  rotated.q = rotate_queries(problem, kernels, scratch);
  run_forward(rotated, kernels);
}

}  // namespace tilewise::cpu
