#include "call.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <sstream>

namespace tilewise::test {

int setting(const char* name, int usual) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoi(text) : usual;
}

Settings Settings::random(u64 seed) {
  Random random(seed);
  static const int kLongest = setting("TILEWISE_TEST_LONGEST", kMaxTokens);
  const auto sometimes = [&] { return random() % 4 == 0; };
  Settings s{.queries = {}, .keys = {}, .seed = seed};
  s.dtype = one_of(random, {DType::kFloat16, DType::kBFloat16, DType::kBFloat16, DType::kFloat32,
                            DType::kFloat64});
  s.packing = one_of(random, {Packing::kDense, Packing::kDense, Packing::kDense, Packing::kLengths,
                              Packing::kPacked, Packing::kPackedWithGaps});
  // Each shape is large in one way, so that the reference stays quick.
  struct Shape {
    int queries, keys, dim;
  };
  const auto most = one_of<Shape>(random, {{150, 200, 24},
                                           {400, 100, 16},
                                           {70, 70, 130},
                                           {20, 40, 512},
                                           {3, 700, 64},
                                           {16, 1500, 16},
                                           {2, 5, 40}});
  const auto dim = [&] {
    return random() % 2 == 0 ? between(random, 1, most.dim)
                             : 16 * between(random, 1, most.dim / 16);
  };
  s.head_dim = dim();
  s.value_dim = sometimes() ? dim() : s.head_dim;
  s.key_heads = between(random, 1, 3);
  s.group_size = one_of(random, {1, 1, 2, 3, 4});
  for (int i = between(random, 1, 3); i > 0; --i) {
    const bool repeats = s.packing == Packing::kDense && !s.queries.empty();
    const auto length = [&](int limit) {
      return random() % 12 == 0 ? 0 : between(random, 1, std::min(limit, kLongest));
    };
    s.queries.push_back(repeats ? s.queries[0] : length(most.queries));
    s.keys.push_back(repeats ? s.keys[0] : length(most.keys));
  }

  s.scale = one_of(random, {1.0, 1.0, 1.0, 1.0, 6.0, -1.0, 0.0}) / std::sqrt(s.head_dim);
  if (random() % 2 == 0) s.mask.right = sometimes() ? between(random, 0, 40) : 0;
  if (sometimes()) s.mask.left = between(random, 0, most.keys);
  if (sometimes()) s.mask.chunk = between(random, 1, most.keys);
  if (sometimes()) s.mask.bottom_right = false;
  if (sometimes()) s.mask.query_offset = between(random, 0, 60);
  if (sometimes()) s.mask.key_offset = between(random, 0, 60);
  if (sometimes()) s.softcap = one_of(random, {0.5, 3.0, 50.0});
  if (sometimes()) s.dropout = one_of(random, {0.1, 0.1, 0.7, 0.7, 1.0});
  s.alibi = sometimes();
  s.sinks = sometimes();
  s.grad_lse = sometimes();
  s.odd_strides = random() % 2 == 0;
  if (s.packing == Packing::kDense && !sometimes()) s.masks = MaskSettings::random(random);
  if (most.keys < 10 && random() % 2 == 0) s.key_heads = between(random, 4, 40);  // Full panels.
  return s;
}

std::string Settings::describe() const {
  std::ostringstream text;
  text << "seed " << seed << ", type " << static_cast<int>(dtype) << ", packing "
       << static_cast<int>(packing) << ", lengths";
  for (int i = 0; i < std::min(batch(), 4); ++i) text << ' ' << queries[i] << 'x' << keys[i];
  text << ", heads " << key_heads << 'x' << group_size << ", dims " << head_dim << '/' << value_dim
       << ", scale " << scale << ", window " << mask.left << '/' << mask.right << ", chunk "
       << mask.chunk << ", softcap " << softcap << ", dropout " << dropout << ", alibi " << alibi
       << ", sinks " << sinks << ", mask tensor " << masks.tensor << ", bias " << masks.bias
       << ", blocks " << masks.block_queries << 'x' << masks.block_keys << ", functions "
       << masks.mask_function << masks.score_function << ", qv " << qv;
  return text.str();
}

Side::Side(const std::vector<int>& of_lengths, Packing of_packing)
    : packing(of_packing), lengths(of_lengths) {
  if (packing == Packing::kDense || packing == Packing::kLengths) {
    batches = static_cast<int>(lengths.size());
    for (const int length : lengths) tokens = std::max(tokens, length);
    if (packing == Packing::kLengths) tokens += 2;
    return;
  }
  offsets = {1};
  const int gap = packing == Packing::kPackedWithGaps ? 3 : 0;
  for (const int length : lengths) offsets.push_back(offsets.back() + length + gap);
  tokens = static_cast<int>(offsets.back()) + 2;
}

