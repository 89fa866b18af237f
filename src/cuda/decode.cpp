#include "cuda/decode.h"

#include <climits>
#include <cstdint>
#include <string>

#include "cuda/fault_report.h"
#include "cuda/specs.h"
#include "cuda/workload.h"

namespace tilewise::cuda {
namespace {

constexpr int kChunkBytes = 16;
constexpr int kWidestTeam = 8;

// Beyond this, shared memory takes half of what is left of the L1 cache, which cp.async goes by.
constexpr int kRoomySharedBytes = 195 * 1024;

bool in_whole_chunks(const View& view, int columns) {
  const int size = size_of(view.dtype);
  const i64 counts = view.batch_stride | view.token_stride | view.head_stride | columns;
  return !view || (view.dim_stride == 1 && counts * size % kChunkBytes == 0 &&
                   reinterpret_cast<std::uintptr_t>(view.data) % kChunkBytes == 0);
}

bool has_short_strides(const View& cache, bool paged) {
  const auto fits = [&](i64 stride) {
    return stride >= 0 && stride * size_of(cache.dtype) <= UINT_MAX;
  };
  return fits(cache.token_stride) && (!paged || fits(cache.batch_stride));
}

bool is_aligned(const DecodeParameters& p, bool paged) {
  return in_whole_chunks(p.q, p.head_dim) && in_whole_chunks(p.k, p.head_dim) &&
         in_whole_chunks(p.v, p.value_dim) && in_whole_chunks(p.qv, p.value_dim) &&
         has_short_strides(p.k, paged) && has_short_strides(p.v, paged);
}

View from_column(View view, int column) {
  view.data = static_cast<char*>(view.data) + column * view.dim_stride * size_of(view.dtype);
  return view;
}

void set_tensors(DecodeParameters& p, const Problem& problem, const View& q) {
  p.head_dim = problem.head_dim;
  p.value_dim = problem.value_dim;
  p.q = q;
  p.k = problem.k;
  p.v = problem.v;
  p.qv = problem.qv;
  p.lse = problem.lse;
  p.lse_residual = problem.lse_residual;
  p.sinks = problem.sinks;
  p.q_descale = problem.q_descale;
  p.k_descale = problem.k_descale;
  p.qv_descale = p.v_descale = problem.v_descale;
  // Columns that k shares with v are read once: their part of q . k is a qv . v.
  if (problem.v_within_k && !problem.qv && q && 0 < p.value_dim && p.value_dim < p.head_dim) {
    p.head_dim -= p.value_dim;
    p.qv = q;
    p.q = from_column(q, p.value_dim);
    p.k = from_column(p.k, p.value_dim);
    p.qv_descale = problem.k_descale;
  }
}

bool is_plain(const Problem& problem, const DecodeParameters& p, const Variant& padded) {
  const Layout& keys = problem.keys;
  const auto narrow = [](const Indices& indices) {
    return !indices || indices.dtype == DType::kInt32;
  };
  return !problem.queries.ragged() && !keys.offsets && !keys.left_padding && !keys.entries &&
         !keys.appended.offsets && narrow(keys.lengths) && narrow(keys.pages.numbers) &&
         problem.mask.chunk == 0 && p.head_dim == padded.head_dim &&
         p.value_dim == padded.value_dim;
}

// The latent kernel stores a tile's rows at equal distances.
bool suits_latent(const DecodeSpec& spec, const Problem& problem, const View& out) {
  const bool even_rows = (problem.queries.tokens == 1 && !problem.queries.ragged()) ||
                         problem.group_size() == 1 ||
                         out.token_stride == problem.group_size() * out.head_stride;
  return spec.qv && !spec.float8 && spec.aligned && spec.variant.head_dim <= kPanelColumns &&
         spec.variant.value_dim % 256 == 0 && spec.variant.value_dim > 0 && even_rows;
}

// What a sequence's tiling goes by. It may follow from other sequences only if its bits may.
int expected_queries(const Problem& problem, int most_queries) {
  const Layout& queries = problem.queries;
  if (!queries.ragged()) return queries.tokens;
  if (problem.batch_invariant) return 1;
  const int mean = queries.packed() ? ceil_div(queries.tokens, problem.batch) : queries.tokens;
  return mean <= most_queries ? mean : 1;
}

// One thread block merges a tile's parts, row by row. A small call spreads that over more tiles.
int rows_worth_a_tile(const Problem& problem, int rows) {
  const i64 keys = i64{problem.batch} * problem.key_heads * problem.keys.tokens;
  const bool small = keys * ceil_div(rows, kWarpRows) <= i64{128} * usable_multiprocessors(problem);
  return small && !problem.batch_invariant ? lesser(rows, kWarpRows) : rows;
}

// Planning shares takes longer than reading this many keys.
bool reads_few_keys(const Problem& problem) {
  constexpr int kFewKeys = 256;
  return !problem.queries.ragged() && !problem.batch_invariant && problem.key_splits == 0 &&
         problem.spare_multiprocessors == 0 &&
         lesser<i64>(problem.keys.tokens, reach(problem.mask)) <= kFewKeys;
}

// The widest team that divides the units, and leaves few multiprocessors without a team.
int team_width(int units, int multiprocessors) {
  int width = lesser(units, kWidestTeam);
  while (units % width != 0 || multiprocessors % width * 24 > multiprocessors) --width;
  return width;
}

void share_whole_batch(ShareRule& rule, const Problem& problem, int units, int rows, bool latent) {
  const int multiprocessors = usable_multiprocessors(problem);
  const int width = team_width(units, multiprocessors);
  rule.width = Divisor::of(width);
  rule.shares = Divisor::of(multiprocessors / width);
  rule.least_blocks = rows > 4 ? 2 : 1;  // With more rows, a merge takes longer than a block.
  // The latent kernel's queries and outputs are as large as several of its blocks.
  const i64 pieces = i64{problem.batch} * units;
  if (pieces >= (latent ? 1 : 2) * multiprocessors) rule.idle_blocks = latent ? 4 : 1;
  rule.merge_blocks = latent ? 12 : 0;
}

// For a pool of one sequence. A small batch needs many thread blocks for each, but in a large one
// most of them start only to find nothing to do. Shares that `most_blocks` cannot reach are left
// out, which moves no cut.
void share_each_sequence(ShareRule& rule, const Problem& problem, int units, int part_floats,
                         i64 most_blocks) {
  constexpr int kLeastBlocks = 4;
  const int thread_blocks = clamp((1 << 17) / part_floats, 8, 64);
  const int shares = static_cast<int>(greater<i64>(
      lesser<i64>(thread_blocks / units, ceil_div<i64>(most_blocks, kLeastBlocks)), 1));
  rule.pool_each = true;
  rule.least_blocks = kLeastBlocks;
  rule.width = Divisor::of(units);
  rule.shares = Divisor::of(problem.key_splits > 0 ? lesser(shares, problem.key_splits) : shares);
}

}  // namespace

DecodeSpec decode_spec(DecodeSpec spec, int rows, int shared_bytes) {
  Variant& variant = spec.variant;
  const int step = spec.float8 ? 32 : 16;
  variant.head_dim = round_up(variant.head_dim, spec.latent ? kPanelColumns : step);
  variant.value_dim = round_up(greater(variant.value_dim, 1), step * spec.column_warps());
  if (spec.latent) {
    spec.row_warps = DecodeSpec::kWarps;
    spec.block_keys = 32;
    spec.stages = 4;
    return spec;
  }

  const int row_warps = rows <= kWarpRows ? 1 : rows <= 2 * kWarpRows ? 2 : 4;
  spec.row_warps = lesser(row_warps, DecodeSpec::kWarps / spec.column_warps());
  constexpr int kStageBytes = 32 * 1024;
  const int fitting = greater(kStageBytes, spec.output_bytes()) / spec.key_bytes();
  const int least = kWarpRows * spec.key_warps();
  spec.block_keys = clamp(round_down(fitting, least), least, spec.few_keys ? 64 : 128);

  // The memory is fastest when it is asked for just enough. Pages and more rows need more slack.
  spec.query_stages = spec.few_keys ? 1 : 2;
  spec.stages = !spec.few_keys && (spec.paged || spec.float8 || spec.row_warps > 1) ? 4 : 3;
  while (spec.needed_bytes() > lesser(kRoomySharedBytes, shared_bytes) && spec.stages > 2)
    --spec.stages;
  if (spec.needed_bytes() > shared_bytes) spec.query_stages = 1;
  if (spec.needed_bytes() > shared_bytes) spec.stages = 1;
  if (spec.needed_bytes() <= shared_bytes) return spec;
  if (spec.row_warps > 1) return decode_spec(spec, spec.tile_rows() / 2, shared_bytes);
  if (spec.column_warps() > 1) return spec;
  // Warps that split the columns need half as many keys in a block.
  variant.value_dim = kMaxAccumulated + 1;
  return decode_spec(spec, rows, shared_bytes);
}

DecodePlan::DecodePlan(const Problem& problem, const View& q, const Output& out, int most_queries,
                       Workspace& workspace) {
  DecodeParameters& p = parameters_;
  set_tensors(p, problem, q);
  p.out = out;
  const int group_size = problem.group_size();
  const i64 most_rows = i64{lesser(problem.queries.tokens, most_queries)} * group_size;
  if (most_rows * problem.key_heads > INT_MAX / 2) {
    throw UnsupportedError(
        "attention: over this cache a sequence has at most 2^30 queries times heads, but this one "
        "may have " +
        std::to_string(most_rows * problem.key_heads) + ". Split the queries.");
  }
  const int rows = expected_queries(problem, most_queries) * group_size;
  Variant variant = variant_of(problem);
  variant.head_dim = p.head_dim;
  spec_ = {.variant = variant,
           .float8 = problem.key_dtype != problem.dtype,
           .qv = static_cast<bool>(p.qv),
           .paged = problem.keys.paged(),
           .aligned = is_aligned(p, problem.keys.paged())};
  const DeviceInfo& gpu = device_info(problem.device.index);
  spec_.latent = gpu.is_hopper() && suits_latent(spec_, problem, out.view);
  spec_.few_keys = !spec_.latent && reads_few_keys(problem);
  spec_ = decode_spec(spec_, rows_worth_a_tile(problem, rows), gpu.shared_bytes);
  if (spec_.needed_bytes() > gpu.shared_bytes) {
    throw UnsupportedError("attention: qv with head sizes of " + std::to_string(p.head_dim) +
                           " and " + std::to_string(p.value_dim) +
                           " does not fit the shared memory of " + gpu.name + ".");
  }
  spec_.plain = spec_.aligned && is_plain(problem, p, spec_.variant);
  p.scores = score_parameters(problem, variant);
  p.page_size = Divisor::of(problem.keys.pages.size);

  const int tiles = ceil_div(rows, spec_.tile_rows());
  const int row_floats = spec_.variant.value_dim / 4 * 6;  // A QuadPartial for every four columns.
  p.read_once = tiles == 1;
  p.rule = {.batch = problem.batch,
            .key_heads = problem.key_heads,
            .most_queries = most_queries,
            .group_size = Divisor::of(group_size),
            .mask = problem.mask,
            .queries = problem.queries,
            .keys = problem.keys};
  if (spec_.few_keys) {
    p.rule.pool_each = true;
    p.rule.width = Divisor::of(tiles * problem.key_heads);
  } else if (problem.batch_invariant || problem.key_splits > 0) {
    const i64 rounds = ceil_div<i64>(most_rows, i64{tiles} * spec_.tile_rows());
    share_each_sequence(p.rule, problem, tiles * problem.key_heads, spec_.tile_rows() * row_floats,
                        rounds * ceil_div(greater(problem.keys.tokens, 1), spec_.block_keys));
  } else {
    share_whole_batch(p.rule, problem, tiles * problem.key_heads, rows, spec_.latent);
  }
  if (p.rule.shares.value == 1) return;
  p.handover.part_floats =
      static_cast<int>(
          lesser<i64>(round_up<i64>(most_rows, spec_.latent ? kWarpRows : 1), spec_.tile_rows())) *
      row_floats;
  p.handover.flags = workspace.take<u64>(p.rule.thread_blocks() * Handover::kFlags);
  p.handover.parts = workspace.take<float>(p.rule.thread_blocks() * p.handover.part_floats);
}

void DecodePlan::run(const Queue& queue, const int* cleared, const int* faulty) {
  parameters_.cleared = cleared;
  parameters_.faulty = faulty;
  if (parameters_.rule.keys.ragged()) parameters_.report = make_fault_report();
  queue.launch({.job = Kernel::Job::kDecode, .decode = spec_}, parameters_.rule.thread_blocks(),
               &parameters_);
}

}  // namespace tilewise::cuda
