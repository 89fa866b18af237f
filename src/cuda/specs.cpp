#include "cuda/specs.h"

#include <bit>
#include <numeric>

#include "cuda/architecture.h"
#include "cuda/operand.h"
#include "cuda/runtime.h"

namespace tilewise::cuda {
namespace {

// What is left for tiles, beside barriers and small records.
constexpr int kTileBytes = kHopperSharedBytes - 3 * 1024;
constexpr int kTicketBytes = 2 * 1024;  // More, for dropout in the forward.

constexpr int bias_bytes(const QueryTileSpec& spec, int keys) {
  return spec.variant.bias_tiles ? 2 * spec.warpgroups * kSlabRows * row_bytes(keys) : 0;
}

// Gives K and V the stages that fit in `bytes`, two at the least and four at the most.
void add_stages(QueryTileSpec& spec, int bytes) {
  const int key_bytes = spec.block_keys * row_bytes(spec.variant.head_dim);
  const int value_bytes = spec.block_keys * row_bytes(spec.variant.value_dim);
  spec.value_stages = clamp(bytes / (key_bytes + value_bytes), 2, 4);
  spec.key_stages = clamp((bytes - spec.value_stages * value_bytes) / key_bytes, 2, 4);
}

// The most keys, up to `most`, for which two stages of K, V and the bias fit in `bytes`. Under
// masks, a block must be a whole number of cells, or a whole fraction of one.
int keys_fitting(const QueryTileSpec& spec, int most, int bytes) {
  const Variant& variant = spec.variant;
  int keys = most;
  while (2 * keys * (row_bytes(variant.head_dim) + row_bytes(variant.value_dim)) +
                 bias_bytes(spec, keys) >
             bytes ||
         (variant.masks && !std::has_single_bit(static_cast<unsigned>(keys)))) {
    keys -= 16;
  }
  return keys;
}

// Each width is another kernel, so there are few: for the short context of cross-attention, and for
// the patches of an image.
int widest_useful_block(const Layout& keys, int unmasked_queries, const Variant& variant) {
  // Small pages take long to ask for, and narrower blocks leave room for another stage.
  if (keys.paged()) return keys.pages.size % 32 == 0 ? 128 : 112;
  if (keys.packed() || variant.masks || unmasked_queries == 0) return 128;
  if (keys.tokens <= 96 && unmasked_queries > 4 * keys.tokens)
    return round_up(greater(keys.tokens, 64), 32);
  return keys.tokens < 512 && ceil_div(keys.tokens, 112) == ceil_div(keys.tokens, 128) ? 112 : 128;
}

// Wider heads leave no room for them.
bool has_bias_tiles(const Problem& problem) {
  return problem.bias && problem.bias.dtype == problem.dtype && size_of(problem.dtype) == 2 &&
         greater(problem.head_dim, problem.value_dim) <= KeyTileSpec::kMaxFusedDim &&
         is_addressable(as_rows(problem.bias), problem.batch, problem.queries.tokens, problem.heads,
                        problem.keys.tokens);
}

// Hooks that need registers of their own.
bool has_large_hooks(const Variant& variant) {
  return variant.masks || variant.score_function || variant.bias != variant.bias_tiles;
}

// Narrow heads wait on the exponentials, as do wider ones under softcap, and a third warpgroup
// keeps that unit busy. Each then has 160 registers and not 232, and tiles have 192 rows, which fit
// the blocks of most masks badly.
bool suits_three_warpgroups(const Variant& variant) {
  return !has_large_hooks(variant) &&
         greater(variant.head_dim, variant.value_dim) <= (variant.bias      ? 64
                                                          : variant.softcap ? 128
                                                                            : 96);
}

}  // namespace

bool takes_hopper_kernels(const Problem& problem) {
  return device_info(problem.device.index).is_hopper() && size_of(problem.dtype) == 2;
}

Variant variant_of(const Problem& problem, bool score_gradients) {
  require_kernels(device_info(problem.device.index));
  if (problem.dtype == DType::kFloat64) {
    throw UnsupportedError(
        "attention: the GPU kernels take bfloat16, float16 and float32, but q is float64. Cast the "
        "inputs, or use the CPU.");
  }
  const bool softcap = problem.softcap > 0;
  const bool ordinary_scale = problem.scale > 0x1p-32 && problem.scale < 0x1p32;
  return {.dtype = problem.dtype,
          .head_dim = round_up(problem.head_dim, 16),
          .value_dim = round_up(problem.value_dim, 16),
          .softcap = softcap,
          .alibi = static_cast<bool>(problem.alibi_slopes),
          .dropout = static_cast<bool>(problem.dropout),
          .prescale = !softcap && !ordinary_scale,
          .masks = problem.has_scores() &&
                   (problem.mask_tensor || problem.block_mask || problem.has_mask_function()),
          .mask_function = problem.has_scores() && problem.has_mask_function(),
          .bias = static_cast<bool>(problem.bias),
          .bias_dtype = problem.bias ? problem.bias.dtype : DType::kFloat32,
          .bias_tiles = has_bias_tiles(problem),
          .score_function = problem.has_scores() && problem.has_score_function(),
          .score_gradients = score_gradients,
          .tf32 = problem.allows_tf32};
}

ScoreParameters score_parameters(const Problem& problem, const Variant& variant) {
  double unit = variant.softcap ? problem.softcap : problem.scale;
  if (variant.prescale || variant.adds_scores()) unit = 1;
  return {
      .unit = static_cast<float>(unit),
      .dot_factor = static_cast<float>(problem.scale / (variant.softcap ? problem.softcap : unit)),
      .cap = static_cast<float>(problem.softcap / unit),
      .alibi_slopes = problem.alibi_slopes,
      .bias = problem.bias,
      .dropout = problem.dropout,
      .keep_scale = static_cast<float>(problem.dropout.keep_scale),
      .dropout_state = problem.dropout_state};
}

QueryTileSpec forward_spec(const Variant& variant, const Problem& problem) {
  Layout keys = problem.keys;
  // The blocks' width changes the rounding, and the token axis may count batch mates or free room.
  if (keys.packed() || problem.batch_invariant) keys.tokens = kMaxTokens;
  return forward_spec(variant, keys, problem.mask.hides_keys() ? 0 : problem.queries.tokens);
}

QueryTileSpec forward_spec(const Variant& variant, const Layout& keys, int unmasked_queries) {
  QueryTileSpec spec{.variant = variant, .paged = keys.paged()};
  const int columns = spec.variant.value_dim = slice_columns(variant.value_dim);
  const int query_bytes = kSlabRows * row_bytes(variant.head_dim);
  const bool narrow = suits_three_warpgroups(spec.variant);
  spec.warpgroups = narrow ? 3 : variant.head_dim <= 384 ? 2 : 1;
  const int registers = narrow ? 128 : has_large_hooks(variant) ? 176 : 192;  // For S, P, O and Q.
  spec.query_stages = variant.head_dim <= kPanelColumns && !variant.bias_tiles ? 2 : 1;

  const int scratch_bytes = kSlabRows * row_bytes(kPanelColumns);
  int bytes = kTileBytes - (variant.dropout ? kTicketBytes : 0) -
              spec.warpgroups * (spec.query_stages * query_bytes + scratch_bytes);
  const int keys_in_registers = (registers - columns / 2) * 4 / 3;
  spec.block_keys = keys_fitting(spec,
                                 lesser(round_down(keys_in_registers, 32),
                                        widest_useful_block(keys, unmasked_queries, variant)),
                                 bytes);
  // A small block spends much of its time on fixed costs. Long tiles gain more from a wider one
  // than from scratch rows, without which the next Q is loaded only after the output has left.
  if (spec.block_keys <= kSlabRows && keys.tokens > 1024 && !keys.paged()) {
    bytes += spec.warpgroups * scratch_bytes;
    spec.block_keys = keys_fitting(spec, round_down(lesser(keys_in_registers, 128), 16), bytes);
  }
  const int spare_registers = registers - spec.block_keys * 3 / 4 - columns / 2;
  spec.register_panels = narrow ? 0 : lesser(spare_registers / 16, panels(variant.head_dim));
  spec.take_turns = spec.warpgroups == 2 && spec.block_keys > kSlabRows;
  add_stages(spec, bytes - bias_bytes(spec, spec.block_keys));
  return spec;
}

QueryTileSpec backward_queries_spec(const Variant& variant) {
  QueryTileSpec spec{.variant = variant};
  const int held_bytes = kSlabRows * (row_bytes(variant.head_dim) + row_bytes(variant.value_dim));
  spec.warpgroups = held_bytes <= 64 * 1024 ? 2 : 1;
  const int bytes = kTileBytes - spec.warpgroups * held_bytes;
  spec.block_keys = keys_fitting(spec, 64, bytes);
  add_stages(spec, bytes);
  spec.take_turns = spec.warpgroups > 1;
  return spec;
}

KeyTileSpec backward_spec(const Variant& variant) {
  KeyTileSpec spec{.variant = variant};
  if (!spec.fused()) {
    const int bytes = row_bytes(variant.head_dim) + row_bytes(variant.value_dim);
    spec.block_queries = bytes <= 1024 ? 64 : bytes <= 1536 ? 32 : 16;
  } else if (greater(variant.head_dim, variant.value_dim) <= kPanelColumns) {
    spec.block_queries = 128;
    spec.key_stages = variant.bias_tiles ? 1 : 2;
  } else {
    // Each warpgroup's piece of dQ is a panel, so there must be two.
    spec.variant.head_dim = greater(variant.head_dim, kPanelColumns + 16);
    spec.key_stages = variant.bias_tiles ? 1 : 2;
  }
  return spec;
}

int box_keys(const Layout& keys, const QueryTileSpec& spec) {
  if (!keys.paged()) return spec.block_keys;
  return keys.left_padding ? 1 : std::gcd(keys.pages.size, spec.block_keys);
}

}  // namespace tilewise::cuda
