// The online softmax, with a lazy reference.
//
// Weights are exp(score - reference). Any reference gives the same output, as long as the weights
// stay in range. So the first block's maximum is kept for later blocks, which then need no maximum
// and no rescaling of the output. If a block's weights do grow too large, the caller computes its
// scores again, and the reference moves up as in the papers.
#pragma once

#include "kernels/common/fragment.cuh"
#include "kernels/parameters.h"
#include "rules/partial.h"

namespace tilewise {

using RowPartial = Partial<float, ptx::Math>;

template <DType kType>
class OnlineSoftmax {
 public:
  TILEWISE_DEVICE explicit OnlineSoftmax(float unit) : unit_(unit) {}

  // The first block of a row. Scores become weights.
  template <int kColumns>
  TILEWISE_DEVICE void start(Fragment<kColumns>& s) {
    for_both_rows([&](int r) { reference_[r] = row_max(s, r); });
    unsettled_ = false;
    sum_ = exponentiate(s, exponent_for_new_reference(s));
  }

  // A later block. False if its weights are too large; it must then come again with `track` set.
  template <int kColumns>
  TILEWISE_DEVICE bool try_block(Fragment<kColumns>& s, bool track) {
    Exponent exponent = ordinary_exponent();
    if (track || unsettled_) [[unlikely]] {
      raise_reference(s);
      exponent = exponent_for_new_reference(s);
    }
    block_sum_ = exponentiate(s, exponent);
    return !(block_sum_[0] > kLargestSum || block_sum_[1] > kLargestSum);
  }

  TILEWISE_DEVICE void accept_block() {
    for_both_rows([&](int r) { sum_[r] += block_sum_[r]; });
  }

  // Brings the output of earlier blocks to the present reference.
  template <int kColumns>
  TILEWISE_DEVICE void rescale(Fragment<kColumns>& output) {
    if (!moved_) [[likely]]
      return;
    output.scale_rows(owed_);
    moved_ = false;
  }

  // The row's denominator. Output times `kWeightScale` is relative to the same reference.
  TILEWISE_DEVICE RowPartial denominator(int r) const {
    return {reference_[r], lane_sum<4>(sum_[r]) * kWeightScale};
  }

  // bf16 has range to spare, so the reference gets a weight of 2^-24 and no weight is left above 1.
  // Sums of huge values then overflow no sooner than under a running maximum.
  static constexpr int kShift = kType == DType::kBFloat16 ? 24 : 0;
  static constexpr float kWeightScale = 1 << kShift;

 private:
  static constexpr float kLargestSum = kType == DType::kBFloat16 ? 1 : 1 << 15;
  static constexpr float kSteepRise = 8;

  // weight = 2^(factor * x - offset)
  struct Exponent {
    float factor;
    PerRow<float> offset;
  };

  TILEWISE_DEVICE Exponent ordinary_exponent() const {
    return {unit_ * ptx::kLog2E,
            {fmaf(reference_[0], ptx::kLog2E, kShift), fmaf(reference_[1], ptx::kLog2E, kShift)}};
  }

  // Huge scores, and rows that have seen nothing yet, have their reference subtracted first.
  template <int kColumns>
  TILEWISE_DEVICE Exponent exponent_for_new_reference(Fragment<kColumns>& s) {
    const float largest = fmaxf(fabsf(reference_[0]), fabsf(reference_[1]));
    if (!warp_any(largest > kLargestOrdinaryScore)) [[likely]]
      return ordinary_exponent();
    unsettled_ = true;
    s.each([&](float& x, Place at) { x = __fmul_rn(x, unit_) - finite(reference_[at.row()]); });
    return {ptx::kLog2E, {kShift, kShift}};
  }

  template <int kColumns>
  TILEWISE_DEVICE void raise_reference(const Fragment<kColumns>& s) {
    bool steep = false;
    for_both_rows([&](int r) {
      const float raised = fmaxf(reference_[r], row_max(s, r));
      const float factor = ptx::Math::exp(reference_[r] - finite(raised));
      steep |= raised > reference_[r] + kSteepRise;
      reference_[r] = raised;
      sum_[r] *= factor;
      owed_[r] = moved_ ? owed_[r] * factor : factor;
    });
    moved_ = true;
    unsettled_ = warp_any(steep);  // Scores that climb are likely to go on climbing.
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

  // Returns the lane's share of each row's sum.
  template <int kColumns>
  static TILEWISE_DEVICE PerRow<float> exponentiate(Fragment<kColumns>& s, const Exponent& e) {
    PerRow<float> sum;
    s.each([&](float& x, Place at) {
      x = ptx::exp2(fmaf(x, e.factor, -e.offset[at.row()]));
      sum[at.row()] = at.slot() == 0 ? x : sum[at.row()] + x;
    });
    return sum;
  }

  static TILEWISE_DEVICE float finite(float reference) {
    return reference == -ptx::kInfinity ? 0 : reference;
  }

  float unit_;
  PerRow<float> reference_;
  PerRow<float> sum_;
  PerRow<float> block_sum_;
  PerRow<float> owed_;  // What the output has yet to be multiplied by, if the reference has moved.
  bool moved_ = false;
  bool unsettled_;  // The next block must find its maximum.
};

}  // namespace tilewise
