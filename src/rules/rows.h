// Addresses: where a sequence's rows are, in dense and packed tensors alike.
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
  constexpr i64 operator[](i64 i) const {
    return dtype == DType::kInt64 ? static_cast<const i64*>(data)[i * stride]
                                  : static_cast<const int*>(data)[i * stride];
  }
};

// One sequence's rows along the token axis.
struct Extent {
  int begin = 0;
  int length = 0;
};

// What is wrong with one sequence's offsets or length, and the two values that show it.
struct LayoutFault {
  enum Kind { kNone, kOffsetOutside, kOffsetsFall, kLengthOutside };
  Kind kind = kNone;
  i64 value = 0;
  i64 bound = 0;

  constexpr explicit operator bool() const { return kind != kNone; }
};

// How a batch's sequences share the token axis, for the queries or for the keys.
struct Layout {
  int tokens = 0;  // The size of that axis.
  Indices offsets = {};
  Indices lengths = {};

  constexpr bool packed() const { return static_cast<bool>(offsets); }
  constexpr bool ragged() const { return offsets || lengths; }

  constexpr LayoutFault fault(int sequence) const {
    const i64 begin = packed() ? offsets[sequence] : 0;
    const i64 end = packed() ? offsets[sequence + 1] : tokens;
    if (begin < 0 || begin > tokens) return {LayoutFault::kOffsetOutside, begin, tokens};
    if (end < begin) return {LayoutFault::kOffsetsFall, end, begin};
    if (end > tokens) return {LayoutFault::kOffsetOutside, end, tokens};
    const i64 length = lengths ? lengths[sequence] : 0;
    if (length < 0 || length > end - begin) {
      return {LayoutFault::kLengthOutside, length, end - begin};
    }
    return {};
  }

  // The functions below need a batch with no fault.
  constexpr Extent extent(int sequence) const {
    const int begin = packed() ? static_cast<int>(offsets[sequence]) : 0;
    if (lengths) return {begin, static_cast<int>(lengths[sequence])};
    return {begin, packed() ? static_cast<int>(offsets[sequence + 1]) - begin : tokens};
  }

  // Whether some sequence uses this row of this entry of the batch axis.
  constexpr bool uses(int entry, int row, int batch) const {
    if (batch == 0) return false;
    const Extent used =
        extent(packed() ? last_where(batch, [&](int i) { return offsets[i] <= row; }) : entry);
    return used.begin <= row && row < used.begin + used.length;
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
