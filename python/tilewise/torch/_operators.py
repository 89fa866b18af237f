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

from tilewise._options import Options
from tilewise.torch import _direct
from tilewise.torch._direct import Saved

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
_OPTION_COUNT = len(Options._fields)

_library = torch.library.Library("tilewise", "DEF")


def split(arguments: Sequence[Any]) -> tuple[Sequence[Any], Options]:
    """An operator's leading tensors, and its options."""
    return arguments[:-_OPTION_COUNT], Options(*arguments[-_OPTION_COUNT:])


def new_outputs(tensors: Sequence[Any], options: Options) -> tuple[Tensor, ...]:
    q, _, v = tensors
    lse = _direct.new_statistic(q, options)
    return _direct.new_output(q, v, options), lse, torch.empty_like(lse)


def _new_gradients(tensors: Sequence[Any], options: Options) -> tuple[Tensor, ...]:
    saved = Saved(*tensors[:-2])
    *gradients, grad_sinks = _direct.new_gradients(saved, options)
    delta = _direct.new_statistic(saved.q, options)
    return *gradients, delta.new_empty(0) if grad_sinks is None else grad_sinks, delta


def _run_forward(tensors: Sequence[Any], options: Options) -> tuple[Tensor, ...]:
    q, k, v = tensors
    return _direct.forward(q, k, v, options, 2)


def _run_backward(tensors: Sequence[Any], options: Options) -> tuple[Tensor, ...]:
    results = _new_gradients(tensors, options)
    *grad_qkv, grad_sinks, delta = results
    wanted_sinks = None if options.sinks is None else grad_sinks
    _direct.LIBRARY.backward((*tensors, *grad_qkv, wanted_sinks, delta), options)
    return results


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
        if len(devices) > 1:
            raise ValueError(
                f"attention: all tensors must be on one device, but are on {sorted(devices)}."
            )
        return fake(*arguments)

    torch.library.register_fake(operator, checked_fake, lib=_library)
    return operator


def _define(
    name: str,
    tensors: str,
    results: int,
    allocate: Callable[[Sequence[Any], Options], tuple[Tensor, ...]],
    run: Callable[[Sequence[Any], Options], tuple[Tensor, ...]],
) -> Any:
    def fake(*arguments: Any) -> tuple[Tensor, ...]:
        return allocate(*split(arguments))

    def kernel(*arguments: Any) -> tuple[Tensor, ...]:
        return run(*split(arguments))

    schema = f"{name}({tensors}, {OPTIONS}) -> ({', '.join(['Tensor'] * results)})"
    operator = define(schema, kernel, fake)
    torch.library.register_vmap(operator, functools.partial(_vmap, operator), lib=_library)
    return operator


attention = _define("attention", INPUTS, 3, new_outputs, _run_forward)
attention_backward = _define(
    "attention_backward", f"{INPUTS}, {GIVEN}", 5, _new_gradients, _run_backward
)
