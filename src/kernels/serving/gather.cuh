// Brings rows from anywhere in global memory into tiles. Whatever lies outside the piece or past a
// row's end arrives as zeros, and is never read.
#pragma once

#include "kernels/common/pipe.cuh"
#include "kernels/common/tile.cuh"
#include "kernels/ptx/thread_copy.cuh"
#include "kernels/serving/faults.cuh"
#include "kernels/serving/parameters.h"

namespace tilewise::serving {

// Eight of the kThreads copy each 128 bytes of a row.
template <DecodeSpec kSpec, int kThreads>
class Gather {
 public:
  TILEWISE_DEVICE explicit Gather(const DecodeParameters& p) : p_(p) {}

  // One of the piece's blocks of keys and values, into the tiles that `wait()` returns. They must
  // be asked for in order.
  template <class Wait>
  TILEWISE_DEVICE void block(const Piece& piece, u32 index, Wait wait) {
    // Each lane looks up one of the rows that its warp copies, from this block or one soon after.
    const int lane = thread_ % kWarpThreads;
    const int first_key = piece.span.begin + index * kSpec.block_keys;
    if (kSpec.paged && index % kBlocksLookedUp == 0)
      found_ =
          look_up(piece, first_key + thread_ / kWarpThreads * 4 + lane / 4 * kPassRows + lane % 4);
    const int first_finder = index % kBlocksLookedUp * 4 * kPasses + lane / 8;
    const int entry = kSpec.paged ? 0 : piece.entry;
    const Cached* const k = own_chunk(p_.k.row<Cached>(entry, 0, piece.key_head), p_.k);
    const Cached* const v = own_chunk(p_.v.row<Cached>(entry, 0, piece.key_head), p_.v);
    const int first_token = piece.keys.begin + first_key;
    const int rows = piece.span.end - first_key;
    const ptx::Keep keep = p_.read_once ? ptx::Keep::kBriefly : ptx::Keep::kNormally;

    auto& tiles = wait();
    unrolled<kPasses>([&](int pass) {
      Slot slot{0, first_token + row(pass)};
      if constexpr (kSpec.paged) {
        slot = {__shfl_sync(ptx::kWholeWarp, found_.entry, first_finder + 4 * pass),
                __shfl_sync(ptx::kWholeWarp, found_.token, first_finder + 4 * pass)};
      }
      const bool wanted = kSpec.paged ? slot.entry != kNoPage : row(pass) < rows;
      copy_row(tiles.k, pass, at(k, p_.k, slot), p_.k, p_.head_dim, wanted, keep);
      copy_row(tiles.v, pass, at(v, p_.v, slot), p_.v, p_.value_dim, wanted, keep);
    });
  }

  // The piece's queries, and its first block, into the L2 cache. That is safe
  // even while another kernel writes them, or the page table.
  TILEWISE_DEVICE void prefetch(const Piece& piece) const {
    if (thread_ < lesser(p_.rule.rows_from(piece), kSpec.tile_rows())) {
      const int row = piece.first_row + thread_;
      ptx::prefetch_bytes<kSpec.variant.head_dim * sizeof(u16)>(
          p_.q.row<u16>(piece.sequence, p_.rule.query_of(row), p_.rule.head_of(piece, row)));
    }
    const PageTable pages = known<kSpec>(p_.rule).keys.pages;
    if (thread_ < lesser(kSpec.block_keys, piece.span.size())) {
      Slot slot{piece.entry, piece.keys.begin + piece.span.begin + static_cast<int>(thread_)};
      if constexpr (kSpec.paged) {
        const auto* const row =
            static_cast<const int*>(pages.numbers.data) + piece.entry * pages.row_stride;
        slot = {__ldcg(row + p_.page_size.quotient(slot.token) * pages.numbers.stride),
                p_.page_size.remainder(slot.token)};
        if (slot.entry < 0 || slot.entry >= pages.count) return;
      }
      ptx::prefetch_bytes<kSpec.variant.head_dim * sizeof(Cached)>(
          p_.k.row<Cached>(slot.entry, slot.token, piece.key_head));
      ptx::prefetch_bytes<kSpec.variant.value_dim * sizeof(Cached)>(
          p_.v.row<Cached>(slot.entry, slot.token, piece.key_head));
    }
  }

