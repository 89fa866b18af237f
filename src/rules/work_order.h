// The order in which a persistent kernel's thread blocks take their tiles.
//
// Tiles are numbered by tickets, drawn from a counter. A unit is a set of tiles that stream the
// same data, such as all the query tiles of one key head. Units go in sections that fit the L2
// cache. Within a section, every unit's first tile comes before any unit's second. Under a causal
// mask the first tiles are the longest. The closing section is large enough for that order to even
// out the load, so that the thread blocks finish together.
#pragma once

#include "rules/basics.h"
#include "rules/blocks.h"
#include "rules/divisor.h"
#include "rules/rows.h"
#include "rules/visibility.h"

namespace tilewise {

// A warpgroup multiplies 64 rows at a time.
constexpr int kSlabRows = 64;

struct Sequence {
  int index = 0;
  Extent queries = {};
  Extent keys = {};
  int entry = 0;  // Where its keys are: see Layout::entry.
};

// How a kernel cuts a sequence into tiles.
struct Tiling {
  bool by_keys = false;  // Whether a tile holds keys and streams queries, or the reverse.
  int slabs_per_tile = 1;
  Divisor heads_per_unit = {};    // These heads' slabs share tiles.
  int units = 1;                  // For each sequence.
  int section_rows = 1;           // How many streamed rows, over all its units, a section may have.
  int closing_rows = kMaxTokens;  // The same, for the closing section.
  int closing_tickets = 0;        // About how many that should have.
  Divisor units_per_key_head = {};
  bool aligned_tiles = false;  // Tiles begin at multiples of their size.
  bool batch_inner = false;    // Consecutive units are one head of different sequences.
  int least_rows = 0;          // Sequences that hold fewer are left to another kernel.

  constexpr int held_rows(const Sequence& s) const { return (by_keys ? s.keys : s.queries).length; }
  constexpr int streamed_rows(const Sequence& s) const {
    return (by_keys ? s.queries : s.keys).length;
  }
  constexpr int slabs(int rows) const {
    const int count = ceil_div(rows, kSlabRows) * heads_per_unit.value;
    return aligned_tiles ? round_up(count, slabs_per_tile) : count;
  }
  constexpr int tiles_per_unit(int rows) const {
    return rows < least_rows ? 0 : ceil_div(slabs(rows), slabs_per_tile);
  }
  constexpr int tickets(const Sequence& s) const { return units * tiles_per_unit(held_rows(s)); }
};

struct TilePlace {
  int unit = 0;
  int rank = 0;  // Among its unit's tiles.
  bool closing = false;
};

struct Sections {
  int tiles_per_unit = 0;
  Divisor units = {};    // In each section but the last.
  Divisor tickets = {};  // Likewise.
  int units_before_last = 0;
  Divisor last_units = {};
  bool closes = false;  // Whether the last section is a closing one, or only what is left over.

  // `later_tickets` follow these units' own.
  static constexpr Sections of(const Tiling& tiling, const Sequence& sequence, int all_units,
                               int later_tickets) {
    const int tiles = tiling.tiles_per_unit(tiling.held_rows(sequence));
    const int rows = greater(tiling.streamed_rows(sequence), 1);
    const Divisor units =
        Divisor::of(clamp(quotient(tiling.section_rows, rows), 1, greater(all_units, 1)));
    const int wanted =
        ceil_div(greater(tiling.closing_tickets - later_tickets, 0), greater(tiles, 1));
    const int closing =
        lesser(lesser(wanted, all_units), greater(quotient(tiling.closing_rows, rows), 1));
    const int last = closing + units.remainder(all_units - closing);
    return {
        tiles,      units, Divisor::of(units.value * tiles), all_units - last, Divisor::of(last),
        closing > 0};
  }

