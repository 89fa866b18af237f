"""PyTorch's elementwise operations, by name, in terms of the graph's.

Each takes the graph and then PyTorch's arguments: terms, numbers or tensors of one element.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from tilewise.torch._graph import BOOL, INTEGER, REAL, Graph, Term, kind_of, refuse

Operation = Callable[..., Any]

_MAX_UNROLLED_POWER = 16


def _plain(op: str, kind: int | None) -> Operation:
    return lambda g, x: g.apply(op, kind, x)


def _comparison(op: str, swap: bool = False) -> Operation:
    return lambda g, x, other: g.apply(op, BOOL, *((other, x) if swap else (x, other)))


def _binary(op: str, on_bools: str) -> Operation:
    def operation(g: Graph, x: Any, other: Any) -> Any:
        a, b = g.lift(x), g.lift(other)
        return (
            g.apply(on_bools, BOOL, a, b) if a.kind == b.kind == BOOL else g.apply(op, None, a, b)
        )

    return operation


def _logical(op: str) -> Operation:
    return lambda g, x, other: g.apply(op, BOOL, g.convert(x, BOOL), g.convert(other, BOOL))


def _by_constant(op: str) -> Operation:
    """Dividing integers is slow, unless the compiler knows the divisor."""
    return lambda g, x, other: g.apply(op, None, x, g.constant(other))


def _cast(kind: int) -> Operation:
    return lambda g, x: g.convert(x, kind)


_plus, _multiply = _binary("add", "or"), _binary("multiply", "and")
_minimum, _maximum = _binary("minimum", "and"), _binary("maximum", "or")
_floor_divide = _by_constant("floor_divide")


def _add(g: Graph, x: Any, other: Any, *, alpha: Any = None) -> Any:
    return _plus(g, x, other if alpha is None else _multiply(g, other, alpha))


def _subtract(g: Graph, x: Any, other: Any, *, alpha: Any = None) -> Any:
    return g.apply("subtract", None, x, other if alpha is None else _multiply(g, other, alpha))


def _divide(g: Graph, x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return g.apply("divide", REAL, x, other)
    if rounding_mode == "floor":
        return _floor_divide(g, x, other)
    if rounding_mode != "trunc":
        refuse(f"rounding_mode={rounding_mode!r}")
    a, b = g.lift(x), g.constant(other)
    size = _floor_divide(g, abs(a), abs(b))
    return _where(g, (a < g.constant(0)) != (b < g.constant(0)), -size, size)


def _power(g: Graph, x: Any, exponent: Any) -> Any:
    if isinstance(exponent, (int, float)) and exponent in range(1, _MAX_UNROLLED_POWER + 1):
        result = base = g.convert(x, REAL) if isinstance(exponent, float) else g.lift(x)
        for _ in range(int(exponent) - 1):
            result = _multiply(g, result, base)
        return result
    is_two = isinstance(x, (int, float)) and x == 2
    a, b = g.constant(x) if is_two else g.lift(x), g.lift(exponent)
    if REAL in (a.kind, b.kind):
        return g.apply("exp2", REAL, b) if is_two else g.apply("power", REAL, a, b)
    if not is_two:
        refuse("this integer power", "Convert the base to a float.")
    zero = g.constant(0)
    return _where(g, b < zero, zero, g.apply("shift_left", INTEGER, g.constant(1), b))


def _where(g: Graph, condition: Any, x: Any, other: Any) -> Any:
    a, b = g.lift(x), g.lift(other)
    return g.apply("where", max(a.kind, b.kind), condition, a, b)


def _clamp(g: Graph, x: Any, min: Any = None, max: Any = None) -> Any:
    """Unlike minimum and maximum, it keeps the whole gradient at a bound."""
    result = g.lift(x)
    if min is not None:
        low = g.lift(min)
        result = _where(g, result < low, low, result)
    if max is not None:
        high = g.lift(max)
        result = _where(g, high < result, high, result)
    return result


def _not(g: Graph, x: Term) -> Any:
    return g.apply("not", x.kind, x)


def _floor(g: Graph, x: Any) -> Any:
    return g.apply("floor", None, x)


def _ceil(g: Graph, x: Any) -> Any:
    return -_floor(g, -x)


def _round(g: Graph, x: Any) -> Any:
    """Halves go to the even neighbour."""
    if x.kind != REAL:
        return x
    low, half = _floor(g, x), g.constant(0.5)
    rest = x - low
    return low + ((half < rest) | ((rest == half) & (low % 2 != g.constant(0))))


def _sign(g: Graph, x: Any) -> Any:
    zero = g.constant(0)
    return g.convert(_subtract(g, zero < x, x < zero), x.kind)


def _leaky_relu(g: Graph, x: Any, negative_slope: Any = 0.01, inplace: bool = False) -> Any:
    if inplace:
        refuse("an operation in place")
    return _where(g, x <= g.constant(0), x * negative_slope, x)


def _relu(g: Graph, x: Any, inplace: bool = False) -> Any:
    if inplace:
        refuse("an operation in place")
    zero = g.constant(0)
    return _where(g, x <= zero, zero, x)


def _softplus(g: Graph, x: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    scaled = x * beta
    return _where(g, scaled > g.lift(threshold), x, scaled.exp().log1p() / beta)


def _gelu(g: Graph, x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        cubic = x + g.constant(0.044715) * x * x * x
        gate = (g.constant(math.sqrt(2 / math.pi)) * cubic).tanh()
    else:
        gate = (x * g.constant(math.sqrt(0.5))).erf()
    return g.constant(0.5) * x * (gate + g.constant(1))


def _to(g: Graph, x: Any, *arguments: Any, **keywords: Any) -> Any:
    """Only the kind changes: reals keep the scores' precision, and integers their 64 bits."""
    for target in (*arguments, *keywords.values()):
        if isinstance(target, Term):
            return g.convert(x, target.kind)
        if isinstance(target, (torch.dtype, torch.Tensor)):
            return g.convert(
                x, kind_of(target if isinstance(target, torch.dtype) else target.dtype)
            )
    return x


