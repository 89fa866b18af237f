"""Calls that have no backward: those on a KV cache, and merges.

torch.ops.tilewise.read_cache(q, k, v, *cache, *options) gives (out, lse), and so does
append_to_cache, which also writes to k and v. merge(outs, lses, dtype) gives (out, lse).
"""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewise._options import LSE, Cache, Options
from tilewise.torch import _autograd, _dropout, _operators, _routing
from tilewise.torch._autograd import EAGER
from tilewise.torch._direct import LIBRARY

_ARRAYS = tuple(name for name, kind in Cache.__annotations__.items() if kind is Any)


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, cache: Cache, return_lse: bool
) -> tuple[Tensor, Any]:
    """Return (out, lse) as `_routing.attend` does, but with no backward if there is a cache."""
    results = None if is_dynamo_compiling() else EAGER.attend((q, k, v), options, return_lse, cache)
    if results is not None:
        _mark_written(k, v, cache)
        return results
    given = [name for name in _ARRAYS if getattr(cache, name) is not None]
    if not given and k.dtype == q.dtype:
        return _routing.attend(q, k, v, options, return_lse)
    operator = read_cache if cache.new_k is None else append_to_cache
    feature = given[0] if given else "a float8 cache"
    return _without_backward(feature, operator, q, k, v, *cache, *_dropout.with_state(options, q))


def merge(outs: Tensor, lses: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    if not is_dynamo_compiling() and LIBRARY.is_direct((outs, lses), ()):
        return _merge(outs, lses, dtype)
    return _without_backward("merge", merge_operator, outs, lses, dtype)


class _NoBackward(torch.autograd.Function):
    """A model can be served without no_grad, but not trained with gradients missing."""

    @staticmethod
    def forward(ctx: Any, feature: str, operator: Any, *arguments: Any) -> Any:
        ctx.feature = feature
        return operator(*arguments)

    @staticmethod
    def backward(ctx: Any, *_gradients: Any) -> NoReturn:
        raise NotImplementedError(f"attention: there is no backward with {ctx.feature}.")


class _TransformedNoBackward(_NoBackward):
    """The same, in the slower form that torch.func needs."""

    generate_vmap_rule = True
    jvp = staticmethod(_autograd.refuse_forward_mode)

    @staticmethod
    def forward(_feature: str, operator: Any, *arguments: Any) -> Any:  # type: ignore[override]
        return operator(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], _outputs: object) -> None:
        ctx.feature = inputs[0]


def _without_backward(feature: str, operator: Any, *arguments: Any) -> Any:
    tracked = any(isinstance(x, Tensor) and x.requires_grad for x in arguments)
    function: Any = _NoBackward
    if _autograd.needs_function():
        function = _TransformedNoBackward
    elif not (tracked and torch.is_grad_enabled()):
        return operator(*arguments)
    return function.apply(feature, operator, *arguments)


def _mark_written(k: Tensor, v: Tensor, cache: Cache) -> None:
    if cache.new_k is not None:
        torch.autograd.graph.increment_version((k, v))


def _cache_kernel(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    fields, options = _operators.split(arguments)
    cache = Cache(*fields)
    out, lse, _ = LIBRARY.forward((q, k, v), options, LSE, cache)
    _mark_written(k, v, cache)
    return out, lse


def _cache_fake(q: Tensor, _k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return _operators.new_outputs(q, v, _operators.split(arguments)[1])[:2]


def _merge(outs: Tensor, lses: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    return LIBRARY.merge(outs, lses, outs if dtype is None else outs.new_empty(0, dtype=dtype))


def _fake_merge(outs: Tensor, lses: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    return outs.new_empty(outs.shape[1:], dtype=dtype), lses.new_empty(lses.shape[1:])


_REST = f"{_operators.schema_of(Cache)}, {_operators.OPTIONS}) -> (Tensor, Tensor)"
read_cache = _operators.define(
    f"read_cache(Tensor q, Tensor k, Tensor v, {_REST}", _cache_kernel, _cache_fake
)
append_to_cache = _operators.define(
    f"append_to_cache(Tensor q, Tensor(a!) k, Tensor(b!) v, {_REST}", _cache_kernel, _cache_fake
)
merge_operator = _operators.define(
    "merge(Tensor outs, Tensor lses, ScalarType? dtype) -> (Tensor, Tensor)", _merge, _fake_merge
)
