// Rows of the caller's tensors, copied into the shapes that the products take. Copying also
// converts them, clears their padding, and keeps power-of-two strides from crowding the cache.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "cpu/elements.h"
#include "cpu/engine.h"
#include "cpu/scratch.h"

namespace tilewise::cpu {

// [rows][kPanelRows], with a query in each column.
template <class Real>
Matrix<Real> panel_matrix(Scratch& scratch, int rows) {
  return {scratch.take<Real>(i64{round_up(rows, kMaxLanes)} * kPanelRows), kPanelRows};
}

template <class Real>
void clear(Matrix<Real> matrix, int rows) {
  std::fill_n(matrix.data, rows * matrix.stride, Real{0});
}

// The kernels convert only the types that a call's q can have. Other rows go an element at a time.
template <class Real>
bool is_native(DType dtype) {
  return statistics_type(dtype) == kRealType<Real> && dtype != DType::kFloat8E4M3;
}

// Calls visit(row, column, address).
template <class Visit>
void for_each_element(const Rows& rows, Visit visit) {
  const i64 step = rows.dim_stride * size_of(rows.dtype);
  for (int row = 0; row < rows.count; ++row) {
    for (int column = 0; column < rows.dim; ++column)
      visit(row, column, rows.starts[row] + column * step);
  }
}

template <class Real>
void pack_elements(const Rows& rows, int count, Matrix<Real> packed) {
  for (int row = 0; row < count; ++row)
    std::fill_n(packed[row], round_up(rows.dim, kMaxLanes), Real{0});
  for_each_element(rows, [&](int row, int column, const char* element) {
    if (row < count) packed[row][column] = static_cast<Real>(read_real(rows.dtype, element));
  });
}

template <class Real>
void pack_any(const Kernels<Real>& plain, const Rows& rows, int count, Matrix<Real> packed) {
  (is_native<Real>(rows.dtype) ? plain.pack_rows : pack_elements<Real>)(rows, count, packed);
}

template <class Real>
void store_any(const Kernels<Real>& kernels, Matrix<Real> from, const Real* factors,
               const Rows& rows) {
  if (is_native<Real>(rows.dtype)) {
    kernels.store_rows(from, factors, rows);
    return;
  }
  for_each_element(rows, [&](int row, int column, char* element) {
    write_real(rows.dtype, element, from[row][column] * factors[row]);
  });
}

// Room for a panel's rows, as numbers or as words.
template <class Real>
Matrix<Real> staging_matrix(Scratch& scratch, const Engine<Real>& engine, const Problem& problem) {
  const int dim = greater(problem.head_dim, problem.value_dim);
  return scratch.matrix<Real>(kPanelRows, greater(dim, engine.words(dim)));
}

// Queries to columns of words, by way of `staging`.
template <class Real>
void pack_columns(const Engine<Real>& engine, const Rows& rows, Matrix<Real> staging,
                  Matrix<Real> columns) {
  const int count = engine.lanes(rows.count);
  engine.pack_rows(rows, count, staging);
  engine.transpose(staging, count, engine.words(rows.dim), columns);
}

// One block of K or V as the left operand of a product, as it lies or transposed. It can keep
// several blocks, so that loading one of them again costs nothing.
template <class Real>
class KeyOperand {
 public:
  enum Forms { kRows = 1, kTransposed = 2, kBoth = kRows | kTransposed };

  KeyOperand(const Engine<Real>& engine, Scratch& scratch, const View& view, int dim, Forms forms,
             int kept_blocks = 1)
      : engine_(engine),
        view_(view),
        dim_(dim),
        kept_(scratch.take<Block>(kept_blocks), kept_blocks) {
    const int keys = engine.key_block;
    const bool has_pairs = engine.has_pairs();
    const bool interleaves = forms != kRows && has_pairs;
    const auto take_interleaved = [&] { return scratch.matrix<Real>(engine.words(keys), dim); };
    const bool transposes = interleaves && engine.needs_contiguous_depth;
    const Matrix<Real> staging = transposes ? take_interleaved() : Matrix<Real>{};
    for (Block& block : kept_) {
      block = {};
      if (forms != kTransposed || !has_pairs)
        block.room = scratch.matrix<Real>(keys, engine.words(dim));
      if (interleaves) block.interleaved = transposes ? staging : take_interleaved();
      if (transposes) block.transposed = scratch.matrix<Real>(dim, engine.words(keys));
    }
  }

  bool holds(const Group& group, Interval keys) const {
    const Block& block = place_of(keys);
    return block.sequence == group.sequence && block.key_head == group.key_head &&
           block.keys.contains(keys);
  }

