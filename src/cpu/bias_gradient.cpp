// The bias's gradient: dS, summed over the axes that the bias broadcasts along.
//
// It is a pass of its own, cut by the bias's elements rather than by groups. A task computes all
// the terms of its elements again, in a fixed order, and writes each element once. So the bits are
// the same for any number of threads, and nothing of the bias's size is held in float32.
#include <numeric>
#include <span>
#include <utility>

#include "cpu/dispatch.h"
#include "cpu/score_gradients.h"
#include "cpu/threads.h"

namespace tilewise::cpu {
namespace {

constexpr int kPanels = 4;
constexpr int kTaskQueries = kPanels * kPanelRows;
constexpr int kTaskKeys = 2 * kMaxKeyBlock;
constexpr int kSumRows = kPanels * kTaskKeys;

// One of [batch, heads, queries, keys], cut into pieces unless the bias broadcasts along it.
struct Axis {
  int size = 0;
  int piece = 1;
  bool summed = false;

  i64 pieces() const { return summed ? 1 : ceil_div(size, piece); }

  // Takes this axis's digit off a task's number.
  Interval take(i64& task) const {
    const auto first = static_cast<int>(std::exchange(task, task / pieces()) % pieces()) * piece;
    return {first, summed ? size : lesser(size, first + piece)};
  }
};

struct Axes {
  Axis batch, heads, queries, keys;

  explicit Axes(const BackwardProblem& problem)
      : batch{problem.batch, 1, problem.bias_shape[0] == 1},
        heads{problem.heads, 1, problem.bias_shape[1] == 1},
        queries{problem.queries.tokens, kTaskQueries, problem.bias_shape[2] == 1},
        keys{problem.keys.tokens, kTaskKeys, problem.bias_shape[3] == 1} {}

  i64 tasks() const { return batch.pieces() * heads.pieces() * queries.pieces() * keys.pieces(); }
};

template <class Real>
class BiasWorker {
 public:
  BiasWorker(const BackwardProblem& problem, const Engine<Real>& engine, TaskQueue& queue)
      : problem_(problem), engine_(engine), queue_(queue) {
    for (auto& panel : panels_) gradients_.equip(panel);
    if (problem.has_score_function())
      gradients_.use_function(problem.functions->slope, [](auto&) {});
  }

  void run(i64 task) {
    const Interval keys = axes_.keys.take(task);
    const Interval queries = axes_.queries.take(task);
    const Interval heads = axes_.heads.take(task);
    const Interval sequences = axes_.batch.take(task);
    clear(sums_, kSumRows);
    for (int sequence = sequences.begin; sequence < sequences.end; ++sequence) {
      for (int head = heads.begin; head < heads.end; ++head) {
        const Group group = Group::of_one_head(problem_, sequence, head);
        for (int query = queries.begin; query < queries.end; query += kTaskQueries) {
          add(Tile::of(group, group.run(query / kTaskQueries, kTaskQueries), keys));
        }
      }
    }
    write(sequences.begin, heads.begin, queries, keys);
  }

 private:
  // Where an axis is summed, its pieces fall on top of each other.
  Matrix<Real> sums_at(int panel, int key) const {
    return sums_.from(panel * kTaskKeys + key % kTaskKeys);
  }

  void add(const Tile& tile) {
    if (tile.keys.empty()) return;
    for (int i = 0; i < tile.panels(); ++i) gradients_.start(panels_[i], tile.group, tile.panel(i));
    for (int step = 0; step < tile.blocks(engine_.key_block).count; ++step) {
      queue_.checkpoint(engine_.enter);
      const Interval block = widen(tile.keys_at(step, engine_.key_block), engine_.granule);
      bool loaded = false;
      for (int i = 0; i < tile.panels(); ++i) {
        const Interval keys = gradients_.visible(panels_[i], block);
        if (keys.empty()) continue;
        if (!std::exchange(loaded, true)) gradients_.load(tile.group, block);
        gradients_.compute(panels_[i], keys);
        add_terms(sums_at(i, keys.begin), keys.size(), panels_[i].rows.count);
      }
    }
  }

