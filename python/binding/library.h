// The array library that a call's arguments belong to.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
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

// A result, or None.
struct NewArray {
  nb::object object = nb::none();
  Tensor tensor = {};
};

// Borrowed objects. Unlike a tuple, they take no allocation.
using Items = std::span<PyObject* const>;

inline Items items_of(const nb::tuple& tuple) {
  return {PySequence_Fast_ITEMS(tuple.ptr()), tuple.size()};
}

inline nb::tuple to_tuple(Shape values) {
  nb::tuple_builder tuple(values.size());
  for (const std::int64_t value : values) tuple.put(nb::int_(value));
  return tuple.commit();
}

// Calls function(argument) at the end of its scope, where the GIL must be held.
class Undo {
 public:
  Undo() = default;
  Undo(nb::object function, nb::object argument)
      : function_(std::move(function)), argument_(std::move(argument)) {}
  Undo(const Undo&) = delete;
  Undo& operator=(const Undo&) = delete;

  ~Undo() {
    if (function_.is_valid() && !nb::steal(PyObject_CallOneArg(function_.ptr(), argument_.ptr())))
      PyErr_WriteUnraisable(function_.ptr());
  }

 private:
  nb::object function_, argument_;
};

// Memory that lasts as long as this does.
struct Scratch {
  void* data = nullptr;
  nb::object array = {};
  Undo allocation = {};
};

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

  // Arrays are allocated only while their device is current.
  virtual Undo make_current(Device /*device*/) const { return {}; }

  // A row-major array on the device of `like`. Its memory is ordered with the current stream.
  virtual NewArray empty(const Array& like, Shape shape, DType dtype) const = 0;

  // This one may also order its axes in memory as `like` does.
  virtual NewArray empty_like(const Array& like) const {
    return empty(like, shape_of(like.tensor), like.tensor.dtype);
  }

  // A GPU's workspace, for work on `stream`, which is the current one.
  virtual Scratch scratch(const Array& like, std::size_t bytes, void* /*stream*/) const {
    const std::array words{static_cast<std::int64_t>((bytes + 3) / 4)};
    const NewArray memory = empty(like, words, DType::kInt32);
    return {memory.tensor.data, memory.object};
  }

 protected:
  NewArray viewed(const nb::object& result) const { return {result, view(result, "a result")}; }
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
  NewArray empty(const Array& like, Shape shape, DType dtype) const override {
    if (dtype != like.tensor.dtype) return viewed(allocate_(to_tuple(shape), spell(dtype).c_str()));
    return viewed(allocate_(to_tuple(shape), like.object.attr("dtype")));
  }

 private:
  std::uintptr_t stream_;
  nb::callable export_;
  nb::callable allocate_;
};

}  // namespace tilewise::python
