#include "cpu/eight_bit.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <span>
#include <vector>

#include "cpu/results.h"
#include "cpu/scorer.h"
#include "cpu/threads.h"
#include "rules/eight_bit.h"

namespace tilewise::cpu {
namespace {

using eight_bit::kBlockKeys;

constexpr int kTilePanels = 8;  // They share the work of quantising each block.
constexpr int kTileRows = kTilePanels * kPanelRows;

// To the nearest whole multiple of `unit`, a power of two, for up to 2^22 of them.
float round_to(float x, float unit) { return (x + 0x1.8p23F * unit) - 0x1.8p23F * unit; }

// For sizes up to 448.
float round_to_float8(float x) {
  const auto binade = std::bit_cast<float>(std::bit_cast<u32>(x) & 0x7f800000);
  return round_to(x, greater(binade, 0x1p-6F) / 8);
}

// `below_top` is a score less the largest of its row in the block. Hidden scores get 0.
float weight_of(float below_top) {
  const float code =
      round_to(greater(eight_bit::kTopCode + eight_bit::kCodesPerUnit * below_top, 0.0F), 1);
  const u32 bits = std::bit_cast<u32>(code + 0x1p23F) & 0x7f;
  return code >= 8 ? std::bit_cast<float>((bits << 20) + (120U << 23)) : code * 0x1p-9F;
}

// Scales rows to a peak of `largest` and rounds them. Returns the step.
float quantize(Matrix<float> rows, int count, int dim, float largest, auto round) {
  int peak = 0;  // As bits, which order NaN above all numbers.
  for (int row = 0; row < count; ++row) {
    for (const float x : std::span(rows[row], dim))
      peak = greater(peak, std::bit_cast<int>(x) & 0x7fffffff);
  }
  const eight_bit::Scale scale =
      eight_bit::scale_for(std::bit_cast<float>(peak), largest, std::divides{});
  for (int row = 0; row < count; ++row) {
    for (float& x : std::span(rows[row], dim)) x = round(x * scale.inverse);
  }
  return scale.step;
}

// Random signs, and then the fast Walsh-Hadamard transform.
void rotate(float* row, int dim, int padded_dim) {
  for (int i = 0; i < padded_dim; ++i)
    row[i] = i < dim ? row[i] * eight_bit::signed_factor(i, padded_dim) : 0;
  for (int distance = 1; distance < eight_bit::rotation_size(padded_dim); distance *= 2) {
    for (float* low = row; low < row + padded_dim; low += i64{2} * distance) {
      for (int i = 0; i < distance; ++i) {
        const float sum = low[i] + low[i + distance];
        low[i + distance] = low[i] - low[i + distance];
        low[i] = sum;
      }
    }
  }
}

struct EightBitPanel : Panel<float> {
  Matrix<float> q, o;  // [column][query]
  std::array<float, kPanelRows> q_steps;
  SoftmaxLanes<float> softmax;
};

class Worker {
 public:
  Worker(const Problem& problem, const Engine<float>& engine, MaskMemo& memo)
      : problem_(problem), engine_(engine), scorer_(problem, engine, memo, scratch_) {
    for (EightBitPanel& panel : panels_) {
      panel.q = panel_matrix<float>(scratch_, depth_);
      panel.o = panel_matrix<float>(scratch_, problem.value_dim);
    }
  }

  void attend(const Tile& tile, TaskQueue& queue) {
    const auto panels = panels_.first(tile.panels());
    for (int index = 0; EightBitPanel& panel : panels)
      start(panel, tile.group, tile.panel(index++));
    for (const Block block : tile.blocks(kBlockKeys)) {
      queue.checkpoint();
      const Interval keys =
          Interval{block.begin, block.begin + kBlockKeys}.within({0, tile.group.keys.length});
      load(tile.group, keys);
      for (EightBitPanel& panel : panels) {
        const Interval seen = keys.within(panel.keys_of_any);
        if (!seen.empty()) step(panel, seen, seen.begin - keys.begin);
      }
    }
    for (EightBitPanel& panel : panels) {
      std::ranges::copy(panel.softmax.sum, std::begin(panel.softmax.rounded_sum));
      engine_.transpose(panel.o, problem_.value_dim, panel.rows.count, staging_);
      writer_.write(panel.group, panel.rows, {}, panel.softmax, staging_);
    }
  }

 private:
  // Rotates rows, and rounds them to integers with one step.
  float to_integers(Matrix<float> rows, int count) const {
    for (int row = 0; row < count; ++row) rotate(rows[row], problem_.head_dim, depth_);
    return quantize(rows, count, depth_, eight_bit::kLargestInteger,
                    [](float x) { return round_to(x, 1); });
  }

  void start(EightBitPanel& panel, const Group& group, RowRange rows) {
    scorer_.start(panel, group, rows);
    reset(panel.softmax);
    clear(panel.o, problem_.value_dim);
    const int count = engine_.lanes(rows.count);
    engine_.pack_rows(finder_.queries(problem_.q, problem_.head_dim, group, rows), count, staging_);
    const auto rotation = static_cast<float>(eight_bit::rotation_size(depth_));
    for (int row = 0; row < count; ++row) {
      panel.q_steps[row] =
          problem_.quantizes
              ? to_integers(staging_.from(row), 1) * rotation
              : static_cast<float>(descale(problem_.q_descale, group.sequence, group.key_head));
    }
    engine_.transpose(staging_, count, depth_, panel.q);
  }

