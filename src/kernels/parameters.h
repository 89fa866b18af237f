// What the host passes to each kernel, and the records that kernels leave for each other.
#pragma once

#include "kernels/spec.h"
#include "rules/cells.h"
#include "rules/dropout.h"
#include "rules/functions.h"
#include "rules/key_tile.h"
#include "rules/rows.h"
#include "rules/work_order.h"

namespace tilewise {

struct TensorMap {
  alignas(64) u64 opaque[16];
};

// The coordinates of a box, after its column.
struct BoxOrigin {
  int row, head, low, high;
};

// A tensor as the copy engine (TMA) sees it: [column, row, head, low, high].
//
// The engine reads zeros past the end of a dimension, but not past the end of a sequence, where
// anything may lie. So the rows are only a window, and the last two dimensions slide it until it
// ends where the sequence does. Between them they spell any offset, modulo 2^64, in units of 16
// bytes. (The map's own address must stay within the tensor: the engine touches it for rows out of
// bounds.)
struct MappedTensor {
  static constexpr int kDigitBits = 30;

  TensorMap map;
  i64 batch_step = 0;  // In units of 16 bytes.
  i64 row_step = 0;
  int window = 0;  // Rows.

  // Kernels that address the rows themselves need these, and no map.
  int chunks = 0;  // Of 16 bytes, in a row.
  i64 head_step = 0;
  const void* data = nullptr;

  constexpr BoxOrigin origin(int entry, Extent extent, int head, int row) const {
    constexpr int kDigit = (1 << kDigitBits) - 1;
    const int before = window - extent.length;
    const i64 offset = entry * batch_step + (extent.begin - before) * row_step;
    return {before + row, head, static_cast<int>(offset & kDigit),
            static_cast<int>(offset >> kDigitBits & kDigit)};
  }
};

// Hands out tickets: see common/tickets.cuh. It may hold anything when a kernel starts.
struct TicketCounter {
  u64 word;
};

// Beyond this, scale * dot - reference in one FMA leaves too large a rounding error.
constexpr float largest_ordinary_score(DType dtype) { return dtype == DType::kFloat32 ? 8 : 256; }

// Kernels keep a score as x, with score = unit * x, so that scaling joins the exponential's FMA.
struct ScoreParameters {
  float unit = 1;
  float dot_factor = 1;  // x = tanh(dot_factor * dot) under softcap, dot_factor * dot if prescaled.
  float cap = 1;         // Softcap, in units.
  View alibi_slopes = {};
  ScoreView bias = {};
  DropoutRule dropout = {};
  float keep_scale = 1;
  DropoutState dropout_state = {};
};

struct TensorMasks {
  ScoreView tensor = {};
  Grid<BlockState> states = {};  // Of a block mask.
  int block_queries = 1;
  int block_keys = 1;
  Grid<unsigned char> cells = {};
  int last_query = 0;
  int last_key = 0;
};

// Only kernels with user functions take what those capture. The host always passes it.
template <class Parameters>
struct WithCaptures : Parameters {
  Captures captures;
};
template <class Parameters, bool kFunctions>
using Capturing = Either<kFunctions, WithCaptures<Parameters>, Parameters>;

template <class Parameters>
constexpr const Captures* captures_of(const Parameters& /*p*/) {
  return nullptr;
}
template <class Parameters>
constexpr const Captures* captures_of(const WithCaptures<Parameters>& p) {
  return &p.captures;
}

// Common to all the attention kernels.
struct AttentionParameters {
  MappedTensor q, k, v, bias;
  PageTable pages;
  int box_keys = 1;  // Paged keys come this many at a time.
  WorkOrder order;
  TicketCounter* counter = nullptr;
  MaskRule mask;
  ScoreParameters scores;
  TensorMasks masks;
  BlockLists lists;
};

// Rows that begin on 16 bytes, and have a multiple of 8 adjacent columns. Strides and columns count
// 16 bits, so a float32 takes two.
struct Output {
  View view = {};
  int columns = 0;
};

// The results of the parts of cut tiles, for each 16 rows: see common/row_parts.cuh.
struct RowParts {
  void* records = nullptr;
  u64* arrivals = nullptr;
  int most_parts = 1;

  // The float32 output, and for each lane the maximum and the sum of both its rows.
  static constexpr int record_bytes(int columns) { return kWarpRows * (columns + 8) * 4; }
};

struct ForwardParameters : AttentionParameters {
  RowParts parts;
  Output out;
  View lse, lse_residual, sinks;
};

// What the backward needs to know of 16 queries: weight = 2^((score - peak) log2(e) - log_sum).
template <bool kDropout>
struct alignas(16) Statistics {
  float log_sum[kWarpRows];  // Infinite for a row with no weights.
  float peak[kWarpRows];     // Zero, but for huge scores.
  float delta[kWarpRows];    // sum(dO * O) - dLSE
};

template <>
struct alignas(16) Statistics<true> : Statistics<false> {
  u32 ticket[kWarpRows];
};

// Where queries are a block's columns, every lane needs many of their statistics, and reading them
// takes a tenth of shared memory's bandwidth. In this form they are eight more columns of Q and dO,
// and one more step of each product subtracts them. A float is split into three bfloat16.
struct alignas(16) FoldedStatistics {
  struct Row {
    u16 minus_lse[3];  // In units of the dot product. Zero if the row has a peak.
    u16 zero;
    u16 minus_delta[3];
    u16 has_peak;
  } rows[kWarpRows];
};

// Records for blocks of rows, as [head][padded row / rows for each record].
struct RowRecords {
  void* data = nullptr;  // Optional.
  PaddedRows rows = {};
  i64 rows_per_head = 0;

