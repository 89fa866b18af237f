// Up to 64 queries, one to a lane, and what the rules need to know of each.
#pragma once

#include <algorithm>

#include "cpu/elements.h"
#include "cpu/group.h"
#include "cpu/operands.h"

namespace tilewise::cpu {

// Widens `keys` to whole granules.
inline Interval widen(Interval keys, int granule) {
  if (keys.empty()) return {};
  return {round_down(keys.begin, granule), round_up(keys.end, granule)};
}

inline DropoutTickets tickets_of(const Problem& problem, int sequence, int head) {
  return {problem.dropout, static_cast<u64>(problem.dropout_state[0]),
          static_cast<u64>(problem.dropout_state[1]), sequence, head};
}

// For one block of a block mask's keys, a bit for each lane.
struct BlockLanes {
  u64 kept = 0;
  u64 full = 0;
};

// A rectangle of a tile: these keys, and the lanes from `lane` on.
struct Piece {
  Interval keys;
  int lane = 0;
};

template <class Real>
struct Panel {
  static constexpr int kHalf = kPanelRows / 2;

  Group group;
  RowRange rows;
  Interval keys_of_any;
  Interval keys_of_all;
  int first_half_end;  // The first half of the lanes sees no key from here on.
  QueryLanes<Real> lanes;
  BlockLanes* blocks;

  void assign(const Problem& problem, const Group& of_group, RowRange range) {
    group = of_group;
    rows = range;
    const Visibility visibility = group.visibility;
    keys_of_any = visibility.keys_of_any(group.tokens_of(rows));
    keys_of_all = visibility.keys_of_all(group.tokens_of(rows));
    first_half_end =
        visibility.keys_of_any(group.tokens_of({rows.first, lesser(rows.count, kHalf)})).end;
    lanes = {};
    if (!problem.mask.hides_keys() && !problem.alibi_slopes && !problem.dropout) {
      std::fill_n(lanes.end_key, rows.count, visibility.keys);
      return;
    }
    group.for_each_row(rows, [&](int lane, int token, int head) {
      const Interval keys = visibility.keys_of(token);
      lanes.first_key[lane] = keys.begin;
      lanes.end_key[lane] = keys.end;
      lanes.position[lane] = visibility.query_position(token);
      if (problem.alibi_slopes) {
        lanes.alibi_slope[lane] =
            static_cast<Real>(read_head_value(problem.alibi_slopes, group.sequence, head));
      }
      if (problem.dropout) {
        lanes.ticket[lane] = tickets_of(problem, group.sequence, head).query(lanes.position[lane]);
      }
    });
  }

  // Calls visit(piece) for the whole tile or, on a causal diagonal, for all but its hidden corner.
  template <class Visit>
  void for_each_piece(Interval keys, int granule, Visit visit) const {
    constexpr int kLeastKeys = 16;  // A smaller corner does not repay a second product.
    const int corner = round_up(first_half_end, granule);
    if (rows.count <= kHalf || corner <= keys.begin || keys.end - corner < kLeastKeys) {
      return visit(Piece{keys});
    }
    visit(Piece{{keys.begin, corner}});
    visit(Piece{{corner, keys.end}, kHalf});
  }
};

// The dropout tickets of one block of keys, which all heads share.
class KeyTickets {
 public:
  explicit KeyTickets(const Problem& problem) : problem_(problem) {}

  void draw(const Group& group, Interval keys) {
    if (!problem_.dropout) return;
    first_key_ = keys.begin;
    const DropoutTickets tickets = tickets_of(problem_, group.sequence, 0);
    for (int i = 0; i < keys.size(); ++i) {
      tickets_[i] = tickets.key(group.visibility.key_position(keys.begin + i));
    }
  }

  template <class Real>
  DropoutTile tile(const Panel<Real>& panel, Interval keys) const {
    if (!problem_.dropout) return {};
    return {problem_.dropout, panel.lanes.ticket, &tickets_[keys.begin - first_key_]};
  }

 private:
  const Problem& problem_;
  std::array<u32, kMaxKeyBlock> tickets_;
  int first_key_ = 0;
};

}  // namespace tilewise::cpu
