"""Calls with a mask, a bias, a block mask or user functions, and their derivative.

torch.ops.tilewise.masked_attention(q, k, v, *options, *masks) gives (out, lse, lse_residual).
masked_attention_backward(*saved, grad_out, grad_lse, wanted, *options, *masks) gives a list: the
gradients of q, k and v, and then those that are `wanted` of the sinks, the bias and each captured
tensor.
"""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tilewise._core import AUTOGRAD, DIRECT, DISPATCHER
from tilewise._options import Masks, Options
from tilewise.torch import _autograd, _direct, _operators, _routing
from tilewise.torch._direct import LIBRARY, Saved

_FIRST_MASK = len(Options._fields)
_FIRST_CAPTURED = _FIRST_MASK + len(Masks._fields) - 1
_SINKS = Options._fields.index("sinks")
_BIAS = _FIRST_MASK + Masks._fields.index("bias")


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, masks: Masks, return_lse: bool
) -> tuple[Tensor, Any]:
    """Return (out, lse). Unless it is asked for, lse may be None."""
    if options.dropout_p or options.dropout_seed is not None:
        options = _routing.with_dropout_state(options, q)
    if torch.are_deterministic_algorithms_enabled() and torch.is_grad_enabled():
        masks = _with_ordered_gradients(masks, q, k, options.heads_first)
    settings = (*options, *masks[:-1], *masks.captured)
    route = DISPATCHER if is_compiling() else LIBRARY.route((q, k, v), settings)
    if route == DIRECT:
        return _direct.forward(q, k, v, options, return_lse, masks)[:2]
    _routing.refuse_alibi_gradient(options)
    if route == AUTOGRAD:
        out, lse, _ = _Eager.apply(q, k, v, *settings)  # type: ignore[no-untyped-call]
    else:
        out, lse, _ = _autograd.select(_call_forward, _Transformed)(q, k, v, *settings)
    return out, lse


def _with_ordered_gradients(masks: Masks, q: Tensor, k: Tensor, heads_first: bool) -> Masks:
    """The kernels add up a gradient that several scores share in no fixed order."""
    if any(x.requires_grad for x in masks.captured):
        message = (
            "attention: the gradient of a tensor that a function captures is not deterministic, "
            "but torch.use_deterministic_algorithms is on. Pass it as a bias, or set warn_only."
        )
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=2)
    if masks.bias is None or not masks.bias.requires_grad or q.is_cpu:  # A CPU keeps one order.
        return masks
    # Each score then has its own element, and autograd adds them up.
    heads, tokens = (-3, -2) if heads_first else (-2, -3)
    scores = (*q.shape[:-3], q.size(heads), q.size(tokens), k.size(tokens))
    return masks._replace(bias=masks.bias.expand(scores))


def gradients(
    saved: Saved,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    wanted: Sequence[bool],
    settings: Sequence[Any],
) -> Sequence[Tensor]:
    """As the backward operator, by the cheapest route that is right."""
    given = (*saved, grad_out, grad_lse)
    if not is_compiling() and LIBRARY.route(given, tuple(settings)) == DIRECT:
        return _backward(*given, wanted, *_nest(settings))
    call = _autograd.select(_call_backward, _TransformedBackward)
    results: Sequence[Tensor] = call(*given, tuple(wanted), *settings)
    return results


# `settings` is the options, the masks and the captured tensors in one row, as a Function needs
# them. An operator takes the captured tensors as a list.
def _nest(settings: Sequence[Any]) -> tuple[Any, ...]:
    return *settings[:_FIRST_CAPTURED], list(settings[_FIRST_CAPTURED:])


def _parse(nested: Sequence[Any]) -> tuple[Options, Masks]:
    return Options(*nested[:_FIRST_MASK]), Masks(*nested[_FIRST_MASK:])


def _call_forward(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> Any:
    return masked_attention(q, k, v, *_nest(settings))


def _call_backward(*arguments: Any) -> Any:
    return tuple(masked_attention_backward(*arguments[:9], *_nest(arguments[9:])))


def _forward(q: Tensor, k: Tensor, v: Tensor, *nested: Any) -> tuple[Tensor, ...]:
    options, masks = _parse(nested)
    return _direct.forward(q, k, v, options, 2, masks)


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *nested: Any) -> tuple[Tensor, ...]:
    return _operators.new_outputs((q, k, v), _parse(nested)[0])