  void add_terms(Matrix<Real> sums, int keys, int queries) const {
    const Matrix<Real> slopes = gradients_.slopes();
    for (int key = 0; key < keys; ++key) {
      Real* terms = gradients_.grad_new_scores()[key];
      if (slopes.data) {
        std::transform(terms, terms + queries, slopes[key], terms,
                       [](Real grad, Real slope) { return grad * (grad == 0 ? 0 : slope); });
      }
      std::transform(terms, terms + queries, sums[key], sums[key], std::plus());
    }
  }

  void write(int sequence, int head, Interval queries, Interval keys) {
    if (axes_.keys.summed) keys = {0, 1};
    if (axes_.queries.summed) queries = {0, 1};
    const ScoreView& view = problem_.grad_bias;
    std::array<char*, kPanelRows> starts = {};
    std::array<Real, kPanelRows> ones = {};
    ones.fill(1);
    fold();
    for (int first = 0; first < queries.size(); first += kPanelRows) {
      const int count = lesser(kPanelRows, queries.size() - first);
      for (int i = 0; i < count; ++i)
        starts[i] = address(view, sequence, head, queries.begin + first + i, keys.begin);
      engine_.transpose(sums_at(first / kPanelRows, 0), keys.size(), count, rows_);
      store_any(engine_.plain, rows_, ones.data(),
                {starts.data(), count, keys.size(), view.key_stride, view.dtype});
    }
  }

  // Adds up what is left of the summed axes, into their first places.
  void fold() {
    for (int panel = 0; axes_.keys.summed && panel < kPanels; ++panel) {
      for (int lane = 0; lane < kPanelRows; ++lane) {
        double sum = 0;
        for (int key = 0; key < kTaskKeys; ++key) sum += sums_at(panel, key)[0][lane];
        sums_at(panel, 0)[0][lane] = static_cast<Real>(sum);
      }
    }
    for (int key = 0; axes_.queries.summed && key < kTaskKeys; ++key) {
      double sum = 0;
      for (int panel = 0; panel < kPanels; ++panel) {
        const Real* lanes = sums_at(panel, key).data;
        sum = std::accumulate(lanes, lanes + kPanelRows, sum);
      }
      sums_at(0, key)[0][0] = static_cast<Real>(sum);
    }
  }

  const BackwardProblem& problem_;
  const Engine<Real>& engine_;
  TaskQueue& queue_;
  Axes axes_{problem_};
  EngineLease lease_{engine_};
  Scratch scratch_;
  MaskMemo no_memo_;  // Its panels are those of whole groups.
  ScoreGradients<Real> gradients_{problem_, engine_, ScoreGradients<Real>::kBias, no_memo_,
                                  scratch_};
  std::span<GradientPanel<Real>> panels_{scratch_.take<GradientPanel<Real>>(kPanels), kPanels};
  Matrix<Real> sums_ = panel_matrix<Real>(scratch_, kSumRows);  // [panel][key][query]
  Matrix<Real> rows_ = scratch_.matrix<Real>(kPanelRows, kTaskKeys);
};

}  // namespace

void bias_gradient(const BackwardProblem& problem, const KernelSet& kernels) {
  const double pairs = static_cast<double>(problem.batch) * problem.heads * problem.queries.tokens *
                       problem.keys.tokens;
  const int threads = threads_for(pairs * (problem.head_dim + problem.value_dim));
  const auto run = [&](const auto& engine) {
    run_workers(threads, Axes(problem).tasks(), Deal::kInRuns, [&](TaskQueue& queue) {
      BiasWorker worker(problem, engine, queue);
      while (const auto task = queue.take()) worker.run(*task);
    });
  };
  with_engine(kernels, problem.dtype, [&](const auto& preferred) {
    run(preferred.suits(problem, problem.queries.tokens) ? preferred : preferred.unpacked());
  });
}

}  // namespace tilewise::cpu
