// Latent attention on Hopper: S = Q K^T + QV V^T and O += P V, where V is up to 512 wide.
//
// With 64 rows there is as much arithmetic as the tensor cores can do while a block arrives, and
// the queries and the output together fill the registers. So the warpgroups specialise. The scorer
// holds most of QV in registers, which leaves shared memory to the blocks, and turns each block
// into weights. Two summers hold half of O's columns each. The scorer lets them start on one block
// as it ends the next one's scores, so that their products run beside its softmax.
#pragma once

#include "kernels/hopper/products.cuh"
#include "kernels/serving/handover.cuh"
#include "kernels/serving/latent_loader.cuh"
#include "kernels/serving/rows.cuh"

namespace tilewise::serving {

// Sixteen rows of a part, in the handover.
template <DecodeSpec kSpec>
struct HandedRows {
  StoredFragment<kSpec.variant.value_dim / 2> halves[2];
  float2 denominators[kWarpRows];

  static TILEWISE_DEVICE HandedRows& of(const DecodeParameters& p, int distance, int first_row) {
    return reinterpret_cast<HandedRows*>(handed_by(p, distance))[first_row / kWarpRows];
  }
};

template <DecodeSpec kSpec>
class Scorer {
 public:
  using Shared = LatentShared<kSpec>;

  TILEWISE_DEVICE Scorer(const DecodeParameters& p, Shared& shared) : p_(p), shared_(shared) {}

  TILEWISE_DEVICE void run() {
    shared_.follow([&](const Piece& piece, Ending& ending) {
      const GroupHooks<kSpec.variant> hooks(p_, piece, first_row());
      auto softmax = empty_softmax<kType>(p_);
      take_queries();
      const int end = ptx::uniform(piece.span.end);
      int key = ptx::uniform(piece.span.begin);
      loaded_.wait();
      ptx::publish_shared_to_async();
      do {
        Fragment<kKeys> s;
        start_scores(s);
        const bool masked = hooks.hides_any(key, kKeys);
        const bool must_wait = key + kKeys < end && warp_any(!loaded_.is_full());
        float2& factor = shared_.factors[weighed_.stage()][thread_in_group() / 4];
        factor = {1, 1};
        __syncwarp();  // A quad's lanes share it.
        const PerRow<float> limits = softmax.quick_limits();

        hopper::wait_for<0>(s);
        hooks.apply(s, key, masked);
        leave_weights(weigh(softmax, s, limits, /*first=*/false,
                            [&](PerRow<float> by) { factor = {by[0], by[1]}; }));
        if (must_wait) loaded_.wait();
        ptx::publish_shared_to_async();
      } while ((key += kKeys) < end);
      const PerRow<RowPartial> own = softmax.denominators();
      if (warp_any(first_row() < p_.rule.rows_from(piece)))
        plan_ending(piece, ptx::lane() % 2 == 0 ? own[0] : own[1], ending);
      weighed_.publish();
    });
  }

 private:
  static constexpr DType kType = kSpec.variant.dtype;
  static constexpr int kKeys = kSpec.block_keys;
  static constexpr int kKeptColumns = kSpec.kLatentKeptColumns;
  static constexpr int kHeldColumns = kSpec.variant.value_dim - kKeptColumns;
  // The summers take about this many steps to wake.
  static constexpr int kLeadSteps = lesser(11, kHeldColumns / 16 - 1);

  // They come as two blocks. The second is passed on with the first scores.
  TILEWISE_DEVICE void take_queries() {
    auto* const first = &loaded_.wait();
    loaded_.advance();
    auto* const second = &loaded_.wait();
    loaded_.advance();
    auto& own = *(first_row() < kKeys ? first : second);
    const auto keep = [&](PanelRow* from, PanelRow* to) {
      const auto* const chunks = from[first_row() % kKeys].chunks;
      unrolled<4>([&](int i) {
        to[first_row() + 4 * i + ptx::lane() / 8].chunks[ptx::lane() % 8] =
            chunks[i * kWarpThreads + ptx::lane()];
      });
    };
    keep(own.k.rows[0], shared_.q.rows[0]);
    unrolled<panels(kKeptColumns)>([&](int panel) {
      keep(own.v.rows[panels(kHeldColumns) + panel], shared_.last_of_qv.rows[panel]);
    });
    own.v.read(qv_, first_row() % kKeys);
    ptx::publish_shared_to_async();
    ptx::named_wait<kWarpgroupThreads>(kScorers);
    weighed_.publish();
  }

