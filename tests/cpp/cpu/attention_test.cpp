// The CPU back end's options and shapes against float64, on every instruction set.
#include "checks.h"

namespace tilewise::test {
namespace {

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