Layout Side::layout() const {
  Layout layout{tokens};
  if (!offsets.empty()) layout.offsets = {offsets.data(), 1, DType::kInt64};
  if (packing == Packing::kLengths || packing == Packing::kPackedWithGaps) {
    layout.lengths = {lengths.data(), 1, DType::kInt32};
  }
  return layout;
}

Index Side::index(int sequence, int token, int head, int column) const {
  if (offsets.empty()) return {sequence, token, head, column};
  return {0, static_cast<int>(offsets[sequence]) + token, head, column};
}

Call::Call(const Settings& of_settings)
    : settings(of_settings),
      queries(settings.queries, settings.packing),
      keys(settings.keys, settings.packing),
      dropout_state{static_cast<i64>(settings.seed), 7} {
  const Settings& s = settings;
  Random random(s.seed);
  const DType real = s.dtype == DType::kFloat64 ? s.dtype : DType::kFloat32;
  const auto make = [&](DType dtype, const Side& side, int heads, int dim) {
    const auto strides = static_cast<Strides>(s.odd_strides ? random() % 4 : 0);
    return Array(dtype, {side.batches, side.tokens, heads, dim}, strides);
  };
  for (Array* a : {&q, &grad_q}) *a = make(s.dtype, queries, s.heads(), s.head_dim);
  for (Array* a : {&k, &grad_k}) *a = make(s.dtype, keys, s.key_heads, s.head_dim);
  for (Array* a : {&v, &grad_v}) *a = make(s.dtype, keys, s.key_heads, s.value_dim);
  for (Array* a : {&qv, &out, &grad_out}) *a = make(s.dtype, queries, s.heads(), s.value_dim);
  for (Array* a : {&lse, &lse_residual, &grad_lse, &delta}) *a = make(real, queries, s.heads(), 1);
  slopes = Array(s.dtype, {s.batch(), 1, s.heads(), 1});
  sinks = Array(s.dtype, {1, 1, s.heads(), 1});
  grad_sinks = Array(real, {1, 1, s.heads(), 1});

  const auto draw = [&](Index) { return uniform(random); };
  for (Array* a : {&q, &qv, &grad_out, &grad_lse}) fill(*a, queries, draw);
  for (Array* a : {&k, &v}) fill(*a, keys, draw);
  slopes.for_each([&](Index i) { slopes.set(i, std::abs(draw(i)) / 8); });
  sinks.for_each([&](Index i) { sinks.set(i, 2 * draw(i)); });
  masking = Masking(s.masks, {s.batch(), queries.tokens, s.heads(), keys.tokens}, real, random);
}

void Call::fill(Array& array, const Side& side, const std::function<double(Index)>& value) const {
  array.for_each([&](Index i) {
    int sequence = i.batch;
    if (!side.offsets.empty()) {
      sequence =
          static_cast<int>(std::ranges::upper_bound(side.offsets, i.token) - side.offsets.begin()) -
          1;
    }
    if (sequence < 0 || sequence >= settings.batch()) return;
    const int token = i.token - side.index(sequence, 0, 0).token;
    if (token < side.lengths[sequence]) array.set(i, value({sequence, token, i.head, i.column}));
  });
}

BackwardProblem Call::problem() {
  const Settings& s = settings;
  BackwardProblem p;
  p.dtype = p.key_dtype = s.dtype;
  p.batch = s.batch();
  p.heads = s.heads();
  p.key_heads = s.key_heads;
  p.head_dim = s.head_dim;
  p.value_dim = s.value_dim;
  p.queries = queries.layout();
  p.keys = keys.layout();
  p.q = q.view();
  p.k = k.view();
  p.v = v.view();
  if (s.qv) p.qv = qv.view();
  p.out = out.view();
  p.lse = lse.view();
  p.lse_residual = lse_residual.view();
  p.scale = s.scale;
  p.mask = s.mask;
  p.softcap = s.softcap;
  if (s.alibi) p.alibi_slopes = slopes.view();
  if (s.sinks) p.sinks = sinks.view();
  p.dropout = DropoutRule::of(s.dropout, /*head_offset=*/5);
  p.dropout_state = {dropout_state.data(), 1, DType::kInt64};
  p.grad_out = grad_out.view();
  if (s.grad_lse) p.grad_lse = grad_lse.view();
  p.grad_q = grad_q.view();
  p.grad_k = grad_k.view();
  p.grad_v = grad_v.view();
  p.grad_sinks = grad_sinks.view();
  p.delta = delta.view();
  masking.add_to(p);
  return p;
}

std::vector<const Array*> Call::inputs() const {
  return {&q, &k, &v, &qv, &grad_out, &grad_lse, &slopes, &sinks, &masking.tensor, &masking.bias};
}

std::vector<const Array*> Call::results() const {
  return {&out,    &lse,        &lse_residual, &grad_q,           &grad_k,
          &grad_v, &grad_sinks, &delta,        &masking.grad_bias};
}

}  // namespace tilewise::test