  TILEWISE_DEVICE void start_scores(Fragment<kKeys>& s) {
    using Product = ptx::Wgmma<kKeys>;
    auto& block = loaded_.slot();
    loaded_.advance();
    const auto v = ptx::Descriptor::of(&block.v, 0);
    const auto add_panel = [&](const void* queries, ptx::Descriptor keys, bool accumulate) {
      unrolled<kPanelColumns / 16>([&](int step) {
        const u32 bytes = hopper::column_step_bytes<kKeys>(step);
        Product::template run<kType, false, false>(s.registers,
                                                   ptx::Descriptor::of(queries, 0) + bytes,
                                                   keys + bytes, accumulate || step > 0);
      });
    };
    ptx::wgmma_begin();
    add_panel(&shared_.q, ptx::Descriptor::of(&block.k, 0), /*accumulate=*/false);
    unrolled<panels(kKeptColumns)>([&](int panel) {
      add_panel(shared_.last_of_qv.rows[panel],
                v + (panels(kHeldColumns) + panel) * block.v.kPanelBytes,
                /*accumulate=*/true);
    });
    unrolled<kHeldColumns / 16>([&](int step) {
      if (step == kHeldColumns / 16 - 1 - kLeadSteps) weighed_.publish();
      Product::template run<kType, false>(s.registers, qv_.sixteen_columns(step),
                                          v + hopper::column_step_bytes<kKeys>(step), true);
    });
    ptx::wgmma_commit();
  }

  TILEWISE_DEVICE void leave_weights(const NarrowFragment<kKeys>& weights) {
    const WarpRows own{&shared_.weights.rows[0][first_row()], ptx::lane()};
    unrolled<kKeys / 16>([&](int i) {
      const u32 step = weighed_.stage() * (kKeys / 16) + i;
      ptx::store_matrices(own.matrix_row(step % 4) + step / 4 * shared_.weights.kPanelBytes,
                          weights.sixteen_columns(i));
    });
  }

  // Merges the parts' denominators. Two lanes of each quad take each of its rows.
  TILEWISE_DEVICE void plan_ending(const Piece& piece, RowPartial own, Ending& ending) {
    const int in_warp = lane_row() + ptx::lane() % 2 * 8;
    const int row = first_row() + in_warp;
    const int flag = 8 + first_row() / kWarpRows;  // After the summers' own.
    const auto handed = [&](int distance) {
      return HandedRows<kSpec>::of(p_, distance, first_row()).denominators + in_warp;
    };
    const Part part = part_of(piece);
    wait_for_children<kLatentRadix>(p_, part, flag);

    RowPartial total = own;
    int count = 0;
    part.for_each_level<kLatentRadix>([&](int step, int children) {
      for (int child = 1; child <= children; ++child, ++count) {
        const float2 other = __ldcg(handed(child * step));
        total.merge({other.x, other.y});
        shared_.children[count].factors[row] = other.x;
        shared_.children[count].distance = child * step;
      }
    });
    float scale = 1;
    if (part.index == 0) {
      scale = OnlineSoftmax<kType>::kWeightScale *
              OutputRow::of(p_, piece, row).finish(total, row < p_.rule.rows_from(piece));
    } else {
      *handed(0) = {total.max, total.sum};
      hand_over(p_, flag);
    }

    const auto factor = [&](float max) { return scale * relative_to(total.max, max); };
    __syncwarp();
    for (int child = 0; child < count; ++child) {
      if (ptx::lane() % 4 < 2)
        shared_.children[child].factors[row] = factor(shared_.children[child].factors[row]);
    }
    ending.factors[row] = factor(own.max);
    if (row > 0) return;
    const View& out = p_.out.view;
    ending.children = count;
    ending.is_root = part.index == 0;
    ending.out = {OutputRow::of(p_, piece, 0).out,
                  p_.rule.group_size.value == 1 ? out.token_stride : out.head_stride,
                  p_.rule.rows_from(piece), p_.out.columns};
  }

  static TILEWISE_DEVICE int first_row() { return thread_in_group() / kWarpThreads * kWarpRows; }

  const DecodeParameters& p_;
  Shared& shared_;
  decltype(shared_.loaded()) loaded_ = shared_.loaded();
  decltype(shared_.weighed()) weighed_ = shared_.weighed();
  NarrowFragment<kHeldColumns> qv_;
};

template <DecodeSpec kSpec>
class Summer {
 public:
  using Shared = LatentShared<kSpec>;

  TILEWISE_DEVICE Summer(const DecodeParameters& p, Shared& shared, int warp)
      : p_(p), shared_(shared), warp_(warp) {}

  TILEWISE_DEVICE void run() {
    shared_.follow([&](const Piece& piece, const Ending& ending) {
      o_ = {};
      int step = -2;  // The queries' blocks come first.
      for (const int last = ptx::uniform(piece.blocks) - 1;; ++step) {
        weighed_.wait();
        if (step >= 0) add_block();
        if (step == last) break;
        weighed_.release();
      }
      ptx::named_wait<2 * kWarpgroupThreads>(kSummers);  // The stage is now scratch space.
      if (warp_any(first_row() < ending.out.rows)) finish(ending);
      weighed_.release();
    });
  }

