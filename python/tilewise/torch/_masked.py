"""The operators for calls with a mask, a bias, a block mask or user functions.

torch.ops.tilewise.masked_attention(q, k, v, *options, *masks) gives (out, lse, lse_residual).
masked_attention_backward(*saved, grad_out, grad_lse, wanted, *options, *masks) gives a list: the
gradients of q, k and v, and then those that are `wanted` of the sinks, the bias and each captured
tensor.
"""

import functools
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from tilewise._options import FIRST_CAPTURED, LSE_AND_RESIDUAL, OPTION_COUNT, Masks, Options
from tilewise.torch import _operators
from tilewise.torch._direct import LIBRARY
from tilewise.torch._operators import GIVEN_COUNT


def nest(settings: Sequence[Any]) -> tuple[Any, ...]:
    """An operator takes the captured tensors as a list."""
    return *settings[:FIRST_CAPTURED], list(settings[FIRST_CAPTURED:])


def flatten(nested: Sequence[Any]) -> tuple[Any, ...]:
    return *nested[:-1], *nested[-1]


def _forward(q: Tensor, k: Tensor, v: Tensor, *nested: Any) -> tuple[Tensor, ...]:
    return LIBRARY.forward((q, k, v), flatten(nested), LSE_AND_RESIDUAL)


def _fake_forward(q: Tensor, _k: Tensor, v: Tensor, *nested: Any) -> tuple[Tensor, ...]:
    return _operators.new_outputs(q, v, Options(*nested[:OPTION_COUNT]))


def _backward(*arguments: Any) -> list[Tensor]:
    wanted, *nested = arguments[GIVEN_COUNT:]
    gradients = LIBRARY.backward(arguments[:GIVEN_COUNT], flatten(nested), tuple(wanted))
    return [x for x in gradients if x is not None]


def _fake_backward(*arguments: Any) -> list[Tensor]:
    q, (wanted, *nested) = arguments[0], arguments[GIVEN_COUNT:]
    options, masks = Options(*nested[:OPTION_COUNT]), Masks(*nested[OPTION_COUNT:])
    sinks, bias, *captured = (
        x if is_wanted else None
        for x, is_wanted in zip_longest((options.sinks, masks.bias, *masks.captured), wanted)
    )
    gradients = [torch.empty_like(x) for x in arguments[:3]]
    if sinks is not None:
        gradients.append(_operators.new_real(q, sinks.shape))
    if bias is not None:
        gradients.append(bias.new_empty(bias.shape))
    return gradients + [_operators.new_real(q, x.shape) for x in captured if x is not None]


_SETTINGS = f"{_operators.OPTIONS}, {_operators.schema_of(Masks)}"
attention = _operators.define(
    f"masked_attention({_operators.INPUTS}, {_SETTINGS}) -> (Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
)
attention_backward = _operators.define(
    f"masked_attention_backward({_operators.INPUTS}, {_operators.GIVEN}, bool[] wanted, "
    f"{_SETTINGS}) -> Tensor[]",
    _backward,
    _fake_backward,
)
for _operator in (attention, attention_backward):
    torch.library.register_vmap(_operator, functools.partial(_operators.vmap_by_entry, _operator))
