// The serving kernels' specs, and what the host passes to them.
#pragma once

#include "kernels/parameters.h"
#include "rules/key_shares.h"
#include "rules/rotary.h"

namespace tilewise {

// Four warps load, and four compute. Those four split a tile's rows, a block's keys and, if the
// output is too wide for one warp's registers, its columns.
struct DecodeSpec {
  Variant variant = {};  // With a float8 cache, sizes are multiples of 32.
  bool float8 = false;
  bool qv = false;
  bool paged = false;
  bool aligned = true;    // All rows are whole chunks of 16 bytes.
  bool plain = false;     // See known().
  bool latent = false;    // For latent.cuh, whose warpgroups split the work in their own way.
  bool few_keys = false;  // A thread block then takes one unit, and all of it.
  int row_warps = 1;
  int block_keys = 64;
  int stages = 3;
  int query_stages = 2;

  static constexpr int kWarps = 4;
  static constexpr int kLatentKeptColumns = 2 * kPanelColumns;  // Of qv, in shared memory.

  constexpr int threads() const { return (latent ? 4 : 2) * kWarpgroupThreads; }
  constexpr DType product_type() const { return float8 ? DType::kFloat16 : variant.dtype; }
  constexpr int column_warps() const { return slice_count(variant.value_dim); }
  constexpr int key_warps() const { return kWarps / row_warps / column_warps(); }
  constexpr int tile_rows() const { return row_warps * kWarpRows; }

  // A cached row's width, in 16-bit columns.
  constexpr int stored(int columns) const { return float8 ? columns / 2 : columns; }
  constexpr int key_bytes() const {
    return row_bytes(stored(variant.head_dim)) + row_bytes(stored(variant.value_dim));
  }
  // The warps' outputs meet in a stage that they have finished with.
  constexpr int output_bytes() const { return key_warps() * tile_rows() * variant.value_dim * 4; }
  constexpr int stage_bytes() const { return greater(block_keys * key_bytes(), output_bytes()); }
  constexpr int query_bytes() const {
    return tile_rows() * (row_bytes(variant.head_dim) + (qv ? row_bytes(variant.value_dim) : 0));
  }
  // Barriers, pieces, lengths and notes on rows.
  constexpr int record_bytes() const { return (row_warps == 1 ? 3 : 7) * 1024; }
  constexpr int needed_bytes() const {
    if (!latent) return stages * stage_bytes() + query_stages * query_bytes() + record_bytes();
    const int held_bytes =
        kSlabRows * row_bytes(kPanelColumns + kLatentKeptColumns + stages * block_keys);
    return stages * block_keys * key_bytes() + held_bytes + record_bytes();
  }
  // Over half, since two shares on one multiprocessor would both end late.
  constexpr int shared_bytes(int limit) const {
    return greater(needed_bytes(), few_keys ? 0 : limit / 2 + 2048);
  }
  constexpr int resident_blocks() const {
    return !few_keys ? 1 : variant.value_dim <= 64 ? 3 : variant.value_dim <= 128 ? 2 : 1;
  }

  bool operator==(const DecodeSpec&) const = default;
};

// Most calls are plain: every sequence has as many queries, keys have no offsets, padding or
// chunks, indices are int32, and rows need no padding. Telling the compiler so halves the
// instructions before the first load, which is where a small call spends its time.
template <DecodeSpec kSpec>
constexpr ShareRule known(ShareRule rule) {
  if (!kSpec.paged) rule.keys.pages = {};
  if (!kSpec.plain) return rule;
  rule.queries = {.tokens = rule.queries.tokens};
  rule.keys.offsets = rule.keys.left_padding = rule.keys.entries = rule.keys.appended.offsets = {};
  rule.keys.lengths.dtype = rule.keys.pages.numbers.dtype = DType::kInt32;
  rule.mask.chunk = 0;
  return rule;
}

// Where a thread block leaves the one part that another merges, and a flag for each of its warps.
struct Handover {
  static constexpr int kFlags = 16;

  u64* flags = nullptr;
  float* parts = nullptr;
  int part_floats = 0;
};

struct DecodeParameters {
  ShareRule rule;
  Divisor page_size;
  // Earlier kernels' verdicts, if they ran: on the queries' layout, and on the append.
  const int* cleared = nullptr;  // Set: the outputs have been filled with zeros.
  const int* faulty = nullptr;
  FaultReport* report = nullptr;
  int head_dim = 0;
  int value_dim = 0;
  bool read_once = true;  // No other thread block wants the same keys.
  View q, k, v;
  Output out;
  Handover handover;
  ScoreParameters scores;
  View lse, lse_residual, sinks;
  View qv;
  View q_descale;
  View k_descale, qv_descale, v_descale;  // Of q . k, of qv . v and of the output.
};

struct AppendSpec {
  DType dtype = DType::kBFloat16;
  bool float8 = false;
  bool rotary = false;
  DType table_dtype = DType::kFloat32;
  bool from_float8 = false;  // The new rows and the queries are.

  constexpr DType source_type() const { return from_float8 ? DType::kFloat8E4M3 : dtype; }
  bool operator==(const AppendSpec&) const = default;
};

// New keys or values on their way to a cache, or queries on theirs to the workspace.
struct AppendSource {
  View from, to, descale;
  Layout layout;  // Of `from`.
  int heads = 0;
  int columns = 0;
  Divisor row_chunks;

  constexpr int token_chunks() const { return heads * row_chunks.value; }
};

struct AppendParameters {
  enum Source { kKeys, kValues, kQueries, kSources };
  static constexpr int kThreads = 256;
  static constexpr int kChunkColumns = 8;  // For each thread.

  int batch = 0;
  Layout queries, keys;
  RotaryRule rotary;
  int page_checkers = 0;  // Thread blocks of check_pages: at most kThreads.
  int* page_verdicts = nullptr;
  int* faulty = nullptr;
  FaultReport* report = nullptr;
  i64 first_chunk[kSources + 1] = {};
  AppendSource sources[kSources];
};

struct MergeParameters {
  int parts = 0;
  int tokens = 0;
  int heads = 0;
  int dim = 0;
  i64 rows = 0;
  View part_out, part_lse;
  i64 out_part_stride = 0;
  i64 lse_part_stride = 0;
  View out, lse;

  static constexpr int kThreads = 256;
};

}  // namespace tilewise
