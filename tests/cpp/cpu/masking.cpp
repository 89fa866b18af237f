#include "masking.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace tilewise::test {
namespace {

enum Captured { kDocuments, kGains, kTable };

Graph make_graph(const MaskSettings& settings, DType real) {
  Graph graph{.tensors = {{DType::kInt32, 1}, {real, 1}, {real, 1}}};
  const int query = graph.add(Op::kQuery);
  const int key = graph.add(Op::kKey);
  if (settings.mask_function) {
    graph.mask =
        graph.add(Op::kEqual, {graph.gather(kDocuments, {query}), graph.gather(kDocuments, {key})});
  }
  if (!settings.score_function) return graph;
  const auto modulo = [&](Op op, int divisor) {
    return graph.add(Op::kRemainder, {graph.add(op, {query, key}), graph.integer(divisor)});
  };
  const int score = graph.add(Op::kScore);
  const int gained =
      graph.add(Op::kMultiply, {graph.gather(kGains, {graph.add(Op::kHead)}), score});
  const int bent = graph.add(Op::kDivide, {graph.add(Op::kTanh, {score}), graph.real(2)});
  const int sum = graph.add(Op::kAdd, {graph.add(Op::kAdd, {gained, bent}),
                                       graph.gather(kTable, {modulo(Op::kSubtract, 7)})});
  graph.score = graph.add(Op::kWhere, {modulo(Op::kAdd, 11), sum, graph.real(-HUGE_VAL)});
  return graph;
}

Capture capture(Array& vector, Array* gradient = nullptr) {
  return {vector.view().data,
          gradient != nullptr ? gradient->view().data : nullptr,
          {1},
          {vector.shape()[3]}};
}

}  // namespace

MaskSettings MaskSettings::random(Random& random) {
  const auto sometimes = [&] { return random() % 5 < 2; };
  MaskSettings settings{.tensor = sometimes(),
                        .bias = sometimes(),
                        .mask_function = sometimes(),
                        .score_function = sometimes()};
  if (sometimes()) {
    settings.block_queries = one_of(random, {1, 7, 64, 128});
    settings.block_keys = one_of(random, {1, 20, 64, 128});
  }
  return settings;
}

Masking::Masking(const MaskSettings& of_settings, std::array<int, 4> scores, DType real,
                 Random& random)
    : settings(of_settings) {
  const auto broadcast = [&](std::array<int, 4> shape) {
    for (int& size : shape) size = random() % 3 == 0 ? 1 : size;
    return shape;
  };
  const auto strides = [&] { return static_cast<Strides>(random() % 4); };
  if (settings.tensor) {  // Stretches of keys that are hidden, kept, and mixed.
    tensor = Array(DType::kBool, broadcast(scores), strides());
    const int shift = between(random, 0, 500);
    tensor.for_each([&](Index i) {
      const int stretch = ((i.column + shift) / 150 + i.token / 90 + i.batch + i.head / 2) % 3;
      tensor.set(i, stretch < 2 ? stretch * 2 : between(random, 0, 1));
    });
  }
  if (settings.bias) {
    const DType dtype = one_of(random, {DType::kFloat16, DType::kBFloat16, real, DType::kFloat64});
    bias = Array(dtype, broadcast(scores), strides());
    grad_bias = Array(dtype, bias.shape(), strides());
    const bool hides = !settings.score_function;
    bias.for_each(
        [&](Index i) { bias.set(i, hides && random() % 50 == 0 ? -HUGE_VAL : uniform(random)); });
  }
  if (settings.block_queries > 0) {
    make_blocks(broadcast({scores[0], ceil_div(scores[1], settings.block_queries), scores[2], 1}),
                ceil_div(scores[3], settings.block_keys), random);
  }
  if (!settings.mask_function && !settings.score_function) return;

  programs_ = std::make_shared<Programs>(make_programs(make_graph(settings, real)));
  documents = Array(DType::kInt32, {1, 1, 1, std::max({scores[1], scores[3], 1})});
  const int length = one_of(random, {5, 70, 140});
  documents.for_each([&](Index i) { documents.set(i, i.column / length % 2); });
  gains = grad_gains = Array(real, {1, 1, 1, scores[2]});
  table = grad_table = Array(real, {1, 1, 1, 7});
  for (Array* array : {&gains, &table})
    array->for_each([&](Index i) { array->set(i, uniform(random)); });
}

