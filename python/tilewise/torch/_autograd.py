"""The derivative, for eager calls, for the operators and for torch.func.

`settings` is the row of `settings_of`. `wanted` has a flag for each of the sinks, the bias and the
captured tensors, and may stop early.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tilewise import _core
from tilewise._options import FIRST_CAPTURED, OPTION_COUNT, Masks, Options
from tilewise.torch import _dropout, _masked, _operators
from tilewise.torch._direct import LIBRARY
from tilewise.torch._operators import GIVEN_COUNT

_SINKS = Options._fields.index("sinks")
_SLOPES = Options._fields.index("alibi_slopes")
_BIAS = OPTION_COUNT + Masks._fields.index("bias")


def dispatch(
    q: Tensor, k: Tensor, v: Tensor, settings: tuple[Any, ...], return_lse: bool
) -> tuple[Tensor, Any]:
    """Return (out, lse) from an operator, which compilers, modes and transforms can see."""
    if q.is_nested:
        raise NotImplementedError(
            "attention: nested tensors are not supported. Pass their values(), with their "
            "offsets() as cu_seqlens_q and cu_seqlens_k."
        )
    if records_eagerly(q, k, v, *settings):
        learnable = (settings[place] for place in _learnable_places(len(settings)))
        results = bare_apply(TilewiseDispatched)((settings, return_lse), q, k, v, *learnable)
        return results if return_lse else (results, None)
    forward: Any = _Transformed.apply if needs_function() else _call_forward
    out, lse, _ = forward(q, k, v, *_dropout.with_state(settings, q))
    return out, lse


def gradients(
    given: tuple[Any, ...], settings: tuple[Any, ...], wanted: tuple[bool, ...]
) -> Sequence[Any]:
    """As the binding's backward, by the cheapest route that is right."""
    if not is_compiling() and LIBRARY.is_direct(given, settings):
        return LIBRARY.backward(given, settings, wanted)
    return _dispatch_backward(given, settings, wanted)


def _dispatch_backward(
    given: tuple[Any, ...], settings: tuple[Any, ...], wanted: tuple[bool, ...]
) -> list[Any]:
    q, k, v, out, lse, residual, *grads = given
    statistics = lse.unbind() if residual is ... else (lse, residual)
    settings = _dropout.with_state(settings, q, draws=False)
    backward: Any = _TransformedBackward.apply if needs_function() else _call_backward
    found = list(backward(q, k, v, out, *statistics, *grads, wanted, *settings))
    return found[:3] + [found.pop(3) if is_wanted else None for is_wanted in wanted]


def records_eagerly(*arguments: Any) -> bool:
    """Whether a call on these needs a gradient, and nothing traces or transforms it."""
    if is_compiling() or not torch.is_grad_enabled() or torch._C._is_tracing():
        return False
    return not _is_transformed() and torch._C._any_requires_grad(*arguments)


def _in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def _is_transformed() -> bool:
    return _in_forward_mode() or torch._C._are_functorch_transforms_active()


def _only_functionalizes() -> bool:
    """That transform takes no Function."""
    kinds = {x.key() for x in torch._C._functorch.get_interpreter_stack() or ()}
    return kinds == {torch._C._functorch.TransformType.Functionalize} and not _in_forward_mode()


def needs_function() -> bool:
    """torch.func and forward mode do not use an operator's own derivative, but a Function's."""
    if not is_compiling():
        return _is_transformed() and not _only_functionalizes()
    if _in_forward_mode():  # An operator would drop its tangents. The compiler then runs eagerly.
        refuse_forward_mode()
    return False


def refuse_forward_mode(*_arguments: Any, **_keywords: Any) -> NoReturn:
    raise NotImplementedError("attention: forward-mode differentiation is not supported.")


def refuse_gradient_of(name: str) -> NoReturn:
    raise NotImplementedError(f"attention: {name} gets no gradient; pass it detached.")


def _learnable_places(count: int) -> list[int]:
    """Of the sinks, the bias and the captured tensors, among this many settings."""
    return [place for place in (_SINKS, _BIAS, *range(FIRST_CAPTURED, count)) if place < count]


