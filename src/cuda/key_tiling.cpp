// The backward's cost model: the order of its tiles, and how their work and their sums are split.
#include <algorithm>
#include <cmath>

#include "cuda/tilings.h"
#include "cuda/workload.h"

namespace tilewise::cuda {
namespace {

// The backward's work, in steps: one query block of one head against one key tile.
class KeyWork {
 public:
  KeyWork(const Problem& problem, const KeyTileSpec& spec)
      : multiprocessors_(usable_multiprocessors(problem)) {
    const int queries = mean_length(problem, problem.queries);
    const int keys = mean_length(problem, problem.keys);
    triangular_ = may_be_triangular(problem, spec.variant) && 2 * queries > keys;
    const auto seen = lesser<i64>(queries, reach(problem.mask) + spec.tile_keys());
    blocks_ = static_cast<int>(ceil_div<i64>(seen, spec.block_queries));
    longest_ = static_cast<double>(blocks_) * problem.group_size();
    units_ = static_cast<double>(problem.batch) * problem.key_heads;
    tiles_ = units_ * ceil_div(keys, spec.tile_keys());
    all_blocks_ = units_ * problem.group_size() * ceil_div(queries, spec.block_queries);
    // Tiles that begin at different queries are out of each other's way.
    if (spec.fused() && !spec.variant.masks && reach(problem.mask) >= kUnbounded)
      queued_ = greater(keys - (is_triangular(problem.mask) ? queries : 0), 0) / spec.tile_keys();
  }

  int blocks() const { return blocks_; }
  bool has_few_tiles() const { return tiles_ < 2 * multiprocessors_; }

  // The chains' sums should stay in the cache, and each should have some contributors.
  bool allows(const KeySplit& split) const {
    return chained_blocks(split) <= 8 * multiprocessors_ &&
           split.query_chains.count() <= greater(queued_ / 2, 1) &&
           split.key_chains.count() < 2 * split.parts();
  }

  double time(const KeySplit& split) const {
    constexpr double kStepsForTile = 2.5;  // To load its keys and to store its gradients.
    constexpr double kStepsForPart = 3.5;  // The same, with a turn at the ordered sum.
    constexpr double kStepsForKeyTurn = 2;
    constexpr double kStepsForQueryTurn = 1.1;
    constexpr double kStepsForLaunch = 2;
    const int parts = split.parts();
    const double overhead = parts == 1 ? kStepsForTile : kStepsForPart;
    const double waves = tiles_ * parts / multiprocessors_;
    const double longest = longest_ / parts;
    const double busy =
        triangular_ ? std::max(waves * (longest / 2 + overhead) + longest / 2, longest + overhead)
                    : std::ceil(waves) * (longest + overhead);

    // Tiles that start together wait for each other at their first block of dQ.
    const double turn = kStepsForQueryTurn / split.query_chains.count();
    const double together = std::min<double>(queued_, multiprocessors_ / (units_ * parts));
    const double chained = chained_blocks(split);
    return std::max(busy + together * turn, queued_ * turn + longest + overhead) +
           (ceil_div(parts, split.key_chains.count()) - 1) * kStepsForKeyTurn +
           (chained > 0 ? kStepsForLaunch + chained / multiprocessors_ : 0);
  }

 private:
  // The size of the chains' sums, in blocks of dQ. A tile's dK and dV are about four.
  double chained_blocks(const KeySplit& split) const {
    const auto copies = [](Chains chains) { return chains.count() > 1 ? chains.count() : 0; };
    return copies(split.query_chains) * all_blocks_ + copies(split.key_chains) * 4 * tiles_;
  }

  int multiprocessors_;
  bool triangular_;
  int blocks_;
  int queued_ = 0;  // How many tiles begin with the same block.
  double longest_;
  double units_;
  double tiles_;
  double all_blocks_;
};

// The quickest of the splits that it is shown. Of equals it keeps the first.
class QuickestSplit {
 public:
  QuickestSplit(const KeyWork& work, int group_size, int most_chain_bits)
      : work_(work),
        most_chain_bits_(most_chain_bits),
        best_{.group_size = group_size},
        least_(work.time(best_)) {}

  // With every number of chains.
  void consider(int head_parts, int query_parts) {
    for (int query_bits = 0; query_bits <= most_chain_bits_; ++query_bits) {
      for (int key_bits = 0; key_bits <= most_chain_bits_; ++key_bits) {
        const KeySplit split{best_.group_size, head_parts, query_parts, {query_bits}, {key_bits}};
        if (!work_.allows(split)) break;
        const double time = work_.time(split);
        if (time >= least_) continue;
        least_ = time;
        best_ = split;
      }
    }
  }

  const KeySplit& best() const { return best_; }

 private:
  const KeyWork& work_;
  int most_chain_bits_;
  KeySplit best_;
  double least_;
};

}  // namespace

// Heads are split first. Splitting the queries costs memory that ungrouped heads would not
// otherwise need, so it is kept for problems with few tiles.
KeySplit key_split(const Problem& problem, const KeyTileSpec& spec) {
  constexpr int kMostParts = 32;
  const KeyWork work(problem, spec);
  const int group = greater(problem.group_size(), 1);
  const bool has_chains =
      spec.fragments == 0 && slice_count(greater(problem.head_dim, problem.value_dim)) == 1;
  QuickestSplit quickest(work, group, has_chains ? Chains::kMostBits : 0);
  for (int parts = 1; parts <= lesser(group, kMostParts); ++parts) {
    if (group % parts == 0) quickest.consider(parts, 1);
  }
  if (work.has_few_tiles() && !spec.variant.masks) {
    for (int parts = 2; parts <= lesser(work.blocks(), kMostParts / group); ++parts)
      quickest.consider(group, parts);
  }

  KeySplit best = quickest.best();
  const bool triangular = may_be_triangular(problem, spec.variant);
  best.reverses = triangular && spec.fused() && best.head_parts == group;
  best.head_by_head = !triangular;
  return best;
}

// In the fused kernel, a tile starts a section's worth of tickets after the one that it follows in
// dQ's sums. That should be enough steps for a turn to be passed on, and few enough for the sums to
// stay in the cache. Every multiprocessor streams a block at each step.
Tiling key_tiling(const Problem& problem, const KeyTileSpec& spec, const KeySplit& split) {
  const int multiprocessors = usable_multiprocessors(problem);
  const int lead_steps = split.reverses && !spec.variant.masks ? 1 : 2;
  const auto of_one_head = [&](i64 rows) {
    return static_cast<int>(rows * split.parts() / split.group_size);
  };
  return {
      .by_keys = true,
      .slabs_per_tile = spec.slabs(),
      .units = problem.key_heads * split.parts(),
      .section_rows = of_one_head(spec.fused() ? lead_steps * multiprocessors * spec.block_queries
                                               : rows_in_cache(problem, kSectionShare)),
      .closing_tickets = is_uneven(problem, spec.variant) ? multiprocessors * 5 / 4 : 0,
      .units_per_key_head = Divisor::of(split.parts()),
      .batch_inner = shares_bias(problem)};
}

}  // namespace tilewise::cuda
