// Which keys a panel needs, and how the rules turn their dot products into scores. The forward and
// the backward share it, so they compute the same scores to the bit.
#pragma once

#include <optional>

#include "cpu/interpreter.h"
#include "cpu/masks.h"
#include "cpu/panel.h"

namespace tilewise::cpu {

template <class Real>
class Scorer {
 public:
  Scorer(const Problem& problem, const Engine<Real>& engine, MaskMemo& memo, Scratch& scratch)
      : problem_(problem), plain_(engine.plain), scratch_(scratch) {
    if (Masks<Real>::are_needed(problem)) masks_.emplace(problem, plain_, memo, scratch);
    if (problem.bias && !is_native<Real>(problem.bias.dtype)) {
      bias_copy_ = RowCopies<Real>(scratch, kPanelRows, engine.key_block);
    }
  }

  // One of the score function's programs. The caller says what it stores.
  Interpreter<Real>& use_function(const Program& program) {
    return function_.emplace(problem_, program, plain_, scratch_);
  }

  // Once for each panel's memory, and then for each run of rows that it holds.
  void equip(Panel<Real>& panel) {
    panel.blocks =
        problem_.block_mask ? scratch_.take<BlockLanes>(problem_.block_mask.key_blocks) : nullptr;
  }
  void start(Panel<Real>& panel, const Group& group, RowRange rows) const {
    panel.assign(problem_, group, rows);
    if (masks_) masks_->start(panel);
  }

  // The whole granules of a block that hold all the keys that the panel sees.
  Interval visible(const Panel<Real>& panel, Interval block, int granule) {
    const Interval keys = widen(block.within(panel.keys_of_any), granule);
    return masks_ && !keys.empty() ? masks_->visible(panel, keys, granule) : keys;
  }

  // Of the keys that visible() has just given, the leading granules whose scores are their scaled
  // dot products and nothing else.
  Interval untouched(const Panel<Real>& panel, Interval keys, int granule) const {
    if (transforms() || problem_.bias || problem_.dropout || !(problem_.scale > 0)) return {};
    if (masks_) return masks_->hides_any() ? Interval{} : keys;
    if (keys.begin < panel.keys_of_all.begin) return {};
    return keys.within({0, round_down(greater(panel.keys_of_all.end, 0), granule)});
  }

  // For the keys that visible() has just given. With only a positive scale to apply, that is left
  // to the softmax, which saves a pass.
  void score(const Panel<Real>& panel, Interval keys, ScoreTile<Real>& tile,
             Matrix<Real> cap_slopes = {}) {
    if (transforms() || !(tile.scale > 0)) {
      plain_.transform(tile, {.lanes = &panel.lanes,
                              .first_key_position = panel.group.visibility.key_position(keys.begin),
                              .softcap = static_cast<Real>(problem_.softcap),
                              .alibi = static_cast<bool>(problem_.alibi_slopes),
                              .cap_slopes = cap_slopes});
    }
    if (problem_.bias) {
      const Rows bias = finder_.scores(problem_.bias, panel.group, panel.rows, keys);
      plain_.add_bias(tile, bias_copy_ ? bias_copy_.of(bias, pack_elements<Real>) : bias);
    }
    if (!masks_ && !panel.keys_of_all.contains(keys)) {
      plain_.hide_ends(tile, panel.lanes, keys.begin);
    }
    if (function_) function_->run(panel, keys, tile.queries, tile.values);
    if (masks_) masks_->hide(tile, keys);
  }

 private:
  bool transforms() const { return problem_.alibi_slopes || problem_.softcap > 0 || function_; }

  const Problem& problem_;
  const Kernels<Real>& plain_;
  Scratch& scratch_;
  std::optional<Masks<Real>> masks_;
  std::optional<Interpreter<Real>> function_;
  RowCopies<Real> bias_copy_;
  RowFinder finder_;
};

}  // namespace tilewise::cpu
