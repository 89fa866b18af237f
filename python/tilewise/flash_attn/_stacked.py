"""Attention on q, k and v, or on k and v, that are stacked as [..., parts, heads, dim].

Autograd would stack their gradients with a copy, which at 512 tokens takes half as long as the
backward itself. Here the kernels write them in place.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tilewise._options import LSE_AND_RESIDUAL, Options
from tilewise.flash_attn._shared import check_stacked
from tilewise.torch import _autograd, _routing
from tilewise.torch._direct import LIBRARY


def attend_stacked(q: Tensor | None, stacked: Tensor, options: Options) -> Tensor:
    """q is None if it is the first part."""
    check_stacked(stacked, *(("qkv", 3) if q is None else ("kv", 2)))
    if not _autograd.records_eagerly(q, stacked):
        q, k, v = _parts(q, stacked)
        return _routing.attend(q, k, v, options, False)[0]
    _routing.refuse_lost_gradients(options)
    out: Tensor = _apply(options, q, stacked)
    return out


def _parts(q: Tensor | None, stacked: Tensor) -> tuple[Tensor, ...]:
    return stacked.unbind(-3) if q is None else (q, *stacked.unbind(-3))


class TilewiseStackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], q: Tensor | None, stacked: Tensor) -> Any:
        inputs, qkv = (q, stacked, None), _parts(q, stacked)
        if not LIBRARY.is_direct(qkv, settings):
            return _autograd.dispatch_and_save(ctx, inputs, qkv, settings, stacks=False)[0]
        seeded = LIBRARY.with_seed(settings, stacked)
        outputs = LIBRARY.forward(qkv, seeded, LSE_AND_RESIDUAL)
        LIBRARY.save(ctx, inputs, outputs, settings, seeded)
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Any:
        (q, stacked, _, *outputs), settings = _autograd.restore(ctx)
        given = (*_parts(q, stacked), *outputs, grad_out, None)
        if is_compiling() or not LIBRARY.is_direct(given, settings):
            grad_q, grad_k, grad_v, _ = _autograd.gradients(given, settings, (False,))
            if q is None:
                return None, None, torch.stack((grad_q, grad_k, grad_v), -3)
            return None, grad_q, torch.stack((grad_k, grad_v), -3)
        grad_q = None if q is None else torch.empty_like(q)
        grad_stacked = torch.empty_like(stacked)
        LIBRARY.backward(given, settings, (), _parts(grad_q, grad_stacked))
        return None, grad_q, grad_stacked


_apply = _autograd.bare_apply(TilewiseStackedAttention)
