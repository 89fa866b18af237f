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
// that is stacked with lse. Gives the gradients of q, k and v; then one or None for each flag of
// `wanted`, which are for the sinks, the bias and each captured tensor; and then delta, if asked.
// `targets` is None, or has an array to overwrite or None for each of the first three.
nb::list backward(const Library& library, const nb::tuple& given, const nb::tuple& settings,
                  const nb::tuple& wanted, nb::handle targets = nb::none(),
                  bool with_delta = false);

// Gives (out, lse), with out in the type of the array `like`.
nb::tuple merge_partials(const Library& library, nb::handle outs, nb::handle lses, nb::handle like);

}  // namespace tilewise::python
