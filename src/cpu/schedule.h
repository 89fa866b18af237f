// How a call is cut into tasks.
//
// What changes a result's bits depends on its own sequence alone: panels, bands, key blocks and
// key splits. The thread count only decides which panels travel together, and who runs them when.
#pragma once

#include <utility>
#include <vector>

#include "cpu/engine.h"
#include "cpu/threads.h"
#include "rules/blocks.h"

namespace tilewise::cpu {

// How many panels of this size stay in a core's second-level cache. A power of two.
int panels_in_cache(i64 panel_bytes);

// Neighbours in the batch that have the same lengths, and the multiply-adds in a forward of one of
// their groups.
struct SequenceRun {
  Group first;
  int count = 0;
  double group_work = 0;
};

// Where a group's partial results go. Row i of split s is part first_part + s * rows + i.
struct Split {
  int index = 0;
  int count = 1;
  i64 first_part = 0;
};

// A tile or, where groups have few rows, the same tile for a run of key heads.
struct ForwardTask {
  Tile tile;
  int key_heads = 1;
  Split split;
};

// What a forward's kernels need.
struct ForwardNeeds {
  i64 panel_bytes = 0;
  i64 block_bytes = 0;  // Of K and V, packed.
  int key_block = 0;
  bool in_place = false;  // They read keys where they lie, so groups of few rows can share panels.
};

// Either a tile's panels stay in the cache and the keys stream past or, if a group's keys fit, they
// stay and each task is one panel. Such small tasks end together even if some cores are slow.
class ForwardSchedule {
 public:
  ForwardSchedule(const Problem& problem, const Selection& selection, const ForwardNeeds& needs);

  int kept_blocks() const { return greater(kept_blocks_, 1); }
  int threads() const { return threads_; }
  int max_panels() const { return max_panels_; }
  bool has_long_tiles() const { return has_long_tiles_; }  // Worth cutting in mid-course.
  i64 tasks() const { return tasks_; }
  Deal deal() const;
  ForwardTask task(i64 index) const;

  i64 parts() const { return parts_; }

 private:
  // How each sequence of a run is cut.
  struct Cut {
    SequenceRun run;
    i64 first_task = 0;
    i64 first_part = 0;
    i64 tiles = 0;
    int head_runs = 0;
    int panels = 1;     // In a task.
    int key_heads = 1;  // Likewise.
    Blocks splits = {};
  };

  bool keeps_keys() const { return kept_blocks_ > 0; }

  const Problem& problem_;
  std::vector<Cut> cuts_;
  int kept_blocks_ = 0;
  int threads_ = 1;
  int max_panels_ = 1;
  bool has_long_tiles_ = false;
  i64 tasks_ = 0;
  i64 parts_ = 0;
};

// What a tile does to dK and dV. Each range begins at a block, and the tiles' visits leave no gap.
struct KeyDuties {
  Interval visits;
  Interval zeroes;  // No tile before it visits these,
  Interval stores;  // and none after it these.
};

// Panels of a group that add to the same sums of dK and dV, in tiles that take turns. No more tiles
// can be at work on a band than it has blocks of keys. So a group with many rows and few keys has
// several bands, whose sums are added at the end.
struct Band {
  Group group;
  int index = 0;
  int count = 1;        // Of the group's bands.
  int tile_panels = 1;  // At most.

  Band other(int other_index) const { return {group, other_index, count, tile_panels}; }
  // A group with no rows still has a tile, which writes its keys' zeros.
  i64 tiles() const;
  // The last rows go first: under a causal mask they see the most keys.
  Tile tile(i64 place) const;
  KeyDuties duties(i64 place, int key_block) const;
};

struct BackwardTask {
  enum Kind {
    kWholeGroup,  // From `band` on.
    kSharedTile,
    kSharedKeys,  // Adding up a group's bands, from `band` on.
  };
  Kind kind = kWholeGroup;
  Band band;
  int shared = 0;  // The band's place among the shared ones.
  i64 tile = 0;
  Interval keys = {};
};

// A thread takes whole groups where that keeps all threads busy. The other groups are shared. A
// task waits only for tasks that come before it.
class BackwardSchedule {
 public:
  BackwardSchedule(const Problem& problem, const Selection& selection, int max_panels,
                   int key_block);

  int threads() const { return threads_; }
  int max_panels() const { return max_panels_; }
  i64 tasks() const { return whole_groups_ + std::ssize(shared_tasks_); }
  Deal deal() const;
  BackwardTask task(i64 index) const;

  const std::vector<Band>& shared_bands() const { return shared_bands_; }

 private:
  struct SharedTask {
    BackwardTask::Kind kind;
    int band;
    i64 place;  // Of the tile, or of the keys.
  };

  Band first_band(i64 rank, int tile_panels) const;
  void list_shared_tasks();

  const Problem& problem_;
  int key_block_;
  std::vector<std::pair<double, int>> by_work_;  // Sequences, from the most to the least.
  bool is_even_ = false;
  bool stays_in_caches_ = false;
  int threads_ = 1;
  int max_panels_ = 1;
  i64 first_whole_group_ = 0;
  i64 whole_groups_ = 0;
  std::vector<Band> shared_bands_;
  std::vector<SharedTask> shared_tasks_;
};

}  // namespace tilewise::cpu
