"""Turns score and mask functions into a graph, by calling them on proxies, as torch.fx does.

These proxies cost a microsecond or two an operation, so every call traces afresh and sees the
functions' closures, globals and attributes as they are now. What is made from the graph is cached.
torch.compile can trace through them, too.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewise._options import Masks
from tilewise.torch._graph import BOOL, INTEGER, REAL, Graph, Term, refuse
from tilewise.torch._operations import OPERATIONS

_NONE = -1
_BINARY = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
_REFLECTED = {f"__r{name}__": name for name in (*_BINARY, "div")}
_IN_PLACE = {f"__i{name}__": name for name in (*_BINARY, "div")}
# Under torch.compile, += and its kin also arrive by these names.
_IN_PLACE |= {f"{name}_": name for name in ("add", "sub", "mul", "div")}


def with_functions(
    masks: Masks,
    score_mod: Callable[..., Any] | None,
    mask_mod: Callable[..., Any] | None,
    q: Tensor,
) -> Masks:
    if score_mod is None and mask_mod is None:
        return masks
    if is_dynamo_compiling():
        return _trace(_StandIns().call, masks, score_mod, mask_mod, q)
    # After a graph break, the compiler must not take up the functions on their own.
    trace = _trace_uncompiled if "torch._dynamo" in sys.modules else _trace
    return trace(_call_directly, masks, score_mod, mask_mod, q)


def _trace(
    call: Callable[..., Any], masks: Masks, score_mod: Any, mask_mod: Any, q: Tensor
) -> Masks:
    graph = Graph(Proxy, q)
    given = graph.node("score", REAL)
    indices = [graph.node(name, INTEGER) for name in ("batch", "head", "query", "key")]
    score = mask = _NONE
    new_score = given if score_mod is None else call(score_mod, given, *indices)
    visible = None if mask_mod is None else call(mask_mod, *indices)
    if new_score is not given:
        score = graph.lift(new_score).place
    if mask_mod is not None:
        mask = graph.convert(visible, BOOL).place
    if score == mask == _NONE:
        return masks
    return masks._replace(
        functions=graph.text(score, mask),
        reals=graph.reals,
        integers=graph.integers,
        captured=graph.tensors,
    )


_trace_uncompiled = torch._disable_dynamo(_trace)


def _call_directly(function: Callable[..., Any], *proxies: Any) -> Any:
    return function(*proxies)


def _find_graph(arguments: Sequence[Any]) -> Graph | None:
    for argument in arguments:
        for item in argument if isinstance(argument, (tuple, list)) else (argument,):
            if isinstance(item, (Proxy, _Indexed)):
                return item.graph
    return None


def _call(graph: Graph, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if name not in OPERATIONS:
        refuse(f"the operation {name!r}")
    try:
        return OPERATIONS[name](graph, *arguments, **keywords)
    except (TypeError, AttributeError) as error:
        refuse(f"the operation {name!r} with these arguments ({error})")


def _dispatch(function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """A PyTorch function, or a tensor's method, was given a proxy."""
    graph = _find_graph((*arguments, *keywords.values()))
    if graph is None:
        return function(*arguments, **keywords)
    name = function.__name__.partition(".")[0].removeprefix("special_")
    if name == "__getitem__":
        return _Indexed(graph, arguments[0], [None] * arguments[0].dim())[arguments[1]]
    if name == "where" and function is Tensor.where:
        return _where_method(*arguments, **keywords)
    if "input" in keywords:
        keywords = {"x" if key == "input" else key: value for key, value in keywords.items()}
    return _call(graph, name.strip("_") if name.endswith("__") else name, arguments, keywords)


def _where_method(x: Any, condition: Any, other: Any) -> Any:
    return torch.where(condition, x, other)


def _operator(name: str) -> Callable[..., Any]:
    operation = OPERATIONS[name]
    return lambda self, *other: operation(self.graph, self, *other)


def _reflected(name: str) -> Callable[..., Any]:
    operation = OPERATIONS[name]
    return lambda self, other: operation(self.graph, other, self)


class _Traced:
    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        return _dispatch(function, arguments, keywords or {})


