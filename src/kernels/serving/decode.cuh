// Attention for few queries: Flash-Decoding, with even shares of the keys and the merge fused.
//
// The time goes into reading K and V, once for all the heads of a group. Each warp runs an online
// softmax over its own keys of every block, so no warp waits for another until a piece ends. Their
// parts then merge in shared memory, and those of other thread blocks join in a fixed order.
#pragma once

#include "kernels/serving/loader.cuh"
#include "kernels/serving/products.cuh"
#include "kernels/serving/quads.cuh"

namespace tilewise::serving {

template <DecodeSpec kSpec>
class Decode {
 public:
  using Shared = DecodeShared<kSpec>;

  TILEWISE_DEVICE Decode(const DecodeParameters& p, Shared& shared) : p_(p), shared_(shared) {}

  TILEWISE_DEVICE void run() {
    for (; warp_any(listed_.wait().blocks > 0); listed_.release()) {
      if constexpr (kSpec.float8) {
        descales_ = {descale(p_.q_descale, piece()) * descale(p_.k_descale, piece()),
                     descale(p_.qv_descale, piece()), descale(p_.v_descale, piece())};
      }
      const Part part = kSpec.few_keys ? Part{} : part_of(piece());
      if (thread() < rows())
        shared_.output_rows[listed_.stage()][thread()] = OutputRow::of(p_, piece(), thread());
      if (part.index > 0) reserve_handover();
      attend();
      finish(part);
      if constexpr (kSpec.few_keys) return;
      blocks_.release();
      queries_.release();
    }
  }

 private:
  static constexpr Variant kVariant = kSpec.variant;
  static constexpr DType kProductType = kSpec.product_type();
  static constexpr int kWarpKeys = kSpec.block_keys / kSpec.key_warps();
  static constexpr int kStepKeys = kWarpKeys % 32 == 0 ? 32 : 16;
  static constexpr int kColumns = kVariant.value_dim / kSpec.column_warps();
  static constexpr int kQuads = kVariant.value_dim / 4;
  static constexpr int kRowLanes = lesser(kQuads & -kQuads, kWarpThreads);  // These share a row.
  using Softmax = OnlineSoftmax<kProductType>;
  using Quad = OutputQuad<kSpec.float8>;

  // Leaves each warp's part in the piece's last stage.
  TILEWISE_DEVICE void attend() {
    const GroupHooks<kVariant> hooks(p_, piece(), first_row());
    Softmax softmax = empty_softmax<kProductType>(p_);
    Fragment<kColumns> o{};
    queries_.wait();
    if constexpr (kSpec.float8) prepare_queries();
    const int begin = ptx::uniform(piece().span.begin);
    const int end = ptx::uniform(piece().span.end);
    for (int first_key = begin;; first_key += kSpec.block_keys) {
      auto& block = blocks_.wait().block;
#pragma unroll 1
      for (int step = 0; step < kWarpKeys; step += kStepKeys) {
        const int key = key_warp() * kWarpKeys + step;
        if (first_key + key >= end) break;
        Fragment<kStepKeys> s = scores(block, key);
        hooks.apply(s, first_key + key, hooks.hides_any(first_key + key, kStepKeys));
        const auto weights = weigh(softmax, s, softmax.quick_limits(), first_key + step == begin,
                                   [&](PerRow<float> factor) { o.scale_rows(factor); });
        add_values<kProductType, kSpec.float8>(o, weights, block.v, key, first_column());
      }
      if (first_key + kSpec.block_keys >= end) break;
      blocks_.release();
    }
    deposit(o, softmax);
  }

  // S = Q K^T, plus QV V^T
  template <class Block>
  TILEWISE_DEVICE Fragment<kStepKeys> scores(Block& block, int key) {
    const auto product = [&](auto& queries, auto& keys, int which) {
      auto s = dot_products<kProductType, kSpec.float8, kStepKeys>(queries, first_row(), keys, key);
      const float* const scales = shared_.query_scales[which] + first_row() + lane_row();
      if constexpr (kSpec.float8) s.scale_rows({scales[0], scales[8]});
      return s;
    };
    Fragment<kStepKeys> s = product(queries_.slot().q, block.k, 0);
    if constexpr (kSpec.qv) {
      const Fragment<kStepKeys> more = product(queries_.slot().qv, block.v, 1);
      s.each([&](float& x, Place at) { x += more[at]; });
    }
    return s;
  }

  TILEWISE_DEVICE void prepare_queries() {
    const auto prepare = [&](auto& tile, float factor, float* scales) {
      for (int row = thread() / 8; row < kSpec.tile_rows(); row += kRoleThreads / 8) {
        scales[row] = factor * match_float8_keys<kVariant.dtype>(tile, row);
      }
    };
    prepare(queries_.slot().q, descales_.k, shared_.query_scales[0]);
    if constexpr (kSpec.qv) prepare(queries_.slot().qv, descales_.qv, shared_.query_scales[1]);
    meet();
  }

