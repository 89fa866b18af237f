// Scores that never leave the first-level cache: for tiles in which every query sees every key, and
// a score is just a scaled dot product.
//
// The tile unit multiplies one strip of 32 keys by 32 queries, while the vector units turn the
// strip before it into weights. Their instructions alternate, because the processor looks only a
// short way ahead.
#pragma once

#include "cpu/isa/amx.h"

namespace tilewise::cpu {

constexpr int kStripSide = 2 * kTileSide;
using Strip = float[kStripSide][kStripSide];

// The products have the same rows and columns. The vector work on each strip comes in 32 parts, for
// which this calls visit(strips, part, first key, first lane), with a strip for each product.
template <class Unit, class V, std::size_t kProducts, class Visit>
TILEWISE_INLINE void for_each_strip_part(const Product<float> (&products)[kProducts], Visit visit) {
  constexpr int kParts = 32;
  constexpr int kFractionBits = 8;
  // One product's B fits in the first-level cache beside its results, but two of planes do not.
  using Tiles = TileBlock<Unit, V::kPlanes, 2, 2, kProducts == 1 || V::kPlanes == 1>;
  alignas(64) Strip strips[2][kProducts];
  const int keys = products[0].rows;
  const int lanes = products[0].columns;
  int pauses = 0;
  for (const auto& product : products) {
    pauses += Tiles::kPauses * product.depth / (V::kPlanes * kTileSide);
  }
  const int parts_per_pause = (kParts << kFractionBits) / greater(pauses, 1);

  int ready = 0;  // The strips that the vector units are at, and how far they have come.
  int ready_key = 0;
  int ready_lane = 0;
  int part = kParts;
  int due = 0;
  const auto catch_up = [&](int parts) TILEWISE_INLINE_LAMBDA {
    for (; part < parts; ++part) visit(strips[ready], part, ready_key, ready_lane);
  };
  for (int key = 0; key < keys; key += kStripSide) {
    for (int lane = 0; lane < lanes; lane += kStripSide) {
      for (std::size_t i = 0; i < kProducts; ++i) {
        Tiles tiles(products[i], key, lane);
        tiles.zero();
        for (int word = 0; word < products[i].depth; word += V::kPlanes * kTileSide) {
          tiles.add_granule([&]() TILEWISE_INLINE_LAMBDA {
            due += parts_per_pause;
            catch_up(lesser(due >> kFractionBits, kParts));
          });
        }
        fetch_some<V>(products[i].upcoming);
        tiles.store({strips[1 - ready][i][0], kStripSide});
      }
      catch_up(kParts);
      ready = 1 - ready;
      ready_key = key;
      ready_lane = lane;
      part = due = 0;
    }
  }
  catch_up(kParts);
}

// P = exp(S - m), with no search for a new maximum: m stays, or starts as 0. The sums tell
// afterwards whether it was near enough.
template <class Unit, class V>
bool weigh_strips(const Product<float>& product, float scale, SoftmaxLanes<float>& lanes,
                  Matrix<float> results) {
  using Vec = typename V::Vec;
  constexpr int kVectors = kPanelRows / V::kLanes;
  constexpr float kLeastSum = 0x1p-10F;
  constexpr float kMostSum = 0x1p24F;
  Vec references[kVectors];
  for (int j = 0; j < kVectors; ++j) {
    const Vec max = V::load(lanes.max + j * V::kLanes);
    references[j] = max == -V::kInfinity ? Vec{} : max;
  }

  Vec sums[kVectors] = {};
  Vec rounded_sums[kVectors] = {};
  const Vec residuals[kVectors] = {};
  with_weigher<V>(scale, references, residuals, [&](auto weigh) TILEWISE_INLINE_LAMBDA {
    // A part is one vector of words.
    for_each_strip_part<Unit, V>({product}, [&, results](const Strip* dots, u32 part, int key,
                                                         u32 lane) TILEWISE_INLINE_LAMBDA {
      const int row = V::first_in_word(part / 2);
      const u32 column = part % 2 * V::kLanes;
      const u32 j = (lane + column) / V::kLanes;
      const Vec weights[] = {weigh(j, V::load(dots[0][row] + column)),
                             weigh(j, V::load(dots[0][row + V::kPairSpacing] + column))};
      sums[j] += weights[0] + weights[1];
      V::store_across(results, key + row, lane + column,
                      V::weights_to_words(weights, rounded_sums[j]));
    });
  });

  const int used = ceil_div(product.columns, V::kLanes);
  for (int j = 0; j < used; ++j) {
    const int lane = j * V::kLanes;
    rounded_sums[j] =
        V::load(lanes.rounded_sum + lane) + (V::kRoundsWeights ? rounded_sums[j] : sums[j]);
    sums[j] += V::load(lanes.sum + lane);
    if (!V::all_below(sums[j], kMostSum) || !V::all_below(-sums[j], -kLeastSum)) return false;
  }
  for (int j = 0; j < used; ++j) {
    V::store(lanes.max + j * V::kLanes, references[j]);
    V::store(lanes.sum + j * V::kLanes, sums[j]);
    V::store(lanes.rounded_sum + j * V::kLanes, rounded_sums[j]);
  }
  return true;
}

// P = exp(S - lse);  dS = P (dP - delta).
template <class Unit, class V>
void differentiate_strips(const Product<float>& scores, const Product<float>& grad_weights,
                          const GradientTile<float>& given) {
  using Vec = typename V::Vec;
  constexpr int kVectors = kPanelRows / V::kLanes;
  const GradientTile<float> tile = given;  // A copy, which no store can alias.
  Vec lse[kVectors] = {};
  Vec residuals[kVectors] = {};
  for (int j = 0; j < scores.columns / V::kLanes; ++j) {
    lse[j] = V::load(tile.lanes->lse + j * V::kLanes);
    residuals[j] = V::load(tile.lanes->lse_residual + j * V::kLanes);
  }
  with_weigher<V>(tile.scores.scale, lse, residuals, [&](auto weigh) TILEWISE_INLINE_LAMBDA {
    // A part is one key. The second key of a word joins the first, as a right operand.
    typename V::Words first = {};
    for_each_strip_part<Unit, V>({scores, grad_weights}, [&](const Strip* dots, u32 part, int key,
                                                             u32 lane) TILEWISE_INLINE_LAMBDA {
      const int first_row = V::first_in_word(part / 2);
      const int row = first_row + part % 2 * V::kPairSpacing;
      Vec weights[2];
      Vec grad_scores[2];
      TILEWISE_UNROLL
      for (int j = 0; j < 2; ++j) {
        const int column = j * V::kLanes;
        weights[j] = weigh(lane / V::kLanes + j, V::load(dots[0][row] + column));
        grad_scores[j] = weights[j] * (V::load(dots[1][row] + column) -
                                       V::load(tile.lanes->delta + lane + column));
      }
      const auto words = V::words_along(grad_scores);
      V::store_words_along(tile.weights[key + row], lane, V::words_along(weights));
      V::store_words_along(tile.grad_scores[key + row], lane, words);
      if (part % 2 == 0) {
        first = words;
        return;
      }
      TILEWISE_UNROLL
      for (int j = 0; j < 2; ++j) {
        V::store_across(tile.grad_scores_right, key + first_row, lane + j * V::kLanes,
                        V::cross(first, words, j));
      }
    });
  });
}

}  // namespace tilewise::cpu
