// Loading blocks of paged keys or values, last to first, in boxes that each lie within one page.
#pragma once

#include "kernels/hopper/mapped_rows.cuh"

namespace tilewise::hopper {

// Used by a whole warp. Finding a box takes nearly as long as a block lasts, so the lanes find the
// next 32 together. Boxes past the sequence's end give zeros.
class PagedSource {
 public:
  TILEWISE_DEVICE PagedSource(const AttentionParameters& p, const MappedTensor& tensor,
                              const Sequence& sequence, const int& head)
      : p_(p), tensor_(tensor), sequence_(sequence), head_(head) {}

  TILEWISE_DEVICE void start(const Blocks& blocks) {
    first_key_ = blocks.origin;
    end_key_ = blocks.origin + blocks.count * blocks.size;
    look_ahead();
  }

  template <int kKeys, int kColumns>
  TILEWISE_DEVICE void load(Tile<kKeys, kColumns>& tile, ptx::Barrier& done) {
    const int head = ptx::uniform(head_);
#pragma unroll 1
    for (int row = kKeys - p_.box_keys; row >= 0; row -= p_.box_keys) {
      const auto found = [&](int own) { return __shfl_sync(ptx::kWholeWarp, own, used_); };
      const MappedRows box(tensor_.map, {found(own_.row), head, found(own_.low), found(own_.high)});
      if (ptx::elected()) box.load(tile, done, ptx::Keep::kNormally, row);
      if (++used_ == kWarpThreads) look_ahead();
    }
  }

 private:
  TILEWISE_DEVICE void look_ahead() {
    const int key = greater(end_key_ - (ptx::lane() + 1) * p_.box_keys, first_key_);
    const PagePart part = p_.pages.part(sequence_.entry, sequence_.keys, key);
    own_ = tensor_.origin(part.page, {0, part.used}, 0, part.row);
    end_key_ -= kWarpThreads * p_.box_keys;
    used_ = 0;
  }

  const AttentionParameters& p_;
  const MappedTensor& tensor_;
  const Sequence& sequence_;
  const int& head_;
  int first_key_;
  int end_key_;  // Of the boxes not yet found.
  int used_;
  BoxOrigin own_;
};

}  // namespace tilewise::hopper
