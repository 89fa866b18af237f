// Exact attention, softmax(scale * Q K^T) V, without the N x N matrix.
//
// Tensors are [batch, tokens, heads, dim], or [tokens, heads, dim] when packed. Row statistics are
// [batch, heads, tokens], or [heads, tokens] when packed, in float32 (float64 for float64 inputs).
// GPU calls are queued on the caller's stream and never synchronise.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "tilewise/error.h"
#include "tilewise/functions.h"
#include "tilewise/tensor.h"

namespace tilewise {

// Where the sequences of a batch lie along the token axis. Index tensors are int32 or int64.
// Rows that belong to no sequence are never read, and are zero in outputs and gradients.
struct Sequences {
  Tensor offsets = {};  // [batch + 1]. Packed: sequence b starts at row offsets[b].
  Tensor lengths = {};  // [batch]. Only the first lengths[b] rows of sequence b are used.
};

// Which query lines up with which key, when their counts differ.
enum class Alignment {
  kBottomRight,  // The last with the last: query i has position i + keys - queries.
  kTopLeft,      // The first with the first: query i has position i.
};

// A query at position p sees the keys from p - left to p + right. No value: no bound.
struct Window {
  std::optional<std::int64_t> left = {};
  std::optional<std::int64_t> right = {};
};

// The mask is a pure function of the state, the sequence's index, the head and the two positions.
struct Dropout {
  double rate = 0;  // In [0, 1].
  // int32 or int64 [2]: a seed and an offset. On the CPU, it is read before the call returns. On
  // the inputs' GPU, it is read by the kernels, and so anew by each replay of a graph.
  Tensor state = {};
};

// Where the inputs lie within a larger problem. Masks, ALiBi and dropout see the shifted values.
struct Shard {
  std::int64_t query_offset = 0;  // Added to every query's position.
  std::int64_t key_offset = 0;    // Added to every key's position.
  std::int64_t head_offset = 0;   // Added to the head that dropout sees.
};

// How the sequences find their keys and values when k and v are caches: [entries, slots, heads,
// dim], or [pages, page size, heads, dim] with a page table. A cache with heads before slots
// differs only in its strides. Options::keys.lengths says how many slots each sequence has filled,
// left padding included. Other slots may hold anything. A cache is never copied, and has no
// backward.
struct Cache {
  Tensor entries = {};       // [batch]. Sequence b uses this entry, or this row of the page table.
  Tensor left_padding = {};  // [batch]. The slot of each sequence's first key.
  Tensor page_table = {};    // [batch, pages]. Slot t is row t % size of page table[b][t / size].
  // For float8 caches: a key or value is what is stored times this. float32, in any shape that
  // broadcasts to [batch, key heads]. Default: 1.
  Tensor k_descale = {};
  Tensor v_descale = {};
  Tensor q_descale = {};  // Likewise by key head, if q is float8 too.
};

// Keys and values to write into the caches before attending, from slot keys.lengths[b] on. The
// lengths are not updated. Two sequences must not append to one slot.
struct Append {
  Tensor k = {};  // [batch, tokens, key heads, dim] in q's type, or packed. Rounded to the cache's.
  Tensor v = {};  // Left out if the v cache is the leading columns of the k cache.
  Tensor offsets = {};  // [batch + 1], if they are packed.
};

// Rotates q and the appended k: each pair (a, b) becomes (a cos - b sin, a sin + b cos). New key t
// and query t of sequence b have position positions[b] + t.
struct Rotary {
  Tensor cos = {};  // [positions, pairs], any float type. Columns from 2 * pairs on pass through.
  Tensor sin = {};
  bool interleaved = false;     // Pair m is columns (2m, 2m + 1) rather than (m, m + pairs).
  Tensor positions = {};        // [batch]. Default: keys.lengths.
  bool queries_advance = true;  // If false, all queries of sequence b have position positions[b].
};

// For each block of queries, the first `counts` of `indices` name blocks of keys, in any order.
struct BlockList {
  Tensor counts = {};   // Broadcasts to [batch, heads, query blocks].
  Tensor indices = {};  // Broadcasts to [batch, heads, query blocks, any].
};

// Hides whole blocks of scores, at no cost. Give a grid, or one or both of the lists.
struct BlockMask {
  std::int64_t block_queries = 128;
  std::int64_t block_keys = 128;
  Tensor grid = {};  // bool; broadcasts to [batch, heads, query blocks, key blocks].
  BlockList partial =
      {};               // Kept. In these, and in the grid's, a mask function hides single scores.
  BlockList full = {};  // Kept, without asking the mask function.
};

// kEightBit rounds q and k to int8, after a rotation, and v and the weights to float8. That is
// faster on Hopper, and the output errs by a few percent. It takes no cache, dropout, mask, bias or
// function, and head sizes up to 256.
// kTf32 lets a GPU multiply float32 as TF32, which has 11 bits. Otherwise it is the same as kFull.
enum class Precision { kFull, kEightBit, kTf32 };

// In order: scale, softcap, ALiBi, bias, score function, masks, softmax with sinks, dropout.
// A query sees a key if every mask allows it, and their score is not minus infinity.
struct Options {
  std::optional<double> scale = {};  // Default: 1 / sqrt(head size of q, plus that of qv).
  bool causal = false;               // The same as window.right = 0.
  Alignment alignment = Alignment::kBottomRight;
  Window window = {};
  std::int64_t chunk = 0;  // If positive, p sees j only where floor(p / chunk) = floor(j / chunk).
  double softcap = 0;      // If positive, s becomes softcap * tanh(s / softcap).
  Tensor alibi_slopes = {};  // [heads] or [batch, heads], any float type: s -= slope * |p - j|.
  Tensor sinks = {};         // [heads], any float type: a score that only joins the denominator.
  Dropout dropout = {};
  Sequences queries = {};
  Sequences keys = {};
  Shard shard = {};
  int spare_multiprocessors = 0;  // How many to leave free, for communication kernels.
  Cache cache = {};
  Append append = {};
  Rotary rotary = {};
  // The forward cuts a sequence's keys into at most this many parts, which run in parallel. 0: as
  // many as is fastest. Only rounding depends on it.
  int key_splits = 0;
  // The bits of a sequence's out and lse depend on that sequence alone: not on its batch mates, its
  // place in the batch or the cache, the cache's capacity, or the number of threads.
  bool batch_invariant = false;