  constexpr TilePlace place(int ticket) const {
    const bool last = ticket >= units_before_last * tiles_per_unit;
    const int earlier = last ? units_before_last : tickets.quotient(ticket) * units.value;
    const Divisor size = last ? last_units : units;
    const int within = ticket - earlier * tiles_per_unit;
    return {earlier + size.remainder(within), size.quotient(within), last && closes};
  }
};

// One line of a ragged batch's table. Lines are sorted, longest sequence first, and a last line
// holds the number of tickets.
struct ScheduledSequence {
  Sequence sequence = {};
  Sections sections = {};
  int first_ticket = 0;
};

// Tiles too few to fill the device, as those of a last wave are, can be cut by their keys into
// parts. Each part has a ticket.
struct TileCut {
  static constexpr int kMostParts = 32;
  static constexpr int kLeastKeys = 256;

  int whole_tiles = 0;  // All later ones are cut.
  int parts = 1;

  // Parts change the rounding. A prompt that attends to itself should have the same bits in any
  // batch, and has tiles enough.
  static constexpr bool suits(int queries, int keys) { return keys >= 2 * queries; }

  struct Part {
    int tile = 0;   // The ticket that it would have if none were cut.
    int index = 0;  // Among that tile's parts.
    int count = 1;

    // Its run of the tile's blocks. A short tile has fewer parts, and leaves the rest no blocks.
    constexpr Blocks take_from(Blocks blocks) {
      count = clamp(blocks.count * blocks.size / kLeastKeys, 1, count);
      const int below = quotient(blocks.count * index, count);
      blocks.origin += below * blocks.size;
      blocks.count = index < count ? quotient(blocks.count * (index + 1), count) - below : 0;
      return blocks;
    }
  };

  constexpr int tickets(int tiles) const {
    return tiles + greater(tiles - whole_tiles, 0) * (parts - 1);
  }
  constexpr Part part(int ticket) const {
    if (parts == 1 || ticket < whole_tiles) return {ticket};
    const int tile = quotient(ticket - whole_tiles, parts);
    return {whole_tiles + tile, ticket - whole_tiles - tile * parts, parts};
  }
};

struct WorkOrder {
  Tiling tiling = {};
  int batch = 0;
  Sequence uniform = {};  // Every sequence's extents, if there is no table.
  Sections sections = {};
  Divisor inner = {};  // How many consecutive units have one sequence, or else one head.
  const ScheduledSequence* table = nullptr;  // [batch + 1]
  const int* faulty = nullptr;  // Comes with the table. If it is set, the table means nothing.
  TileCut cut = {};

  // Sections of a uniform batch run on from one sequence into the next.
  static constexpr WorkOrder of(const Tiling& tiling, int batch, int queries, int keys) {
    const Sequence uniform{0, {0, queries}, {0, keys}};
    return {tiling, batch, uniform, Sections::of(tiling, uniform, batch * tiling.units, 0),
            Divisor::of(tiling.batch_inner ? batch : tiling.units)};
  }

  constexpr int tickets() const { return cut.tickets(tiles()); }
  constexpr int tiles() const {
    if (table == nullptr) return batch * tiling.units * sections.tiles_per_unit;
    const int listed = table[batch].first_ticket;
    return *faulty != 0 ? 0 : listed;
  }

  // For a ticket that is known to belong to this line of the table.
  constexpr WorkOrder only(int line) const {
    WorkOrder narrowed = *this;
    if (table == nullptr) return narrowed;
    narrowed.table += line;
    narrowed.batch = 1;
    return narrowed;
  }

  // Sets `sequence`. Where tiles are cut, pass TileCut::Part::tile.
  constexpr TilePlace find(int ticket, Sequence& sequence) const {
    if (table != nullptr) {
      const int line =
          BinarySearch{}(batch, [&](int i) { return table[i].first_ticket <= ticket; });
      sequence = table[line].sequence;
      return table[line].sections.place(ticket - table[line].first_ticket);
    }
    const TilePlace found = sections.place(ticket);
    const int slow = inner.quotient(found.unit);
    const int fast = inner.remainder(found.unit);
    const int index = tiling.batch_inner ? fast : slow;
    sequence = {index, uniform.queries, uniform.keys, index};
    return {tiling.batch_inner ? slow : fast, found.rank, found.closing};
  }
};

}  // namespace tilewise
