#include "cpu/schedule.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <utility>

namespace tilewise::cpu {
namespace {

constexpr int kMaxPanels = 16;
constexpr int kTasksPerThread = 2;  // At least, so that the last ones end close together.
constexpr int kMaxSplits = 32;
// From this many multiply-adds, idle threads take over panels of a forward's task.
constexpr double kLongPanel = 4e6;

i64 second_level_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const i64 bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (bytes > 0) return bytes;
#endif
  return i64{512} << 10;
}

bool is_ragged(const Problem& problem) { return problem.queries.ragged() || problem.keys.ragged(); }

i64 panels_of(const Group& group) { return ceil_div<i64>(group.rows(), kPanelRows); }

// Multiply-adds in the forward, judged by three queries. Moving a row counts as a few pairs.
double work_of(const Problem& problem, const Group& group) {
  constexpr double kPairsPerRow = 16;
  const int last = group.queries.length - 1;
  const auto seen_by = [&](int query) { return group.visibility.keys_of(query).size(); };
  const double keys = (seen_by(0) + 2.0 * seen_by(last / 2) + seen_by(last)) / 4;
  const auto rows = static_cast<double>(group.rows());
  return (rows * keys + kPairsPerRow * (rows + keys)) * (problem.head_dim + problem.value_dim);
}

double total_work(const Problem& problem, const Selection& selection) {
  double work = 0;
  for (int i = 0; i < problem.batch; ++i) {
    if (selection(i)) work += work_of(problem, Group::of(problem, i, 0));
  }
  return work * problem.key_heads;
}

// Of the four tensors of each side that a backward reads and writes.
double backward_bytes(const Problem& problem, const Group& group) {
  const auto rows = static_cast<double>(group.rows() + group.keys.length) * problem.key_heads;
  return 2 * rows * (problem.head_dim + problem.value_dim) * size_of(problem.dtype);
}

// More panels share the cost of packing each block of keys; fewer spread the work.
int panels_per_task(int most, double panel_work, double work, int threads,
                    int tasks_per_thread = kTasksPerThread) {
  int panels = most;
  while (threads > 1 && panels > 1 && panels * panel_work * threads * tasks_per_thread > work) {
    panels /= 2;
  }
  return panels;
}

// A group of one panel can only be spread by its keys. Splits are long enough that their partial
// results are small beside the keys that they read.
Blocks splits_of(const Group& group, int most) {
  const Interval keys = group.visible_keys();
  const int least = (group.has_few_rows ? 1 : 4) * kMaxKeyBlock;
  if (panels_of(group) != 1 || keys.size() <= least) return {.count = 1, .size = kMaxTokens};
  const int span = keys.end - round_down(keys.begin, kMaxKeyBlock);
  const int size =
      round_up(ceil_div(span, most > 0 ? lesser(most, kMaxSplits) : kMaxSplits), least);
  return Blocks::covering(keys, {}, size, kMaxKeyBlock);
}

// How many groups of few rows can share a panel.
int most_key_heads(const Group& group) {
  return static_cast<int>(std::bit_floor(static_cast<u64>(kPanelRows / group.rows())));
}

// All of a group's blocks of keys, if they fit in the cache and enough panels use them. Or none.
int blocks_to_keep(const Problem& problem, const ForwardNeeds& needs) {
  if (problem.batch == 0 || is_ragged(problem)) return 0;
  const Group group = Group::of(problem, 0, 0);
  const Blocks blocks =
      Blocks::covering(group.visible_keys(), {}, needs.key_block, needs.key_block);
  const bool fits = blocks.count * needs.block_bytes <= second_level_cache_bytes() / 2;
  return fits && panels_of(group) > 2 ? blocks.count : 0;
}

}  // namespace

int panels_in_cache(i64 panel_bytes) {
  const i64 panels = clamp<i64>(second_level_cache_bytes() * 3 / 4 / panel_bytes, 2, kMaxPanels);
  return static_cast<int>(std::bit_floor(static_cast<u32>(panels)));
}