  TILEWISE_DEVICE void deposit(const Fragment<kColumns>& o, const Softmax& softmax) {
    const PerRow<RowPartial> denominators = softmax.denominators();
    meet();  // No warp reads the stage any more.
    for_both_rows([&](int r) {
      const int row = first_row() + lane_row() + 8 * r;
      if (row >= rows()) return;
      shared_.denominators[key_warp()][row] = denominators[r];
      float4* const to =
          blocks_.slot().outputs[key_warp()][row] + first_column() / 4 + ptx::lane() % 4;
      unrolled<kColumns / 16>([&](int i) { to[4 * i] = Quad::of(o, r, i); });
    });
    meet();
  }

  // While the first block is on its way.
  TILEWISE_DEVICE void reserve_handover() const {
    if (warp_ * kWarpThreads >= quads()) return;
#pragma unroll 1
    for (u32 i = thread(); i < quads(); i += kRoleThreads) handed(i).clear();
    hand_over(p_, warp_);
  }

  // A thread takes four columns at a time through the merges, to the output or to the handover.
  TILEWISE_DEVICE void finish(Part part) {
    if (warp_ * kWarpThreads >= quads()) return;
    wait_for_children<Part::kRadix>(p_, part, warp_);
#pragma unroll 1
    for (u32 i = thread(); i < quads(); i += kRoleThreads) {
      const int row = i / kQuads;
      const int quad = i % kQuads;
      QuadPartial parts[kSpec.key_warps()];
      unrolled<kSpec.key_warps()>([&](int warp) {
        parts[warp] = {blocks_.slot().outputs[warp][row][quad], shared_.denominators[warp][row]};
      });
      QuadPartial total = merged(parts);
      part.for_each_level([&](int step, int children) {
        total = handed(i).merge_children(total, handed_by(p_, step) - handed_by(p_, 0), children);
      });
      if (part.index == 0) {
        store(total, row, quad);
      } else {
        handed(i).write(total);
      }
    }
  }

  TILEWISE_DEVICE HandedQuad handed(u32 i) const {
    float* const own = handed_by(p_, 0);
    return {own + 4 * i, own + 4 * quads() + i / kRowLanes * 2};
  }

  TILEWISE_DEVICE void store(const QuadPartial& total, int row, int quad) const {
    const OutputRow to = shared_.output_rows[listed_.stage()][row];
    float factor =
        to.finish(total.denominator, /*store_statistics=*/quad == 0) * Softmax::kWeightScale;
    if constexpr (kSpec.float8) factor *= descales_.v;
    const float4 x = total.output;
    const u32 pairs[] = {ptx::pack<kVariant.dtype>(x.x * factor, x.y * factor),
                         ptx::pack<kVariant.dtype>(x.z * factor, x.w * factor)};
    unrolled<2>([&](int pair) {
      const int column = Quad::column(quad, pair);
      if (column < p_.out.columns) __stcs(reinterpret_cast<u32*>(to.out + column), pairs[pair]);
    });
  }

  static TILEWISE_DEVICE void meet() { ptx::named_wait<kRoleThreads>(kScorers); }
  static TILEWISE_DEVICE u32 thread() { return threadIdx.x % kRoleThreads; }

  TILEWISE_DEVICE const Piece& piece() const { return listed_.slot(); }
  TILEWISE_DEVICE int rows() const { return lesser(p_.rule.rows_from(piece()), kSpec.tile_rows()); }
  TILEWISE_DEVICE u32 quads() const { return rows() * kQuads; }
  TILEWISE_DEVICE int key_warp() const { return warp_ % kSpec.key_warps(); }
  TILEWISE_DEVICE int first_row() const {
    return warp_ / kSpec.key_warps() % kSpec.row_warps * kWarpRows;
  }
  TILEWISE_DEVICE int first_column() const {
    return kSpec.column_warps() == 1 ? 0 : warp_ / (DecodeSpec::kWarps / 2) * kColumns;
  }

  const DecodeParameters& p_;
  Shared& shared_;
  const u32 warp_ = ptx::uniform(thread() / kWarpThreads);
  struct {
    float k, qv, v;
  } descales_;
  Pipe<Piece, 2> listed_ = shared_.listed();
  decltype(shared_.blocks()) blocks_ = shared_.blocks();
  decltype(shared_.queries()) queries_ = shared_.queries();
};

template <DecodeSpec kSpec>
__global__ void __launch_bounds__(kSpec.threads(), kSpec.resident_blocks())
    decode(const __grid_constant__ DecodeParameters p) {
  static_assert(sizeof(DecodeShared<kSpec>) <= kSpec.needed_bytes());
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<DecodeShared<kSpec>*>(memory);
  if (threadIdx.x == kRoleThreads) shared.init();
  if (threadIdx.x < kRoleThreads && guesses<kSpec>(p.rule)) shared.guess.copy(p.rule);
  __syncthreads();
  if (warp_any(threadIdx.x < kRoleThreads)) {
    load_share(p, shared);
  } else {
    Decode<kSpec>(p, shared).run();
  }
}

}  // namespace tilewise::serving