  void load(const Group& group, Interval keys) {
    engine_.pack_rows(finder_.keys(problem_.k, problem_.head_dim, group, keys), keys.size(), k_);
    engine_.pack_rows(finder_.keys(problem_.v, problem_.value_dim, group, keys), keys.size(), v_);
    if (problem_.quantizes) {
      k_step_ = to_integers(k_, keys.size());
      v_step_ = quantize(v_, keys.size(), problem_.value_dim, eight_bit::kLargestFloat8,
                         [](float x) { return round_to_float8(x); });
    } else {
      k_step_ = static_cast<float>(descale(problem_.k_descale, group.sequence, group.key_head));
    }
  }

  // `keys` begin at row `first` of the loaded block.
  void step(EightBitPanel& panel, Interval keys, int first) {
    const int queries = panel.rows.count;
    engine_.multiply({{k_[first], k_.stride}, panel.q, scores_, keys.size(), queries, depth_});
    for_each_score(keys.size(), queries,
                   [&](float& x, int lane) { x *= panel.q_steps[lane] * k_step_; });
    ScoreTile<float> tile{scores_, keys.size(), queries, static_cast<float>(problem_.scale)};
    scorer_.score(panel, keys, tile);
    weigh(tile, panel.softmax);
    engine_.multiply({.a = {v_[first], 1, v_.stride},
                      .b = scores_,
                      .c = panel.o,
                      .rows = problem_.value_dim,
                      .columns = queries,
                      .depth = keys.size(),
                      .accumulate = true,
                      .rescale = panel.softmax.rescale});
  }

  // Turns scores into rounded weights, times their block's factor and V's step.
  void weigh(const ScoreTile<float>& tile, SoftmaxLanes<float>& softmax) const {
    constexpr float kLowest = std::numeric_limits<float>::lowest();
    std::array<float, kPanelRows> top{};
    std::array<float, kPanelRows> factor{};
    top.fill(kLowest);
    for_each_score(tile.keys, tile.queries, [&, scale = tile.scale](float& x, int lane) {
      x *= scale;
      top[lane] = greater(top[lane], x);
    });
    for (int lane = 0; lane < tile.queries; ++lane) {
      RowPartial<float> total{softmax.max[lane], softmax.sum[lane]};
      const auto factors = total.merge({top[lane], 0});
      softmax.max[lane] = total.max;
      softmax.sum[lane] = total.sum;
      softmax.rescale[lane] = factors.own;
      factor[lane] = factors.other / eight_bit::kLargestFloat8;
    }
    std::array<float, kPanelRows> sums{};
    for_each_score(tile.keys, tile.queries, [&, step = v_step_](float& x, int lane) {
      const float weight = weight_of(x - top[lane]);
      sums[lane] += weight;
      x = weight * (factor[lane] * step);
    });
    for (int lane = 0; lane < tile.queries; ++lane) softmax.sum[lane] += sums[lane] * factor[lane];
  }

  void for_each_score(int keys, int queries, auto visit) const {
    for (int key = 0; key < keys; ++key) {
      float* const row = scores_[key];
      for (int lane = 0; lane < queries; ++lane) visit(row[lane], lane);
    }
  }

  const Problem& problem_;
  const Engine<float>& engine_;
  const int depth_ =
      problem_.quantizes ? round_up(problem_.head_dim, eight_bit::kDimStep) : problem_.head_dim;
  Scratch scratch_;
  const std::span<EightBitPanel> panels_{scratch_.take<EightBitPanel>(kTilePanels), kTilePanels};
  Scorer<float> scorer_;
  const Parts<float> no_parts_{scratch_, 0, 0};
  const Overflows unrescued_{scratch_, problem_.batch};  // The GPU has no rescue here either.
  ResultWriter<float> writer_{problem_, engine_, no_parts_, unrescued_};
  Matrix<float> staging_ = scratch_.matrix<float>(kPanelRows, greater(depth_, problem_.value_dim));
  Matrix<float> k_ = scratch_.matrix<float>(kBlockKeys, depth_);
  Matrix<float> v_ = scratch_.matrix<float>(kBlockKeys, problem_.value_dim);
  Matrix<float> scores_ = panel_matrix<float>(scratch_, kBlockKeys);
  float k_step_ = 1;
  float v_step_ = 1;
  RowFinder finder_;
};

}  // namespace

void eight_bit_forward(const Problem& problem, const KernelSet& kernels) {
  std::vector<Tile> tiles;
  double work = 0;
  for (int unit = 0; unit < problem.batch * problem.key_heads; ++unit) {
    const Group group = Group::of(problem, unit / problem.key_heads, unit % problem.key_heads);
    for (i64 index = ceil_div<i64>(group.rows(), kTileRows) - 1; index >= 0; --index) {
      const Tile& tile = tiles.emplace_back(Tile::of(group, group.run(index, kTileRows)));
      work += static_cast<double>(tile.panels()) * kPanelRows * tile.keys.size() *
              (problem.head_dim + problem.value_dim);
    }
  }
  const Engine<float> engine{kernels.plain, kernels.plain};
  MaskMemo memo(problem);
  run_workers(threads_for(work), std::ssize(tiles), Deal::kOnDemand, [&](TaskQueue& queue) {
    Worker worker(problem, engine, memo);
    while (const auto task = queue.take()) worker.attend(tiles[*task], queue);
  });
}

}  // namespace tilewise::cpu
