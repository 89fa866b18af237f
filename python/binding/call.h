// One call: its arguments validated, its results allocated, and its work run.
// arguments.h explains `settings` and `cache`.
#pragma once

#include <nanobind/nanobind.h>

#include "library.h"

namespace tilewise::python {

// Which row statistics a forward gives. To Python, the first three are their count.
enum class Statistics {
  kNone,
  kLse,
  kBoth,
  kStacked,  // Both in place of lse, along a new first axis. That saves an allocation.
};

// Gives (out, lse, lse_residual), with None for each that was not asked for.
nb::tuple forward(const Library& library, const nb::tuple& qkv, const nb::tuple& settings,
                  Statistics statistics, nb::handle cache);

// `given` is (q, k, v, out, lse, lse_residual, grad_out, grad_lse), with Ellipsis for a residual
// that is stacked with lse. Gives the gradients of q, k and v, and then one or None for each flag
// of `wanted`: that of the sinks, of the bias, and of each captured tensor.
nb::list backward(const Library& library, const nb::tuple& given, const nb::tuple& settings,
                  const nb::tuple& wanted);

// The same, followed by delta. Those of the three `targets` that are not None are overwritten with
// the gradients of q, k and v.
nb::list backward_into(const Library& library, const nb::tuple& given, const nb::tuple& settings,
                       const nb::tuple& wanted, const nb::tuple& targets);

// Gives (out, lse), with out in the type of the array `like`.
nb::tuple merge_partials(const Library& library, nb::handle outs, nb::handle lses, nb::handle like);

}  // namespace tilewise::python
