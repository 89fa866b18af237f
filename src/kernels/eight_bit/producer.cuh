// The 8-bit forward's data flow. It is the 16-bit one's, but for the way that V comes.
#pragma once

#include "kernels/common/results.cuh"
#include "kernels/eight_bit/values.cuh"
#include "kernels/hopper/query_tile_producer.cuh"

namespace tilewise::eight_bit {

template <Spec kSpec>
struct HeldQueries {
  ByteTile<kSlabRows, kSpec.tiles.variant.head_dim> q;

  template <class Function>
  TILEWISE_DEVICE void for_each_tile(const ForwardParameters& p, Function function) {
    function(q, p.q);
  }

  struct Notes : SlabResults {
    const float* q_scales;
    float qk_descale;
    float v_descale;

    TILEWISE_DEVICE void set(const ForwardParameters& p, const Sequence& sequence,
                             const QuerySlab& slab) {
      SlabResults::set(p, sequence, slab);
      if constexpr (kSpec.quantized) {
        q_scales = p.q_scales.row<float>(sequence.index, sequence.queries.begin + slab.first_row,
                                         slab.head);
      } else {
        const int key_head = p.order.tiling.heads_per_unit.quotient(slab.head);
        const auto read = [&](const View& view) {
          return view ? __ldg(view.row<float>(sequence.index, 0, key_head)) : 1;
        };
        qk_descale = read(p.q_descale) * read(p.k_descale);
        v_descale = read(p.v_descale);
      }
    }
  };
};

template <int kWarpgroups>
struct Scratch {
  Tile<kWarpgroups * kSlabRows, kPanelColumns> rows;  // For the output's way out.
  float q_scales[kWarpgroups][kSlabRows];
};

template <Spec kSpec, int kValueDim = kSpec.tiles.variant.value_dim>
using LoadedShared = hopper::QueryTileShared<
    kSpec.in_pairs(), HeldQueries<kSpec>, Scratch<kSpec.tiles.warpgroups>,
    Either<kSpec.laid_out(), ValueBlock<kValueDim>, ByteTile<kBlockKeys, kValueDim>>>;

// V has been laid out, and is loaded as it is.
template <Spec kSpec, bool kLaidOut = kSpec.laid_out()>
struct Shared : LoadedShared<kSpec> {
  TILEWISE_DEVICE void init() {
    LoadedShared<kSpec>::init();
    for (auto& slot : this->value_slots) slot.set_ones();
  }

  TILEWISE_DEVICE auto value_blocks() { return this->values(); }
};

constexpr int kTransposers = 2;

// Two warps read what is loaded, and write its transpose to a second ring.
template <Spec kSpec>
struct Shared<kSpec, false> : LoadedShared<kSpec> {
  PipeBarriers<kSpec.transposed_stages> transposed_barriers;
  ValueBlock<kSpec.tiles.variant.value_dim> transposed_slots[kSpec.transposed_stages];

  TILEWISE_DEVICE void init() {
    LoadedShared<kSpec>::init(/*value_readers=*/kTransposers);
    transposed_barriers.init(kSpec.tiles.warpgroups * hopper::kWarpgroupWarps, kTransposers);
    for (auto& slot : transposed_slots) slot.set_ones();
  }

  TILEWISE_DEVICE auto value_blocks() { return Pipe(transposed_slots, transposed_barriers); }
};

template <Spec kSpec>
class Producer
    : hopper::QueryTileProducer<kSpec.in_pairs(), ForwardParameters, eight_bit::Shared<kSpec>> {
 public:
  using Base =
      hopper::QueryTileProducer<kSpec.in_pairs(), ForwardParameters, eight_bit::Shared<kSpec>>;
  using Base::Base;

  TILEWISE_DEVICE void run(int warp) {
    if constexpr (kSpec.laid_out()) {
      if (warp == 0) this->template stream</*kOfKeys=*/true>(p_.k, shared_.keys(), [] {});
      if (warp == 1) stream_laid_out();
    } else {
      if (warp == 0) stream_and_transpose</*kOfKeys=*/true>(p_.k, shared_.keys());
      if (warp == 1) stream_and_transpose</*kOfKeys=*/false>(p_.v, shared_.values());
    }
    if (warp == 2) this->stream_held();
    if (warp == 3) this->schedule(/*alignment=*/kBlockKeys);
  }

 private:
  static constexpr int kValueDim = kSpec.tiles.variant.value_dim;
  using Base::p_;
  using Base::shared_;
  using Work = typename eight_bit::Shared<kSpec>::Work;

  // A block past the sequence's end is not loaded, and the consumers discard its product.
  TILEWISE_DEVICE void stream_laid_out() {
    auto pipe = shared_.values();
    hopper::follow(shared_.work(), [&](const Work& tile) {
      const Blocks blocks = uniform(tile.blocks(), kBlockKeys);
      const char* const first =
          p_.values.block(tile.sequence.index, tile.sequence.keys, tile.key_head, 0, kValueDim);
#pragma unroll 1
      for (int step = 0; step < blocks.count; ++step, pipe.advance()) {
        auto& slot = pipe.wait_until_empty();
        if (!ptx::elected()) continue;
        if (blocks.origin == kMaxTokens) {
          pipe.full().arrive();
          continue;
        }
        const i64 index = blocks[step].begin / kBlockKeys;
        pipe.full().arrive_expecting(slot.kStoredBytes);
        ptx::load_bytes(&slot, first + index * LaidOutValues::stride(kValueDim), slot.kStoredBytes,
                        pipe.full());
      }
    });
  }

  // Each of the two loading warps transposes half of a block, once the later stages are on their
  // way.
  template <bool kOfKeys, class BlockPipe>
  TILEWISE_DEVICE void stream_and_transpose(const MappedTensor& tensor, BlockPipe pipe) {
    auto loaded = shared_.values();
    auto transposed = shared_.value_blocks();
    const auto transpose = [&] {
      __syncwarp();
      auto& to = transposed.wait_until_empty();
      to.transpose(loaded.wait(), kOfKeys, kTransposers);
      loaded.release();
      ptx::publish_shared_to_async();
      transposed.publish();
    };
    // Waiting for a free stage of K must not hold up a block of V that is wanted before.
    constexpr int kLag = lesser(kSpec.tiles.value_stages - 1,
                                kOfKeys ? kSpec.tiles.key_stages - 2 : kSpec.tiles.value_stages);
    int waiting = 0;
    this->template stream<kOfKeys>(tensor, pipe, [&] {
      if (waiting == kLag) return transpose();
      ++waiting;
    });
#pragma unroll 1
    for (; waiting > 0; --waiting) transpose();
  }
};

}  // namespace tilewise::eight_bit
