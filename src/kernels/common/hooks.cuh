// What happens to a block of dot products on its way to the softmax. A hook that is off costs
// nothing. The backward works on transposed blocks, so rows may be keys and columns queries.
#pragma once

#include "kernels/common/fragment.cuh"
#include "kernels/parameters.h"
#include "rules/blocks.h"
#include "rules/scores.h"

namespace tilewise {

// An element of a tensor of any float type.
TILEWISE_DEVICE float read_float(const View& view, int batch, int head) {
  if (view.dtype == DType::kFloat32) return *view.row<float>(batch, 0, head);
  if (view.dtype == DType::kFloat64) return static_cast<float>(*view.row<double>(batch, 0, head));
  const u16 bits = *view.row<u16>(batch, 0, head);
  return view.dtype == DType::kFloat16 ? ptx::widen<DType::kFloat16>(bits)
                                       : ptx::widen<DType::kBFloat16>(bits);
}

TILEWISE_DEVICE DropoutTickets dropout_tickets(const ScoreParameters& p, int sequence, int head) {
  return {p.dropout, static_cast<u64>(p.dropout_state[0]), static_cast<u64>(p.dropout_state[1]),
          sequence, head};
}

// Elements `column` and `column + 1` of an array are read together.
template <class T>
TILEWISE_DEVICE T lane_element(const T* array, int column) {
  struct alignas(2 * sizeof(T)) Pair {
    T elements[2];
  };
  const Pair pair = reinterpret_cast<const Pair*>(array + lane_column())[column / 2];
  return pair.elements[column % 2];
}

enum class Rows { kQueries, kKeys };

// Which of a lane's scores in a block are visible: a bit for each slot of each row.
template <int kColumns>
struct BlockMask {
  static constexpr int kWords = ceil_div(kColumns / 4, 32);
  bool partial;
  PerRow<u32> words[kWords];  // Set only for a partial block.

  TILEWISE_DEVICE void hide(Fragment<kColumns>& s) const {
    if (!partial) return;
    for_both_rows([&](int r) {
      s.each([&](float& x, Place at) {
        if (at.row() == r && (words[at.slot() / 32][r] & 1u << at.slot() % 32) == 0)
          x = -ptx::kInfinity;
      });
    });
  }
};

template <Variant kVariant, Rows kRows>
class ScoreHooks {
 public:
  TILEWISE_DEVICE explicit ScoreHooks(const ScoreParameters& parameters) : p_(parameters) {}

  // For a warp whose 16 rows start at `first_row`.
  TILEWISE_DEVICE void set_rows(const Visibility& visibility, int sequence, int head,
                                int first_row) {
    visibility_ = &visibility;
    first_row_ = first_row;
    set_head(sequence, head);
    if constexpr (kVariant.dropout) {
      const DropoutTickets tickets = dropout_tickets(p_, sequence, head);
      for_both_rows([&](int r) {
        tickets_[r] =
            kRows == Rows::kQueries ? tickets.query(row_position(r)) : tickets.key(row_position(r));
      });
    }
  }

  TILEWISE_DEVICE void set_head(int sequence, int head) {
    if constexpr (kVariant.alibi) {
      alibi_slope_ = __fdividef(read_float(p_.alibi_slopes, sequence, head), p_.unit);
    }
  }

  // It needs no scores, so it can be worked out while they are computed.
  template <int kColumns>
  TILEWISE_DEVICE BlockMask<kColumns> mask_of(Block block) const {
    BlockMask<kColumns> mask;
    mask.partial = block.partial;
    if (!block.partial) return mask;
    // The lanes of a quad share out its two rows.
    const Interval own = columns_of(row(ptx::lane() % 2));
    for_both_rows([&](int r) {
      const int begin = slots_before(__shfl_sync(ptx::kWholeWarp, own.begin, r, 2) - block.begin);
      const int end = slots_before(__shfl_sync(ptx::kWholeWarp, own.end, r, 2) - block.begin);
      unrolled<BlockMask<kColumns>::kWords>([&](int word) {
        mask.words[word][r] = low_bits(end - 32 * word) & ~low_bits(begin - 32 * word);
      });
    });
    return mask;
  }

  // Turns dot products into scores, in units of ScoreParameters::unit.
  // Softcap's derivative goes to `on_slope(slope, place)`.
  template <int kColumns, class OnSlope>
  TILEWISE_DEVICE void apply(Fragment<kColumns>& s, Block block, OnSlope on_slope) const {
    if constexpr (kVariant.softcap) {
      s.each([&](float& x, Place at) {
        const Capped<float> capped = softcap(ptx::tanh(x * p_.dot_factor), 1.0f);
        x = capped.score;
        on_slope(capped.slope, at);
      });
    } else if constexpr (kVariant.prescale) {
      s.scale_rows({p_.dot_factor, p_.dot_factor});
    }
    if constexpr (kVariant.alibi) add_alibi(s, block);
  }

  template <int kColumns>
  TILEWISE_DEVICE void apply(Fragment<kColumns>& s, Block block) const {
    apply(s, block, [](float, Place) {});
  }

  // `x` if dropout keeps it, else 0.
  TILEWISE_DEVICE float dropped(float x, Place at, u32 column_ticket) const {
    return p_.dropout.keeps(tickets_[at.row()], column_ticket) ? x : 0;
  }

 private:
  TILEWISE_DEVICE int row(int r) const { return first_row_ + lane_row() + 8 * r; }

  TILEWISE_DEVICE int row_position(int r) const {
    return kRows == Rows::kQueries ? visibility_->query_position(row(r))
                                   : visibility_->key_position(row(r));
  }

  template <int kColumns>
  TILEWISE_DEVICE void add_alibi(Fragment<kColumns>& s, Block block) const {
    const int column = block.begin + lane_column();
    const int position = kRows == Rows::kQueries ? visibility_->key_position(column)
                                                 : visibility_->query_position(column);
    const auto gap = static_cast<float>(row_position(0) - position);
    s.each([&](float& x, Place at) {
      x = alibi(x, alibi_slope_, fabsf(gap + static_cast<float>(8 * at.row() - at.column())));
    });
  }

  TILEWISE_DEVICE Interval columns_of(int row) const {
    if constexpr (kRows == Rows::kQueries) return visibility_->keys_of(row);
    return row < visibility_->keys ? visibility_->queries_of(row) : Interval{};
  }

  static TILEWISE_DEVICE int slots_before(int column) {
    const int from_lane = column - lane_column();
    return 2 * (from_lane >> 3) + lesser(from_lane & 7, 2);
  }

  static TILEWISE_DEVICE u32 low_bits(int count) {
    return __funnelshift_lc(~0u, 0u, greater(count, 0));
  }

  const ScoreParameters& p_;
  const Visibility* visibility_;
  int first_row_;
  float alibi_slope_;
  PerRow<u32> tickets_;
};

}  // namespace tilewise
