// A call's keys, scattered into a cache, must give the results of the keys themselves.
#include <gtest/gtest.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "reference.h"
#include "variants.h"

namespace tilewise::test {
namespace {

bool is_same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

// Quarter turns and powers of two are exact, so the call's own q, k and v can be what comes out of
// the rotation and the float8.
class Cached {
 public:
  Cached(Call& call, Random& random) : call_(call), settings_(call.settings) {
    is_float8_ = size_of(settings_.dtype) == 2 && random() % 2 == 0;
    choose_slots(random);
    choose_rotation(random);
    for (Array& descale : descales_) {
      descale = Array(DType::kFloat32, {settings_.batch(), 1, settings_.key_heads, 1});
      descale.for_each(
          [&](Index i) { descale.set(i, is_float8_ ? one_of(random, {0.25, 1.0, -2.0}) : 1); });
    }
    fill(0, call.k, settings_.head_dim, random);
    fill(1, call.v, settings_.value_dim, random);
    q_ = call.q;
    call.fill(q_, call.queries, [&](Index i) {
      const int position = lengths_[i.batch] + (rotary_.queries_advance ? i.token : 0);
      return unrotated(call.q, call.queries.index(i.batch, i.token, i.head, i.column), position);
    });
  }

  Problem problem() {
    Problem p = call_.problem();  // NOLINT(cppcoreguidelines-slicing)
    const auto indices = [](const std::vector<int>& values) { return Indices{values.data(), 1}; };
    p.keys = {.tokens = columns_ * page_size_,
              .lengths = indices(lengths_),
              .left_padding = indices(padding_),
              .entries = indices(entries_),
              .entry_count = settings_.batch()};
    if (paged_)
      p.keys.pages = {indices(pages_), columns_, page_size_, static_cast<int>(pages_.size())};
    p.keys.appended = {offsets_.back(), indices(offsets_)};
    p.q = q_.view();
    p.k = caches_[0].view();
    p.v = caches_[1].view();
    p.key_dtype = p.k.dtype;
    p.new_k = news_[0].view();
    p.new_v = news_[1].view();
    if (is_float8_) {
      p.k_descale = descales_[0].view();
      p.v_descale = descales_[1].view();
    }
    p.rotary = rotary_;
    p.rotary.cos = cos_.view();
    p.rotary.sin = sin_.view();
    p.key_splits = static_cast<int>(settings_.seed % 3);
    return p;
  }

  bool only_the_new_slots_changed() const {
    return std::ranges::equal(caches_, filled_, [](const Array& got, const Array& wanted) {
      bool same = got.gaps_are_untouched();
      got.for_each([&](Index i) { same = same && is_same(got.get(i), wanted.get(i)); });
      return same;
    });
  }

 private:
  void choose_slots(Random& random) {
    const int capacity = std::ranges::max(settings_.keys) + 9;
    paged_ = random() % 3 > 0;
    page_size_ = paged_ ? one_of(random, {1, 5, 16, 256}) : capacity;
    columns_ = ceil_div(capacity, page_size_);
    const auto shuffled = [&](int count) {
      std::vector<int> numbers(count);
      std::iota(numbers.begin(), numbers.end(), 0);
      std::ranges::shuffle(numbers, random);
      return numbers;
    };
    entries_ = shuffled(settings_.batch());
    pages_ = shuffled(columns_ * settings_.batch());
    for (const int keys : settings_.keys) {
      const int appended = between(random, 0, std::min(keys, 20));
      padding_.push_back(between(random, 0, 9));
      lengths_.push_back(padding_.back() + keys - appended);
      offsets_.push_back(offsets_.back() + appended);
    }
  }

  void choose_rotation(Random& random) {
    rotary_ = {.pairs = random() % 2 == 0 ? 0 : between(random, 0, settings_.head_dim / 2),
               .table_rows = std::ranges::max(lengths_) + std::ranges::max(settings_.queries) + 20,
               .interleaved = random() % 2 == 0,
               .queries_advance = random() % 2 == 0};
    cos_ = sin_ = Array(one_of(random, {settings_.dtype, DType::kFloat32, DType::kFloat64}),
                        {1, rotary_.table_rows, 1, rotary_.pairs});
    cos_.for_each([&](Index i) {
      const auto [cos, sin] =
          one_of<std::array<int, 2>>(random, {{1, 0}, {0, 1}, {-1, 0}, {0, -1}});
      cos_.set(i, cos);
      sin_.set(i, sin);
    });
  }

  double unrotated(const Array& array, Index i, int position) const {
    const int pairs = rotary_.pairs;
    if (i.column >= 2 * pairs) return array.get(i);
    const int pair = rotary_.interleaved ? i.column / 2 : i.column % pairs;
    const int first = rotary_.interleaved ? 2 * pair : pair;
    const double a = array.get(i.at(first));
    const double b = array.get(i.at(first + (rotary_.interleaved ? 1 : pairs)));
    const double cos = cos_.get({0, position, 0, pair});
    const double sin = sin_.get({0, position, 0, pair});
    return i.column == first ? a * cos + b * sin : b * cos - a * sin;
  }

