// The order in which a persistent kernel's thread blocks take their tiles.
//
// Tiles are numbered by tickets, drawn from a counter. A unit is a set of tiles that stream the
// same data, such as all the query tiles of one key head. Units go in sections that fit the L2
// cache. Within a section, every unit's first tile comes before any unit's second. Under a causal
// mask the first tiles are the longest, so the last tickets are short and the blocks finish
// together.
#pragma once

#include "rules/basics.h"
#include "rules/rows.h"

namespace tilewise {

// A warpgroup multiplies 64 rows at a time.
constexpr int kSlabRows = 64;

struct Sequence {
  int index = 0;
  Extent queries = {};
  Extent keys = {};
};

// How a kernel cuts a sequence into tiles.
struct Tiling {
  bool by_keys = false;  // Whether a tile holds keys and streams queries, or the reverse.
  int slabs_per_tile = 1;
  int heads_per_unit = 1;  // These heads' slabs share tiles.
  int units = 1;           // For each sequence.
  int section_rows = 1;    // How many streamed rows, over all its units, a section may have.

  constexpr int held_rows(const Sequence& s) const { return (by_keys ? s.keys : s.queries).length; }
  constexpr int streamed_rows(const Sequence& s) const {
    return (by_keys ? s.queries : s.keys).length;
  }
  constexpr int slabs(int rows) const { return ceil_div(rows, kSlabRows) * heads_per_unit; }
  constexpr int tiles_per_unit(int rows) const { return ceil_div(slabs(rows), slabs_per_tile); }
  constexpr int tickets(const Sequence& s) const { return units * tiles_per_unit(held_rows(s)); }
};

struct TilePlace {
  int unit = 0;
  int rank = 0;  // Among its unit's tiles.
};

// The first section takes the remainder: the last must be full to balance the load.
constexpr TilePlace place_in_sections(int ticket, int units, int tiles_per_unit, int section) {
  const int remainder = units % section;
  if (ticket < remainder * tiles_per_unit) return {ticket % remainder, ticket / remainder};
  const int rest = ticket - remainder * tiles_per_unit;
  const int within = rest % (section * tiles_per_unit);
  return {remainder + (rest - within) / tiles_per_unit + within % section, within / section};
}

// One line of a ragged batch's table. Lines are sorted, longest sequence first, and a last line
// holds the number of tickets.
struct ScheduledSequence {
  Sequence sequence = {};
  int first_ticket = 0;
};

struct WorkOrder {
  Tiling tiling = {};
  int batch = 0;
  Sequence uniform = {};                     // Every sequence's extents, if there is no table.
  const ScheduledSequence* table = nullptr;  // [batch + 1]

  constexpr int tickets() const {
    return table != nullptr ? table[batch].first_ticket : batch * tiling.tickets(uniform);
  }

  // Sets `sequence`. Sections of a uniform batch run on from one sequence into the next.
  constexpr TilePlace find(int ticket, Sequence& sequence) const {
    if (table != nullptr) {
      const int line = last_where(batch, [&](int i) { return table[i].first_ticket <= ticket; });
      sequence = table[line].sequence;
      return place(ticket - table[line].first_ticket, tiling.units, sequence);
    }
    sequence = uniform;
    const TilePlace found = place(ticket, batch * tiling.units, uniform);
    sequence.index = found.unit / tiling.units;
    return {found.unit % tiling.units, found.rank};
  }

 private:
  constexpr TilePlace place(int ticket, int units, const Sequence& sequence) const {
    const int fitting = tiling.section_rows / greater(tiling.streamed_rows(sequence), 1);
    return place_in_sections(ticket, units, tiling.tiles_per_unit(tiling.held_rows(sequence)),
                             clamp(fitting, 1, units));
  }
};

}  // namespace tilewise
