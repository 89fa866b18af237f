// The steps of attention on one tile. Each instruction set fills in this table, and the tiled
// algorithm, which is compiled once, calls nothing else that is vectorised.
//
// A tile of scores is held transposed, [key][query], so that each query owns one vector lane and
// the softmax needs no sum across lanes.
//
// Products take their operands in words. A word is a `Real`, or two bfloat16 values that are
// neighbours along the axis that is summed over. On AMX, wider values take several of those.
#pragma once

#include "cpu/instructions.h"
#include "rules/basics.h"
#include "rules/dropout.h"
#include "tilewise/dtype.h"

namespace tilewise::cpu {

constexpr int kPanelRows = 64;  // Queries in a tile of scores, and so its row stride.
constexpr int kMaxDim = 576;
constexpr int kMaxKeyBlock = 256;
constexpr int kMaxLanes = 16;  // Both sides of every buffer are padded to a multiple of this.

template <class Real>
constexpr DType kRealType = sizeof(Real) == 8 ? DType::kFloat64 : DType::kFloat32;

// Rows of one of the caller's tensors, wherever each of them lies.
struct Rows {
  char* const* starts = nullptr;
  int count = 0;
  int dim = 0;
  i64 dim_stride = 0;
  DType dtype = DType::kFloat32;
};

template <class Real>
struct Matrix {
  Real* data = nullptr;
  i64 stride = 0;

  constexpr Real* operator[](i64 row) const { return data + row * stride; }
  constexpr Matrix from(i64 row, i64 column = 0) const { return {(*this)[row] + column, stride}; }
};

// Rows that will be needed soon. Kernels fetch a few at each pause in their arithmetic.
struct Upcoming {
  struct Run {
    const char* start;
    i64 step;
    int rows;
    int row_bytes;
  };
  Run* next = nullptr;
  Run* end = nullptr;
};

// The left side of a product. Its words are broadcast one at a time, so any strides will do.
template <class Real>
struct LeftOperand {
  const Real* data = nullptr;
  i64 row_stride = 0;
  i64 depth_stride = 1;

  constexpr LeftOperand from(i64 row, i64 word) const {
    return {data + row * row_stride + word * depth_stride, row_stride, depth_stride};
  }
};

constexpr int kLongestChain = 128;  // So many rows of B stay in the first-level cache.

// C = A B, or C = C diag(rescale) + A B. Columns are rounded up to whole vectors.
template <class Real>
struct Product {
  LeftOperand<Real> a;
  Matrix<Real> b;
  Matrix<Real> c;
  int rows = 0;
  int columns = 0;
  int depth = 0;              // In words.
  int chain = kLongestChain;  // The most words that the vector units add one after another.
  bool accumulate = false;
  const Real* rescale = nullptr;  // Null: ones.
  Upcoming* upcoming = nullptr;
  bool is_c_far = false;  // It may be in another core's cache, so it is fetched early.
};

// Element [key][query] times `scale` is that pair's score.
template <class Real>
struct ScoreTile {
  Matrix<Real> values;
  int keys = 0;
  int queries = 0;
  Real scale = 1;
};

// What the score transforms need to know of each query in a panel.
template <class Real>
struct alignas(64) QueryLanes {
  int first_key[kPanelRows];
  int end_key[kPanelRows];
  int position[kPanelRows];
  u32 ticket[kPanelRows];
  Real alibi_slope[kPanelRows];
};

template <class Real>
struct ScoreTransform {
  const QueryLanes<Real>* lanes = nullptr;
  int first_key_position = 0;
  Real softcap = 0;
  bool alibi = false;
  Matrix<Real> cap_slopes = {};  // Optional: receives the softcap's derivative.
};

// Bit i of words[w][query] says whether the query sees key 32 w + i.
struct alignas(64) VisibleBits {
  static constexpr int kWordKeys = 32;
  u32 words[kMaxKeyBlock / kWordKeys][kPanelRows];
};

struct DropoutTile {
  DropoutRule rule = {};
  const u32* query_tickets = nullptr;
  const u32* key_tickets = nullptr;
};

template <class Real>
struct alignas(64) SoftmaxLanes {
  Real max[kPanelRows];
  Real sum[kPanelRows];
  Real rounded_sum[kPanelRows];  // Of the weights as the product with V sees them.
  Real rescale[kPanelRows];      // What the latest tile asks of the output so far.
};

template <class Real>
struct alignas(64) GradientLanes {
  Real lse[kPanelRows];  // +infinity where no weight is wanted.
  Real lse_residual[kPanelRows];
  Real delta[kPanelRows];
  Real grad_lse[kPanelRows];
};

// From S and dP to P and dS.
template <class Real>
struct GradientTile {
  ScoreTile<Real> scores;
  Matrix<Real> grad_weights;
  Matrix<Real> slopes;  // Optional: of the scores, by what dS is wanted for. Any, where P is 0.
  const GradientLanes<Real>* lanes = nullptr;
  // Receive P and dS as left operands, [key][query word]. They may lie on S and dP, if they fit.
  Matrix<Real> weights, grad_scores;
  Matrix<Real> grad_scores_right;  // Receives dS as a right operand, if a word holds a pair.
  Matrix<Real> grad_new_scores;    // Optional: receives dS before the slopes, unrounded.
  bool refines_delta = false;      // Worth a pass only if the tile may hold all of a row's keys.
};

// A block of K or V for a run of key heads, each of which has a few queries. Query i of a token and
// a key head has the lane (token * key_heads + key head) * group + i.
struct FewQueries {
  Rows rows;                   // Of the first key head. Each must be contiguous.
  Rows upcoming;               // What is read after them.
  int lead = 0;                // How many rows of single heads ahead to fetch.
  i64 head_step = 0;           // In bytes.
  bool is_one_stream = false;  // Each key head has one query, and its keys lie together.
  int key_heads = 1;
  int tokens = 1;
  int group = 1;
};

template <class Real>
struct Kernels {
  int granule;        // Sums run over a multiple of this many elements,
  int granule_words;  // which take this many words.
  int key_block;      // Keys per step.
  int backward_key_block;
  // Groups with fewer rows, or a smaller sum of head sizes, are faster on the plain kernels.
  int least_rows = 0;
  int least_dims = 0;
  // How many panels' shares of dK and dV are one product. More than one must give the same bits.
  int joined_panels = 1;

