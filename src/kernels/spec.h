// One value describes each compiled kernel. It is the template argument and the cache key.
#pragma once

#include "rules/basics.h"
#include "rules/work_order.h"
#include "tilewise/dtype.h"

namespace tilewise {

constexpr int kWarpThreads = 32;
constexpr int kWarpgroupThreads = 128;
constexpr int kWarpRows = 16;         // A warp's share of a slab.
constexpr int kPanelColumns = 64;     // Tiles are stored as panels with rows of 128 bytes.
constexpr int kMaxAccumulated = 256;  // The widest result that a warpgroup's registers hold.
constexpr int kHopperSharedBytes = 227 * 1024;

constexpr int panels(int columns) { return ceil_div(columns, kPanelColumns); }
constexpr int row_bytes(int columns) { return panels(columns) * kPanelColumns * 2; }  // In a tile.

// A wider result is computed by two launches. Where they overlap, they write the same bits.
constexpr int slice_count(int columns) { return columns > kMaxAccumulated ? 2 : 1; }
constexpr int slice_columns(int columns) {
  return slice_count(columns) == 1 ? columns : ceil_div(panels(columns), 2) * kPanelColumns;
}
constexpr int slice_first_panel(int columns, int slice) {
  return slice * (panels(columns) - panels(slice_columns(columns)));
}

// What is computed. Lengths, head counts, causality, windows and sinks are run-time arguments.
struct Variant {
  DType dtype = DType::kBFloat16;
  int head_dim = 128;   // A multiple of 16; the loads pad with zeros.
  int value_dim = 128;  // Likewise.
  bool softcap = false;
  bool alibi = false;
  bool dropout = false;
  bool prescale = false;  // The scale is not an ordinary positive number, so it is applied first.
  bool masks = false;     // From tensors, blocks or a function: tiles then follow lists of blocks.
  bool mask_function = false;
  bool bias = false;
  DType bias_dtype = DType::kFloat32;
  bool bias_tiles = false;  // The copy engine can bring the bias.
  bool score_function = false;
  bool score_gradients = false;  // The bias, or a tensor that the function reads, wants one.
  bool tf32 = false;             // Float32 may be multiplied as TF32.

  // Whether scores must be in their own units, with nothing left to scale.
  constexpr bool adds_scores() const { return bias || score_function; }
  constexpr bool prescales() const { return !softcap && (prescale || adds_scores()); }
  constexpr bool has_function() const { return mask_function || score_function; }
  bool operator==(const Variant&) const = default;
};

// For the kernels on mma.sync: where a warp finds the rows that it multiplies at every step.
// Registers are filled through shared memory. The widest heads leave no room there.
enum class Home { kShared, kRegisters, kGlobal };
constexpr int kMostFragments = 2;

// For kernels that hold queries and stream keys: the forward, and dQ for wide heads.
struct QueryTileSpec {
  Variant variant = {};
  int warpgroups = 2;
  int block_keys = 128;
  int query_stages = 1;
  int key_stages = 2;
  int value_stages = 2;
  int register_panels = 0;  // Q's leading panels are multiplied from registers.
  bool take_turns = true;   // Otherwise warpgroups run freely, and swap slabs from tile to tile.
  bool paged = false;
  bool in_parts = false;  // Tiles may be cut: see TileCut.

  // On mma.sync, a tile has `warpgroups` slabs, and V as many stages as K.
  int fragments = 0;  // Of 16 rows, for each warp. Zero for Hopper's kernels.
  int teams = 1;      // Each has a tile of its own.
  Home home = Home::kShared;

  constexpr int threads() const {
    return (fragments > 0 ? teams * warpgroups / fragments : warpgroups + 1) * kWarpgroupThreads;
  }
  bool operator==(const QueryTileSpec&) const = default;
};

// For kernels that hold keys and stream queries: the backward.
struct KeyTileSpec {
  Variant variant = {};
  int block_queries = 64;
  int key_stages = 1;
  int query_stages = 2;

  // On mma.sync.
  int fragments = 0;  // Of 16 keys, for each warp. Zero for Hopper's kernels.
  int groups = 2;     // Of four warps.
  bool sums_queries = false;
  Home key_home = Home::kShared;
  Home value_home = Home::kShared;

  static constexpr int kWarpgroups = 2;
  // A warpgroup's registers hold both dK and dV up to here. Wider heads need one for each.
  static constexpr int kMaxFusedDim = 128;

  // Whether dQ is computed here too.
  constexpr bool fused() const {
    return fragments > 0 ? sums_queries
                         : greater(variant.head_dim, variant.value_dim) <= kMaxFusedDim;
  }
  // Whether the statistics are subtracted by the tensor cores: see FoldedStatistics.
  constexpr bool folds() const {
    return fragments == 0 && !variant.softcap && !variant.prescale && !variant.dropout &&
           !variant.score_function && !variant.score_gradients;
  }
  constexpr int slabs() const { return fragments > 0 ? fragments : fused() ? kWarpgroups : 1; }
  constexpr int tile_keys() const { return slabs() * kSlabRows; }
  constexpr int threads() const {
    return (fragments > 0 ? groups : kWarpgroups + 1) * kWarpgroupThreads;
  }
  // With two blocks of 128 queries in flight, the warpgroups must share one tile of bias.
  constexpr int bias_slots() const { return block_queries > kSlabRows ? 1 : kWarpgroups; }
  // dV and dK wait for the copy engine where dS was, unless dV alone fills that.
  constexpr bool dk_takes_keys_place() const { return block_queries == kSlabRows; }
  // Each warpgroup of the fused kernel computes 64 rows of dQ, this wide.
  constexpr int piece_columns() const { return lesser(variant.head_dim, kPanelColumns); }
  // In float32, and wide enough to serve as a 16-bit panel too.
  constexpr int staged_columns() const { return greater(piece_columns(), kPanelColumns / 2); }
  bool operator==(const KeyTileSpec&) const = default;
};

}  // namespace tilewise
