// The first half of a backward step, which every gradient needs: P and dS for one tile.
#pragma once

#include "cpu/scorer.h"

namespace tilewise::cpu {

template <class Real>
struct GradientPanel : Panel<Real> {
  GradientLanes<Real> statistics;
  Matrix<Real> q_columns, grad_out_columns;  // [word along dim][query]
  Matrix<Real> q_rows, grad_out_rows;        // Optional: [word along queries][dim]
};

template <class Real>
class ScoreGradients {
 public:
  // What dS is the gradient of: the scaled dot products, or the scores that the bias has joined.
  enum Target { kDots, kBias };

  ScoreGradients(const BackwardProblem& problem, const Engine<Real>& engine, Target target,
                 MaskMemo& memo, Scratch& scratch)
      : problem_(problem),
        engine_(engine),
        scratch_(scratch),
        scorer_(problem, engine, memo, scratch),
        k_(engine, scratch, problem.k, problem.head_dim,
           target == kDots ? KeyOperand<Real>::kBoth : KeyOperand<Real>::kRows) {
    const bool has_cap = problem.softcap > 0 && target == kDots;
    if (has_cap || problem.has_score_function()) slopes_ = take_tile();
    if (has_cap) cap_slopes_ = slopes_;
    if (engine.has_pairs()) {
      grad_scores_right_ = panel_matrix<Real>(scratch, engine.words(engine.key_block));
    }
    if (!engine.packs_in_place()) {
      const int words = engine.joined_panels * engine.words(kPanelRows);
      weights_ = scratch.matrix<Real>(engine.key_block, words);
      grad_scores_ = scratch.matrix<Real>(engine.key_block, words);
    }
    if (target == kBias || !problem.captured_gradients.empty()) grad_new_scores_ = take_tile();
  }

  // Sets up the score function. `add_stores(function)` can ask it for more.
  template <class AddStores>
  void use_function(const Program& program, AddStores add_stores) {
    Interpreter<Real>& function = scorer_.use_function(program);
    add_stores(function);
    const auto slope = function.step(program.slope);
    function.store(cap_slopes_.data ? function.times(slope, cap_slopes_.data) : slope,
                   slopes_.data);
    function.store_scores(function.step(program.value));
  }

  void equip(GradientPanel<Real>& panel) {
    scorer_.equip(panel);
    panel.q_rows = panel.grad_out_rows = {};
    panel.q_columns = panel_matrix<Real>(scratch_, engine_.words(problem_.head_dim));
    panel.grad_out_columns = panel_matrix<Real>(scratch_, engine_.words(problem_.value_dim));
  }

  void start(GradientPanel<Real>& panel, const Group& group, RowRange rows) {
    scorer_.start(panel, group, rows);
    pack(rows_of(problem_.q, problem_.head_dim, panel), panel.q_columns, panel.q_rows);
    pack(rows_of(problem_.grad_out, problem_.value_dim, panel), panel.grad_out_columns,
         panel.grad_out_rows);
    load_statistics(panel);
  }

  // delta for each row of the panel that start() has just begun, whether or not it sees a key.
  Real delta(int row) const { return scores_[row][row]; }

  Interval visible(const Panel<Real>& panel, Interval block) {
    return scorer_.visible(panel, block, engine_.granule);
  }

  void load(const Group& group, Interval block) {
    k_.load(group, block);
    v_.load(group, block);
    tickets_.draw(group, block);
  }

  // For the keys that visible() has just given. The left operands of joined panels lie side by
  // side, each in its `place`.
  void compute(const GradientPanel<Real>& panel, Interval keys, int place = 0,
               Upcoming* upcoming = nullptr) {
    first_word_ = place * engine_.words(kPanelRows);
    const int queries = engine_.padded(panel.rows.count);
    const auto product = [&](Piece piece, const KeyOperand<Real>& a, Matrix<Real> b, Matrix<Real> c,
                             int dim) {
      return Product<Real>{.a = a.rows_from(piece.keys.begin),
                           .b = b.from(0, piece.lane),
                           .c = c.from(piece.keys.begin - keys.begin, piece.lane),
                           .rows = piece.keys.size(),
                           .columns = queries - piece.lane,
                           .depth = engine_.words(dim),
                           .upcoming = upcoming};
    };
    const auto dots = [&](Piece piece) {  // S^T = K Q^T
      auto result = product(piece, k_, panel.q_columns, scores_, problem_.head_dim);
      result.chain = score_chain(problem_, problem_.head_dim);
      return result;
    };
    const auto grad_weights = [&](Piece piece) {  // dP^T = V dO^T
      return product(piece, v_, panel.grad_out_columns, grad_weights_, problem_.value_dim);
    };
    GradientTile<Real> tile{
        .scores = {scores_, keys.size(), queries, static_cast<Real>(problem_.scale)},
        .grad_weights = grad_weights_,
        .slopes = slopes_,
        .lanes = &panel.statistics,
        .weights = weights_.from(0, first_word_),
        .grad_scores = grad_scores_.from(0, first_word_),
        .grad_scores_right = grad_scores_right_,
        .grad_new_scores = grad_new_scores_,
        .refines_delta = problem_.dtype == kRealType<Real> && keys.contains(panel.keys_of_any)};
    if (engine_.differentiate_dots != nullptr && !tile.refines_delta && !panel.group.has_few_rows &&
        scorer_.untouched(panel, keys, engine_.granule).size() == keys.size()) {
      return engine_.differentiate_dots(dots({keys}), grad_weights({keys}), tile);
    }

    const auto multiply = [&](Piece piece) {
      engine_.multiply(grad_weights(piece));
      engine_.multiply(dots(piece));
    };
    if (grad_new_scores_.data) {
      multiply({keys});  // Its readers skip no corner.
    } else {
      panel.for_each_piece(keys, engine_.granule, multiply);
    }
    if (panel.group.has_few_rows) redo_as_the_forward_did(panel, keys);
    scorer_.score(panel, keys, tile.scores, cap_slopes_);
    engine_.gradients(tile, tickets_.tile(panel, keys));
  }

