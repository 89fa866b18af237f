"""torch.ops.tilewise: the calls as PyTorch's compiler, tracers and vmap see them.

attention(q, k, v, *options) gives (out, lse, lse_residual).
attention_backward(*saved, grad_out, grad_lse, *options) gives the gradients of q, k, v and the
sinks (empty without sinks), and delta = sum(grad_out * out) - grad_lse.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tilewise._options import LSE_AND_RESIDUAL, OPTION_COUNT, Options
from tilewise.torch._direct import LIBRARY

_SCHEMA_TYPES = {
    float | None: "float?",
    int | None: "SymInt?",
    float: "float",
    int: "SymInt",
    bool: "bool",
    str: "str",
    str | None: "str?",
    Any: "Tensor?",
    Sequence[float]: "float[]",
    Sequence[int]: "SymInt[]",
    Sequence[Any]: "Tensor[]",
}


def schema_of(fields: type) -> str:
    return ", ".join(
        f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in fields.__annotations__.items()
    )


OPTIONS = schema_of(Options)
INPUTS = "Tensor q, Tensor k, Tensor v"
GIVEN = "Tensor out, Tensor lse, Tensor? lse_residual, Tensor grad_out, Tensor? grad_lse"
GIVEN_COUNT = 8  # With the inputs.

_library = torch.library.Library("tilewise", "DEF")


def split(arguments: Sequence[Any]) -> tuple[Sequence[Any], Options]:
    """An operator's leading tensors, and its options."""
    return arguments[:-OPTION_COUNT], Options(*arguments[-OPTION_COUNT:])


# The compiler's view of what the binding allocates. Nothing has checked the shapes yet, so these
# take any rank.
def new_outputs(q: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    float8 = q.dtype is torch.float8_e4m3fn
    shape = (*q.shape[:-1], *v.shape[-1:])
    if options.heads_first and not float8 and q.shape == shape and q.stride()[-1:] == (1,):
        out = torch.empty_like(q)
    else:
        out = q.new_empty(shape, dtype=torch.bfloat16 if float8 else q.dtype)
    return out, new_statistic(q, options), new_statistic(q, options)


def new_statistic(q: Tensor, options: Options) -> Tensor:
    """[batch, heads, tokens], or [heads, tokens] when packed."""
    rows = tuple(q.shape)[:-1]
    return new_real(q, rows if options.heads_first else rows[:-2] + rows[-2:][::-1])


def new_real(q: Tensor, shape: Sequence[int]) -> Tensor:
    return q.new_empty(shape, dtype=torch.float64 if q.dtype is torch.float64 else torch.float32)


def _forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, ...]:
    return LIBRARY.forward((q, k, v), options, LSE_AND_RESIDUAL)


def _fake_forward(q: Tensor, _k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, ...]:
    return new_outputs(q, v, Options(*options))


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    given, options = arguments[:GIVEN_COUNT], arguments[GIVEN_COUNT:]
    *gradients, grad_sinks, delta = LIBRARY.backward(given, options, (True,), with_delta=True)
    return *gradients, delta.new_empty(0) if grad_sinks is None else grad_sinks, delta


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    (q, k, v, *_), options = split(arguments)
    grad_sinks = new_real(q, (0,) if options.sinks is None else options.sinks.shape)
    return *map(torch.empty_like, (q, k, v)), grad_sinks, new_statistic(q, options)


def vmap_by_entry(
    operator: Any, info: Any, in_dims: Sequence[Any], *arguments: Any
) -> tuple[Any, Any]:
    """Make one call for each entry of the mapped axis."""

    def entry(x: Any, dim: Any, i: int) -> Any:
        if isinstance(dim, (list, tuple)):
            return [entry(item, item_dim, i) for item, item_dim in zip(x, dim, strict=True)]
        return x if dim is None else x.select(dim, i)

    calls = [operator(*entry(arguments, in_dims, i)) for i in range(info.batch_size)]
    kind = type(calls[0])
    return kind(torch.stack(parts) for parts in zip(*calls, strict=True)), kind(0 for _ in calls[0])


def _vmap(
    operator: Any, info: Any, in_dims: Sequence[int | None], *arguments: Any
) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    """Fold the mapped axis into the batch, unless an option's array ties the call to one batch."""
    tensors, options = split(arguments)

    def leading(tensor: Tensor, dim: int | None) -> Tensor:
        if dim is None:
            return tensor.expand(info.batch_size, *tensor.shape)
        return tensor.movedim(dim, 0)

    if any(isinstance(option, Tensor) for option in options):
        return vmap_by_entry(operator, info, in_dims, *arguments)
    stacked: list[Any] = [
        x if x is None else leading(x, d) for x, d in zip(tensors, in_dims, strict=False)
    ]
    batch = stacked[0].shape[:2]
    folded = operator(*(x if x is None else x.flatten(0, 1) for x in stacked), *options)
    results = tuple(x.unflatten(0, batch) if x.dim() > 1 else leading(x, None) for x in folded)
    return results, (0,) * len(results)


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(
        schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    )
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.tilewise, name).default

    def checked_fake(*arguments: Any) -> Any:
        # One meta tensor sends a call here, and its results would hold no values.
        devices = {x.device.type for x in tree_leaves(arguments) if isinstance(x, Tensor)}
        if "meta" in devices and len(devices) > 1:
            raise ValueError(
                f"attention: all tensors must be on one device, but are on {sorted(devices)}."
            )
        return fake(*arguments)

    torch.library.register_fake(operator, checked_fake, lib=_library)
    return operator


attention = define(
    f"attention({INPUTS}, {OPTIONS}) -> (Tensor, Tensor, Tensor)", _forward, _fake_forward
)
attention_backward = define(
    f"attention_backward({INPUTS}, {GIVEN}, {OPTIONS}) -> ({', '.join(['Tensor'] * 5)})",
    _backward,
    _fake_backward,
)
for _operator in (attention, attention_backward):
    torch.library.register_vmap(_operator, functools.partial(_vmap, _operator), lib=_library)
