// Addresses: where a sequence's rows are, in dense, packed and paged tensors alike.
#pragma once

#include "rules/basics.h"
#include "tilewise/dtype.h"

namespace tilewise {

// Any tensor, as [batch, tokens, heads, dim] with strides in elements. A packed tensor has a batch
// stride of 0, and a row statistic has one column.
struct View {
  void* data = nullptr;  // Null: not given, or no elements.
  DType dtype = DType::kFloat32;
  i64 batch_stride = 0;
  i64 token_stride = 0;
  i64 head_stride = 0;
  i64 dim_stride = 0;

  constexpr explicit operator bool() const { return data != nullptr; }
  constexpr i64 offset(i64 batch, i64 token, i64 head) const {
    return batch * batch_stride + token * token_stride + head * head_stride;
  }
  template <class T>
  constexpr T* row(i64 batch, i64 token, i64 head) const {
    return static_cast<T*>(data) + offset(batch, token, head);
  }
};

// A strided vector of int32 or int64.
struct Indices {
  const void* data = nullptr;
  i64 stride = 0;
  DType dtype = DType::kInt32;

  constexpr explicit operator bool() const { return data != nullptr; }
  constexpr i64 operator[](i64 i) const { return at(i * stride); }
  constexpr i64 at(i64 offset) const {
    return dtype == DType::kInt64 ? static_cast<const i64*>(data)[offset]
                                  : static_cast<const int*>(data)[offset];
  }
};

// One sequence's rows along the token axis.
struct Extent {
  int begin = 0;
  int length = 0;
};

// What is wrong with one sequence's place in memory, and the two values that show it.
struct LayoutFault {
  enum Kind {
    kNone,
    kOffsetOutside,
    kOffsetsFall,
    kLengthOutside,
    kNewOffsetOutside,
    kNewOffsetsFall,
    kAppendOutside,
    kPaddingOutside,
    kEntryOutside,
    kPageOutside,
    kPositionOutside,
    kBlockCountOutside,
    kBlockOutside,
  };
  Kind kind = kNone;
  i64 value = 0;
  i64 bound = 0;

  constexpr explicit operator bool() const { return kind != kNone; }
};

// Where a row is: its index along a tensor's first axis (batch entries or pages), and its token.
struct Slot {
  int entry = 0;
  int token = 0;
};

// A row's page, its row there, and how many of that page's rows come before the sequence's end.
struct PagePart {
  int page = 0;
  int row = 0;
  int used = 0;
};

struct PageTable {
  Indices numbers = {};  // The table's first row.
  i64 row_stride = 0;
  int size = 0;   // Tokens in a page. 0: not paged.
  int count = 0;  // Pages in the cache.

  constexpr i64 number(int row, int column) const {
    return numbers.at(row * row_stride + column * numbers.stride);
  }

  // For row i of a sequence. Past its end the table is not read, and nothing is used.
  constexpr PagePart part(int table_row, Extent extent, int i) const {
    if (i >= extent.length) return {};
    const int column = quotient(extent.begin + i, size);
    return {static_cast<int>(number(table_row, column)), extent.begin + i - column * size,
            lesser(extent.begin + extent.length - column * size, size)};
  }
};

// The rows of the new keys and values, in their own tensors.
struct NewRows {
  int tokens = 0;  // The size of their token axis: each sequence's count, unless they are packed.
  Indices offsets = {};

  constexpr explicit operator bool() const { return tokens > 0 || offsets; }

  constexpr LayoutFault fault(int sequence) const {
    if (!offsets) return {};
    const i64 begin = offsets[sequence];
    const i64 end = offsets[sequence + 1];
    if (begin < 0 || begin > tokens) return {LayoutFault::kNewOffsetOutside, begin, tokens};
    if (end < begin) return {LayoutFault::kNewOffsetsFall, end, begin};
    if (end > tokens) return {LayoutFault::kNewOffsetOutside, end, tokens};
    return {};
  }

  constexpr Extent extent(int sequence) const {
    if (!offsets) return {0, tokens};
    const int begin = static_cast<int>(offsets[sequence]);
    return {begin, static_cast<int>(offsets[sequence + 1]) - begin};
  }
};

// How a batch's sequences share the token axis, for the queries or for the keys.
//
// Row i of a sequence is at slot(sequence, extent(sequence).begin + i). In a cache, the token axis
// of a sequence holds its left padding, then its old keys up to lengths[sequence], then its new.
struct Layout {
  int tokens = 0;  // The size of that axis. Paged: of all the pages in a row of the table.
  Indices offsets = {};
  Indices lengths = {};

  // Only a forward's keys have these. Packed keys can have left padding, and none of the others.
  Indices left_padding = {};
  Indices entries = {};  // Each sequence's entry of the batch axis, or its row of the page table.
  int entry_count = 0;   // How many there are to choose from.
  PageTable pages = {};
  NewRows appended = {};  // Comes with lengths.

