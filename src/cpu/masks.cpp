#include "cpu/masks.h"

#include <algorithm>
#include <atomic>
#include <bit>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace tilewise::cpu {
namespace {

constexpr int kWordKeys = VisibleBits::kWordKeys;
constexpr int kMemoKeys = 64;  // No block of keys is smaller.
constexpr u64 kAllLanes = ~u64{0};

int words_of(Interval keys) { return ceil_div(keys.size(), kWordKeys); }

// The bits of `wanted`, in a word whose bit 0 is the key `first`.
u32 bits_of(Interval wanted, int first) {
  const auto below = [](int bit) {
    return static_cast<u32>((u64{1} << clamp(bit, 0, kWordKeys)) - 1);
  };
  return below(wanted.end - first) & ~below(wanted.begin - first);
}

// Bit i says whether byte i is true.
u32 bits_of_bytes(const char* bytes, i64 stride, int count) {
#ifdef __x86_64__
  if (stride == 1 && count >= kWordKeys) {
    const auto zeros = [](const char* from) -> u32 {
      const __m128i sixteen = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
      return _mm_movemask_epi8(_mm_cmpeq_epi8(sixteen, _mm_setzero_si128()));
    };
    return ~(zeros(bytes) | zeros(bytes + 16) << 16);
  }
#endif
  u32 bits = 0;
  for (int i = 0; i < lesser(count, kWordKeys); ++i)
    bits |= (bytes[i * stride] != 0 ? 1U : 0U) << i;
  return bits;
}

Interval blocks_of(const BlockMaskRule& rule, Interval keys) {
  return Interval{keys.begin / rule.block_keys, ceil_div(keys.end, rule.block_keys)}.within(
      {0, rule.key_blocks});
}

}  // namespace

MaskMemo::MaskMemo(const Problem& problem) {
  constexpr double kMaxBytes = 16 << 20;
  if (!problem.mask_tensor && !problem.has_mask_function()) return;
  int varies = 0;
  if (problem.has_mask_function()) {
    const Program& mask = problem.functions->mask;
    varies = mask.steps[mask.value].varies;
  }
  const bool by_sequence = (varies & kByBatch) != 0 || problem.mask_tensor.batch_stride != 0 ||
                           !problem.block_mask.same_across_batch();
  const bool by_head = (varies & kByHead) != 0 || problem.mask_tensor.head_stride != 0 ||
                       !problem.block_mask.same_across_heads();
  const i64 sequences = by_sequence ? problem.batch : 1;
  const i64 heads = by_head ? problem.key_heads : 1;
  const i64 panels = ceil_div<i64>(i64{problem.queries.tokens} * problem.group_size(), kPanelRows);
  panel_stride_ = ceil_div(problem.keys.tokens, kMemoKeys);
  const double bytes = static_cast<double>(sequences * heads) * static_cast<double>(panels) *
                       static_cast<double>(panel_stride_);
  if (sequences * heads >= i64{problem.batch} * problem.key_heads || bytes > kMaxBytes) return;
  head_stride_ = by_head ? panels * panel_stride_ : 0;
  sequence_stride_ = by_sequence ? heads * panels * panel_stride_ : 0;
  states_.resize(static_cast<std::size_t>(bytes));
}

MaskMemo::State* MaskMemo::find(const Group& group, RowRange rows, int key) {
  if (states_.empty()) return nullptr;
  return &states_[group.sequence * sequence_stride_ + group.key_head * head_stride_ +
                  rows.first / kPanelRows * panel_stride_ + key / kMemoKeys];
}

template <class Real>
Masks<Real>::Masks(const Problem& problem, const Kernels<Real>& kernels, MaskMemo& memo,
                   Scratch& scratch)
    : problem_(problem),
      kernels_(kernels),
      memo_(memo),
      bits_(*scratch.take<VisibleBits>(1)),
      function_bits_(*scratch.take<VisibleBits>(1)) {
  if (!problem.has_mask_function()) return;
  const Program& program = problem.functions->mask;
  Interpreter<Real>& function = function_.emplace(problem, program, kernels, scratch);
  function.store_bits(function.step(program.value), function_bits_);
}

template <class Real>
void Masks<Real>::start(Panel<Real>& panel) const {
  const BlockMaskRule& rule = problem_.block_mask;
  if (!rule || rule.key_blocks == 0) return;
  std::array<std::pair<int, int>, kPanelRows> head_and_row;
  panel.group.for_each_row(panel.rows, [&](int lane, int token, int head) {
    head_and_row[lane] = {rule.same_across_heads() ? 0 : head, token / rule.block_queries};
  });

  std::fill_n(panel.blocks, rule.key_blocks, BlockLanes{});
  Interval kept{rule.key_blocks, 0};
  for (u64 left = kAllLanes >> (kPanelRows - panel.rows.count); left != 0;) {
    const auto [head, row] = head_and_row[std::countr_zero(left)];
    u64 lanes = 0;
    for (int lane = 0; lane < panel.rows.count; ++lane) {
      if (head_and_row[lane] == std::pair(head, row)) lanes |= u64{1} << lane;
    }
    left &= ~lanes;
    rule.for_each_block(panel.group.sequence, head, row, [&](int block, BlockState state) {
      panel.blocks[block].kept |= lanes;
      if (state == BlockState::kFull || !function_) panel.blocks[block].full |= lanes;
      kept = {lesser(kept.begin, block), greater(kept.end, block + 1)};
    });
  }
  panel.keys_of_any =
      panel.keys_of_any.within({kept.begin * rule.block_keys, kept.end * rule.block_keys});
}