  // The results as operands, from a key of the tile and a lane on: P^T and dS^T on the left, and
  // dS^T on the right. Outside the panel's pieces they may hold anything.
  LeftOperand<Real> weights(int key, int lane) const { return left(weights_, key, lane); }
  LeftOperand<Real> grad_scores(int key, int lane) const { return left(grad_scores_, key, lane); }
  Matrix<Real> grad_scores_right(int key, int lane) const {
    return grad_scores_right_.from(engine_.words(key), lane);
  }
  const KeyOperand<Real>& k() const { return k_; }

  // And unrounded, [key][query]: dS is the first, times the second if there is one.
  Matrix<Real> grad_new_scores() const { return grad_new_scores_; }
  Matrix<Real> slopes() const { return slopes_; }

  Matrix<Real> staging() const { return staging_; }  // Free for the caller, between calls.
  Rows rows_of(const View& view, int dim, const Panel<Real>& panel) {
    return finder_.queries(view, dim, panel.group, panel.rows);
  }

 private:
  Matrix<Real> take_tile() { return panel_matrix<Real>(scratch_, engine_.key_block); }

  // Plain numbers pass through their interleaved form on the way to columns.
  void pack(const Rows& rows, Matrix<Real>& columns, Matrix<Real> interleaved) const {
    const bool is_on_the_way = interleaved.data && !engine_.has_pairs();
    columns.stride = engine_.lanes(rows.count);
    pack_columns(engine_, rows, is_on_the_way ? interleaved : staging_, columns);
    if (interleaved.data && !is_on_the_way) {
      engine_.pack_interleaved(rows, engine_.padded(rows.count), interleaved);
    }
  }

  LeftOperand<Real> left(Matrix<Real> tile, int key, int lane) const {
    return {tile[key] + first_word_ + engine_.words(lane), tile.stride};
  }

  // The forward sums the dot products of few rows in another order. A huge score that differs from
  // the forward's in its last place would get a weight of zero or infinity.
  void redo_as_the_forward_did(const Panel<Real>& panel, Interval keys) {
    const Kernels<Real>& plain = engine_.plain;
    plain.pack_rows(rows_of(problem_.q, problem_.head_dim, panel), kFewRows, staging_);
    plain.few_scores(k_in_place_.find(panel.group, 1, keys), staging_, scores_);
  }

  // delta = rowsum(dO * O) - dLSE. The sum is the diagonal of O dO^T, taken by the product that
  // makes dP, so that the two cancel exactly in a row that gives all its weight to one key.
  void load_statistics(GradientPanel<Real>& panel) {
    const int count = panel.rows.count;
    engine_.pack_rows(rows_of(problem_.out, problem_.value_dim, panel), round_up(count, kMaxLanes),
                      staging_);
    for (int i = 0; i < count; i += kMaxLanes) {
      const int side = lesser(kMaxLanes, count - i);
      engine_.multiply({.a = {staging_[i], staging_.stride},
                        .b = panel.grad_out_columns.from(0, i),
                        .c = scores_.from(i, i),
                        .rows = side,
                        .columns = side,
                        .depth = engine_.words(problem_.value_dim)});
    }

    constexpr Real kInfinity = ScalarMath<Real>::kInfinity;
    const Group& group = panel.group;
    GradientLanes<Real>& lanes = panel.statistics;
    lanes = {};
    std::ranges::fill(lanes.lse, kInfinity);
    const Statistic<Real> grad_lse(problem_.grad_lse, group);
    const Statistic<Real> rounded(problem_.lse, group);
    const Statistic<Real> residual(problem_.lse_residual, group);
    group.for_each_row(panel.rows, [&](int i, int token, int head) {
      lanes.grad_lse[i] = grad_lse.get(token, head);
      scores_[i][i] -= lanes.grad_lse[i];
      // A row with no weights passes nothing on, not even the NaN that a merge makes of its dLSE.
      const Real lse = rounded.get(token, head);
      if (lse == -kInfinity) return;
      lanes.lse[i] = lse;
      lanes.lse_residual[i] = residual.get(token, head);
      lanes.delta[i] = delta(i);
    });
  }

  const BackwardProblem& problem_;
  const Engine<Real>& engine_;
  Scratch& scratch_;
  Scorer<Real> scorer_;
  Matrix<Real> scores_ = take_tile();
  Matrix<Real> grad_weights_ = take_tile();
  Matrix<Real> weights_ = scores_;  // These three, unless they need room of their own.
  Matrix<Real> grad_scores_ = grad_weights_;
  Matrix<Real> grad_scores_right_ = grad_weights_;
  Matrix<Real> slopes_, cap_slopes_, grad_new_scores_;
  Matrix<Real> staging_ = staging_matrix(scratch_, engine_, problem_);
  KeyOperand<Real> k_;
  KeyOperand<Real> v_{engine_, scratch_, problem_.v, problem_.value_dim, KeyOperand<Real>::kRows};
  KeysInPlace<Real> k_in_place_{engine_, scratch_, problem_.k, problem_.head_dim};
  KeyTickets tickets_{problem_};
  RowFinder finder_;
  int first_word_ = 0;
};

}  // namespace tilewise::cpu
