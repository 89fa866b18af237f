// One tensor of a call, with the name that errors give it.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "problem/message.h"
#include "rules/masks.h"
#include "rules/rows.h"
#include "tilewise/tensor.h"

namespace tilewise {

// Each `require` throws, or returns the argument for the next one.
class Argument {
 public:
  // Requires a well-formed tensor on q's device.
  Argument(const char* name, const Tensor& tensor, Device device);

  const char* name() const { return name_; }
  const Tensor& tensor() const { return tensor_; }
  Shape shape() const { return shape_of(tensor_); }
  std::int64_t size_from_end(int place) const { return tensor_.shape[tensor_.rank - place]; }

  // `meaning` and `reason` explain the requirement, as in "[batch, heads]" and "like q".
  const Argument& require_shape(Shape expected, const char* meaning) const;
  const Argument& require_broadcast(Shape full, const char* meaning) const;
  const Argument& require_vector(std::int64_t size, const char* meaning) const;
  const Argument& require_dtype(DType expected, const char* reason) const;
  const Argument& require_floating() const;
  const Argument& require_integer() const;
  const Argument& require_no_overlap() const;

  View as_rows() const;             // From [batch,] tokens, heads, dim.
  View as_statistic() const;        // From [batch,] heads, tokens.
  View as_per_head() const;         // From [batch,] heads.
  View as_table() const;            // From tokens, dim.
  ScoreView as_scores() const;      // From [[[batch,] heads,] queries,] keys.
  ScoreView as_score_rows() const;  // From [[batch,] heads,] queries.
  Indices as_indices() const;

 private:
  void* data() const { return empty_ ? nullptr : tensor_.data; }
  // An axis that the tensor lacks has a stride of 0.
  std::int64_t stride_from_end(int place) const {
    return place <= tensor_.rank ? tensor_.strides[tensor_.rank - place] : 0;
  }

  // So has an axis of size 1, where the tensor may be broadcast.
  std::int64_t broadcast_stride(int place) const {
    return place <= tensor_.rank && size_from_end(place) != 1 ? stride_from_end(place) : 0;
  }

  const char* name_;
  const Tensor& tensor_;
  bool empty_ = false;
};

struct NamedView {
  const char* name;
  const View& view;
};

// Refuses a result that starts where another tensor does: one would overwrite the other.
void require_own_memory(std::initializer_list<NamedView> written,
                        std::initializer_list<NamedView> read);

}  // namespace tilewise