  constexpr bool packed() const { return static_cast<bool>(offsets); }
  constexpr bool paged() const { return pages.size > 0; }
  constexpr bool has_cache_features() const {
    return left_padding || entries || paged() || appended;
  }
  // Whether there are indices to check and to read.
  constexpr bool ragged() const { return offsets || lengths || has_cache_features(); }

  // Threads can share a sequence's pages: each passes its own `lane` of `lanes`.
  constexpr LayoutFault fault(int sequence, int lane = 0, int lanes = 1) const {
    if (const LayoutFault found = size_fault(sequence); found || !paged()) return found;
    const Interval columns = used_pages(sequence);
    const int row = entry(sequence);
    for (int column = columns.begin + lane; column < columns.end; column += lanes) {
      const i64 page = pages.number(row, column);
      if (page < 0 || page >= pages.count) return {LayoutFault::kPageOutside, page, pages.count};
    }
    return {};
  }

  // All of fault() but the page numbers.
  constexpr LayoutFault size_fault(int sequence) const {
    const i64 begin = packed() ? offsets[sequence] : 0;
    const i64 end = packed() ? offsets[sequence + 1] : tokens;
    if (begin < 0 || begin > tokens) return {LayoutFault::kOffsetOutside, begin, tokens};
    if (end < begin) return {LayoutFault::kOffsetsFall, end, begin};
    if (end > tokens) return {LayoutFault::kOffsetOutside, end, tokens};
    const i64 room = end - begin;
    const i64 length = lengths ? lengths[sequence] : room;
    if (length < 0 || length > room) return {LayoutFault::kLengthOutside, length, room};

    if (const LayoutFault found = appended.fault(sequence)) return found;
    const i64 filled = length + appended.extent(sequence).length;
    if (filled > room) return {LayoutFault::kAppendOutside, filled, room};
    const i64 padding = left_padding ? left_padding[sequence] : 0;
    if (padding < 0 || padding > filled) return {LayoutFault::kPaddingOutside, padding, filled};
    if (entries && (entries[sequence] < 0 || entries[sequence] >= entry_count)) {
      return {LayoutFault::kEntryOutside, entries[sequence], entry_count};
    }
    return {};
  }

  // The functions below need a batch with no fault.

  // The rows that attention reads: without the left padding, and with the new keys.
  constexpr Extent extent(int sequence) const {
    const int begin = packed() ? static_cast<int>(offsets[sequence]) : 0;
    const int padding = left_padding ? static_cast<int>(left_padding[sequence]) : 0;
    int length = tokens;
    if (lengths) {
      length = static_cast<int>(lengths[sequence]) + appended.extent(sequence).length;
    } else if (packed()) {
      length = static_cast<int>(offsets[sequence + 1]) - begin;
    }
    return {begin + padding, length - padding};
  }

  // The rows that the new keys go to.
  constexpr Extent append_extent(int sequence) const {
    return {static_cast<int>(lengths[sequence]), appended.extent(sequence).length};
  }

  constexpr int entry(int sequence) const {
    return entries ? static_cast<int>(entries[sequence]) : sequence;
  }

  // `row` counts along the token axis, as an extent's begin does.
  constexpr Slot slot(int sequence, int row) const {
    if (!paged()) return {entry(sequence), row};
    return {static_cast<int>(pages.number(entry(sequence), row / pages.size)), row % pages.size};
  }

  // The columns of the page table that are read or appended through. Others may hold anything.
  constexpr Interval used_pages(int sequence) const {
    const Extent read = extent(sequence);
    const int begin = appended ? lesser(read.begin, append_extent(sequence).begin) : read.begin;
    const int end = read.begin + read.length;
    if (begin == end) return {};
    return {begin / pages.size, ceil_div(end, pages.size)};
  }

  // The rest is for tensors that are written whole, which have no cache features.

  // As extent(), in fewer instructions.
  constexpr Extent plain_extent(int sequence) const {
    if (!offsets && !lengths) return {0, tokens};
    return Layout{tokens, offsets, lengths}.extent(sequence);
  }

  // Whether some sequence uses this row of this entry of the batch axis.
  constexpr bool uses(int entry, int row, int batch) const {
    if (batch == 0) return false;
    const Extent used = plain_extent(
        packed() ? BinarySearch{}(batch, [&](int i) { return offsets[i] <= row; }) : entry);
    return used.begin <= row && row < used.begin + used.length;
  }

  // A quick test, which may deny it where there are lengths.
  constexpr bool uses_every_row(int batch) const {
    return !lengths && (!packed() || (batch > 0 && offsets[0] == 0 && offsets[batch] == tokens));
  }

  // The rows after a sequence that no sequence uses.
  constexpr Interval padding_after(int sequence, int batch) const {
    const Extent used = extent(sequence);
    const bool has_next = packed() && sequence + 1 < batch;
    return {used.begin + used.length, has_next ? static_cast<int>(offsets[sequence + 1]) : tokens};
  }

  constexpr Interval padding_before_first() const {
    return {0, packed() ? static_cast<int>(offsets[0]) : 0};
  }
};

}  // namespace tilewise
