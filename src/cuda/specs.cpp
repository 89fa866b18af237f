#include "cuda/specs.h"

#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "cuda/runtime.h"

namespace tilewise::cuda {
namespace {

// What is left for tiles, beside barriers and small records.
constexpr int kTileBytes = kHopperSharedBytes - 3 * 1024;

constexpr int row_bytes(int columns) { return panels(columns) * kPanelColumns * 2; }

int knob(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : otherwise;
}
QueryTileSpec knobs(const char* name, QueryTileSpec s) {
  if (const char* text = std::getenv(name)) {
    std::sscanf(text, "%d,%d,%d,%d,%d,%d,%d", &s.warpgroups, &s.block_keys, &s.query_stages,
                &s.key_stages, &s.value_stages, &s.register_panels, &s.tune);
  }
  return s;
}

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

QueryTileSpec forward_spec(const Variant& variant) {
  QueryTileSpec spec{.variant = variant};
  const int columns = spec.variant.value_dim = slice_columns(variant.value_dim);
  const int query_bytes = kSlabRows * row_bytes(variant.head_dim);
  spec.query_stages = variant.head_dim <= 64 ? 2 : 1;
  const int bytes = kTileBytes - spec.warpgroups * spec.query_stages * query_bytes;
  spec.block_keys = lesser(keys_fitting(spec.variant, bytes), columns <= 128   ? 128
                                                              : columns <= 192 ? 96
                                                                               : 64);
  const int accumulators = spec.block_keys * 3 / 4 + columns / 2;
  spec.register_panels = clamp((192 - accumulators) / 16, 1, panels(variant.head_dim));
  add_stages(spec, bytes);
  return knobs("TW_F", spec);
}

QueryTileSpec backward_queries_spec(const Variant& variant) {
  QueryTileSpec spec{.variant = variant};
  const int held_bytes = kSlabRows * (row_bytes(variant.head_dim) + row_bytes(variant.value_dim));
  spec.warpgroups = held_bytes <= 64 * 1024 ? 2 : 1;
  const int bytes = kTileBytes - spec.warpgroups * held_bytes;
  spec.block_keys = lesser(keys_fitting(variant, bytes), 64);
  const int accumulators = spec.block_keys + slice_columns(variant.head_dim) / 2;
  spec.register_panels = clamp((192 - accumulators) / 16, 0, panels(variant.head_dim));
  add_stages(spec, bytes);
  return knobs("TW_Q", spec);
}

KeyTileSpec backward_spec(const Variant& variant) {
  KeyTileSpec spec{.variant = variant};
  if (!spec.fused()) {
    const int bytes = row_bytes(variant.head_dim) + row_bytes(variant.value_dim);
    spec.block_queries = bytes <= 1024 ? 64 : bytes <= 1536 ? 32 : 16;
    spec.register_panels = 1;
  } else if (greater(variant.head_dim, variant.value_dim) <= kPanelColumns) {
    spec.block_queries = 128;
    spec.key_stages = 2;
  } else {
    // Each warpgroup's piece of dQ is a panel, so there must be two.
    spec.variant.head_dim = greater(variant.head_dim, kPanelColumns + 16);
    spec.key_stages = 2;
  }
  if (const char* text = std::getenv("TW_B")) {
    std::sscanf(text, "%d,%d,%d,%d,%d", &spec.block_queries, &spec.key_stages, &spec.query_stages,
                &spec.register_panels, &spec.tune);
  }
  return spec;
}

int usable_multiprocessors(const Problem& problem) {
  return greater(device_info(problem.device.index).multiprocessors - problem.spare_multiprocessors,
                 1);
}

Tiling query_tiling(const Problem& problem, const QueryTileSpec& spec) {
  const int bytes = 2 * (problem.head_dim + problem.value_dim);
  return {.slabs_per_tile = spec.warpgroups,
          .heads_per_unit = problem.group_size(),
          .units = problem.key_heads,
          .section_rows = knob("TW_FS", 16384) * 1024 / bytes};
}

KeySplit key_split(const Problem& problem, const KeyTileSpec& spec) {
  return {greater(problem.group_size(), 1), knob("TW_HP", 1), knob("TW_QP", 1)};
}

Tiling key_tiling(const Problem& problem, const KeyTileSpec& spec, const KeySplit& split) {
  const i64 bytes =
      i64{2} * (problem.head_dim + problem.value_dim + (spec.fused() ? 2 * problem.head_dim : 0)) *
      split.group_size;
  return {
      .by_keys = true,
      .slabs_per_tile = spec.slabs(),
      .units = problem.key_heads * split.parts(),
      .section_rows = static_cast<int>(i64{knob("TW_BS", 16384)} * 1024 * split.parts() / bytes)};
}

}  // namespace tilewise::cuda
