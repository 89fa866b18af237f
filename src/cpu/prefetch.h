// What to bring into the cache while the products run.
//
// One head's rows lie far apart, often each in its own page, so the processor cannot predict them.
// Without this, short sequences spend a quarter of their time waiting for memory.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/group.h"

namespace tilewise::cpu {

class Prefetcher {
 public:
  explicit Prefetcher(const Problem& problem) : problem_(problem) {}
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;

  Upcoming* upcoming() { return &upcoming_; }

  // What is added is wanted after this block of keys, and what is rushed after this step of a
  // panel. It goes first. What has not been fetched by then is dropped.
  void begin_block() { upcoming_.next = upcoming_.end = added_ = &runs_[kMaxRushed]; }
  void begin_step() { upcoming_.next = added_ = std::max(upcoming_.next, added_); }

  void add_keys(const Group& group, Interval keys) {
    group.for_each_key_run(keys, [&](Slot slot, int count) {
      add(run(problem_.k, problem_.head_dim, slot.entry, {slot.token, count}, group.key_head));
      if (problem_.v_within_k) return;
      add(run(problem_.v, problem_.value_dim, slot.entry, {slot.token, count}, group.key_head));
    });
  }

  void add_queries(const View& view, int dim, const Group& group, RowRange rows) {
    for_each_head(view, dim, group, rows, [&](const Run& head) { add(head); });
  }
  void rush_queries(const View& view, int dim, const Group& group, RowRange rows) {
    for_each_head(view, dim, group, rows, [&](const Run& head) { rush(head); });
  }

  void rush_bias(const Group& group, RowRange rows, Interval keys) {
    const ScoreView& bias = problem_.bias;
    if (!bias || bias.key_stride != 1 || bias.query_stride == 0) return;
    const Interval tokens = group.tokens_of(rows);
    const int size = size_of(bias.dtype);
    for (int i = 0; i < (bias.head_stride == 0 ? 1 : lesser(group.heads, kPanelRows)); ++i) {
      rush({address(bias, group.sequence, group.first_head + i, tokens.begin, keys.begin),
            bias.query_stride * size, tokens.size(), keys.size() * size});
    }
  }

 private:
  using Run = Upcoming::Run;
  static constexpr int kMaxRushed = 128;

  static Run run(const View& view, int dim, int sequence, Extent tokens, int head) {
    if (!view || view.dim_stride != 1 || tokens.length == 0) return {};
    const int size = size_of(view.dtype);
    return {address(view, sequence, tokens.begin, head), view.token_stride * size, tokens.length,
            dim * size};
  }

  template <class Visit>
  static void for_each_head(const View& view, int dim, const Group& group, RowRange rows,
                            Visit visit) {
    const Interval span = group.tokens_of(rows);
    const Extent tokens{group.queries.begin + span.begin, span.size()};
    for (int head = 0; head < lesser(group.heads, kPanelRows); ++head) {
      visit(run(view, dim, group.sequence, tokens, group.first_head + head));
    }
  }

  void add(const Run& run) {
    if (run.rows > 0 && upcoming_.end != runs_.data() + runs_.size()) *upcoming_.end++ = run;
  }
  void rush(const Run& run) {
    if (run.rows > 0 && upcoming_.next != runs_.data()) *--upcoming_.next = run;
  }

  const Problem& problem_;
  std::array<Run, kMaxRushed + kMaxKeyBlock + 48> runs_;  // A page can be a single key.
  Run* added_ = &runs_[kMaxRushed];
  Upcoming upcoming_ = {added_, added_};
};

}  // namespace tilewise::cpu
