"""Records the graph of tilewise/functions.h, one node at a time."""

import math
import numbers
from typing import Any, NoReturn

import torch
from torch import Tensor

BOOL, INTEGER, REAL = range(3)  # In order of promotion.

_MAX_SCALARS = 16
_MAX_SCALAR_INTEGER = 2**28
_CONVERSIONS = ("to_bool", "to_integer", "to_real")
_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16)


def refuse(what: str, advice: str = "") -> NoReturn:
    raise NotImplementedError(
        f"attention: a score or mask function cannot use {what}. "
        + (advice or "It must compute one number from its arguments, elementwise.")
    )


def kind_of(dtype: torch.dtype) -> int:
    if dtype == torch.bool:
        return BOOL
    return REAL if dtype.is_floating_point else INTEGER


class Term:
    """A node of the graph."""

    def __init__(self, graph: "Graph", place: int, kind: int) -> None:
        self.graph = graph
        self.place = place
        self.kind = kind


class Graph:
    """The nodes, and apart from them the values that can change without a new kernel."""

    def __init__(self, term: type[Term], q: Tensor) -> None:
        self.term = term
        self.device = q.device
        self.real_type = torch.float64 if q.dtype == torch.float64 else torch.float32
        self.nodes: list[tuple[str, tuple[int, ...], int | str]] = []
        self.tensors: list[Tensor] = []
        self.reals: list[float] = []
        self.integers: list[int] = []

    def node(
        self, op: str, kind: int, operands: tuple[int, ...] = (), number: int | str = 0
    ) -> Any:
        self.nodes.append((op, operands, number))
        return self.term(self, len(self.nodes) - 1, kind)

    def apply(self, op: str, kind: int | None, *operands: Any) -> Any:
        """With no kind, the result is a number of the operands' widest."""
        places, widest = [], INTEGER
        for operand in operands:
            term = self.lift(operand)
            places.append(term.place)
            widest = max(widest, term.kind)
        return self.node(op, widest if kind is None else kind, tuple(places))

    def convert(self, x: Any, kind: int) -> Any:
        term = self.lift(x)
        return term if term.kind == kind else self.node(_CONVERSIONS[kind], kind, (term.place,))

    def constant(self, x: Any) -> Any:
        """As `lift`, but a Python number is compiled into the kernel."""
        if torch.compiler.is_dynamo_compiling() and isinstance(x, (int, float)):
            x = torch.fx.experimental.symbolic_shapes.guard_scalar(x)
        if isinstance(x, bool):
            return self.convert(self.node("integer", INTEGER, (), int(x)), BOOL)
        if isinstance(x, int):
            if not -(2**63) <= x < 2**63:
                refuse(f"the integer {x}", "Integers have 64 bits.")
            return self.node("integer", INTEGER, (), int(x))
        if isinstance(x, float):
            return self.node("real", REAL, (), str(float(x)))
        return self.lift(x)

    def lift(self, x: Any) -> Any:
        """The term for a term, a number or a tensor of one element."""
        if isinstance(x, Term):
            if x.graph is not self:
                refuse("a value that it kept from an earlier call")
            return x
        if isinstance(x, (int, float, torch.SymInt, torch.SymFloat)):
            return self._scalar(x)
        if isinstance(x, Tensor):
            return self._whole(x)
        if isinstance(x, numbers.Real):  # NumPy's.
            return self._scalar(int(x) if isinstance(x, numbers.Integral) else float(x))
        refuse(f"a {type(x).__name__} as a number", "Give each axis of a tensor an index.")

    def gather(self, tensor: Tensor, indices: list[Any]) -> Any:
        operands = tuple([self.lift(index).place for index in indices])
        return self.node("gather", kind_of(tensor.dtype), operands, self._capture(tensor))

    def text(self, score: int, mask: int) -> str:
        """What tilewise._functions.load reads."""
        kinds = [(str(x.dtype).removeprefix("torch."), x.dim()) for x in self.tensors]
        return str((tuple(self.nodes), tuple(kinds), score, mask))

    def _scalar(self, x: Any) -> Any:
        if isinstance(x, (float, torch.SymFloat)):
            if len(self.reals) < _MAX_SCALARS and -math.inf < x < math.inf:
                self.reals.append(x)  # type: ignore[arg-type]
                return self.node("real_scalar", REAL, (), len(self.reals) - 1)
            return self.constant(float(x))
        if isinstance(x, bool):
            return self.constant(x)
        if len(self.integers) < _MAX_SCALARS and abs(x) <= _MAX_SCALAR_INTEGER:
            self.integers.append(x)
            return self.node("integer_scalar", INTEGER, (), len(self.integers) - 1)
        return self.constant(int(x))

    def _whole(self, tensor: Tensor) -> Any:
        if tensor.numel() != 1:
            refuse(f"a whole tensor of shape {list(tensor.shape)}", "Give each axis an index.")
        if tensor.device.type == "cpu" and tensor.device != self.device:  # PyTorch allows this mix.
            if not tensor.requires_grad and not torch.compiler.is_compiling():
                return self._scalar(tensor.item())
            tensor = tensor.to(self.device)
        return self.gather(tensor.reshape(()) if tensor.dim() else tensor, [])

    def _capture(self, tensor: Tensor) -> int:
        if tensor.is_meta and self.device.type != "meta":  # torch.compile got past _StandIns.
            refuse(
                "a meta tensor, nor abs(x) or x.device in a graph that must be compiled whole",
                "Write x.abs(), and use Python numbers.",
            )
        for place, known in enumerate(self.tensors):
            if known is tensor:
                return place
        self.tensors.append(tensor.int() if tensor.dtype in _NARROW_INTEGERS else tensor)
        return len(self.tensors) - 1
