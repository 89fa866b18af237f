"""Sends a call on PyTorch tensors down the cheapest route that is right."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewise._options import Masks, Options, settings_of
from tilewise.torch import _autograd
from tilewise.torch._autograd import EAGER


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, return_lse: bool, masks: Masks | None = None
) -> tuple[Tensor, Any]:
    """Return (out, lse). Unless it is asked for, lse may be None."""
    settings: tuple[Any, ...] = options
    if masks is not None:
        if torch.are_deterministic_algorithms_enabled() and torch.is_grad_enabled():
            masks = _with_ordered_gradients(masks, q, k, options.heads_first)
        settings = settings_of(options, masks)
    results = None if is_dynamo_compiling() else EAGER.attend((q, k, v), settings, return_lse, ())
    if results is not None:
        return results
    refuse_lost_gradients(options)
    return _autograd.dispatch(q, k, v, settings, return_lse)


def refuse_lost_gradients(options: Options) -> None:
    for name in ("alibi_slopes", "scale", "softcap"):
        value = getattr(options, name)
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            _autograd.refuse_gradient_of(name)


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
    # Each score then has its own element, and autograd adds them up before they are rounded.
    heads, tokens = (-3, -2) if heads_first else (-2, -3)
    scores = (*q.shape[:-3], q.size(heads), q.size(tokens), k.size(tokens))
    if masks.bias.shape == scores:
        return masks
    wide = masks.bias.to(torch.promote_types(masks.bias.dtype, torch.float32))
    return masks._replace(bias=wide.expand(scores))


_AUTOCAST_TYPES = (torch.float16, torch.bfloat16, torch.float32)  # Float8 is chosen on purpose.


def autocast(*tensors: Any) -> Sequence[Any]:
    """In the type that autocast has for the first one's device. Other items pass through."""
    device = "cuda" if getattr(tensors[0], "is_cuda", False) else "cpu"
    if not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return [x if getattr(x, "dtype", dtype) is dtype else _cast(x, dtype) for x in tensors]


def _cast(x: Any, dtype: torch.dtype) -> Any:
    casts = isinstance(x, Tensor) and x.dtype in _AUTOCAST_TYPES and not x.is_meta
    return x.to(dtype) if casts else x
