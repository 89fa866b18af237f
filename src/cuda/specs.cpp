#include "cuda/specs.h"

#include <numeric>

#include "cuda/runtime.h"

namespace tilewise::cuda {
namespace {

// What is left for tiles, beside barriers and small records.
constexpr int kTileBytes = kHopperSharedBytes - 3 * 1024;

constexpr int row_bytes(int columns) { return panels(columns) * kPanelColumns * 2; }

// Gives K and V the stages that fit in `bytes`, two at the least and four at the most.
void add_stages(QueryTileSpec& spec, int bytes) {
  const int key_bytes = spec.block_keys * row_bytes(spec.variant.head_dim);
  const int value_bytes = spec.block_keys * row_bytes(spec.variant.value_dim);
  spec.value_stages = clamp(bytes / (key_bytes + value_bytes), 2, 4);
  spec.key_stages = clamp((bytes - spec.value_stages * value_bytes) / key_bytes, 2, 4);
}

// The most keys, in sixteens, for which two stages of K and V fit in `bytes`.
int keys_fitting(const Variant& variant, int bytes) {
  return round_down(bytes / (2 * (row_bytes(variant.head_dim) + row_bytes(variant.value_dim))), 16);
}

}  // namespace

Variant variant_of(const Problem& problem) {
  const DeviceInfo& device = device_info(problem.device.index);
  if (device.compute_capability != 90) {
    throw UnsupportedError(
        "attention: the GPU kernels need compute capability 9.0 (H100, H200), but " + device.name +
        " has " + std::to_string(device.compute_capability / 10) + "." +
        std::to_string(device.compute_capability % 10) + ".");
  }
  if (size_of(problem.dtype) != 2) {
    throw UnsupportedError(
        std::string("attention: the GPU kernels take bfloat16 and float16, but q is ") +
        (problem.dtype == DType::kFloat32 ? "float32" : "float64") +
        ". Cast the inputs, or use the CPU.");
  }
  const bool softcap = problem.softcap > 0;
  const bool ordinary_scale = problem.scale > 0x1p-32 && problem.scale < 0x1p32;
  return {.dtype = problem.dtype,
          .head_dim = round_up(problem.head_dim, 16),
          .value_dim = round_up(problem.value_dim, 16),
          .softcap = softcap,
          .alibi = static_cast<bool>(problem.alibi_slopes),
          .dropout = static_cast<bool>(problem.dropout),
          .prescale = !softcap && !ordinary_scale};
}

ScoreParameters score_parameters(const Problem& problem, const Variant& variant) {
  const double unit = variant.softcap ? problem.softcap : variant.prescale ? 1 : problem.scale;
  return {.unit = static_cast<float>(unit),
          .dot_factor = static_cast<float>(problem.scale / unit),
          .alibi_slopes = problem.alibi_slopes,
          .dropout = problem.dropout,
          .keep_scale = static_cast<float>(problem.dropout.keep_scale),
          .dropout_state = problem.dropout_state};
}

QueryTileSpec forward_spec(const Variant& variant, bool paged) {
  QueryTileSpec spec{.variant = variant, .paged = paged};
  const int columns = spec.variant.value_dim = slice_columns(variant.value_dim);
  const int query_bytes = kSlabRows * row_bytes(variant.head_dim);
  // Narrow heads wait on the exponentials, and a third warpgroup keeps that unit busy. Each then
  // has 160 registers and not 232.
  const bool narrow = greater(variant.head_dim, columns) <= 96;
  spec.warpgroups = narrow ? 3 : variant.head_dim <= 384 ? 2 : 1;
  const int registers = narrow ? 128 : 192;  // For S, P, O and Q.
  spec.query_stages = variant.head_dim <= kPanelColumns && narrow ? 2 : 1;

  const int scratch_bytes = kSlabRows * row_bytes(kPanelColumns);
  const int bytes =
      kTileBytes - spec.warpgroups * (spec.query_stages * query_bytes + scratch_bytes);
  const int keys_in_registers = round_down((registers - columns / 2) * 4 / 3, 32);
  spec.block_keys = lesser(lesser(keys_in_registers, 128), keys_fitting(spec.variant, bytes));
  const int spare_registers = registers - spec.block_keys * 3 / 4 - columns / 2;
  spec.register_panels = narrow ? 0 : lesser(spare_registers / 16, panels(variant.head_dim));
  spec.take_turns = spec.warpgroups == 2 && spec.block_keys > kSlabRows;
  add_stages(spec, bytes);
  return spec;
}

QueryTileSpec backward_queries_spec(const Variant& variant) {
  QueryTileSpec spec{.variant = variant};
  const int held_bytes = kSlabRows * (row_bytes(variant.head_dim) + row_bytes(variant.value_dim));
  spec.warpgroups = held_bytes <= 64 * 1024 ? 2 : 1;
  const int bytes = kTileBytes - spec.warpgroups * held_bytes;
  spec.block_keys = lesser(keys_fitting(variant, bytes), 64);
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
    spec.key_stages = 2;
  } else {
    // Each warpgroup's piece of dQ is a panel, so there must be two.
    spec.variant.head_dim = greater(variant.head_dim, kPanelColumns + 16);
    spec.key_stages = 2;
  }
  return spec;
}

int box_keys(const Layout& keys, const QueryTileSpec& spec) {
  if (!keys.paged()) return spec.block_keys;
  return keys.left_padding ? 1 : std::gcd(keys.pages.size, spec.block_keys);
}

}  // namespace tilewise::cuda