class _StandIns(torch.overrides.TorchFunctionMode):
    """Under torch.compile, the functions get meta tensors, and this swaps them for proxies.

    The compiler would fold a proxy's comparison with a symbolic integer into a constant.
    """

    def __init__(self) -> None:
        super().__init__()
        self.pairs: list[list[Any]] = []

    def call(self, function: Callable[..., Any], *proxies: Any) -> Any:
        tensors = [self._tensor_for(proxy) for proxy in proxies]
        with self:
            result = function(*tensors)
        return self._proxies_in(result)

    def __torch_function__(
        self, function: Any, _types: Any, given: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        arguments = self._proxies_in(tuple(given))
        keywords = {name: self._proxies_in(x) for name, x in (keywords or {}).items()}
        name = function.__name__
        if not arguments or not isinstance(arguments[0], _Traced):
            return self._tensor_for(_dispatch(function, arguments, keywords))
        first, *others = arguments
        if name == "__get__":
            return first.device if function.__self__.__name__ == "device" else function(*given)
        if name == "__getitem__":
            return self._tensor_for(first[others[0]])
        if name in _REFLECTED:
            return self._tensor_for(_call(first.graph, _REFLECTED[name], (*others, first), {}))
        if name in _IN_PLACE:
            pair = next(pair for pair in self.pairs if pair[0] is given[0])
            pair[1] = _call(first.graph, _IN_PLACE[name], arguments, keywords)
            return given[0]
        return self._tensor_for(_dispatch(function, arguments, keywords))

    def _tensor_for(self, x: Any) -> Any:
        if not isinstance(x, _Traced):
            return x
        dtype = x.dtype if isinstance(x, Proxy) else None
        self.pairs.append([torch.empty((), dtype=dtype, device="meta"), x])
        return self.pairs[-1][0]

    def _proxies_in(self, x: Any) -> Any:
        if type(x) is tuple:
            return tuple([self._proxies_in(item) for item in x])
        if not isinstance(x, Tensor) or not x.is_meta:
            return x
        for tensor, proxy in self.pairs:
            if tensor is x:
                return proxy
        return x


class Proxy(Term, _Traced):
    """Stands for a tensor of one element."""

    shape = ()
    ndim = 0
    where = _where_method
    __array_ufunc__ = None  # A NumPy number on the left defers to the proxy.

    @property
    def dtype(self) -> torch.dtype:
        return (torch.bool, torch.int64, self.graph.real_type)[self.kind]

    @property
    def device(self) -> torch.device:
        return self.graph.device

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *arguments, **keywords: _call(self.graph, name, (self, *arguments), keywords)

    def __bool__(self) -> NoReturn:
        refuse(
            "Python control flow (if, and, or, not, min, max) on its arguments",
            "Use torch.where, &, |, ~, torch.minimum and torch.maximum.",
        )

    def __index__(self) -> NoReturn:
        refuse(
            "its arguments as Python numbers, as math's functions and the indices of lists do",
            "Use torch's functions, and index tensors.",
        )

    def __getitem__(self, _index: Any) -> NoReturn:
        refuse("an index into a single number")

    __hash__ = None  # type: ignore[assignment]


for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    setattr(Proxy, f"__{_name}__", _operator(_name))
for _name in _BINARY:
    setattr(Proxy, f"__{_name}__", _operator(_name))
    setattr(Proxy, f"__r{_name}__", _reflected(_name))


class _Indexed(_Traced):
    """A captured tensor, with an index for some of its axes and None for the others."""

    def __init__(self, graph: Graph, tensor: Tensor, indices: list[Any]) -> None:
        self.graph = graph
        self.tensor = tensor
        self.indices = indices

    def __getitem__(self, given: Any) -> Any:
        tensor, indices = self.tensor, list(self.indices)
        free = [axis for axis, index in enumerate(indices) if index is None]
        for axis, index in zip(free, _spread(given, len(free)), strict=False):
            if isinstance(index, slice):
                if not (index.start is None and index.stop is None and index.step is None):
                    tensor = tensor[(slice(None),) * axis + (index,)]
                continue
            if isinstance(index, int) and not -tensor.shape[axis] <= index < tensor.shape[axis]:
                raise IndexError(f"index {index} is outside axis {axis} of {list(tensor.shape)}.")
            indices[axis] = self.graph.lift(index)
        if any(index is None for index in indices):
            return _Indexed(self.graph, tensor, indices)
        return self.graph.gather(tensor, indices)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse(repr(name))

    def refuse(self, what: str) -> NoReturn:
        refuse(f"{what} on a row of a tensor", "Give each axis an index.")

    def _refuse_operator(self, *_others: object) -> NoReturn:
        self.refuse("an operator")

    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __eq__ = __ne__ = _refuse_operator
    __hash__ = None  # type: ignore[assignment]


def _spread(given: Any, axes: int) -> list[Any]:
    """One index or slice for each leading axis."""
    spread: list[Any] = []
    indices = given if isinstance(given, tuple) else (given,)
    for index in indices:
        spread += [slice(None)] * (axes + 1 - len(indices)) if index is Ellipsis else [index]
    if len(spread) > axes:
        raise IndexError(f"a captured tensor has {axes} axes to index, but got {len(spread)}.")
    return spread
