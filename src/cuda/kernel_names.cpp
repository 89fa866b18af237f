// Spells a kernel as the C++ expression that NVRTC instantiates.
#include <sstream>
#include <utility>

#include "cuda/emit.h"
#include "cuda/kernels.h"

namespace tilewise::cuda {
namespace {

std::ostream& operator<<(std::ostream& text, DType dtype) {
  if (size_of(dtype) != 2) return text << "tilewise::DType{" << static_cast<int>(dtype) << "}";
  return text << "tilewise::DType::" << (dtype == DType::kFloat16 ? "kFloat16" : "kBFloat16");
}

// Hooks that are off are left out.
std::ostream& operator<<(std::ostream& text, const Variant& v) {
  const auto flag = [&](const char* name, bool on) {
    if (on) text << ", ." << name << "=true";
  };
  text << "{.dtype=" << v.dtype << ", .head_dim=" << v.head_dim << ", .value_dim=" << v.value_dim;
  flag("softcap", v.softcap);
  flag("alibi", v.alibi);
  flag("dropout", v.dropout);
  flag("prescale", v.prescale);
  flag("masks", v.masks);
  flag("mask_function", v.mask_function);
  flag("bias", v.bias);
  if (v.bias) text << ", .bias_dtype=" << v.bias_dtype;
  flag("bias_tiles", v.bias_tiles);
  flag("score_function", v.score_function);
  flag("score_gradients", v.score_gradients);
  flag("tf32", v.tf32);
  return text << "}";
}

std::ostream& operator<<(std::ostream& text, Home home) {
  return text << "tilewise::Home::"
              << (home == Home::kShared   ? "kShared"
                  : home == Home::kGlobal ? "kGlobal"
                                          : "kRegisters");
}

std::ostream& operator<<(std::ostream& text, const QueryTileSpec& s) {
  text << "tilewise::QueryTileSpec{.variant=" << s.variant << ", .warpgroups=" << s.warpgroups
       << ", .block_keys=" << s.block_keys << ", .query_stages=" << s.query_stages
       << ", .key_stages=" << s.key_stages << ", .value_stages=" << s.value_stages
       << ", .register_panels=" << s.register_panels << ", .take_turns=" << s.take_turns
       << ", .paged=" << s.paged << ", .in_parts=" << s.in_parts;
  if (s.fragments > 0)
    text << ", .fragments=" << s.fragments << ", .teams=" << s.teams << ", .home=" << s.home;
  return text << "}";
}

std::ostream& operator<<(std::ostream& text, const KeyTileSpec& s) {
  text << "tilewise::KeyTileSpec{.variant=" << s.variant << ", .block_queries=" << s.block_queries
       << ", .key_stages=" << s.key_stages << ", .query_stages=" << s.query_stages;
  if (s.fragments > 0) {
    text << ", .fragments=" << s.fragments << ", .groups=" << s.groups
         << ", .sums_queries=" << s.sums_queries << ", .key_home=" << s.key_home
         << ", .value_home=" << s.value_home;
  }
  return text << "}";
}

std::ostream& operator<<(std::ostream& text, const DecodeSpec& s) {
  return text << "tilewise::DecodeSpec{.variant=" << s.variant << ", .float8=" << s.float8
              << ", .qv=" << s.qv << ", .paged=" << s.paged << ", .aligned=" << s.aligned
              << ", .plain=" << s.plain << ", .latent=" << s.latent << ", .few_keys=" << s.few_keys
              << ", .row_warps=" << s.row_warps << ", .block_keys=" << s.block_keys
              << ", .stages=" << s.stages << ", .query_stages=" << s.query_stages << "}";
}

std::ostream& operator<<(std::ostream& text, const AppendSpec& s) {
  return text << "tilewise::AppendSpec{.dtype=" << s.dtype << ", .float8=" << s.float8
              << ", .rotary=" << s.rotary << ", .table_dtype=" << s.table_dtype
              << ", .from_float8=" << s.from_float8 << "}";
}

std::ostream& operator<<(std::ostream& text, const eight_bit::Spec& s) {
  return text << "tilewise::eight_bit::Spec{.tiles=" << s.tiles << ", .quantized=" << s.quantized
              << ", .transposed_stages=" << s.transposed_stages << "}";
}

template <class... Arguments>
KernelName instance(const std::string& folder, const std::string& function,
                    const Arguments&... arguments) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << std::boolalpha << "tilewise::" << folder << "::" << function;
  if constexpr (sizeof...(arguments) > 0) {
    const char* separator = "<";
    ((text << std::exchange(separator, ", ") << arguments), ...);
    text << ">";
  }
  return {"kernels/" + folder + "/" + function + ".cuh", text.str()};
}

}  // namespace

KernelName Kernel::name() const {
  KernelName name = template_name();
  if (functions.programs != nullptr)
    name.prelude = emit_user_functions(*functions.programs, functions.large_captures);
  return name;
}

KernelName Kernel::template_name() const {
  const char* const generation = is_ampere() ? "ampere" : "hopper";
  switch (job) {
    case Job::kForward:
      return instance(generation, "forward", by_queries);
    case Job::kEightBitForward:
      return instance("eight_bit", "forward", eight_bit);
    case Job::kQuantize:
      return instance("eight_bit", "quantize", eight_bit.tiles.variant.dtype,
                      eight_bit.tiles.variant.head_dim, eight_bit.tiles.variant.value_dim);
    case Job::kLayOut:
      return instance("eight_bit", "lay_out", eight_bit.tiles.variant.value_dim);
    case Job::kBackward:
      return instance(generation, "backward", by_keys);
    case Job::kBackwardKeys:
      return instance(generation, is_ampere() ? "backward" : "backward_keys", by_keys);
    case Job::kBackwardQueries:
      return instance(generation, "backward_queries", by_queries);
    case Job::kPrepareBackward:
      return instance("support", "prepare_backward", dtype, dropout);
    case Job::kSumChains:
      return instance("support", "sum_chains", dtype);
    case Job::kSinkGradient:
      return instance("support", "sink_gradient", dropout);
    case Job::kPrepareRagged:
      return instance("support", "prepare_ragged");
    case Job::kExpandBlocks:
      return instance("support", "expand_blocks");
    case Job::kClassifyCells:
      return instance("support", "classify_cells", functions.programs != nullptr);
    case Job::kListBlocks:
      return instance("support", "list_blocks");
    case Job::kConvertScores:
      return instance("support", "convert_scores");
    case Job::kDecode:
      return instance("serving", decode.latent ? "latent" : "decode", decode);
    case Job::kCheckPages:
      return instance("serving", "check_pages");
    case Job::kAppend:
      return instance("serving", "append", append);
    case Job::kMerge:
      return instance("serving", "merge", dtype, out_dtype);
    case Job::kCopy:
      break;
  }
  return instance("support", "copy", size_of(dtype));
}

}  // namespace tilewise::cuda
