// The CPU back end on values that are huge, equal, NaN or hard to round.
#include <cmath>

#include "checks.h"

namespace tilewise::test {
namespace {

// Every row gives all its weight to one key, and scores are far too large for their last place.
TEST(Cpu, HugeScoresKeepExactGradients) {
  for (const DType dtype : {kBFloat16, DType::kFloat32, DType::kFloat64}) {
    for (const int queries : {1, 4, 70}) {
      Call call({.dtype = dtype, .queries = {queries}, .keys = {300}, .scale = 1e17});
      call.fill(call.grad_out, call.queries, [](Index) { return 1; });
      for_each_result(call, [&](const Call& done) {
        expect_all(done.grad_q, [](Index) { return 0; });
        expect_all(done.grad_k, [](Index) { return 0; });
        double weights = 0;
        for (int key = 0; key < 300; ++key) weights += done.grad_v.get({0, key, 0, 0});
        EXPECT_EQ(weights, queries);
      });
    }
  }
}

// With one key, lse is a dot product. Plain float32 attention over few keys sums those in several
// chains, and its error is then about half that of one chain.
TEST(Cpu, Float32DotProductsBeatOneChainOfAdditions) {
  for (const int dim : {64, 128, 256}) {
    const Call call(
        {.queries = {150}, .key_heads = 4, .head_dim = dim, .value_dim = 1, .scale = 1});
    for_each_result(call, [&](const Call& done) {
      double squares = 0;
      double chain_squares = 0;
      done.lse.for_each([&](Index i) {
        double exact = 0;
        float chain = 0;
        for (int column = 0; column < dim; ++column) {
          const double term = done.q.get(i.at(column)) * done.k.get({0, 0, i.head, column});
          exact += term;
          chain = static_cast<float>(chain + term);
        }
        squares += std::pow(done.lse.get(i) + done.lse_residual.get(i) - exact, 2);
        chain_squares += std::pow(chain - exact, 2);
      });
      EXPECT_LT(std::sqrt(squares / chain_squares), 0.7);
    });
  }
}

// With equal values dS is zero, unless the rounding of dO . O reaches it.
TEST(Cpu, DeltaFitsTheTileThatHoldsAWholeRow) {
  Call call({.queries = {60}, .keys = {60}, .mask = kCausal});
  call.fill(call.v, call.keys, [&](Index i) { return call.v.get({0, 0, 0, i.column}); });
  for_each_result(
      call, [](const Call& done) { expect_all(done.grad_q, [](Index) { return 0; }, 1e-10); });
}

// One float cannot hold both such a maximum and log(64).
TEST(Cpu, EqualScoresOfAnySizeAverageTheValues) {
  for (const double key : {133120.0, -512.0, -1e30}) {
    for (const int queries : {1, 32}) {
      Call call({.dtype = kBFloat16, .queries = {queries}, .keys = {64}, .scale = 0.3});
      call.fill(call.q, call.queries, [](Index) { return 133120; });
      call.fill(call.k, call.keys, [&](Index) { return key; });
      call.fill(call.v, call.keys, [](Index i) { return i.token; });
      call.fill(call.grad_out, call.queries, [](Index) { return 1; });
      for_each_result(call, [&](const Call& done) {
        expect_all(done.out, [](Index) { return 31.5; });
        expect_all(done.grad_v, [&](Index) { return queries / 64.0; });
      });
    }
  }
}

TEST(Cpu, TheLargestValuesAreAveraged) {
  for (const auto& [dtype, largest] : {std::pair{kBFloat16, 0x1.fep127},
                                       {DType::kFloat32, 0x1.fffffep127},
                                       {DType::kFloat64, 0x1.ffp1023}}) {
    for (const int queries : {1, 70}) {
      Call call({.dtype = dtype,
                 .queries = {queries, 3},
                 .keys = {1100, 5},
                 .packing = Packing::kPacked,
                 .head_dim = 8,
                 .value_dim = 20});
      const Call ordinary = call;
      const auto is_large = [](Index i) { return i.batch == 0 && i.column == 18; };
      call.fill(call.v, call.keys, [&, largest = largest](Index i) {
        return is_large(i) ? -largest
                           : ordinary.v.get(call.keys.index(i.batch, i.token, 0, i.column));
      });
      for (const Variant& variant : variants()) {
        SCOPED_TRACE(variant.name + ": " + call.settings.describe());
        const Call done = run(call, variant);
        const Call expected = run(ordinary, variant);
        EXPECT_EQ(done.lse.bytes(), expected.lse.bytes());
        done.out.for_each([&, largest = largest](Index i) {
          const bool averages = i.token >= 1 && i.token <= queries && i.column == 18;
          ASSERT_NEAR(done.out.get(i), averages ? -largest : expected.out.get(i),
                      averages ? largest * 1e-14 : 0);
        });
      }
    }
  }
}

// Key 7 has the largest score, whichever way they all overflow.
TEST(Cpu, DotProductsBeyondFloat32PickTheirKey) {
  for (const DType dtype : {kBFloat16, DType::kFloat32}) {
    for (const double sign : {1, -1}) {
      for (const int queries : {1, 70}) {
        Call call({.dtype = dtype, .queries = {queries}, .keys = {300}});
        call.fill(call.q, call.queries, [](Index) { return 1e30; });
        call.fill(call.k, call.keys,
                  [&](Index i) { return 1e30 * (2 * sign + (i.token == 7 ? 1 : 0)); });
        for_each_result(call, [&](const Call& done) {
          expect_all(done.out, [&](Index i) { return done.v.get({0, 7, 0, i.column}); });
          expect_all(done.lse, [&](Index) { return sign * 0x1.fffffep127; });
          EXPECT_TRUE(std::isnan(done.grad_v.get({0, 7, 0, 0})));
        });
      }
    }
  }
}

TEST(Cpu, LargestScoreFarAboveTheRest) {
  for (const DType dtype : kTypes) {
    for (const int peak : {0, 150, 299}) {
      for (const int queries : {1, 20}) {
        Call call({.dtype = dtype, .queries = {queries}, .keys = {300}, .head_dim = 16});
        for (int token = 0; token < queries; ++token) call.q.set({0, token, 0, 0}, 8);
        call.k.set({0, peak, 0, 0}, 200);
        expect_right(call);
      }
    }
  }
}

TEST(Cpu, NanReachesOnlyTheRowsThatSeeIt) {
  for (const DType dtype : kTypes) {
    for (const int queries : {4, 40}) {
      Call call(
          {.dtype = dtype, .queries = {queries}, .keys = {1300}, .head_dim = 16, .mask = kCausal});
      call.q.set({0, 0, 0, 3}, NAN);
      call.k.set({0, 1299, 0, 3}, NAN);
      for_each_result(call, [&](const Call& done) {
        for (int token = 0; token < queries; ++token) {
          const bool sees_nan = token == 0 || token == queries - 1;
          EXPECT_EQ(std::isnan(done.out.get({0, token, 0, 9})), sees_nan);
          EXPECT_EQ(std::isnan(done.lse.get({0, token, 0, 0})), sees_nan);
        }
      });
    }
  }
}

TEST(Cpu, KeysThatNoQuerySeesAreNeverRead) {
  for (const int queries : {2, 20}) {
    const MaskRule window{.left = 6, .right = 0, .bottom_right = false, .query_offset = 13};
    Call call(
        {.dtype = kBFloat16, .queries = {queries}, .keys = {60}, .mask = window, .softcap = 3});
    for (Array* array : {&call.k, &call.v}) {
      array->for_each([&](Index i) {
        if (i.token < 7 || i.token >= 13 + queries) array->set(i, NAN);
      });
    }
    expect_right(call);
  }
}

TEST(Cpu, FlatScoresOverManyKeysGiveTheValue) {
  for (const DType dtype : {kBFloat16, DType::kFloat32}) {
    Call call({.dtype = dtype, .queries = {65}, .keys = {20000}, .head_dim = 1, .value_dim = 1});
    call.fill(call.v, call.keys, [](Index) { return 1; });
    for_each_result(call,
                    [](const Call& done) { expect_all(done.out, [](Index) { return 1; }, 1e-6); });
  }
}

// With one key the output is its value, so this tests both conversions on every finite float16.
TEST(Cpu, EveryFloat16Survives) {
  Call call({.dtype = DType::kFloat16, .key_heads = 124, .value_dim = 512});
  call.fill(call.v, call.keys, [](Index i) {
    const int exponent = i.head / 4;
    const int fraction = i.head % 2 * 512 + i.column + (exponent > 0 ? 1024 : 0);
    return std::ldexp(i.head % 4 < 2 ? fraction : -fraction, std::max(exponent, 1) - 25);
  });
  for_each_result(
      call, [](const Call& done) { expect_all(done.out, [&](Index i) { return done.v.get(i); }); });
}

// The mean of two neighbouring values is a tie.
TEST(Cpu, TiesRoundToEven) {
  for (const auto& [dtype, step] : {std::pair{DType::kFloat16, 0x1p-10}, {kBFloat16, 0x1p-7}}) {
    Call call({.dtype = dtype, .keys = {2}, .scale = 0});
    call.fill(call.v, call.keys,
              [step = step](Index i) { return 1 + step * (i.column + i.token); });
    for_each_result(call, [step = step](const Call& done) {
      expect_all(done.out, [&](Index i) { return 1 + step * (i.column + i.column % 2); });
    });
  }
}

}  // namespace
}  // namespace tilewise::test
