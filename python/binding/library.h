// The array library that a call's arguments belong to.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <utility>

#include "dlpack.h"
#include "problem/message.h"
#include "tilewise/tensor.h"

namespace tilewise::python {

// A borrowed array, and its view.
struct Array {
  nb::handle object;
  Tensor tensor;
};

inline nb::tuple to_tuple(Shape values) {
  nb::tuple_builder tuple(values.size());
  for (const std::int64_t value : values) tuple.put(nb::int_(value));
  return tuple.commit();
}

class Library {
 public:
  Library() = default;
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;
  virtual ~Library() = default;

  // `name` is for error messages.
  virtual Tensor view(nb::handle array, const char* name) const = 0;
  virtual void* current_stream(Device device) const = 0;

  // Whether the library's own float32 products on a GPU may use TF32.
  virtual bool allows_tf32() const { return false; }

  // A row-major array on the device of `like`. Its memory is ordered with the current stream.
  virtual nb::object empty(const Array& like, Shape shape, DType dtype) const = 0;

  // This one may also order its axes in memory as `like` does.
  virtual nb::object empty_like(const Array& like) const {
    return empty(like, shape_of(like.tensor), like.tensor.dtype);
  }
};

// Any library but PyTorch. Python exports its arrays as DLPack capsules, and keeps those alive.
class Capsules final : public Library {
 public:
  Capsules(std::uintptr_t stream, nb::callable export_array, nb::callable allocate)
      : stream_(stream), export_(std::move(export_array)), allocate_(std::move(allocate)) {}

  Tensor view(nb::handle array, const char* name) const override {
    return view_capsule(export_(array, name), name);
  }
  void* current_stream(Device /*device*/) const override {
    return reinterpret_cast<void*>(stream_);  // NOLINT(performance-no-int-to-ptr)
  }
  // Not every library has a name for every type that it can hold.
  nb::object empty(const Array& like, Shape shape, DType dtype) const override {
    if (dtype == like.tensor.dtype) return allocate_(to_tuple(shape), like.object.attr("dtype"));
    return allocate_(to_tuple(shape), spell(dtype).c_str());
  }

 private:
  std::uintptr_t stream_;
  nb::callable export_;
  nb::callable allocate_;
};

}  // namespace tilewise::python
