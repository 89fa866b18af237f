// The online softmax, with a lazy reference.
//
// Weights are exp(score - reference). Any reference gives the same output, as long as the weights
// stay in range. `track` is the papers' step, which raises the reference to the running maximum.
// `try_quickly` leaves it alone, and so needs no maximum and no rescaling of the output. If its
// weights turn out too large, the caller computes the scores again and tracks them.
#pragma once

#include "kernels/common/fragment.cuh"
#include "kernels/parameters.h"
#include "rules/partial.h"

namespace tilewise {

using RowPartial = Partial<float, ptx::Math>;

template <DType kType>
class OnlineSoftmax {
 public:
  // The reference gets a weight of 1 / kWeightScale. The weights of 2^18 keys then add up to at
  // most 1, and no sum of values overflows before it is divided. float16's values are too small to.
  static constexpr float kWeightScale = kType == DType::kBFloat16  ? 0x1p32f
                                        : kType == DType::kFloat32 ? 0x1p21f
                                                                   : 1;

  TILEWISE_DEVICE explicit OnlineSoftmax(float unit) : unit_(unit) {}

  // For rows that have seen nothing, and whose first block will be tracked.
  TILEWISE_DEVICE void clear() {
    reference_ = {-ptx::kInfinity, -ptx::kInfinity};
    sum_ = {};
  }

  // weight = 2^(factor * x - offset)
  struct Exponent {
    float factor;
    PerRow<float> offset;
  };

  // A row's first block takes two steps, so that a caller can leave out hidden columns. Here and
  // below, scores become weights in place.
  template <int kColumns>
  TILEWISE_DEVICE Exponent start_reference(Fragment<kColumns>& s) {
    for_both_rows([&](int r) { reference_[r] = row_max(s, r); });
    return exact_exponent(s);
  }
  template <int kBegin, int kEnd, int kColumns>
  TILEWISE_DEVICE void start_weights(Fragment<kColumns>& s, const Exponent& exponent) {
    exponentiate<kBegin, kEnd>(s, exponent, sum_);
  }

  struct Tracked {
    PerRow<float> factor;  // For the output so far.
    bool settled;          // Whether the warp's next block is worth trying quickly.
  };

  template <int kColumns>
  TILEWISE_DEVICE Tracked track(Fragment<kColumns>& s) {
    Tracked result = raise_reference(s);
    PerRow<float> block_sum;
    exponentiate<0, kColumns>(s, exact_exponent(s), block_sum);
    for_both_rows([&](int r) { sum_[r] = fmaf(sum_[r], result.factor[r], block_sum[r]); });
    result.settled &= ordinary();
    return result;
  }

  TILEWISE_DEVICE Exponent quick_exponent() const {
    return {unit_ * ptx::kLog2E,
            {fmaf(reference_[0], ptx::kLog2E, kShift), fmaf(reference_[1], ptx::kLog2E, kShift)}};
  }

  // For the columns in [kBegin, kEnd). Nothing is kept until accept_quick.
  template <int kBegin, int kEnd, int kColumns>
  TILEWISE_DEVICE void try_quickly(Fragment<kColumns>& s, const Exponent& exponent) {
    exponentiate<kBegin, kEnd>(s, exponent, quick_sum_);
  }

  // The most that a lane's weights may add up to. A key that outweighs all before it goes to
  // `track`, which gives it a weight that rounds exactly: the output is then nearly its value.
  TILEWISE_DEVICE PerRow<float> quick_limits() const {
    PerRow<float> limit;
    for_both_rows([&](int r) { limit[r] = fminf(lane_sum<4>(sum_[r]) * kDominance, kLargestSum); });
    return limit;
  }

  // For this lane. NaN passes, and reaches the output.
  TILEWISE_DEVICE bool quick_is_good(const PerRow<float>& limit) const {
    return ordinary() & !(quick_sum_[0] > limit[0]) & !(quick_sum_[1] > limit[1]);
  }

  TILEWISE_DEVICE void accept_quick() {
    for_both_rows([&](int r) { sum_[r] += quick_sum_[r]; });
  }

  // Another way to be lazy, for a caller that cannot compute the scores again: it asks first
  // whether the reference can stay, and then has `raise` or `quick_exponent` give `weigh` its
  // exponent.
  //
  // For this lane. Floats from zero up compare as integers do, and some GPUs compare three at once.
  template <int kColumns>
  TILEWISE_DEVICE bool can_stay(const Fragment<kColumns>& s) const {
    constexpr float kReach = kType == DType::kFloat32 ? 2 : 5.5f;
    PerRow<int> top{};
    unrolled<kColumns / 2>([&](int i) {
      top[Place{i}.row()] =
          greater(top[Place{i}.row()], static_cast<int>(__float_as_uint(s.registers[i])));
    });
    const auto near = [&](int r) {
      return fmaf(__int_as_float(top[r]), unit_, -reference_[r]) <= kReach;
    };
    return near(0) & near(1) & (fmaxf(reference_[0], reference_[1]) <= kLargestOrdinaryScore);
  }

