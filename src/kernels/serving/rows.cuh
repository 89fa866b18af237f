// What depends on a row's own query and head: its mask, its ALiBi slope, its sink and its place in
// the outputs. A tile's rows run through a group's heads, and then on to the next query.
#pragma once

#include "kernels/common/elements.cuh"
#include "kernels/common/softmax.cuh"
#include "kernels/serving/parameters.h"
#include "rules/scores.h"

namespace tilewise::serving {

template <Variant kVariant>
class GroupHooks {
 public:
  // For a warp whose 16 rows start at `first_row` of the piece. Rows past the end repeat the last.
  TILEWISE_DEVICE GroupHooks(const DecodeParameters& p, const Piece& piece, int first_row)
      : scores_(p.scores) {
    const auto visibility = Visibility::of(p.rule.mask, piece.queries.length, piece.keys.length);
    for_both_rows([&](int r) {
      const int row =
          piece.first_row + lesser(first_row + lane_row() + 8 * r, p.rule.rows_from(piece) - 1);
      const int query = p.rule.query_of(row);
      const Interval seen = visibility.keys_of(query).within(piece.span);
      first_key_[r] = seen.begin - lane_column();
      key_count_[r] = seen.size();
      if constexpr (kVariant.alibi) {
        const float slope =
            read_float(p.scores.alibi_slopes, piece.sequence, p.rule.head_of(piece, row));
        slope_[r] = __fdividef(slope, p.scores.unit);
        gap_[r] = visibility.query_position(query) - visibility.key_position(lane_column());
      }
    });
  }

  // Whether any of these keys is hidden from any of the warp's rows.
  TILEWISE_DEVICE bool hides_any(int key, int count) const {
    const int last = key + Place{count / 2 - 1}.column();
    return warp_any(hidden(0, key) | hidden(1, key) | hidden(0, last) | hidden(1, last));
  }

  // Turns the dot products with the keys from `key` on into scores, and hides some.
  template <int kColumns>
  TILEWISE_DEVICE void apply(Fragment<kColumns>& s, int key, bool masked) const {
    if constexpr (kVariant.prescale || kVariant.softcap)
      s.scale_rows({scores_.dot_factor, scores_.dot_factor});
    if constexpr (kVariant.softcap)
      s.each([](float& x, Place) { x = softcap(ptx::tanh(x), 1.0f).score; });
    if constexpr (kVariant.alibi) {
      s.each([&](float& x, Place at) {
        const auto gap = static_cast<float>(gap_[at.row()] - key);
        x = alibi(x, slope_[at.row()], fabsf(gap - static_cast<float>(at.column())));
      });
    }
    if (!masked) return;
    s.each([&](float& x, Place at) {
      if (hidden(at.row(), key + at.column())) x = -ptx::kInfinity;
    });
  }

 private:
  TILEWISE_DEVICE bool hidden(int r, int key) const {
    return static_cast<u32>(key - first_key_[r]) >= key_count_[r];
  }

  const ScoreParameters& scores_;
  PerRow<int> first_key_;
  PerRow<u32> key_count_;
  PerRow<float> slope_;
  PerRow<int> gap_;
};

// A softmax that has seen nothing.
template <DType kType>
TILEWISE_DEVICE OnlineSoftmax<kType> empty_softmax(const DecodeParameters& p) {
  OnlineSoftmax<kType> softmax(p.scores.unit);
  softmax.clear();
  return softmax;
}

// Turns scores into weights. If the warp must raise its reference, `rescale(factor)` is called.
template <DType kType, int kColumns, class Rescale>
TILEWISE_DEVICE NarrowFragment<kColumns> weigh(OnlineSoftmax<kType>& softmax, Fragment<kColumns> s,
                                               PerRow<float> limits, bool first, Rescale rescale) {
  if (!first) {
    Fragment<kColumns> quick = s;
    softmax.template try_quickly<0, kColumns>(quick, softmax.quick_exponent());
    const NarrowFragment<kColumns> weights = quick.template narrow<kType>();
    if (!warp_any(!softmax.quick_is_good(limits))) [[likely]] {
      softmax.accept_quick();
      return weights;
    }
  }
  const PerRow<float> factor = softmax.track(s).factor;
  if (!first) rescale(factor);
  return s.template narrow<kType>();
}

// What brings a part from its own maximum to `top`, which is no less.
TILEWISE_DEVICE float relative_to(float top, float max) {
  return ptx::Math::exp(max - (top == -ptx::kInfinity ? 0 : top));
}

TILEWISE_DEVICE float descale(const View& view, const Piece& piece) {
  return view ? *view.row<float>(piece.sequence, 0, piece.key_head) : 1;
}

// Where a row's results go.
struct OutputRow {
  u16* out;
  float* lse;
  float* lse_residual;
  float sink;

  static TILEWISE_DEVICE OutputRow of(const DecodeParameters& p, const Piece& piece, int row) {
    const int token = piece.queries.begin + p.rule.query_of(piece.first_row + row);
    const int head = p.rule.head_of(piece, piece.first_row + row);
    const auto statistic = [&](const View& view) {
      return view ? view.row<float>(piece.sequence, token, head) : nullptr;
    };
    return {p.out.view.row<u16>(piece.sequence, token, head), statistic(p.lse),
            statistic(p.lse_residual), p.sinks ? read_float(p.sinks, 0, head) : -ptx::kInfinity};
  }

  // Adds the sink to the denominator over all keys. Returns what the output must be multiplied by.
  TILEWISE_DEVICE float finish(RowPartial total, bool store_statistics) const {
    const float factor = total.merge(RowPartial::sink(sink)).own;
    const LogSumExp<float> log_sum = total.log_sum_exp();
    if (store_statistics && lse != nullptr) __stcg(lse, log_sum.rounded);
    if (store_statistics && lse_residual != nullptr) __stcg(lse_residual, log_sum.residual);
    return factor * total.normalizer();
  }
};

}  // namespace tilewise::serving