  // `keys` lie in one block, and begin and end at whole granules.
  void load(const Group& group, Interval keys) {
    Block& block = place_of(keys);
    block_ = &block;
    if (holds(group, keys)) return;
    block.sequence = group.sequence;
    block.key_head = group.key_head;
    block.keys = keys;
    const Rows rows = finder_.keys_to_read(view_, dim_, group, keys);
    block.rows = block.room;
    if (is_best_in_place(group, rows)) {
      block.rows = {reinterpret_cast<Real*>(rows.starts[0]), view_.token_stride};
    } else if (block.rows.data) {
      engine_.pack_rows(rows, keys.size(), block.rows);
    }
    if (block.interleaved.data) engine_.pack_interleaved(rows, keys.size(), block.interleaved);
    if (block.transposed.data) {
      engine_.transpose(block.interleaved, engine_.words(keys.size()), dim_, block.transposed);
    }
  }

  // [key][word along dim]
  LeftOperand<Real> rows_from(int key) const {
    return {block_->rows[key - block_->keys.begin], block_->rows.stride, 1};
  }

  // [dim][word along keys]
  LeftOperand<Real> transposed_from(int key) const {
    const int word = engine_.words(key - block_->keys.begin);
    if (block_->transposed.data)
      return {block_->transposed.data + word, block_->transposed.stride, 1};
    const Matrix<Real>& words = block_->interleaved.data ? block_->interleaved : block_->rows;
    return {words[word], 1, words.stride};
  }

 private:
  struct Block {
    int sequence = -1;
    int key_head = 0;
    Interval keys;
    Matrix<Real> rows, interleaved, transposed;
    Matrix<Real> room;  // For the rows, unless they are read in place.
  };

  // One panel does not repay a copy of plain numbers, if they are too few to crowd the cache.
  bool is_best_in_place(const Group& group, const Rows& rows) const {
    constexpr int kMostKeys = 32;
    return group.rows() <= kPanelRows && group.keys.length <= kMostKeys && !engine_.has_pairs() &&
           !group.key_layout->paged() && rows.dtype == kRealType<Real> && rows.dim_stride == 1 &&
           reinterpret_cast<std::uintptr_t>(rows.starts[0]) % sizeof(Real) == 0;
  }

  Block& place_of(Interval keys) const {
    return kept_[keys.begin / engine_.key_block % kept_.size()];
  }

  const Engine<Real>& engine_;
  View view_;
  int dim_;
  std::span<Block> kept_;
  const Block* block_ = nullptr;
  RowFinder finder_;
};

// For kernels that read rows where they lie: plain numbers in place of rows that they cannot read.
template <class Real>
class RowCopies {
 public:
  RowCopies() = default;
  RowCopies(Scratch& scratch, int rows, int dim)
      : copy_(scratch.matrix<Real>(rows, dim)), starts_(scratch.take<char*>(rows)) {
    for (int i = 0; i < rows; ++i) starts_[i] = reinterpret_cast<char*>(copy_[i]);
  }

  explicit operator bool() const { return starts_ != nullptr; }

  Rows of(const Rows& rows, decltype(Kernels<Real>::pack_rows) pack) const {
    pack(rows, rows.count, copy_);
    return {starts_, rows.count, rows.dim, 1, kRealType<Real>};
  }

 private:
  Matrix<Real> copy_;
  char** starts_ = nullptr;
};

// One block of K or V for the few-query products: where it lies if they can read that, or a copy.
template <class Real>
class KeysInPlace {
 public:
  KeysInPlace(const Engine<Real>& engine, Scratch& scratch, const View& view, int dim)
      : plain_(engine.plain), view_(view), dim_(dim) {
    if (!reads_in_place(view) || engine.is_rescue) copy_ = {scratch, engine.key_block, dim};
  }

  // A copy holds only one key head.
  FewQueries find(const Group& group, int key_heads, Interval keys) {
    constexpr int kBytesAhead = 2 << 10;  // In each of four streams.
    Rows rows = finder_.keys_to_read(view_, dim_, group, keys);
    if (copy_) rows = copy_.of(rows, plain_.pack_rows);
    const int size = size_of(view_.dtype);
    const int tokens = key_heads > 1 ? group.queries.length : 1;
    const bool is_one_stream = group.rows() == key_heads && view_.head_stride > view_.token_stride;
    const int row_bytes = greater(dim_ * size, 1);
    const int lead = is_one_stream ? clamp(4 * kBytesAhead / row_bytes, 4, 64)
                                   : clamp(kBytesAhead / row_bytes, 1, 12 * key_heads);
    return {.rows = rows,
            .upcoming = {},
            .lead = lead,
            .head_step = view_.head_stride * size,
            .is_one_stream = is_one_stream,
            .key_heads = key_heads,
            .tokens = tokens,
            .group = static_cast<int>(group.rows()) / (tokens * key_heads)};
  }

 private:
  const Kernels<Real>& plain_;
  View view_;
  int dim_;
  RowCopies<Real> copy_;
  RowFinder finder_;
};

}  // namespace tilewise::cpu