  // These need dense q, k and v, with no lengths and no cache.
  Tensor mask = {};  // bool; broadcasts to [batch, heads, queries, keys]. True keeps.
  Tensor bias = {};  // Any float type; broadcasts likewise. Added to the scores.
  BlockMask block_mask = {};
  Functions functions = {};
  Captured captured = {};

  Precision precision = Precision::kFull;
};

// Query head h reads key head h / (query heads / key heads). v's head size may differ from q's.
// With 16-bit q, k and v may both be float8. Or all three are, as are any new keys and values, and
// out has 16 bits; the weights may then be rounded to float8 too.
// v may share k's memory, as in latent attention.
struct Inputs {
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor qv = {};  // Like q, with v's head size: scores are scale * (q . k + qv . v). Forward only.
};

// A row that sees no key gives zeros, and a log-sum-exp of minus infinity (or its sink).
struct Outputs {
  Tensor out;
  Tensor lse = {};  // Natural log-sum-exp of each row. The backward needs it.
  // What rounding took from lse. With it, the backward stays exact for scores of any size.
  Tensor lse_residual = {};
};

struct OutputGradients {
  Tensor out;
  Tensor lse = {};
};

// All are overwritten.
struct InputGradients {
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor sinks = {};  // [heads], in the row statistics' type.
  Tensor delta = {};  // A row statistic: sum(grad_out * out) - grad_lse.
  Tensor bias = {};  // In the bias's shape and type: summed over the axes that it broadcasts along.
  // None, or one for each captured tensor: absent, or of its shape, contiguous, and in the row
  // statistics' type.
  std::span<const Tensor> captured = {};
};

// What a GPU call runs on. CPU calls need none of it.
struct Resources {
  void* stream = nullptr;     // A cudaStream_t.
  void* workspace = nullptr;  // Device memory with any contents, for this call alone.
  std::size_t workspace_bytes = 0;
};

void attention(const Inputs& inputs, const Outputs& outputs, const Options& options = {},
               const Resources& resources = {});

// `outputs` is trusted: pass those of a whole sequence with a part of its keys, and the result is
// that part's share of the gradients. The same arguments give the same bits on every run, but for
// the gradients of captured tensors and of a broadcast bias, which are summed in any order.
// After Precision::kEightBit, `outputs` is not read: the forward is run again in full precision,
// since the backward's weights would not add up to one otherwise.
void attention_backward(const Inputs& inputs, const Outputs& outputs,
                        const OutputGradients& output_gradients, const InputGradients& gradients,
                        const Options& options = {}, const Resources& resources = {});

// The workspace that the same arguments need. It depends on shapes, strides and alignment alone.
std::size_t attention_workspace_bytes(const Inputs& inputs, const Outputs& outputs,
                                      const Options& options = {});
std::size_t attention_backward_workspace_bytes(const Inputs& inputs, const Outputs& outputs,
                                               const OutputGradients& output_gradients,
                                               const InputGradients& gradients,
                                               const Options& options = {});

// The results of the same queries over disjoint sets of keys, stacked along a first axis.
struct Partials {
  Tensor out;  // [parts, batch, tokens, heads, dim], or [parts, tokens, heads, dim].
  Tensor lse;  // [parts, batch, heads, tokens], or [parts, heads, tokens].
};

// Gives the result over all of those keys, in any float type. A part whose lse is minus infinity is
// empty, whatever its out holds. Give sinks to one part only. Needs no workspace.
void merge(const Partials& partials, const Outputs& outputs, const Resources& resources = {});

// Offsets, lengths and page numbers on a GPU are checked there. A call with bad ones appends
// nothing and gives no meaningful result, and the next call after it has run throws ValueError.
// This throws it at once; synchronise the stream first.
void check_device_errors();

}  // namespace tilewise
