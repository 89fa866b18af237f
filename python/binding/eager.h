// Calls on plain PyTorch tensors, which need no dispatcher. A small one is all host time, so
// these few steps are not left to Python. arguments.h explains `settings` and `cache`.
#pragma once

#include <nanobind/nanobind.h>

#include <utility>

#include "call.h"
#include "torch.h"

namespace tilewise::python {

class Eager {
 public:
  // `apply((settings, return_lse), q, k, v)` records a gradient. The sinks, the bias and the
  // captured tensors follow, up to the last that needs one. `dispatch_backward(given, settings,
  // wanted)` is the backward for any other tensors.
  Eager(const Torch& torch, nb::callable apply, nb::callable dispatch_backward)
      : torch_(torch), apply_(std::move(apply)), dispatch_backward_(std::move(dispatch_backward)) {}

  // Gives (out, lse), or None for a call that needs the dispatcher or must be refused. Unless it is
  // asked for, lse is None.
  nb::object attend(const nb::tuple& qkv, const nb::tuple& settings, nb::handle wants_lse,
                    const nb::tuple& cache) const;

  // The backward of the Function behind `apply`.
  nb::tuple differentiate(nb::handle context, nb::object grad_out, nb::handle grad_lse) const;

 private:
  const Torch& torch_;
  nb::callable apply_;
  nb::callable dispatch_backward_;
};

// The settings, with a newly drawn seed if they have dropout and none.
nb::tuple with_seed(const Torch& torch, const nb::tuple& settings, nb::handle q);

// The forward of the Function behind `apply`. It gives (out, lse), or else gives out alone and
// stacks the statistics.
nb::object forward_and_save(const Torch& torch, nb::handle context, const nb::tuple& call,
                            const nb::args& inputs);

// Gives the tensors to save: the first three inputs, the outputs, and those among the `given`
// settings. The context keeps the `settings` that ran, with Ellipsis in the place of each of those.
// So a seed that was drawn is never saved: a checkpoint's replay must save as many tensors, and may
// draw a pair where the first run drew a tensor.
nb::tuple prepare_context(const Torch& torch, nb::handle context, Items inputs,
                          const Results& outputs, const nb::tuple& given,
                          const nb::tuple& settings);

}  // namespace tilewise::python
