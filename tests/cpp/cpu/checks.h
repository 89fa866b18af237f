// Running a call on every instruction set that this processor has, and judging its results.
#pragma once

#include <gtest/gtest.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include "call.h"
#include "cpu/cpu.h"
#include "reference.h"
#include "variants.h"

namespace tilewise::test {

constexpr DType kBFloat16 = DType::kBFloat16;
constexpr DType kTypes[] = {DType::kFloat16, kBFloat16, DType::kFloat32, DType::kFloat64};
constexpr MaskRule kCausal{.right = 0};

inline Call run(Call call, const Variant& variant, int threads = 2) {
  omp_set_num_threads(threads);
  const BackwardProblem problem = call.problem();
  cpu::forward(problem, variant.kernels);
  cpu::backward(problem, variant.kernels);
  return call;
}

inline void for_each_result(const Call& call, const std::function<void(const Call&)>& check) {
  for (const Variant& variant : variants()) {
    SCOPED_TRACE(variant.name + ": " + call.settings.describe());
    check(run(call, variant, 1 + static_cast<int>((call.settings.seed + 1) % 4)));
  }
}

inline void expect_right(const Call& call) {
  const Reference reference(call);
  for_each_result(call, [&](const Call& done) {
    EXPECT_EQ(reference.first_mismatch(done), "");
    EXPECT_TRUE(std::ranges::equal(call.inputs(), done.inputs(), {}, &Array::bytes, &Array::bytes));
  });
}

inline bool same_bits(const Call& a, const Call& b) {
  return std::ranges::equal(a.results(), b.results(), {}, &Array::bytes, &Array::bytes);
}

inline void expect_all(const Array& array, const std::function<double(Index)>& value,
                       double bound = 0) {
  int wrong = 0;
  array.for_each([&](Index i) { wrong += std::abs(array.get(i) - value(i)) <= bound ? 0 : 1; });
  EXPECT_EQ(wrong, 0);
}

}  // namespace tilewise::test
