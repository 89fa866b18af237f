// From a call's Python arguments to the C++ API's.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "library.h"
#include "tilewise/attention.h"

namespace tilewise::python {

// A call's settings are one tuple: the fields of tilewise._options.Options, and then, if it has
// masks, those of Masks with the captured tensors last. These are some of their places.
constexpr std::size_t kScale = 0;
constexpr std::size_t kSoftcap = 4;
constexpr std::size_t kDropoutRate = 5;
constexpr std::size_t kSinks = 16;
constexpr std::size_t kAlibiSlopes = 17;
constexpr std::size_t kDropoutSeed = 18;
constexpr std::size_t kFirstMask = 23;
constexpr std::size_t kBias = 26;
constexpr std::size_t kFirstCaptured = 35;

inline bool is_truthy(nb::handle item) { return static_cast<bool>(nb::bool_(item)); }

class Arguments {
 public:
  // `tensors` begins with q, k and v. `cache` has the fields of tilewise._options.Cache, or none.
  Arguments(const Library& library, Items tensors, Items settings, Items cache = {});
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;

  // For a tensor that has a row for each token and head.
  Tensor tokens_first(Tensor tensor) const;

  // Absent if the array is None.
  Tensor optional(nb::handle array, const char* name) const {
    return array.is_none() ? Tensor{} : library_.view(array, name);
  }

  const Array q, k, v;  // As they were given.
  bool heads_first = false;
  Inputs inputs;
  Options options;

 private:
  class Reader;

  void read_options(Reader& reader);
  void read_masks(Reader& reader);
  void read_cache(Reader reader);
  Tensor read_seed(nb::handle seed);

  const Library& library_;
  std::array<std::int64_t, 2> seed_{};
  std::vector<Tensor> captured_tensors_;
  std::vector<double> captured_reals_;
  std::vector<int> captured_integers_;
};

}  // namespace tilewise::python