def _full_like(g: Graph, x: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    del device
    return g.convert(fill_value, x.kind if dtype is None else kind_of(dtype))


def _new_full(g: Graph, x: Any, size: Any, fill_value: Any, **keywords: Any) -> Any:
    if tuple(size) not in ((), (1,)):
        refuse(f"a new tensor of shape {size}")
    return _full_like(g, x, fill_value, **keywords)


_BY_NAMES: dict[str, Operation] = {
    "add": _add,
    "sub subtract": _subtract,
    "mul multiply": _multiply,
    "div divide true_divide truediv": _divide,
    "floor_divide floordiv": _floor_divide,
    "remainder mod": _by_constant("remainder"),
    "fmod": lambda g, x, other: _subtract(
        g, x, _divide(g, x, other, rounding_mode="trunc") * other
    ),
    "pow": _power,
    "square": lambda g, x: _power(g, x, 2),
    "reciprocal": lambda g, x: _divide(g, g.constant(1.0), x),
    "rsqrt": lambda g, x: x.sqrt().reciprocal(),
    "minimum min": _minimum,
    "maximum max": _maximum,
    "clamp clip": _clamp,
    "clamp_min": lambda g, x, min: _clamp(g, x, min),
    "clamp_max": lambda g, x, max: _clamp(g, x, None, max),
    "lt less": _comparison("less"),
    "le less_equal": _comparison("less_equal"),
    "gt greater": _comparison("less", swap=True),
    "ge greater_equal": _comparison("less_equal", swap=True),
    "eq": _comparison("equal"),
    "ne not_equal": _comparison("not_equal"),
    "isnan": lambda g, x: g.apply("not_equal", BOOL, x, x),
    "isinf": lambda g, x: abs(x) == math.inf,
    "isfinite": lambda g, x: abs(x) < math.inf,
    "bitwise_and and": _binary("and", "and"),
    "bitwise_or or": _binary("or", "or"),
    "bitwise_xor xor": _binary("xor", "xor"),
    "bitwise_not invert": _not,
    "logical_and": _logical("and"),
    "logical_or": _logical("or"),
    "logical_xor": _logical("xor"),
    "logical_not": lambda g, x: _not(g, g.convert(x, BOOL)),
    "bitwise_left_shift lshift": _by_constant("shift_left"),
    "bitwise_right_shift rshift": _by_constant("shift_right"),
    "where": _where,
    "masked_fill": lambda g, x, mask, value: _where(g, mask, g.convert(value, g.lift(x).kind), x),
    "neg negative": _plain("negate", None),
    "abs absolute": _plain("abs", None),
    "sign sgn": _sign,
    "floor": _floor,
    "ceil": _ceil,
    "round": _round,
    "trunc fix": lambda g, x: _where(g, x < g.constant(0), _ceil(g, x), _floor(g, x)),
    "log10": lambda g, x: x.log() / g.constant(math.log(10)),
    "tan": lambda g, x: x.sin() / x.cos(),
    "atan arctan": _plain("atan", REAL),
    "sigmoid expit": _plain("sigmoid", REAL),
    "relu": _relu,
    "leaky_relu": _leaky_relu,
    "softplus": _softplus,
    "logsigmoid log_sigmoid": lambda g, x: -_softplus(g, -x),
    "gelu": _gelu,
    "silu": lambda g, x, inplace=False: refuse("silu in place") if inplace else x * x.sigmoid(),
    "to type type_as": _to,
    "bool": _cast(BOOL),
    "int long short": _cast(INTEGER),
    "float double half bfloat16": _cast(REAL),
    "clone contiguous positive pos": lambda g, x: x,
    "full_like": _full_like,
    "zeros_like": lambda g, x, **keywords: _full_like(g, x, False, **keywords),
    "ones_like": lambda g, x, **keywords: _full_like(g, x, True, **keywords),
    "new_full": _new_full,
    "new_zeros": lambda g, x, size, **keywords: _new_full(g, x, size, False, **keywords),
    "new_ones": lambda g, x, size, **keywords: _new_full(g, x, size, True, **keywords),
}
OPERATIONS = {name: operation for names, operation in _BY_NAMES.items() for name in names.split()}
for _name in ("exp", "exp2", "log", "log2", "log1p", "sqrt", "tanh", "sin", "cos", "erf"):
    OPERATIONS[_name] = _plain(_name, REAL)
