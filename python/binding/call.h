// One call: its arguments validated, its results allocated, and its work run.
// arguments.h explains `settings` and `cache`.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "library.h"

namespace tilewise::python {

// Which row statistics a forward gives. tilewise._options names the first three.
enum class Statistics {
  kNone,
  kLse,
  kBoth,
  kStacked,  // Both in place of lse, along a new first axis. That saves an allocation.
};

// None for each that was not asked for.
struct Results {
  nb::object out, lse, lse_residual;
};

Results forward(const Library& library, Items qkv, Items settings, Statistics statistics,
                Items cache = {});

// `given` is (q, k, v, out, lse, lse_residual, grad_out, grad_lse), with Ellipsis for a residual
// that is stacked with lse. Gives the gradients of q, k and v; then one or None for each flag of
// `wanted`, which are for the sinks, the bias and each captured tensor, and may stop early; and
// then delta, if asked. `targets` is empty, or has an array to overwrite or None for each of the
// first three.
std::vector<nb::object> backward(const Library& library, Items given, Items settings, Items wanted,
                                 Items targets = {}, bool with_delta = false);

// Gives (out, lse), with out in the type of the array `like`.
nb::tuple merge_partials(const Library& library, nb::handle outs, nb::handle lses, nb::handle like);

}  // namespace tilewise::python