def _new_gradients(*arguments: Any) -> list[Any]:
    """With None for each that is not wanted."""
    saved, wanted, (options, masks) = Saved(*arguments[:6]), arguments[8], _parse(arguments[9:])
    *grad_qkv, grad_sinks = _direct.new_gradients(saved, options)
    pairs = zip(masks.captured, wanted[2:], strict=True)
    return [
        *grad_qkv,
        grad_sinks if wanted[0] else None,
        masks.bias.new_empty(masks.bias.shape) if wanted[1] else None,
        *(saved.lse.new_empty(x.shape) if is_wanted else None for x, is_wanted in pairs),
    ]


def _fake_backward(*arguments: Any) -> list[Tensor]:
    return [x for x in _new_gradients(*arguments) if x is not None]


def _backward(*arguments: Any) -> list[Tensor]:
    results = _new_gradients(*arguments)
    tensors = (*arguments[:8], *results[:4], None, *results[4:])
    LIBRARY.backward(tensors, *_parse(arguments[9:]))
    return [x for x in results if x is not None]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    settings = inputs[3:]
    ctx.places = [i for i, x in enumerate(settings) if isinstance(x, Tensor)]
    ctx.settings = [None if isinstance(x, Tensor) else x for x in settings]
    ctx.save_for_backward(*inputs[:3], *output, *(settings[i] for i in ctx.places))
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, needs: Sequence[bool], grad_out: Tensor | None, grad_lse: Tensor | None
) -> tuple[Any, ...]:
    tensors, settings = ctx.saved_tensors, list(ctx.settings)
    saved = Saved(*tensors[:6])
    for place, tensor in zip(ctx.places, tensors[6:], strict=True):
        settings[place] = tensor
    if grad_out is None:
        grad_out = torch.zeros_like(saved.out)
    places = [_SINKS, _BIAS, *range(_FIRST_CAPTURED, len(settings))]
    wanted = [needs[3 + place] for place in places]
    results = gradients(saved, grad_out, grad_lse, wanted, settings)
    found = dict(zip((place for place in places if needs[3 + place]), results[3:], strict=True))
    return *results[:3], *map(found.get, range(len(settings)))


class _Eager(torch.autograd.Function):
    """Skips the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        output = _forward(*inputs[:3], *_nest(inputs[3:]))
        _save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: object) -> Any:
        return _differentiate(ctx, ctx.needs_input_grad, grad_out, grad_lse)


class _Transformed(_autograd.Transformed):
    forward = staticmethod(_call_forward)
    setup_context = staticmethod(_save)
    backward = staticmethod(_Eager.backward)


class _TransformedBackward(_autograd.TransformedBackward):
    forward = staticmethod(_call_backward)


def _save_nested(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _save(ctx, (*inputs[:-1], *inputs[-1]), output)


def _differentiate_nested(
    ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: object
) -> Any:
    *needs, captured = ctx.needs_input_grad
    results = _differentiate(ctx, (*needs, *captured), grad_out, grad_lse)
    # PyTorch takes an empty list of scalars for a list of tensors, and wants one back.
    pairs = zip((*results[:3], *_nest(results[3:])), ctx.needs_input_grad, strict=True)
    return tuple(need if need in ([], ()) else result for result, need in pairs)


_SETTINGS = f"{_operators.OPTIONS}, {_operators.schema_of(Masks)}"
masked_attention = _operators.define(
    f"masked_attention({_operators.INPUTS}, {_SETTINGS}) -> (Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
)
masked_attention_backward = _operators.define(
    f"masked_attention_backward({_operators.INPUTS}, {_operators.GIVEN}, bool[] wanted, "
    f"{_SETTINGS}) -> Tensor[]",
    _backward,
    _fake_backward,
)
torch.library.register_autograd(masked_attention, _differentiate_nested, setup_context=_save_nested)
torch.library.register_autograd(masked_attention_backward, _TransformedBackward.backward)
for _operator in (masked_attention, masked_attention_backward):
    torch.library.register_vmap(_operator, functools.partial(_operators.vmap_by_entry, _operator))
