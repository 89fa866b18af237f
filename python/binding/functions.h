// From a traced graph to tilewise::Functions.
#pragma once

#include <nanobind/nanobind.h>

#include "tilewise/functions.h"

namespace tilewise::python {

namespace nb = nanobind;

// A node is (operation, operands, number), and a tensor is (element type, rank).
Functions make_functions(const nb::list& nodes, const nb::list& tensors, int score, int mask);

}  // namespace tilewise::python