void Masking::make_blocks(std::array<int, 4> rows, int key_blocks, Random& random) {
  const std::array shape{rows[0], rows[1], rows[2], key_blocks};
  has_lists = random() % 2 == 0;
  blocks = Array(DType::kInt32, shape);
  grid = Array(DType::kBool, shape);
  counts.fill(Array(DType::kInt64, rows));
  indices.fill(Array(DType::kInt32, shape));
  std::vector<int> order(key_blocks);
  std::iota(order.begin(), order.end(), 0);
  counts[0].for_each([&](Index row) {
    std::array<int, 2> found = {};
    std::ranges::shuffle(order, random);
    for (const int block : order) {
      const int state = between(random, 0, has_lists ? 2 : 1);
      blocks.set(row.at(block), state);
      grid.set(row.at(block), state);
      if (state > 0) indices[state - 1].set(row.at(found[state - 1]++), block);
    }
    for (const int list : {0, 1}) counts[list].set(row, found[list]);
  });
}

void Masking::add_to(BackwardProblem& problem) {
  if (settings.tensor) problem.mask_tensor = tensor.score_view();
  if (settings.bias) {
    problem.bias = bias.score_view();
    problem.grad_bias = grad_bias.score_view();
    problem.bias_shape = {bias.shape()[0], bias.shape()[2], bias.shape()[1], bias.shape()[3]};
  }
  if (settings.block_queries > 0) {
    BlockMaskRule& rule = problem.block_mask;
    rule = {settings.block_queries, settings.block_keys,
            ceil_div(problem.queries.tokens, settings.block_queries), blocks.shape()[3]};
    if (has_lists) {
      rule.partial = {counts[0].score_view(), indices[0].score_view(), rule.key_blocks};
      rule.full = {counts[1].score_view(), indices[1].score_view(), rule.key_blocks};
    } else {
      rule.grid = grid.score_view();
    }
  }
  if (programs_) add_functions(problem);
}

void Masking::add_functions(BackwardProblem& problem) {
  problem.functions = programs_.get();
  problem.captures = std::make_shared<Captures>(
      Captures{{capture(documents), capture(gains, &grad_gains), capture(table, &grad_table)}});
  for (Array* gradient : {&grad_gains, &grad_table}) {
    problem.captured_gradients.push_back({gradient->view().data, gradient->shape()[3]});
  }
}

bool Masking::sees(Index at) const {
  if (settings.tensor && tensor.get(tensor.broadcast(at)) == 0) return false;
  if (bias_at(at) == -HUGE_VAL) return false;
  if (settings.score_function && (at.token + at.column) % 11 == 0) return false;
  auto state = BlockState::kPartial;
  if (settings.block_queries > 0) {
    const Index block{at.batch, at.token / settings.block_queries, at.head,
                      at.column / settings.block_keys};
    state = static_cast<BlockState>(blocks.get(blocks.broadcast(block)));
  }
  if (state != BlockState::kPartial) return state == BlockState::kFull;
  return !settings.mask_function ||
         documents.get({0, 0, 0, at.token}) == documents.get({0, 0, 0, at.column});
}

Masking::NewScore Masking::new_score(double score, Index at) const {
  if (!settings.score_function) return {score, 1};
  const double gain = gains.get(gain_of(at));
  const double tanh = std::tanh(score);
  return {gain * score + tanh / 2 + table.get(entry_of(at)), gain + (1 - tanh * tanh) / 2};
}

}  // namespace tilewise::test
