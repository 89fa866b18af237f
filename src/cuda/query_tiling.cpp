// The forward's cost model: the order of its tiles, and how few of them can fill the device.
#include <algorithm>
#include <climits>
#include <cmath>

#include "cuda/tilings.h"
#include "cuda/workload.h"

namespace tilewise::cuda {
namespace {

constexpr double kClosingShare = 0.4;  // Of the L2 cache.

// The forward's work. Time is counted in the keys that a full tile passes meanwhile.
class QueryWork {
 public:
  QueryWork(const Problem& problem, const QueryTileSpec& spec)
      : multiprocessors_(spec.teams * usable_multiprocessors(problem)),
        warpgroups_(spec.warpgroups) {
    const int keys = mean_length(problem, problem.keys);
    longest_ = static_cast<double>(lesser<i64>(keys, reach(problem.mask) + kSlabRows));
    mean_ = longest_;
    if (is_triangular(problem.mask))
      mean_ -= lesser(mean_length(problem, problem.queries), keys) / 2.0;
  }

  bool is_even() const { return mean_ > 0.9 * longest_; }
  int useful_parts() const {
    return clamp(static_cast<int>(longest_ / TileCut::kLeastKeys), 1, TileCut::kMostParts);
  }

  double time(i64 tiles, int slabs, int parts) const {
    constexpr double kKeysForTile = 150;  // To load its queries and to store its output.
    constexpr double kKeysForPart = 600;  // The same, with a trip through memory.
    constexpr double kKeysToMerge = 70;
    const double overhead = parts == 1 ? kKeysForTile : kKeysForPart;
    const double pace = (slabs + 1.8) / (warpgroups_ + 1.8);  // A lone slab overlaps with nothing.
    const double waves = static_cast<double>(tiles) * parts / multiprocessors_;
    const double longest = pace * longest_ / parts + overhead;
    const double merge = parts == 1 ? 0 : parts * kKeysToMerge;
    if (is_even()) return std::ceil(waves) * longest + merge;
    return std::max(longest, (waves + 0.25) * (pace * mean_ / parts + overhead)) + merge;
  }

 private:
  int multiprocessors_;
  int warpgroups_;
  double longest_;
  double mean_;
};

int most_parts(const Problem& problem, const QueryWork& work) {
  const bool suits =
      TileCut::suits(mean_length(problem, problem.queries), mean_length(problem, problem.keys));
  if (!suits || problem.batch_invariant) return 1;
  return lesser(work.useful_parts(), problem.key_splits > 0 ? problem.key_splits : INT_MAX);
}

// Under a window or chunks, the blocks begin where the tile's keys do, so its size moves them and
// changes the rounding.
bool may_shrink_tiles(const Problem& problem, const QueryTileSpec& spec) {
  return spec.fragments == 0 && !problem.batch_invariant && problem.mask.left == kUnbounded &&
         problem.mask.chunk == 0;
}

}  // namespace

Tiling query_tiling(const Problem& problem, const QueryTileSpec& spec) {
  const bool listed = spec.variant.masks;  // Each head has lists of its own.
  return {.slabs_per_tile = spec.warpgroups,
          .heads_per_unit = Divisor::of(listed ? 1 : problem.group_size()),
          .units = listed ? problem.heads : problem.key_heads,
          .section_rows = rows_in_cache(problem, kSectionShare),
          .closing_rows = rows_in_cache(problem, kClosingShare),
          .closing_tickets = is_uneven(problem, spec.variant)
                                 ? 3 * spec.teams * usable_multiprocessors(problem)
                                 : 0,
          .units_per_key_head = Divisor::of(listed ? problem.group_size() : 1),
          .aligned_tiles = listed,
          .batch_inner = shares_bias(problem)};
}

TileCut spread_tiles(const Problem& problem, const QueryTileSpec& spec, Tiling& tiling) {
  if (spec.variant.masks) return {};
  const QueryWork work(problem, spec);
  const int multiprocessors = spec.teams * usable_multiprocessors(problem);
  const i64 tiles = most_tiles(problem, tiling);
  const bool ragged = problem.queries.ragged() || problem.keys.ragged();
  const bool has_last_wave = work.is_even() && !ragged;
  if (!has_last_wave && tiles > multiprocessors) return {};
  constexpr int kMostWaves = 8;  // With more, power sets the pace, and idle time gives some back.
  if (tiles > i64{kMostWaves} * multiprocessors) return {};

  const int whole = has_last_wave ? round_down(static_cast<int>(tiles), multiprocessors) : 0;
  const int parts_limit = most_parts(problem, work);
  const int fewest_slabs = whole == 0 && may_shrink_tiles(problem, spec) ? 1 : spec.warpgroups;
  TileCut best{whole};
  double least = work.time(tiles - whole, spec.warpgroups, 1);
  for (Tiling tried = tiling; tried.slabs_per_tile >= fewest_slabs; --tried.slabs_per_tile) {
    const i64 rest = most_tiles(problem, tried) - whole;
    // The parts' results take memory, so there are never many more than the device holds at once.
    for (int parts = 1; parts <= parts_limit && rest * parts <= 3 * multiprocessors; ++parts) {
      const double time = work.time(rest, tried.slabs_per_tile, parts);
      if (time >= least) continue;
      least = time;
      best.parts = parts;
      tiling = tried;
    }
  }
  return best;
}

}  // namespace tilewise::cuda