  // Side 0 is k, and side 1 is v.
  void fill(int side, Array& rows, int dim, Random& random) {
    const auto strides = static_cast<Strides>(settings_.odd_strides ? random() % 4 : 0);
    const int heads = settings_.key_heads;
    caches_[side] = filled_[side] =
        Array(is_float8_ ? DType::kFloat8E4M3 : settings_.dtype,
              {static_cast<int>(pages_.size()), page_size_, heads, dim}, strides);
    news_[side] = Array(settings_.dtype, {1, offsets_.back(), heads, dim}, strides);
    const auto own = [&](Index i) { return call_.keys.index(i.batch, i.token, i.head, i.column); };
    const auto slot_of = [&](Index i) -> Index {
      const int slot = padding_[i.batch] + i.token;
      const int entry = entries_[i.batch];
      return {paged_ ? pages_[entry * columns_ + slot / page_size_] : entry, slot % page_size_,
              i.head, i.column};
    };
    call_.fill(rows, call_.keys, [&](Index i) {
      const double descale = descales_[side].get({i.batch, 0, i.head, 0});
      filled_[side].set(slot_of(i), rows.get(own(i)) / descale);
      return filled_[side].get(slot_of(i)) * descale;
    });
    call_.fill(rows, call_.keys, [&](Index i) {
      const int slot = padding_[i.batch] + i.token;
      const double value = rows.get(own(i));
      if (slot < lengths_[i.batch]) {
        caches_[side].set(slot_of(i), filled_[side].get(slot_of(i)));
      } else {
        news_[side].set({0, offsets_[i.batch] + slot - lengths_[i.batch], i.head, i.column},
                        side == 0 ? unrotated(rows, own(i), slot) : value);
      }
      return value;
    });
  }

  Call& call_;
  const Settings& settings_;
  bool is_float8_ = false;
  bool paged_ = false;
  int page_size_ = 0;
  int columns_ = 0;
  std::vector<int> entries_, pages_, padding_, lengths_;
  std::vector<int> offsets_ = {0};
  RotaryRule rotary_;
  Array q_, cos_, sin_;
  std::array<Array, 2> descales_, caches_, filled_, news_;
};

TEST(CpuServing, RandomCachesWithAllOptions) {
  for (int i = 0; i < random_cases() / 3 && !HasFailure(); ++i) {
    const int seed = first_seed() + i;
    Settings settings = Settings::random(seed + 1'000'000);
    settings.masks = {};
    settings.qv = seed % 4 == 0;
    settings.forward_only = true;
    if (seed % 3 == 0) settings.key_heads += 2;
    if (settings.value_dim > 128 && settings.qv) settings.head_dim = kMaxLatentDim;
    Call call(settings);
    Random random(seed);
    const Cached before(call, random);
    const Reference reference(call);
    const Call unrun = call;
    for (const Variant& variant : variants()) {
      SCOPED_TRACE(variant.name + ": " + settings.describe());
      call = unrun;
      Cached cached = before;
      omp_set_num_threads(1 + seed % 3);
      cpu::forward(cached.problem(), variant.kernels);
      EXPECT_EQ(reference.first_mismatch(call), "");
      EXPECT_TRUE(cached.only_the_new_slots_changed());
    }
  }
}

// With one key the output is its value.
TEST(CpuServing, EveryFloat8IsRead) {
  for (const int queries : {1, 20}) {
    Call call({.dtype = DType::kBFloat16, .queries = {queries}, .value_dim = 256});
    Array k(DType::kFloat8E4M3, {1, 1, 1, 64});
    Array v(DType::kFloat8E4M3, {1, 1, 1, 256});
    k.for_each([&](Index i) { k.set(i, 0); });
    auto* bytes = static_cast<unsigned char*>(v.view().data);
    std::iota(bytes, bytes + 256, 0);
    Problem problem = call.problem();  // NOLINT(cppcoreguidelines-slicing)
    problem.k = k.view();
    problem.v = v.view();
    for (const Variant& variant : variants()) {
      cpu::forward(problem, variant.kernels);
      v.for_each([&](Index i) {
        EXPECT_TRUE(is_same(call.out.get(i), v.get(i))) << variant.name << ' ' << i.column;
      });
    }
  }
}

TEST(CpuServing, MergingWeighsPartsAndSkipsEmptyOnes) {
  constexpr DType kTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};
  for (const DType from : kTypes) {
    for (const DType to : kTypes) {
      // The parts have weights of 1, 0 and 3. Token 1 has only empty ones.
      Array parts(from, {3, 2, 2, 21}, Strides::kGappedAndUnaligned);
      Array lses(statistics_type(from), {3, 2, 2, 1});
      const auto is_empty = [](Index i) { return i.batch == 1 || i.token == 1; };
      parts.for_each(
          [&](Index i) { parts.set(i, is_empty(i) ? NAN : i.column + i.head + 2 * i.batch); });
      lses.for_each([&](Index i) { lses.set(i, is_empty(i) ? -HUGE_VAL : std::log(1 + i.batch)); });
      Array out(to, {1, 2, 2, 21}, Strides::kReversed);
      Array lse(statistics_type(from), {1, 2, 2, 1});
      cpu::merge({.device = {},
                  .parts = 3,
                  .batch = 1,
                  .tokens = 2,
                  .heads = 2,
                  .dim = 21,
                  .part_out = parts.view(),
                  .part_lse = lses.view(),
                  .out_part_stride = parts.view().batch_stride,
                  .lse_part_stride = lses.view().batch_stride,
                  .out = out.view(),
                  .lse = lse.view()},
                 variants().back().kernels);
      out.for_each([&](Index i) {
        EXPECT_NEAR(out.get(i), i.token == 1 ? 0 : i.column + i.head + 3, 1e-5);
      });
      EXPECT_NEAR(lse.get({0, 0, 1, 0}), std::log(4), 1e-6);
      EXPECT_EQ(lse.get({0, 1, 1, 0}), -HUGE_VAL);
      EXPECT_TRUE(out.gaps_are_untouched() && lse.gaps_are_untouched());
    }
  }
}

}  // namespace
}  // namespace tilewise::test
