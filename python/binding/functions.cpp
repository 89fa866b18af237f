#include "functions.h"

#include "problem/message.h"
#include "problem/programs.h"

namespace tilewise::python {
namespace {

Node read_node(nb::handle item) {
  Node node{.op = op_named(nb::cast<const char*>(item[0]))};
  for (const nb::handle operand : item[1]) node.operands.push_back(nb::cast<int>(operand));
  if (node.op == Op::kReal) {
    node.real =
        nb::cast<double>(nb::builtins()["float"](item[2]));  // Text, as infinity has no literal.
  } else {
    node.integer = nb::cast<std::int64_t>(item[2]);
  }
  return node;
}

DType read_dtype(const char* name) {
  for (auto dtype = DType{}; size_of(dtype) > 0;
       dtype = static_cast<DType>(static_cast<int>(dtype) + 1)) {
    if (spell(dtype) == name) return dtype;
  }
  refuse<TypeError>("a captured tensor cannot be ", name, ".");
}

}  // namespace

Functions make_functions(const nb::list& nodes, const nb::list& tensors, int score, int mask) {
  Graph graph{.score = score, .mask = mask};
  for (const nb::handle node : nodes) graph.add(read_node(node));
  for (const nb::handle tensor : tensors) {
    graph.tensors.push_back(
        {read_dtype(nb::cast<const char*>(tensor[0])), nb::cast<int>(tensor[1])});
  }
  return Functions(graph);
}

}  // namespace tilewise::python