  // To [row][word along dim], and to [word along rows][dim]. Both pad with zeros, up to `count`.
  void (*pack_rows)(const Rows& rows, int count, Matrix<Real> packed);
  void (*pack_interleaved)(const Rows& rows, int count, Matrix<Real> packed);
  void (*transpose)(Matrix<Real> from, int rows, int columns, Matrix<Real> to);
  // Gives whether all were finite, before their rounding.
  bool (*store_rows)(Matrix<Real> from, const Real* factors, const Rows& rows);

  void (*multiply)(const Product<Real>& product);
  bool needs_contiguous_depth;  // Of the left operand.

  // Softcap and ALiBi; a bias, with a row for each query; and the rule's mask. Each works in place,
  // and first applies the tile's scale, which is then 1.
  void (*transform)(ScoreTile<Real>& tile, const ScoreTransform<Real>& transform);
  void (*add_bias)(ScoreTile<Real>& tile, const Rows& bias);
  void (*hide_ends)(ScoreTile<Real>& tile, const QueryLanes<Real>& lanes, int first_key);
  // The tile's first key has the bit `first_bit`.
  void (*hide)(const ScoreTile<Real>& tile, const VisibleBits& bits, int first_bit);
  void (*execute)(const Instruction* instructions, int count, Slice slice);
  // One step of the online softmax. The weights come out as a right operand. If they fit, they may
  // lie on the scores, each row of words where its first key was.
  void (*softmax)(const ScoreTile<Real>& tile, const DropoutTile& dropout,
                  SoftmaxLanes<Real>& lanes, Matrix<Real> weights);
  void (*gradients)(const GradientTile<Real>& tile, const DropoutTile& dropout);

  void (*logarithms)(Real* values, int count);  // In place, on whole vectors.

  // Optional: `softmax` and `gradients` in one with the products before them, which need no C. They
  // are for tiles with no transform, mask or dropout. The first leaves the output's scale as it is,
  // and may give up: it has then changed only the weights.
  bool (*weigh_dots)(const Product<Real>& dots, Real scale, SoftmaxLanes<Real>& lanes,
                     Matrix<Real> weights) = nullptr;
  void (*differentiate_dots)(const Product<Real>& dots, const Product<Real>& grad_weights,
                             const GradientTile<Real>& tile) = nullptr;

  // For a few queries, vectors run along the head dimension and K and V are read where they lie.
  // Queries and outputs are [lane][dim], as are `sums`, which hold zeros before and after.
  void (*few_scores)(const FewQueries& keys, Matrix<Real> queries, Matrix<Real> scores);
  void (*few_outputs)(const FewQueries& values, Matrix<Real> weights, const Real* rescale,
                      Matrix<Real> sums, Matrix<Real> outputs);

  // Optional: what a thread does before its first product and after its last.
  void (*enter)() = nullptr;
  void (*leave)() = nullptr;
};

struct KernelSet {
  Kernels<double> float64;
  Kernels<float> plain;  // Its words are plain numbers.
  // The same, unless the processor multiplies bfloat16 itself.
  Kernels<float> float32, float16, bfloat16;
};

// One per file in isa/. Calling one needs a processor that has its instructions.
KernelSet portable_kernels();
KernelSet neon_kernels();
KernelSet avx2_kernels();
KernelSet avx512_kernels();
KernelSet avx512_bf16_kernels();
KernelSet amx_kernels();

}  // namespace tilewise::cpu