ForwardSchedule::ForwardSchedule(const Problem& problem, const Selection& selection,
                                 const ForwardNeeds& needs)
    : problem_(problem), sequences_(problem.batch), kept_blocks_(blocks_to_keep(problem, needs)) {
  const double work = total_work(problem, selection);
  threads_ = threads_for(work);
  const int max_panels = keeps_keys() ? 1 : panels_in_cache(needs.panel_bytes);
  for (int i = 0; i < problem.batch; ++i) {
    const Group group = Group::of(problem, i, 0);
    Sequence& sequence = sequences_[i];
    sequence.first_task = tasks_;
    sequence.first_part = parts_;
    if (group.rows() == 0 || !selection(i)) continue;

    sequence.splits = splits_of(group, problem.key_splits);
    const i64 pieces = panels_of(group) * sequence.splits.count;
    const double panel_work = work_of(problem, group) / static_cast<double>(pieces);
    if (group.has_few_rows) {
      sequence.key_heads = lesser(
          panels_per_task(needs.in_place ? most_key_heads(group) : 1, panel_work, work, threads_),
          problem.key_heads);
    } else {
      const bool is_long = panel_work > kLongPanel;
      const int panels =
          panels_per_task(max_panels, panel_work, work, threads_, is_long ? 1 : kTasksPerThread);
      sequence.panels = static_cast<int>(lesser<i64>(panels, panels_of(group)));
      has_long_tiles_ |= is_long && sequence.panels > 1;
    }
    sequence.tiles = ceil_div<i64>(panels_of(group), sequence.panels);
    sequence.head_runs = ceil_div(problem.key_heads, sequence.key_heads);
    max_panels_ = greater(max_panels_, sequence.panels);
    tasks_ += sequence.tiles * sequence.splits.count * sequence.head_runs;
    if (sequence.splits.count > 1) {
      parts_ += group.rows() * problem.key_heads * sequence.splits.count;
    }
  }
}

Deal ForwardSchedule::deal() const {
  return is_ragged(problem_) || (problem_.mask.hides_keys() && !keeps_keys()) ? Deal::kInTurn
                                                                              : Deal::kInRuns;
}

// The last tiles go first: under a causal mask they are the longest.
ForwardTask ForwardSchedule::task(i64 index) const {
  const auto found = std::ranges::upper_bound(sequences_, index, {}, &Sequence::first_task) - 1;
  const Sequence& sequence = *found;
  index -= sequence.first_task;
  const auto digit = [&index](i64 base) { return std::exchange(index, index / base) % base; };
  const bool by_head = deal() == Deal::kInRuns;  // Then a thread's tiles share their keys.
  const auto split = static_cast<int>(digit(sequence.splits.count));
  const i64 fast_tile = by_head ? digit(sequence.tiles) : 0;
  const auto head_run = static_cast<int>(digit(sequence.head_runs));
  const i64 tile = sequence.tiles - 1 - (by_head ? fast_tile : index);

  ForwardTask task;
  const Group group = Group::of(problem_, static_cast<int>(found - sequences_.begin()),
                                head_run * sequence.key_heads);
  task.key_heads = lesser(sequence.key_heads, problem_.key_heads - group.key_head);
  const int first_key = sequence.splits[split].begin;
  task.tile = Tile::of(group, group.run(tile, sequence.panels * kPanelRows),
                       {first_key, first_key + sequence.splits.size});
  const int splits = sequence.splits.count;
  task.split = {split, splits, sequence.first_part + group.key_head * group.rows() * splits};
  return task;
}

// From one tile to the next, neither end of the keys rises.
KeyDuties BackwardTask::duties(i64 index, int key_block) const {
  const int all = group.keys.length;
  const auto begin = [&](i64 i) {
    return i < 0 ? all : i + 1 >= tiles ? 0 : round_down(tile(i).keys.begin, key_block);
  };
  const auto end = [&](i64 i) {
    return i == tiles ? 0 : clamp(round_up(tile(i).keys.end, key_block), begin(i - 1), all);
  };
  const Interval visits{begin(index), end(index)};
  return {visits, {visits.begin, begin(index - 1)}, {end(index + 1), visits.end}};
}

