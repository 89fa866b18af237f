// The decode kernel merges parts in quads: four columns of one row.
#pragma once

#include "kernels/ptx/relaxed.cuh"
#include "kernels/serving/handover.cuh"
#include "kernels/serving/rows.cuh"

namespace tilewise::serving {

// Over some of the row's keys, and not yet normalised.
struct QuadPartial {
  float4 output;
  RowPartial denominator;
};

// RowPartial::merge for many parts at once, so that their exponentials overlap.
template <int kCount>
TILEWISE_DEVICE QuadPartial merged(const QuadPartial (&parts)[kCount]) {
  QuadPartial total{};
  float& top = total.denominator.max;
  unrolled<kCount>([&](int i) { top = fmaxf(top, parts[i].denominator.max); });
  unrolled<kCount>([&](int i) {
    const float factor = relative_to(top, parts[i].denominator.max);
    const float4 x = parts[i].output;
    const float4 sum = total.output;
    total.output = {fmaf(x.x, factor, sum.x), fmaf(x.y, factor, sum.y), fmaf(x.z, factor, sum.z),
                    fmaf(x.w, factor, sum.w)};
    total.denominator.sum = fmaf(parts[i].denominator.sum, factor, total.denominator.sum);
  });
  return total;
}

// A quad's place in the handover.
//
// A flag raised after the data would cost a fence and a second trip to the L2 cache, when all else
// is done. So a block clears its places first, and its flag says only that. The reader then watches
// the data itself, until no word of it is the NaN that clearing left, which arithmetic never gives.
struct HandedQuad {
  float* output;
  float* denominator;

  TILEWISE_DEVICE void clear() const {
    const float blank = __uint_as_float(kBlank);
    write({{blank, blank, blank, blank}, {blank, blank}});
  }

  TILEWISE_DEVICE void write(const QuadPartial& x) const {
    ptx::store_relaxed(output, x.output);
    ptx::store_relaxed(denominator, float2{x.denominator.max, x.denominator.sum});
  }

  // The children's places follow this one, `apart` floats from each other.
  template <int kMost = Part::kRadix - 1>
  TILEWISE_DEVICE QuadPartial merge_children(const QuadPartial& own, i64 apart,
                                             int children) const {
    if constexpr (kMost > kFewChildren) {
      if (children <= kFewChildren) return merge_children<kFewChildren>(own, apart, children);
    }
    QuadPartial parts[kMost + 1] = {own};
    for (bool blank = true; blank;) {
      HandedQuad child = *this;
      unrolled<kMost>([&](int i) {
        child = {child.output + apart, child.denominator + apart};
        ptx::load_relaxed_if(i < children, parts[i + 1].output, child.output);
        ptx::load_relaxed_if(i < children, parts[i + 1].denominator.max,
                             parts[i + 1].denominator.sum, child.denominator);
      });
      blank = false;
      unrolled<kMost>([&](int i) { blank |= is_blank(parts[i + 1]); });
    }
    return merged(parts);
  }

 private:
  static constexpr u32 kBlank = ~0u;
  static constexpr int kFewChildren = 4;  // Absent children take time too.

  static TILEWISE_DEVICE bool is_blank(const QuadPartial& x) {
    const auto larger = [](float a, float b) {
      return greater(__float_as_uint(a), __float_as_uint(b));
    };
    return greater(greater(larger(x.output.x, x.output.y), larger(x.output.z, x.output.w)),
                   larger(x.denominator.max, x.denominator.sum)) == kBlank;
  }
};

}  // namespace tilewise::serving
