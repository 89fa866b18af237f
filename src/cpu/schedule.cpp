#include "cpu/schedule.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <utility>

namespace tilewise::cpu {
namespace {

constexpr int kMaxPanels = 16;
constexpr int kTasksPerThread = 2;  // At least, so that the last ones end close together.
constexpr int kMaxSplits = 32;
// From this many multiply-adds, idle threads take over panels of a forward's task.
constexpr double kLongPanel = 4e6;
constexpr double kSmallGroup = 2e7;     // Multiply-adds in its forward.
constexpr int kMergedKeys = kMaxLanes;  // In a task that adds up bands.

i64 second_level_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const i64 bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (bytes > 0) return bytes;
#endif
  return i64{512} << 10;
}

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

std::vector<SequenceRun> runs_of(const Problem& problem, const Selection& selection) {
  std::vector<SequenceRun> runs;
  for (int i = 0; i < problem.batch; ++i) {
    if (!selection(i)) continue;
    const auto continues = [&](const SequenceRun& run) {
      return run.first.sequence + run.count == i &&
             run.first.queries.length == problem.queries.extent(i).length &&
             run.first.keys.length == problem.keys.extent(i).length;
    };
    if (runs.empty() || !continues(runs.back())) {
      const Group group = Group::of(problem, i, 0);
      runs.push_back({group, 0, work_of(problem, group)});
    }
    ++runs.back().count;
  }
  return runs;
}

double total_work(const Problem& problem, const std::vector<SequenceRun>& runs) {
  double work = 0;
  for (const SequenceRun& run : runs) work += run.count * run.group_work;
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
int blocks_to_keep(const Group& group, const ForwardNeeds& needs) {
  const Blocks blocks =
      Blocks::covering(group.visible_keys(), {}, needs.key_block, needs.key_block);
  const bool fits = blocks.count * needs.block_bytes <= second_level_cache_bytes() / 2;
  return fits && panels_of(group) > 2 ? blocks.count : 0;
}

// A band is long enough that adding its sums costs little beside making them.
int bands_of(const Group& group, int key_block) {
  constexpr int kTilesAtOnce = 16;
  const int blocks = ceil_div(group.keys.length, key_block);
  if (blocks == 0) return 1;
  const i64 most = panels_of(group) / greater(4, 2 * blocks);
  return static_cast<int>(clamp<i64>(kTilesAtOnce / blocks, 1, greater<i64>(most, 1)));
}

i64 first_panel(const Band& band) { return panels_of(band.group) * band.index / band.count; }
i64 end_panel(const Band& band) { return first_panel(band.other(band.index + 1)); }

}  // namespace

int panels_in_cache(i64 panel_bytes) {
  const i64 panels = clamp<i64>(second_level_cache_bytes() * 3 / 4 / panel_bytes, 2, kMaxPanels);
  return static_cast<int>(std::bit_floor(static_cast<u32>(panels)));
}

ForwardSchedule::ForwardSchedule(const Problem& problem, const Selection& selection,
                                 const ForwardNeeds& needs)
    : problem_(problem) {
  const std::vector<SequenceRun> runs = runs_of(problem, selection);
  const double work = total_work(problem, runs);
  threads_ = threads_for(work);
  if (runs.size() == 1) kept_blocks_ = blocks_to_keep(runs.front().first, needs);
  const int max_panels = keeps_keys() ? 1 : panels_in_cache(needs.panel_bytes);
  cuts_.reserve(runs.size());
  for (const SequenceRun& run : runs) {
    const Group& group = run.first;
    if (group.rows() == 0) continue;
    Cut cut{.run = run,
            .first_task = tasks_,
            .first_part = parts_,
            .splits = splits_of(group, problem.key_splits)};
    const double panel_work =
        run.group_work / static_cast<double>(panels_of(group) * cut.splits.count);
    if (group.has_few_rows) {
      const int most = needs.in_place ? most_key_heads(group) : 1;
      cut.key_heads = lesser(panels_per_task(most, panel_work, work, threads_), problem.key_heads);
    } else {
      const bool is_long = panel_work > kLongPanel;
      const int panels =
          panels_per_task(max_panels, panel_work, work, threads_, is_long ? 1 : kTasksPerThread);
      cut.panels = static_cast<int>(lesser<i64>(panels, panels_of(group)));
      has_long_tiles_ |= is_long && cut.panels > 1;
    }
    cut.tiles = ceil_div<i64>(panels_of(group), cut.panels);
    cut.head_runs = ceil_div(problem.key_heads, cut.key_heads);
    max_panels_ = greater(max_panels_, cut.panels);
    tasks_ += run.count * cut.tiles * cut.splits.count * cut.head_runs;
    if (cut.splits.count > 1) {
      parts_ += run.count * group.rows() * problem.key_heads * cut.splits.count;
    }
    cuts_.push_back(cut);
  }
}

// Neighbouring heads share pages and cache lines, so tasks go in runs unless they differ in size.
Deal ForwardSchedule::deal() const {
  if (cuts_.size() != 1) return Deal::kInTurn;
  const bool tiles_differ = cuts_.front().tiles > 1 && problem_.mask.hides_keys();
  return tiles_differ && !keeps_keys() ? Deal::kInTurn : Deal::kInRuns;
}

// The last tiles go first: under a causal mask they are the longest.
ForwardTask ForwardSchedule::task(i64 index) const {
  const Cut& cut = std::ranges::upper_bound(cuts_, index, {}, &Cut::first_task)[-1];
  index -= cut.first_task;
  const auto digit = [&index](i64 base) { return std::exchange(index, index / base) % base; };
  const bool by_head = deal() == Deal::kInRuns;  // Then a thread's tiles share their keys.
  const auto split = static_cast<int>(digit(cut.splits.count));
  const i64 fast_tile = by_head ? digit(cut.tiles) : 0;
  const auto head_run = static_cast<int>(digit(cut.head_runs));
  const i64 tile = cut.tiles - 1 - (by_head ? fast_tile : digit(cut.tiles));
  const auto in_run = static_cast<int>(index);

  const Group group =
      Group::of(problem_, cut.run.first.sequence + in_run, head_run * cut.key_heads);
  const int first_key = cut.splits[split].begin;
  const i64 groups_before = i64{in_run} * problem_.key_heads + group.key_head;
  return {.tile = Tile::of(group, group.run(tile, cut.panels * kPanelRows),
                           {first_key, first_key + cut.splits.size}),
          .key_heads = lesser(cut.key_heads, problem_.key_heads - group.key_head),
          .split = {split, cut.splits.count,
                    cut.first_part + groups_before * group.rows() * cut.splits.count}};
}

i64 Band::tiles() const {
  return greater<i64>(1, ceil_div<i64>(end_panel(*this) - first_panel(*this), tile_panels));
}

Tile Band::tile(i64 place) const {
  const i64 first = (first_panel(*this) + (tiles() - 1 - place) * tile_panels) * kPanelRows;
  const i64 end = lesser(end_panel(*this) * kPanelRows, group.rows());
  return Tile::of(
      group, {first, static_cast<int>(lesser<i64>(end - first, i64{tile_panels} * kPanelRows))});
}

// From one tile to the next, neither end of the keys rises.
KeyDuties Band::duties(i64 place, int key_block) const {
  const int all = group.keys.length;
  const i64 last = tiles() - 1;
  const auto begin = [&](i64 i) {
    return i < 0 ? all : i >= last ? 0 : round_down(tile(i).keys.begin, key_block);
  };
  const auto end = [&](i64 i) {
    return i > last ? 0 : clamp(round_up(tile(i).keys.end, key_block), begin(i - 1), all);
  };
  const Interval visits{begin(place), end(place)};
  const Interval stores = count == 1 ? Interval{end(place + 1), visits.end} : Interval{};
  return {visits, {visits.begin, begin(place - 1)}, stores};
}

BackwardSchedule::BackwardSchedule(const Problem& problem, const Selection& selection,
                                   int max_panels, int key_block)
    : problem_(problem), key_block_(key_block) {
  const std::vector<SequenceRun> runs = runs_of(problem, selection);
  i64 most_panels = 1;
  double bytes = 0;
  for (const SequenceRun& run : runs) {
    for (int i = 0; i < run.count; ++i)
      by_work_.emplace_back(run.group_work, run.first.sequence + i);
    bytes += run.count * backward_bytes(problem, run.first);
    most_panels = greater(most_panels, panels_of(run.first));
  }
  max_panels_ = static_cast<int>(lesser<i64>(max_panels, most_panels));
  is_even_ = runs.size() == 1;
  if (!is_even_) std::ranges::sort(by_work_, std::greater{});
  const double work = total_work(problem, runs);
  threads_ = threads_for(2.5 * work);  // Five products, to the forward's two.
  stays_in_caches_ = bytes <= static_cast<double>(threads_ * second_level_cache_bytes());

  // Shared are the groups that exceed a thread's share and, unless they are small, the last two or
  // three rounds: a slow core that took a whole group then would end long after the others.
  const i64 groups = std::ssize(by_work_) * problem.key_heads;
  const auto work_at = [&](i64 rank) { return by_work_[rank / problem.key_heads].first; };
  while (first_whole_group_ < groups && work_at(first_whole_group_) * threads_ > 1.001 * work) {
    ++first_whole_group_;
  }
  const i64 rounds = (groups - first_whole_group_) / threads_;
  const bool are_small =
      rounds >= (most_panels <= 2 ? 1 : 6) && work_at(first_whole_group_) < kSmallGroup;
  whole_groups_ = threads_ == 1 || are_small
                      ? groups - first_whole_group_
                      : greater<i64>(rounds - 2, rounds > 1 ? 1 : 0) * threads_;

  const auto share = [&](i64 rank) {
    Band band = first_band(rank, 1);
    const auto panels = static_cast<double>(greater<i64>(panels_of(band.group), 1));
    const int takers = stays_in_caches_ ? threads_ : 2 * threads_;
    band.tile_panels = panels_per_task(max_panels_, work_at(rank) / panels, work, takers);
    for (int i = 0; i < band.count; ++i) shared_bands_.push_back(band.other(i));
  };
  for (i64 rank = 0; rank < first_whole_group_; ++rank) share(rank);
  for (i64 rank = first_whole_group_ + whole_groups_; rank < groups; ++rank) share(rank);
  list_shared_tasks();
}

// Bands take turns, so that a tile seldom has to wait for the one before it.
void BackwardSchedule::list_shared_tasks() {
  const auto bands = static_cast<int>(shared_bands_.size());
  i64 most_tiles = 0;
  for (const Band& band : shared_bands_) most_tiles = greater(most_tiles, band.tiles());
  for (i64 tile = 0; tile < most_tiles; ++tile) {
    for (int i = 0; i < bands; ++i) {
      if (tile < shared_bands_[i].tiles())
        shared_tasks_.push_back({BackwardTask::kSharedTile, i, tile});
    }
  }
  for (int i = 0; i < bands; i += shared_bands_[i].count) {
    if (shared_bands_[i].count == 1) continue;
    for (int key = 0; key < shared_bands_[i].group.keys.length; key += kMergedKeys) {
      shared_tasks_.push_back({BackwardTask::kSharedKeys, i, key});
    }
  }
}

// Neighbouring heads share pages and cache lines, so whole groups go in runs. Where equal bands
// come out even, dealing in turn keeps each in one thread's cache unless that lags. If they would
// not stay there anyway, smaller tasks on demand make up better for slow cores.
Deal BackwardSchedule::deal() const {
  if (shared_bands_.empty()) return is_even_ ? Deal::kInRuns : Deal::kInTurn;
  const bool comes_out_even = is_even_ && shared_bands_.size() % threads_ == 0;
  return comes_out_even && stays_in_caches_ ? Deal::kInTurn : Deal::kOnDemand;
}

Band BackwardSchedule::first_band(i64 rank, int tile_panels) const {
  const Group group = Group::of(problem_, by_work_[rank / problem_.key_heads].second,
                                static_cast<int>(rank % problem_.key_heads));
  return {.group = group, .count = bands_of(group, key_block_), .tile_panels = tile_panels};
}

BackwardTask BackwardSchedule::task(i64 index) const {
  if (index < whole_groups_) return {.band = first_band(first_whole_group_ + index, max_panels_)};
  const auto [kind, shared, place] = shared_tasks_[index - whole_groups_];
  const Band& band = shared_bands_[shared];
  if (kind == BackwardTask::kSharedTile) return {kind, band, shared, place};
  const auto key = static_cast<int>(place);
  return {kind, band, shared, 0, {key, lesser(key + kMergedKeys, band.group.keys.length)}};
}

}  // namespace tilewise::cpu