template <class Real>
Interval Masks<Real>::visible(const Panel<Real>& panel, Interval keys, int granule) {
  MaskMemo::State state = state_of_blocks(panel, keys);
  MaskMemo::State* remembered = memo_.find(panel.group, panel.rows, keys.begin);
  if (state == MaskMemo::kUnknown && remembered != nullptr) {
    state = std::atomic_ref(*remembered).load(std::memory_order_relaxed);
  }
  is_full_ = state == MaskMemo::kFull;
  if (state != MaskMemo::kUnknown) return is_full_ ? keys : Interval{};

  const Interval seen = find_bits(panel, keys);
  if (remembered != nullptr && (is_full_ || seen.empty())) {
    std::atomic_ref(*remembered)
        .store(is_full_ ? MaskMemo::kFull : MaskMemo::kEmpty, std::memory_order_relaxed);
  }
  return widen(seen, granule);
}

// What can be told without looking at single pairs.
template <class Real>
MaskMemo::State Masks<Real>::state_of_blocks(const Panel<Real>& panel, Interval keys) const {
  bool full = !function_;
  if (problem_.block_mask) {
    const Interval blocks = blocks_of(problem_.block_mask, keys);
    BlockLanes lanes{.kept = 0, .full = kAllLanes};
    for (int block = blocks.begin; block < blocks.end; ++block) {
      lanes = {lanes.kept | panel.blocks[block].kept, lanes.full & panel.blocks[block].full};
    }
    if (lanes.kept == 0) return MaskMemo::kEmpty;
    full = lanes.full == kAllLanes;
  }
  full = full && !problem_.mask_tensor && panel.rows.count == kPanelRows;
  return full && panel.keys_of_all.contains(keys) ? MaskMemo::kFull : MaskMemo::kUnknown;
}

// Gives the first and the last key that any lane sees. Lanes with no query see nothing.
template <class Real>
Interval Masks<Real>::find_bits(const Panel<Real>& panel, Interval keys) {
  first_key_ = keys.begin;
  for (int word = 0; word < words_of(keys); ++word) {
    u32* lanes = bits_.words[word];
    const int first = keys.begin + word * kWordKeys;
    std::fill_n(lanes, kPanelRows, 0);
    std::fill_n(lanes, panel.rows.count, bits_of(keys, first));
    if (panel.keys_of_all.contains(keys)) continue;
    for (int lane = 0; lane < panel.rows.count; ++lane) {
      lanes[lane] &= bits_of({panel.lanes.first_key[lane], panel.lanes.end_key[lane]}, first);
    }
  }
  if (problem_.block_mask) and_blocks(panel, keys, &BlockLanes::kept, bits_);
  if (problem_.mask_tensor) and_tensor(panel, keys);
  if (function_) and_function(panel, keys);

  Interval seen{keys.end, keys.begin};
  is_full_ = true;
  for (int word = 0; word < words_of(keys); ++word) {
    const int first = keys.begin + word * kWordKeys;
    u32 of_any = 0;
    u32 of_all = ~0U;
    for (const u32 bits : bits_.words[word]) {
      of_any |= bits;
      of_all &= bits;
    }
    is_full_ = is_full_ && of_all == bits_of(keys, first);
    if (of_any == 0) continue;
    seen = {lesser(seen.begin, first + std::countr_zero(of_any)),
            first + kWordKeys - std::countl_zero(of_any)};
  }
  return seen;
}

template <class Real>
void Masks<Real>::and_blocks(const Panel<Real>& panel, Interval keys, u64 BlockLanes::* lanes,
                             VisibleBits& bits) const {
  const int size = problem_.block_mask.block_keys;
  for (int word = 0; word < words_of(keys); ++word) {
    const int first = keys.begin + word * kWordKeys;
    const Interval blocks = blocks_of(problem_.block_mask, {first, first + kWordKeys});
    for (int block = blocks.begin; block < blocks.end; ++block) {
      const u32 others = ~bits_of({block * size, (block + 1) * size}, first);
      for (u64 blind = ~(panel.blocks[block].*lanes); blind != 0; blind &= blind - 1) {
        bits.words[word][std::countr_zero(blind)] &= others;
      }
    }
  }
}

template <class Real>
void Masks<Real>::and_tensor(const Panel<Real>& panel, Interval keys) {
  const ScoreView mask = problem_.mask_tensor;
  keys.end = lesser(keys.end, panel.group.keys.length);
  for (int word = 0; word < words_of(keys); ++word) {
    const int first = keys.begin + word * kWordKeys;
    const char* latest = nullptr;
    u32 bits = 0;
    panel.group.for_each_row(panel.rows, [&](int lane, int token, int head) {
      const char* row = address(mask, panel.group.sequence, head, token, first);
      if (row != latest) bits = bits_of_bytes(row, mask.key_stride, keys.end - first);
      latest = row;
      bits_.words[word][lane] &= bits;
    });
  }
}

// The function sets its bits on top of those of the full blocks.
template <class Real>
void Masks<Real>::and_function(const Panel<Real>& panel, Interval keys) {
  const int words = words_of(keys);
  for (int word = 0; word < words; ++word) {
    std::ranges::fill(function_bits_.words[word], problem_.block_mask ? ~0U : 0U);
  }
  if (problem_.block_mask) and_blocks(panel, keys, &BlockLanes::full, function_bits_);
  if (function_) function_->run(panel, keys, panel.rows.count);
  for (int word = 0; word < words; ++word) {
    for (int lane = 0; lane < kPanelRows; ++lane) {
      bits_.words[word][lane] &= function_bits_.words[word][lane];
    }
  }
}

template <class Real>
void Masks<Real>::hide(const ScoreTile<Real>& tile, Interval keys) const {
  if (!is_full_) kernels_.hide(tile, bits_, keys.begin - first_key_);
}

template class Masks<float>;
template class Masks<double>;

}  // namespace tilewise::cpu