  template <int kColumns, int kOutputs>
  TILEWISE_DEVICE Exponent raise(Fragment<kColumns>& s, Fragment<kOutputs>& output) {
    const PerRow<float> factor = raise_reference(s).factor;
    for_both_rows([&](int r) { sum_[r] *= factor[r]; });
    output.scale_rows(factor);
    return exact_exponent(s);
  }

  template <int kColumns>
  TILEWISE_DEVICE void weigh(Fragment<kColumns>& s, const Exponent& exponent) {
    try_quickly<0, kColumns>(s, exponent);
    accept_quick();
  }

  // The output, times kWeightScale, is relative to the same reference.
  TILEWISE_DEVICE RowPartial denominator(int r) const {
    return {reference_[r], lane_sum<4>(sum_[r]) * kWeightScale};
  }
  TILEWISE_DEVICE PerRow<RowPartial> denominators() const {
    return {denominator(0), denominator(1)};
  }

 private:
  // bf16 has that scale in its exponent, for nothing. Float32 would lose digits there.
  static constexpr int kShift = kType == DType::kBFloat16 ? 32 : 0;
  static constexpr float kLargestSum = kType == DType::kBFloat16 ? 0x1p-16f : 1 << 15;
  static constexpr float kDominance = kType == DType::kBFloat16 ? 1 << 8 : 1 << 11;  // 1 / rounding
  static constexpr float kLargestOrdinaryScore = largest_ordinary_score(kType);
  static constexpr float kSteepRise = 8;

  template <int kColumns>
  TILEWISE_DEVICE Tracked raise_reference(const Fragment<kColumns>& s) {
    Tracked result{.settled = true};
    for_both_rows([&](int r) {
      const float raised = fmaxf(reference_[r], row_max(s, r));
      result.factor[r] = ptx::Math::exp(reference_[r] - finite(raised));
      // Scores that climb are likely to go on climbing.
      if (raised > reference_[r] + kSteepRise && reference_[r] > -ptx::kInfinity)
        result.settled = false;
      reference_[r] = raised;
    });
    return result;
  }

  // False for huge scores, and for a row that has seen nothing yet.
  TILEWISE_DEVICE bool ordinary() const {
    return !(fmaxf(fabsf(reference_[0]), fabsf(reference_[1])) > kLargestOrdinaryScore);
  }

  // Rows that are not ordinary have their reference subtracted before the change of base.
  template <int kColumns>
  TILEWISE_DEVICE Exponent exact_exponent(Fragment<kColumns>& s) const {
    Exponent exponent = quick_exponent();
    for_both_rows([&](int r) {
      if (reference_[r] == -ptx::kInfinity) exponent.offset[r] = ptx::kInfinity;
    });
    const float largest = fmaxf(fabsf(finite(reference_[0])), fabsf(finite(reference_[1])));
    if (warp_any(largest > kLargestOrdinaryScore)) [[unlikely]] {
      s.each([&](float& x, Place at) { x = __fmul_rn(x, unit_) - finite(reference_[at.row()]); });
      exponent = {ptx::kLog2E, {kShift, kShift}};
    }
    return exponent;
  }

  // Also gathers the lane's share of each row's sum.
  template <int kBegin, int kEnd, int kColumns>
  static TILEWISE_DEVICE void exponentiate(Fragment<kColumns>& s, const Exponent& e,
                                           PerRow<float>& sum) {
    s.template each<kBegin, kEnd>([&](float& x, Place at) {
      x = ptx::exp2(fmaf(x, e.factor, -e.offset[at.row()]));
      if constexpr (kType == DType::kFloat32) x *= 1 / kWeightScale;
      sum[at.row()] = at.slot() == 0 ? x : sum[at.row()] + x;
    });
  }

  template <int kColumns>
  TILEWISE_DEVICE float row_max(const Fragment<kColumns>& s, int r) const {
    float even = s.registers[2 * r];
    float odd = s.registers[2 * r + 1];
    unrolled<kColumns / 8 - 1>([&](int i) {
      even = fmaxf(even, s.registers[4 * (i + 1) + 2 * r]);
      odd = fmaxf(odd, s.registers[4 * (i + 1) + 2 * r + 1]);
    });
    return __fmul_rn(quad_max(fmaxf(even, odd)), unit_);
  }

  static TILEWISE_DEVICE float finite(float reference) {
    return reference == -ptx::kInfinity ? 0 : reference;
  }

  float unit_;
  PerRow<float> reference_;
  PerRow<float> sum_;
  PerRow<float> quick_sum_;
};

}  // namespace tilewise
