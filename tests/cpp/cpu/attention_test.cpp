// The CPU back end against float64, on every instruction set that this processor has.
#include <gtest/gtest.h>
#include <omp.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <thread>

#include "call.h"
#include "cpu/cpu.h"
#include "reference.h"
#include "variants.h"

namespace tilewise::test {
namespace {

constexpr DType kBFloat16 = DType::kBFloat16;
constexpr DType kTypes[] = {DType::kFloat16, kBFloat16, DType::kFloat32, DType::kFloat64};
constexpr MaskRule kCausal{.right = 0};

Call run(Call call, const Variant& variant, int threads = 2) {
  omp_set_num_threads(threads);
  const BackwardProblem problem = call.problem();
  cpu::forward(problem, variant.kernels);
  cpu::backward(problem, variant.kernels);
  return call;
}

void for_each_result(const Call& call, const std::function<void(const Call&)>& check) {
  for (const Variant& variant : variants()) {
    SCOPED_TRACE(variant.name + ": " + call.settings.describe());
    check(run(call, variant, 1 + static_cast<int>((call.settings.seed + 1) % 4)));
  }
}

void expect_right(const Call& call) {
  const Reference reference(call);
  for_each_result(call, [&](const Call& done) {
    EXPECT_EQ(reference.first_mismatch(done), "");
    EXPECT_TRUE(std::ranges::equal(call.inputs(), done.inputs(), {}, &Array::bytes, &Array::bytes));
  });
}

bool same_bits(const Call& a, const Call& b) {
  return std::ranges::equal(a.results(), b.results(), {}, &Array::bytes, &Array::bytes);
}

void expect_all(const Array& array, const std::function<double(Index)>& value, double bound = 0) {
  int wrong = 0;
  array.for_each([&](Index i) { wrong += std::abs(array.get(i) - value(i)) <= bound ? 0 : 1; });
  EXPECT_EQ(wrong, 0);
}

TEST(Cpu, RandomCombinationsOfAllOptions) {
  for (int i = 0; i < random_cases() && !HasFailure(); ++i) {
    expect_right(Call(Settings::random(first_seed() + i)));
  }
  for (const Variant& variant : variants()) std::cout << variant.name << ' ';
  std::cout << "ran " << random_cases() << " cases\n";
}

// Dropout's scale multiplies what is lost of tiny weights, and no longer cancels their rounding.
TEST(Cpu, HeavyDropout) {
  for (const int seed : {931, 1949, 2298, 10282, 10881}) expect_right(Call(Settings::random(seed)));
}

// Unmasked tiles of usual sizes. A large scale makes their maxima move.
TEST(Cpu, WholeTiles) {
  for (const int dim : {32, 96}) {
    for (const double scale : {0.1, 1.0}) {
      expect_right(Call({.dtype = kBFloat16,
                         .queries = {64},
                         .keys = {288},
                         .head_dim = dim,
                         .value_dim = dim,
                         .scale = scale,
                         .dropout = dim == 32 ? 0.2 : 0}));
    }
  }
}

// On AMX, each of these tiles first tries the maximum that it has, or 0. Here that is right, then
// too low, and too high from the start.
TEST(Cpu, ScoresFarFromTheirFirstReference) {
  for (const DType dtype : {kBFloat16, DType::kFloat16, DType::kFloat32}) {
    for (const auto& [first, later] : {std::pair{0, 15}, {0, 40}, {-9, -9}, {-60, -50}, {50, 0}}) {
      Call call({.dtype = dtype, .queries = {40}, .keys = {544}, .head_dim = 4, .value_dim = 4});
      for (int token = 0; token < 40; ++token) call.q.set({0, token, 0, 0}, 8);
      for (int key = 0; key < 544; ++key) call.k.set({0, key, 0, 0}, key < 256 ? first : later);
      expect_right(call);
    }
  }
}

// With one thread, as many groups of few rows share a panel as its 64 lanes hold.
TEST(Cpu, DecodingFillsAPanelWithHeads) {
  for (const DType dtype : kTypes) {
    for (const auto& [queries, group_size] : {std::pair{1, 1}, {1, 5}, {2, 4}}) {
      for (const bool qv : {false, true}) {
        const Call call({.dtype = dtype,
                         .queries = {queries},
                         .keys = {5},
                         .key_heads = 64 / (queries * group_size),
                         .group_size = group_size,
                         .qv = qv,
                         .forward_only = true});
        const Reference reference(call);
        for (const Variant& variant : variants()) {
          SCOPED_TRACE(variant.name + ": " + call.settings.describe());
          Call done = call;
          omp_set_num_threads(1);
          cpu::forward(done.problem(), variant.kernels);
          EXPECT_EQ(reference.first_mismatch(done), "");
        }
      }
    }
  }
}

// The head sizes take every width of the output's registers, and a part of a vector.
TEST(Cpu, DecodingOneQueryForEachHeadWithHeadsFirst) {
  for (const DType dtype : kTypes) {
    for (const auto& [keys, dim] : {std::pair{3, 250}, {131, 72}, {300, 5}}) {
      Call call(
          {.dtype = dtype, .keys = {keys}, .key_heads = 3, .head_dim = dim, .value_dim = dim});
      for (Array* array : {&call.k, &call.v}) {
        Array moved(dtype, array->shape(), Strides::kHeadsFirst);
        call.fill(moved, call.keys, [&](Index i) { return array->get(i); });
        *array = moved;
      }
      expect_right(call);
    }
  }
}

// Tiles that are empty, full and mixed, shared by several heads, and a bias of more than one task.
TEST(Cpu, MasksOverManyTiles) {
  for (u64 seed = 0; seed < 6; ++seed) {
    const int block = seed % 3 == 2 ? 128 : 0;
    const MaskSettings masks{seed % 3 == 0, seed % 2 == 0, block, block, seed % 3 > 0};
    expect_right(Call({.dtype = seed < 3 ? kBFloat16 : DType::kFloat32,
                       .queries = {270},
                       .keys = {530},
                       .key_heads = 2,
                       .head_dim = 4,
                       .value_dim = 4,
                       .masks = masks,
                       .seed = seed}));
  }
}

TEST(Cpu, HiddenBlocksAreNeverRead) {
  for (const int queries : {2, 70}) {
    Call call({.dtype = kBFloat16,
               .queries = {queries},
               .keys = {384},
               .masks = {.block_queries = 128, .block_keys = 128}});
    Masking& masking = call.masking;
    masking.has_lists = false;
    for (Array* array : {&masking.grid, &masking.blocks}) {
      array->for_each([&](Index i) { array->set(i, i.column == 1 ? 0 : 1); });
    }
    for (Array* array : {&call.k, &call.v}) {
      call.fill(*array, call.keys,
                [&](Index i) { return i.token / 128 == 1 ? NAN : array->get(i); });
    }
    expect_right(call);
  }
}

TEST(Cpu, EmptyAxes) {
  for (const Packing packing : {Packing::kDense, Packing::kPacked}) {
    expect_right(Call({.queries = {}, .keys = {}, .packing = packing, .sinks = true}));
    expect_right(Call({.queries = {0}, .keys = {5}, .packing = packing, .sinks = true}));
    expect_right(Call({.queries = {20}, .keys = {0}, .packing = packing, .sinks = true}));
    expect_right(Call({.queries = {20}, .keys = {5}, .packing = packing, .group_size = 0}));
    for (const int queries : {1, 20}) {
      expect_right(Call({.dtype = kBFloat16,
                         .queries = {queries},
                         .keys = {5},
                         .packing = packing,
                         .value_dim = 0,
                         .grad_lse = true}));
    }
  }
}

// These reach whole and shared groups, bands, tiles of each size, key splits and runs of key heads.
TEST(Cpu, BitsDoNotDependOnThreads) {
  const Settings cases[] = {
      {.queries = {700}, .keys = {700}, .mask = kCausal, .dropout = 0.1, .sinks = true},
      {.queries = {600}, .keys = {600}, .group_size = 3, .mask = {.left = 90, .right = 7}},
      {.queries = {130, 0, 400, 2},
       .keys = {130, 9, 300, 900},
       .packing = Packing::kPacked,
       .key_heads = 3,
       .mask = kCausal,
       .sinks = true},
      {.queries = {400}, .keys = {150}, .mask = {.left = 20, .bottom_right = false}},
      {.queries = {400}, .keys = {150}, .key_heads = 5, .mask = kCausal},
      {.queries = {300}, .keys = {130}, .key_heads = 2},
      {.queries = {90}, .keys = {90}, .group_size = 9, .mask = kCausal},
      {.queries = {600, 600}, .keys = {0, 70}, .packing = Packing::kPacked},
      {.queries = {550}, .keys = {21}, .key_heads = 7, .dropout = 0.1},
      {.queries = {140}, .keys = {300}, .mask = {.left = 30, .right = 0}},
      {.queries = {140}, .keys = {300}, .mask = {.chunk = 64, .bottom_right = false}},
      {.queries = {1}, .keys = {1100}, .key_heads = 5, .group_size = 4},
      {.queries = {12}, .keys = {2500}, .group_size = 2, .mask = kCausal},
      {.queries = {300, 300},
       .keys = {140, 140},
       .group_size = 2,
       .masks = {.tensor = true, .bias = true, .score_function = true},
       .seed = 1},
      {.queries = {2},
       .keys = {700},
       .key_heads = 6,
       .group_size = 2,
       .masks = {.bias = true, .block_queries = 1, .block_keys = 50}}};
  for (Settings settings : cases) {
    for (const DType dtype : {kBFloat16, DType::kFloat32}) {
      settings.dtype = dtype;
      settings.head_dim = settings.value_dim = 16;
      const Call call(settings);
      const Reference reference(call);
      for (const Variant& variant : variants()) {
        SCOPED_TRACE(variant.name + ": " + settings.describe());
        const Call alone = run(call, variant, 1);
        EXPECT_EQ(reference.first_mismatch(alone), "");
        for (const int threads : {2, 7}) EXPECT_TRUE(same_bits(alone, run(call, variant, threads)));
      }
    }
  }
}

// Three threads have eight long tiles, so the one that is left over takes a part of another's.
TEST(Cpu, BitsDoNotDependOnWhoFinishesATile) {
  const Call call({.dtype = kBFloat16,
                   .queries = {1024},
                   .keys = {2100},
                   .packing = Packing::kPacked,
                   .head_dim = 16,
                   .value_dim = 16,
                   .forward_only = true});
  const auto forward = [&](int threads) {
    Call done = call;
    omp_set_num_threads(threads);
    cpu::forward(done.problem());
    return done;
  };
  EXPECT_TRUE(same_bits(forward(1), forward(3)));
}

TEST(Cpu, BitsDoNotDependOnBatchMates) {
  for (const int queries : {1, 100}) {
    const Call alone({.queries = {queries}, .keys = {600}, .packing = Packing::kPacked});
    Call among({.queries = {queries, 70, 3}, .keys = {600, 20, 900}, .packing = Packing::kPacked});
    const auto first_rows = [&](const Array& array, int tokens, auto visit) {
      array.for_each([&](Index i) { i.token <= tokens ? visit(i) : void(); });
    };
    first_rows(alone.q, queries, [&](Index i) { among.q.set(i, alone.q.get(i)); });
    first_rows(alone.k, 600, [&](Index i) { among.k.set(i, alone.k.get(i)); });
    first_rows(alone.v, 600, [&](Index i) { among.v.set(i, alone.v.get(i)); });
    const Call a = run(alone, variants().back());
    const Call b = run(among, variants().back());
    first_rows(a.out, queries, [&](Index i) { ASSERT_EQ(a.out.get(i), b.out.get(i)); });
  }
}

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

TEST(Cpu, KeepsAndIgnoresTheCallersRoundingMode) {
  const Call call({.queries = {70}, .keys = {70}, .scale = 0.3});
  const Call nearest = run(call, variants().back());
  std::fesetround(FE_UPWARD);
  const Call upward = run(call, variants().back());
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
  EXPECT_TRUE(same_bits(nearest, upward));
}

TEST(Cpu, RunsFromSeveralThreadsAtOnce) {
  const Call call({.dtype = kBFloat16, .queries = {200}, .keys = {200}});
  const Call expected = run(call, variants().back());
  std::vector<std::jthread> callers;
  for (int i = 0; i < 3; ++i) {
    callers.emplace_back([&] { EXPECT_TRUE(same_bits(expected, run(call, variants().back()))); });
  }
}

TEST(Cpu, RunsInAForkedChild) {
  const Call call({.queries = {600}, .keys = {600}});
  const Call expected = run(call, variants().back());
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(same_bits(expected, run(call, variants().back())) ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(Cpu, TheInstructionSetCanBeLimited) {
  for (const auto& set : cpu::instruction_sets()) {
    const auto& chosen = cpu::choose_instruction_set(set.name);
    EXPECT_TRUE(chosen.available());
    EXPECT_TRUE(set.available() ? &chosen == &set : &chosen < &set);
  }
  EXPECT_TRUE(cpu::choose_instruction_set("").available());
  EXPECT_THROW(cpu::choose_instruction_set("avx3"), ValueError);
}

}  // namespace
}  // namespace tilewise::test