  constexpr i64 row(int sequence, Extent extent, int head, int i) const {
    return head * rows_per_head + rows.begin(sequence, extent.begin) + i;
  }
};

// Float32 sums that several thread blocks add to in turn, and a count of turns for each 16 rows.
struct OrderedSums {
  float* sums = nullptr;
  int* turns = nullptr;
};

// Each launch has its own mark, so the flag needs no clearing.
struct LaunchFlag {
  u64* word = nullptr;
  u64 mark = 0;

  constexpr void raise() const { *word = mark; }
  constexpr bool raised() const { return *word == mark; }
};

struct BackwardParameters : AttentionParameters {
  MappedTensor grad_out;
  MappedTensor grad_q_map, grad_k_map, grad_v_map;  // For Hopper's fused kernel.
  View lse, lse_residual;
  Output grad_q, grad_k, grad_v;
  float scale = 1;
  int slice = 0;
  KeySplit split;
  RowRecords statistics;
  FoldedStatistics* folded = nullptr;  // Optional. Placed as the statistics are.
  LaunchFlag peak_flag;    // If any row has a peak. A stale one costs only a look at each block's.
  OrderedSums query_sums;  // The turns are placed as the statistics are.
  QuerySumPlaces query_sum_places;
  RowRecords key_places;
  OrderedSums key_sums;
  BlockLists ranks;  // Under masks, each key tile's turn at each block of dQ.
  ScoreView grad_bias;
  bool sums_grad_bias = false;  // It is then float32, and shared by several scores.
};

constexpr KeySumPlaces key_sum_places(const KeyTileSpec& spec) {
  static_assert(KeySumPlaces::kRows == kWarpRows);
  return {slice_columns(spec.variant.head_dim), slice_columns(spec.variant.value_dim),
          greater(spec.fragments, 1)};
}

// What a gradient's total is multiplied by. A kernel compiled without dropout need not look.
constexpr float scale_of(Gradient gradient, const auto& parameters, bool may_drop = true) {
  if (gradient == Gradient::kKeys) return parameters.scale;
  return may_drop ? parameters.scores.keep_scale : 1;
}

struct PrepareParameters {
  int batch = 0;
  int heads = 0;
  int head_warps = 0;  // How many share out the heads of the same queries.
  int key_heads = 0;
  const int* faulty = nullptr;  // Null, or whether the layouts are bad.
  MaskRule mask;
  ScoreParameters scores;
  Output out, grad_out, grad_q, grad_k, grad_v;
  View lse, lse_residual, grad_lse, delta;
  RowRecords statistics, key_places;
  FoldedStatistics* folded = nullptr;  // Optional. Placed as the statistics are.
  LaunchFlag peak_flag;
  BlockLists key_lists, ranks;
  int* query_turns = nullptr;  // Optional.
  int* key_turns = nullptr;    // Optional.
  Chains query_chains, key_chains;

  static constexpr int kWarps = 8;
  constexpr i64 query_jobs() const { return head_warps * (statistics.rows_per_head / kWarpRows); }
  constexpr i64 key_jobs() const {
    return key_heads * (key_places.rows_per_head / key_places.rows.block);
  }
};

// For support/sum_chains.cuh. Its thread blocks take dQ first, then dK and dV.
struct ChainParameters : PrepareParameters {
  const float* query_sums = nullptr;
  const float* key_sums = nullptr;
  int staged_columns = 0;
  KeySumPlaces key_sum_places;
  float scale = 1;

  constexpr i64 query_blocks() const {
    return query_chains.count() > 1 ? heads * (statistics.rows_per_head / kWarpRows) : 0;
  }
  constexpr i64 key_blocks() const {
    return key_chains.count() > 1 ? 2 * key_heads * (key_places.rows_per_head / kWarpRows) : 0;
  }
};

struct SinkGradientParameters {
  RowRecords statistics;
  View sinks, grad_sinks;

  static constexpr int kThreads = 1024;
};

// Host memory, where a kernel leaves word of bad offsets or lengths.
struct FaultReport {
  LayoutFault fault;
  int sequence;
  int of_keys;
  int pending;
};

// The queries' or the keys' side of a ragged batch.
struct RaggedSide {
  Layout layout;
  int heads = 0;
  Tiling tiling;
  ScheduledSequence* table = nullptr;  // Optional.
  // Padding rows are set to zero in these, and to minus infinity in `lse`. All are optional.
  Output outputs[2];
  View lse, statistic;
};

struct RaggedParameters {
  int batch = 0;
  RaggedSide sides[2];  // Queries, then keys.
  int side_count = 1;   // How many of them have work.
  int* faulty = nullptr;
  FaultReport* report = nullptr;

  static constexpr int kThreads = 512;
  enum Role { kLister, kChecker, kFirstFiller };  // Of a side's thread blocks.
};

constexpr int kMaskThreads = 256;

struct SharedFaultReport {
  FaultReport* to = nullptr;
  LaunchFlag claim;
};

struct ExpandParameters {
  BlockMaskRule rule;
  Grid<BlockState> states;
  SharedFaultReport report;
};

struct ClassifyParameters {
  TensorMasks masks;
  Visibility visibility;
  bool asks_scores = false;
};

struct ListParameters {
  Grid<unsigned char> cells;
  BlockLists lists[2];
  BlockLists ranks;
};

struct ConvertParameters {
  const float* from = nullptr;  // Row-major. Null: zeros.
  ScoreView to;
  i64 shape[4] = {};

  static constexpr i64 kPieceColumns = 1024;
};

// Copies elements between any two layouts. Further columns of `to` are set to zero.
struct CopyParameters {
  View from, to;
  i64 batch = 0, tokens = 0, heads = 0;
  int from_columns = 0, to_columns = 0;

  static constexpr int kThreads = 256;
};

}  // namespace tilewise