BackwardSchedule::BackwardSchedule(const Problem& problem, const Selection& selection,
                                   int max_panels)
    : problem_(problem) {
  std::vector<double> works(problem.batch);
  i64 most_panels = 1;
  double bytes = 0;
  for (int i = 0; i < problem.batch; ++i) {
    if (!selection(i)) continue;
    by_work_.push_back(i);
    const Group group = Group::of(problem, i, 0);
    works[i] = work_of(problem, group);
    bytes += backward_bytes(problem, group);
    most_panels = greater(most_panels, panels_of(group));
  }
  max_panels_ = static_cast<int>(lesser<i64>(max_panels, most_panels));
  std::ranges::sort(by_work_, [&](int a, int b) { return works[a] > works[b]; });
  const double work = total_work(problem, selection);
  threads_ = threads_for(2.5 * work);  // Five products, to the forward's two.
  stays_in_caches_ = bytes <= static_cast<double>(threads_ * second_level_cache_bytes());

  // Shared are the groups that exceed a thread's share, and the last two or three rounds: a slow
  // core that took a whole group then would end long after the others.
  const i64 groups = std::ssize(by_work_) * problem.key_heads;
  const auto work_at = [&](i64 rank) { return works[by_work_[rank / problem.key_heads]]; };
  while (first_whole_group_ < groups && work_at(first_whole_group_) * threads_ > 1.001 * work) {
    ++first_whole_group_;
  }
  const i64 rounds = (groups - first_whole_group_) / threads_;
  whole_groups_ = threads_ == 1 ? groups : greater<i64>(rounds - 2, rounds > 1 ? 1 : 0) * threads_;

  i64 most_tiles = 0;
  const auto share = [&](i64 rank) {
    const auto pieces = static_cast<double>(whole_group(rank, 1).tiles);
    const int takers = stays_in_caches_ ? threads_ : 2 * threads_;
    const int panels = panels_per_task(max_panels_, work_at(rank) / pieces, work, takers);
    shared_groups_.push_back(whole_group(rank, panels));
    most_tiles = greater(most_tiles, shared_groups_.back().tiles);
  };
  for (i64 rank = 0; rank < first_whole_group_; ++rank) share(rank);
  for (i64 rank = first_whole_group_ + whole_groups_; rank < groups; ++rank) share(rank);

  // Groups take turns, so that a tile seldom has to wait for the one before it.
  for (i64 tile = 0; tile < most_tiles; ++tile) {
    for (int i = 0; i < std::ssize(shared_groups_); ++i) {
      if (tile < shared_groups_[i].tiles) shared_tiles_.push_back({i, tile});
    }
  }
}

// Where equal groups come out even, dealing in turn keeps each in one thread's cache unless that
// lags. If they would not stay there anyway, smaller tasks on demand make up better for slow cores.
Deal BackwardSchedule::deal() const {
  const bool is_even = !is_ragged(problem_) && shared_groups_.size() % threads_ == 0;
  return threads_ == 1 || (is_even && stays_in_caches_) ? Deal::kInTurn : Deal::kOnDemand;
}

// A group with no rows still has a tile, which writes its keys' zeros.
BackwardTask BackwardSchedule::whole_group(i64 rank, int panels) const {
  const Group group = Group::of(problem_, by_work_[rank / problem_.key_heads],
                                static_cast<int>(rank % problem_.key_heads));
  const i64 tiles = greater<i64>(1, ceil_div<i64>(panels_of(group), panels));
  return {.group = group, .panels = panels, .end_tile = tiles, .tiles = tiles};
}

BackwardTask BackwardSchedule::task(i64 index) const {
  if (index < whole_groups_) return whole_group(first_whole_group_ + index, max_panels_);
  const auto [group, tile] = shared_tiles_[index - whole_groups_];
  BackwardTask task = shared_groups_[group];
  task.first_tile = tile;
  task.end_tile = tile + 1;
  task.shared = group;
  return task;
}

}  // namespace tilewise::cpu
