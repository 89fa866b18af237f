// Each function tries tiles from the fastest to the smallest, and takes the first that fits both
// the registers and shared memory. The last fits every head size in 99 KiB.
#include "cuda/ampere_specs.h"

#include <array>

#include "kernels/ampere/sizes.h"

namespace tilewise::cuda {
namespace {

// Of a thread's 255, or 168 beside two others, those that results and held rows may take.
int result_registers(const Variant& variant, int warps_for_each_core) {
  const bool large_hooks =
      variant.dropout || variant.score_function || variant.bias != variant.bias_tiles;
  const int kept_back = variant.dtype == DType::kFloat32 ? 48 : large_hooks ? 32 : 0;
  return (warps_for_each_core > 2 ? 128 : 192) - kept_back;
}

// For a warp's float32 result.
int registers(int fragments, int columns) { return fragments * slice_columns(columns) / 2; }

// Keeps held rows in registers, if `spare` are enough.
Home best_home(const Variant& variant, Home home, int fragments, int columns, int spare) {
  const bool fits = size_of(variant.dtype) == 2 && fragments * columns / 4 <= spare;
  return home == Home::kShared && fits ? Home::kRegisters : home;
}

struct QueryShape {
  int teams, slabs, fragments, least_keys;
  Home home = Home::kShared;
};
constexpr std::array<QueryShape, 6> kQueryShapes{{{3, 2, 2, 64},
                                                  {2, 2, 2, 32},
                                                  {2, 1, 1, 64},
                                                  {1, 2, 1, 32},
                                                  {1, 1, 1, 16},
                                                  {1, 2, 1, 16, Home::kGlobal}}};

// Whether the registers are enough. Those to spare hold Q.
bool share_out_registers(QueryTileSpec& spec, bool backward) {
  const Variant& variant = spec.variant;
  const int spare = result_registers(variant, spec.teams) -
                    registers(spec.fragments, backward ? variant.head_dim : variant.value_dim) -
                    registers(spec.fragments, spec.block_keys) * (backward ? 2 : 1);
  if (!backward)
    spec.home = best_home(variant, spec.home, spec.fragments, variant.head_dim,
                          spare + 32 * (spec.fragments == 1));
  return spare >= 0;
}

QueryTileSpec query_spec(const Variant& variant, bool backward, int shared_bytes) {
  const int most_keys = variant.dtype == DType::kFloat32 ? 32 : 64;
  QueryTileSpec spec;
  for (const QueryShape& shape : kQueryShapes) {
    if (backward && shape.fragments > 1) continue;
    if (shape.teams > 2 && (variant.masks || variant.bias)) continue;  // They would spill.
    for (int keys = most_keys; keys >= lesser(shape.least_keys, most_keys); keys -= 16) {
      if (keys == 48 && variant.masks) continue;  // A block must be a whole fraction of a cell.
      for (const int stages : {2, 1}) {
        if (shape.teams == 1 && stages == 1 && keys == 64)
          continue;  // No other team hides the waits.
        spec = {.variant = variant,
                .warpgroups = shape.slabs,
                .block_keys = keys,
                .key_stages = stages,
                .fragments = shape.fragments,
                .teams = shape.teams,
                .home = shape.home};
        if (share_out_registers(spec, backward) &&
            ampere::shared_bytes(spec, backward) <= shared_bytes)
          return spec;
      }
    }
  }
  return spec;
}

struct KeyShape {
  int groups, fragments, stages, least_queries;
  bool sums_queries;
  Home key_home = Home::kShared;
  Home value_home = Home::kShared;
};
constexpr std::array<KeyShape, 14> kKeyShapes{{{3, 2, 2, 64, true},
                                               {2, 2, 2, 64, true},
                                               {2, 2, 1, 64, true},
                                               {2, 2, 2, 32, true},
                                               {2, 2, 1, 32, true},
                                               {3, 1, 2, 32, true},
                                               {2, 1, 2, 16, true},
                                               {3, 1, 1, 16, true},
                                               {2, 2, 2, 32, false},
                                               {2, 1, 2, 16, false},
                                               {2, 1, 1, 16, false},
                                               {2, 1, 1, 16, false, Home::kShared, Home::kGlobal},
                                               {2, 1, 2, 16, false, Home::kGlobal, Home::kGlobal},
                                               {2, 1, 1, 16, false, Home::kGlobal, Home::kGlobal}}};

// Whether the registers of both roles are enough. Those to spare hold K and V.
bool share_out_registers(KeyTileSpec& spec) {
  const Variant& variant = spec.variant;
  const int scores = registers(spec.fragments, spec.block_queries);
  const int slopes = variant.softcap || variant.score_function ? spec.block_queries / 2 : 0;
  const int dq =
      spec.fused() && spec.groups == 2 ? ampere::QueryPieces::of(spec).floats() / kWarpThreads : 0;
  // One fragment needs fewer registers for its operands.
  const int all =
      result_registers(variant, spec.groups) + (spec.groups > 2 && spec.fragments == 1 ? 16 : 0);
  const int beside_dv = all - registers(spec.fragments, variant.value_dim) - scores - slopes;
  const int beside_dk = all - registers(spec.fragments, variant.head_dim) - greater(scores, dq);
  spec.key_home = best_home(variant, spec.key_home, spec.fragments, variant.head_dim, beside_dv);
  spec.value_home =
      best_home(variant, spec.value_home, spec.fragments, variant.value_dim, beside_dk);
  return beside_dv >= 0 && beside_dk >= 0;
}

}  // namespace

QueryTileSpec ampere_forward_spec(const Variant& variant, bool paged, int shared_bytes) {
  Variant sliced = variant;
  sliced.value_dim = slice_columns(variant.value_dim);
  QueryTileSpec spec = query_spec(sliced, /*backward=*/false, shared_bytes);
  spec.paged = paged;
  return spec;
}

QueryTileSpec ampere_backward_queries_spec(const Variant& variant, int shared_bytes) {
  return query_spec(variant, /*backward=*/true, shared_bytes);
}

KeyTileSpec ampere_backward_spec(const Variant& variant, int shared_bytes) {
  const bool may_sum_queries =
      !variant.score_gradients && slice_count(greater(variant.head_dim, variant.value_dim)) == 1;
  KeyTileSpec spec;
  for (const KeyShape& shape : kKeyShapes) {
    if (shape.sums_queries && !may_sum_queries) continue;
    const bool for_16_bits = shape.groups > 2 || (shape.stages == 1 && shape.least_queries == 64);
    if (for_16_bits && variant.dtype == DType::kFloat32) continue;
    for (int queries = 64; queries >= shape.least_queries; queries /= 2) {
      spec = {.variant = variant,
              .block_queries = queries,
              .query_stages = shape.stages,
              .fragments = shape.fragments,
              .groups = shape.groups,
              .sums_queries = shape.sums_queries,
              .key_home = shape.key_home,
              .value_home = shape.value_home};
      if (share_out_registers(spec) && ampere::shared_bytes(spec) <= shared_bytes) return spec;
    }
  }
  return spec;
}

}  // namespace tilewise::cuda