def _call_forward(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> Any:
    if len(settings) == OPTION_COUNT:
        return _operators.attention(q, k, v, *settings)
    return _masked.attention(q, k, v, *_masked.nest(settings))


def _call_backward(*arguments: Any) -> tuple[Tensor, ...]:
    given, (wanted, *settings) = arguments[:GIVEN_COUNT], arguments[GIVEN_COUNT:]
    if len(settings) == OPTION_COUNT:
        return tuple(_operators.attention_backward(*given, *settings)[: 4 if any(wanted) else 3])
    return tuple(_masked.attention_backward(*given, wanted, *_masked.nest(settings)))


def dispatch_and_save(
    ctx: Any,
    inputs: tuple[Any, ...],
    qkv: Sequence[Tensor],
    settings: tuple[Any, ...],
    stacks: bool,
) -> tuple[Tensor, Tensor]:
    """It saves just what the binding would, as a checkpoint may be replayed by the other route."""
    seeded = _dropout.with_state(settings, qkv[0])
    out, lse, residual = _call_forward(*qkv, *seeded)
    statistics = (torch.stack((lse, residual)), None) if stacks else (lse, residual)
    LIBRARY.save(ctx, inputs, (out, *statistics), settings, seeded)
    return out, lse


def restore(ctx: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The six tensors and the settings that the binding's `save` has kept."""
    q, k, v, out, lse, residual, *arrays = ctx.saved_tensors
    remaining = iter(arrays)
    settings = tuple(next(remaining) if x is ... else x for x in ctx.settings)
    return (q, k, v, out, lse, ... if residual is None else residual), settings


def _differentiate(
    ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, wanted: tuple[bool, ...]
) -> Sequence[Any]:
    saved, settings = restore(ctx)
    if grad_out is None:
        grad_out = torch.zeros_like(saved[3])
    return gradients((*saved, grad_out, grad_lse), settings, wanted)


class TilewiseAttention(torch.autograd.Function):
    """For eager calls: ((settings, return_lse), q, k, v), then any sinks, bias and captured."""

    forward = staticmethod(LIBRARY.forward_and_save)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None = None) -> Any:
        return None, *_differentiate(ctx, grad_out, grad_lse, ctx.needs_input_grad[4:])


class TilewiseDispatched(TilewiseAttention):
    """The same, where a mode must see the operator. Its own derivative takes five times as long."""

    @staticmethod
    def forward(ctx: Any, call: tuple[tuple[Any, ...], bool], *inputs: Any) -> Any:
        settings, return_lse = call
        out, lse = dispatch_and_save(ctx, inputs, inputs[:3], settings, not return_lse)
        ctx.set_materialize_grads(False)
        return (out, lse) if return_lse else out


def bare_apply(function: type[torch.autograd.Function]) -> Any:
    """Function.apply, without the Python around it that serves torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


EAGER = _core.Eager(LIBRARY, bare_apply(TilewiseAttention), _dispatch_backward)
# The engine calls a node's `apply`, which so enters the binding with no Python between. Compiled
# autograd cannot see into the binding, and traces `backward` instead.
for _function in (TilewiseAttention, TilewiseDispatched):
    _function._backward_cls.apply = _core.as_method(EAGER.differentiate)  # type: ignore[attr-defined]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    settings = tuple(inputs[3:])
    LIBRARY.save(ctx, tuple(inputs[:3]), tuple(output), settings, settings)
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate_inputs(
    ctx: Any, needs: Sequence[bool], grad_out: Tensor | None, grad_lse: Tensor | None
) -> tuple[Any, ...]:
    """A gradient or None for each of q, k, v and the settings."""
    if needs[3 + _SLOPES]:  # Under vmap, the forward could not tell.
        refuse_gradient_of("alibi_slopes")
    count = len(needs) - 3
    places = _learnable_places(count)
    results = _differentiate(ctx, grad_out, grad_lse, tuple(needs[3 + place] for place in places))
    found = dict(zip(places, results[3:], strict=True))
    return *results[:3], *(found.get(place) for place in range(count))


class _Transformed(torch.autograd.Function):
    """The operators, on q, k, v and the settings."""

    generate_vmap_rule = True
    forward = staticmethod(_call_forward)
    setup_context = staticmethod(_save)
    jvp = staticmethod(refuse_forward_mode)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: object) -> Any:
        return _differentiate_inputs(ctx, ctx.needs_input_grad, grad_out, grad_lse)


class _TransformedBackward(torch.autograd.Function):
    """Lets a graph be built through the backward, and refuses only to differentiate it."""

    generate_vmap_rule = True
    forward = staticmethod(_call_backward)
    jvp = staticmethod(refuse_forward_mode)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        pass

    @staticmethod
    def backward(_ctx: Any, *_gradients: Any) -> NoReturn:
        raise NotImplementedError(
            "attention: double backward is not supported: its gradients cannot be differentiated."
        )


def _save_nested(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _save(ctx, _masked.flatten(inputs), output)


def _differentiate_nested(
    ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: object
) -> Any:
    needs = ctx.needs_input_grad
    results = _differentiate_inputs(ctx, _masked.flatten(needs), grad_out, grad_lse)
    # PyTorch takes an empty list of scalars for a list of tensors, and wants one back.
    pairs = zip((*results[:3], *_masked.nest(results[3:])), needs, strict=True)
    return tuple(need if need in ([], ()) else result for result, need in pairs)


torch.library.register_autograd(_operators.attention, _Transformed.backward, setup_context=_save)
torch.library.register_autograd(
    _masked.attention, _differentiate_nested, setup_context=_save_nested
)
for _operator in (_operators.attention_backward, _masked.attention_backward):
    torch.library.register_autograd(_operator, _TransformedBackward.backward)
