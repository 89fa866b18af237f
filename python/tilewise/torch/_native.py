"""The native calls on PyTorch tensors. Unlike flash-attn's, they follow autocast."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, stack

from tilewise._options import Cache, Masks, Options, settings_of
from tilewise.torch import _autograd, _routing, _serving
from tilewise.torch._routing import autocast
from tilewise.torch._serving import merge
from tilewise.torch._tracing import with_functions

__all__ = ["attention", "attention_backward", "merge", "stack", "with_functions"]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    return_lse: bool,
    masks: Masks | None = None,
    cache: Cache | None = None,
) -> tuple[Tensor, Any]:
    casts = torch._C._is_any_autocast_enabled()
    if cache is None:
        if casts:
            q, k, v = autocast(q, k, v)
        return _routing.attend(q, k, v, options, return_lse, masks)
    # The caches keep their type, as a cast would be a copy, and so does a q that has a descale.
    if casts and q.dtype is not torch.float8_e4m3fn:
        q, qv, new_k, new_v = autocast(q, cache.qv, cache.new_k, cache.new_v)
        cache = cache._replace(qv=qv, new_k=new_k, new_v=new_v)
    return _serving.attend(q, k, v, options, cache, return_lse)


def attention_backward(
    given: tuple[Any, ...], options: Options, masks: Masks | None, wanted: tuple[bool, ...]
) -> Sequence[Any]:
    return _autograd.gradients(given, settings_of(options, masks), wanted)