 private:
  static constexpr DType kType = kSpec.variant.dtype;
  static constexpr int kKeys = kSpec.block_keys;
  static constexpr int kColumns = kSpec.variant.value_dim / 2;

  TILEWISE_DEVICE void add_block() {
    auto& block = weighed_.slot();
    const float2 factor = shared_.factors[weighed_.stage()][thread_in_group() / 4];
    if (warp_any(factor.x != 1 || factor.y != 1)) o_.scale_rows({factor.x, factor.y});
    const auto weights = ptx::Descriptor::of(&shared_.weights, 0);
    const int first_step = weighed_.stage() * (kKeys / 16);
    const auto v =
        ptx::Descriptor::of(block.v.rows[first_column() / kPanelColumns], block.v.kPanelBytes);
    hopper::pin(o_);
    ptx::wgmma_begin();
    // A wider product is refused in a kernel that starts with 128 registers.
    unrolled<kKeys / 16>([&](int step) {
      unrolled<kColumns / 128>([&](int half) {
        ptx::Wgmma<128>::run<kType, false, true>(
            o_.registers + 64 * half,
            weights + hopper::column_step_bytes<kSlabRows>(first_step + step),
            v + (step * hopper::kRowStepBytes + 2 * half * block.v.kPanelBytes), true);
      });
    });
    ptx::wgmma_commit();
    hopper::wait_for<0>(o_);
  }

  TILEWISE_DEVICE void finish(const Ending& ending) {
    o_.scale_rows(own_rows(ending.factors));
    const int children = ptx::uniform(ending.children);
#pragma unroll 1
    for (int child = 0; child < children; ++child) add_child(shared_.children[child]);
    if (!warp_any(ending.is_root)) {
      handed(0).store(o_);
      return hand_over(p_, warp_);
    }
    Destination to = ending.out.from_row(first_row());
    to.first += first_column();
    to.columns -= first_column();
    PanelRow* const scratch = children > 0 ? reinterpret_cast<PanelRow*>(&inbox())
                                           : weighed_.slot().v.rows[0] + warp_ * kWarpRows;
    store_rows<kType>(o_, {1, 1}, {scratch, ptx::lane_here()}, to);
  }

  // Through shared memory, so that all of it can be on its way at once.
  TILEWISE_DEVICE void add_child(const Child& child) {
    const int lane = ptx::lane_here();
    take_over(p_, child.distance, 1, warp_);
    const auto& from = handed(child.distance);
    unrolled<Fragment<kColumns>::kVectors>([&](int i) {
      ptx::copy_chunk(&inbox().vectors[i][lane], &from.vectors[i][lane], true, ptx::Keep::kBriefly);
    });
    const PerRow<float> factor = own_rows(child.factors);
    ptx::wait_for_copies();
    o_.each([&](float& x, Place at) { x = fmaf(inbox()[at], factor[at.row()], x); });
  }

  // In a share's last piece, all the stages are free.
  TILEWISE_DEVICE StoredFragment<kColumns>& inbox() const {
    static_assert(8 * sizeof(StoredFragment<kColumns>) <= sizeof(shared_.stages));
    return reinterpret_cast<StoredFragment<kColumns>*>(shared_.stages)[warp_];
  }
  TILEWISE_DEVICE StoredFragment<kColumns>& handed(int distance) const {
    return HandedRows<kSpec>::of(p_, distance, first_row()).halves[warp_ / 4];
  }
  TILEWISE_DEVICE PerRow<float> own_rows(const float* of_tile) const {
    const float* const own = of_tile + first_row() + ptx::lane_here() / 4;
    return {own[0], own[8]};
  }
  TILEWISE_DEVICE int first_row() const { return warp_ % 4 * kWarpRows; }
  TILEWISE_DEVICE int first_column() const { return warp_ / 4 * kColumns; }

  const DecodeParameters& p_;
  Shared& shared_;
  const u32 warp_;  // Among the summers' eight.
  decltype(shared_.weighed()) weighed_ = shared_.weighed();
  Fragment<kColumns> o_;
};

template <DecodeSpec kSpec>
__global__ void __launch_bounds__(kSpec.threads(), 1)
    latent(const __grid_constant__ DecodeParameters p) {
  static_assert(sizeof(LatentShared<kSpec>) <= kSpec.needed_bytes());
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<LatentShared<kSpec>*>(memory);
  if (threadIdx.x == 0) shared.init();
  __syncthreads();
  const int warp = ptx::uniform(threadIdx.x / kWarpThreads);
  if (warp < 4) {
    find_share(p, shared);
    ptx::shrink_registers<40>();
    if (warp < kLister) load_pieces(p, shared);
    if (warp == kLister) list_pieces(p, shared);
  } else if (warp < 8) {
    ptx::grow_registers<152>();
    Scorer<kSpec>(p, shared).run();
  } else {
    ptx::grow_registers<160>();
    Summer<kSpec>(p, shared, warp - 8).run();
  }
}

}  // namespace tilewise::serving