  // Of q or qv, from the piece's row `first_row` on.
  template <int kRows, int kColumns>
  TILEWISE_DEVICE void queries(Tile<kRows, kColumns>& tile, const View& view, int columns,
                               const Piece& piece, int first_row = 0) const {
#pragma unroll 1
    for (int pass = 0; pass < kRows / kPassRows; ++pass) {
      const int own = first_row + row(pass);
      const int token = piece.queries.begin + p_.rule.query_of(piece.first_row + own);
      const int head = p_.rule.head_of(piece, piece.first_row + own);
      copy_row(tile, pass, own_chunk(view.row<u16>(piece.sequence, token, head), view), view,
               columns, own < lesser(p_.rule.rows_from(piece), kSpec.tile_rows()),
               ptx::Keep::kNormally);
    }
  }

  // Each thread is one arrival, once its rows are there.
  template <class AnyPipe>
  static TILEWISE_DEVICE void publish(AnyPipe& pipe) {
    if constexpr (kSpec.aligned) {
      ptx::arrive_after_copies(pipe.full());
    } else {
      pipe.full().arrive();
    }
    pipe.advance();
  }

 private:
  static constexpr int kPassRows = kThreads / 8;

  static constexpr int kPasses = kSpec.block_keys / kPassRows;
  static constexpr int kBlocksLookedUp = kWarpThreads / (4 * kPasses);
  static constexpr int kNoPage = -1;
  using Cached = Either<kSpec.float8, unsigned char, u16>;

  // Layout::slot, with a quick division and a check of the page.
  TILEWISE_DEVICE Slot look_up(const Piece& piece, int key) const {
    if (key >= piece.span.end) return {kNoPage};
    const PageTable pages = known<kSpec>(p_.rule).keys.pages;
    const int token = piece.keys.begin + key;
    const i64 page = pages.number(piece.entry, p_.page_size.quotient(token));
    if (page < 0 || page >= pages.count) [[unlikely]] {
      report_once(*p_.report, {LayoutFault::kPageOutside, page, pages.count}, piece.sequence,
                  /*of_keys=*/true);
      return {kNoPage};
    }
    return {static_cast<int>(page), p_.page_size.remainder(token)};
  }

  // In an aligned cache, these strides fit 32 bits.
  static TILEWISE_DEVICE const Cached* at(const Cached* first, const View& view, Slot slot) {
    if constexpr (!kSpec.aligned) return first + view.offset(slot.entry, slot.token, 0);
    const auto bytes = [](u32 index, i64 stride) {
      return u64{index} * static_cast<u32>(stride * sizeof(Cached));
    };
    return reinterpret_cast<const Cached*>(reinterpret_cast<u64>(first) +
                                           bytes(slot.entry, view.batch_stride) +
                                           bytes(slot.token, view.token_stride));
  }

  template <class Element>
  TILEWISE_DEVICE const Element* own_chunk(const Element* row, const View& view) const {
    return row +
           thread_ % 8 * (sizeof(uint4) / sizeof(Element)) * (kSpec.aligned ? 1 : view.dim_stride);
  }

  // `from` is the thread's chunk of the first panel.
  template <class Element, int kRows, int kColumns>
  TILEWISE_DEVICE void copy_row(Tile<kRows, kColumns>& tile, int pass, const Element* from,
                                const View& view, int columns, bool wanted, ptx::Keep keep) const {
    constexpr int kInChunk = sizeof(uint4) / sizeof(Element);
    unrolled<panels(kColumns)>([&](int panel) {
      const int chunk = 8 * panel + thread_ % 8;
      if (kColumns % kPanelColumns != 0 && chunk >= kColumns / 8) return;
      uint4& to = tile.rows[panel][row(pass)].chunks[thread_ % 8 ^ row(0) % 8];
      const int first = 8 * panel * kInChunk;
      const int left = columns - chunk * kInChunk;
      if constexpr (kSpec.aligned) {
        ptx::copy_chunk(&to, from + first, wanted && (kSpec.plain || left > 0), keep);
      } else {
#pragma unroll 1
        for (int i = 0; i < kInChunk; ++i) {
          reinterpret_cast<Element*>(&to)[i] =
              wanted && i < left ? from[(first + i) * view.dim_stride] : 0;
        }
      }
    });
  }

  TILEWISE_DEVICE int row(int pass) const { return pass * kPassRows + thread_ / 8; }

  const DecodeParameters& p_;
  const u32 thread_ = threadIdx.x % kThreads;
  Slot found_;
};

}  // namespace tilewise::serving
