// The CPU back end gives the same bits whatever the threads, the batch or the caller's state.
#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <thread>

#include "checks.h"

namespace tilewise::test {
namespace {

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

}  // namespace
}  // namespace tilewise::test
