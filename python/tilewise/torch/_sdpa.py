"""torch.nn.functional.scaled_dot_product_attention."""

import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise._options import Options, new_masks, new_options
from tilewise.torch._native import attention

_NAME = "scaled_dot_product_attention"


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's function of this name, on [..., heads, tokens, dim].

    `attn_mask` may also be `causal_lower_right(...)` or `causal_upper_left(...)`.
    """
    align = "top_left"
    if attn_mask is not None and _is_causal_bias(attn_mask):
        align = _alignment_of(attn_mask, is_causal, query, key)
        attn_mask, is_causal = None, True
    options = new_options(scale, is_causal, dropout_p=dropout_p, align=align, heads_first=True)
    if _needs_no_broadcast(query, key, value, enable_gqa):
        if attn_mask is None:
            return attention(query, key, value, options, False)[0]
        return _attend_with_mask(query, key, value, attn_mask, options)

    shape, inputs = _broadcast(query, key, value, enable_gqa)
    if attn_mask is not None:
        _check_mask(attn_mask, (*shape[:-1], key.shape[-2]))
        attn_mask = attn_mask[(None,) * (inputs[0].dim() - attn_mask.dim())]
    return _attend_any_rank(inputs, attn_mask, options).reshape(shape)


def _attend_with_mask(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: Options) -> Tensor:
    masks = new_masks(mask=mask) if mask.dtype == torch.bool else new_masks(bias=mask)
    return attention(q, k, v, options, False, masks)[0]


def _attend_any_rank(inputs: Sequence[Tensor], mask: Tensor | None, options: Options) -> Tensor:
    """Folds the batch axes into one. If that would copy the mask, it loops over the first."""
    batch = inputs[0].shape[:-3]
    if mask is not None and not _folds_in_place(mask, batch):
        masks = mask.unbind() if len(mask) > 1 else [mask.squeeze(0)] * batch[0]
        entries = zip(masks, *inputs, strict=True)
        return torch.cat([_attend_any_rank(qkv, part, options) for part, *qkv in entries])
    q, k, v = (_fold(x) for x in inputs)
    if mask is None:
        return attention(q, k, v, options, False)[0]
    return _attend_with_mask(q, k, v, _fold(mask), options)


def _fold(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])


def _folds_in_place(mask: Tensor, batch: Sequence[int]) -> bool:
    if math.prod(mask.shape[:-3]) == 1 or math.prod(batch) == 0:
        return True
    axes = [axis for axis, size in enumerate(batch) if size != 1]
    return mask.shape[:-3] == batch and all(
        mask.stride(outer) == mask.stride(inner) * batch[inner]
        for outer, inner in itertools.pairwise(axes)
    )


def _check_mask(mask: Tensor, scores: tuple[int, ...]) -> None:
    sizes = zip(mask.shape[::-1], scores[::-1], strict=False)
    if mask.dim() > len(scores) or any(size not in (1, whole) for size, whole in sizes):
        raise ValueError(
            f"{_NAME}: attn_mask must broadcast to {list(scores)}, but is {list(mask.shape)}."
        )


def _is_causal_bias(mask: Tensor) -> bool:
    if type(mask) is Tensor:
        return False
    if not isinstance(mask, Tensor):
        raise TypeError(f"{_NAME}: attn_mask must be a tensor, but is {type(mask).__name__}.")
    bias = sys.modules.get("torch.nn.attention.bias")  # Importing it takes seconds.
    return bias is not None and isinstance(mask, bias.CausalBias)


def _alignment_of(mask: Any, is_causal: bool, query: Tensor, key: Tensor) -> str:
    bias = sys.modules["torch.nn.attention.bias"]
    if is_causal:
        raise ValueError(f"{_NAME}: is_causal must be False when attn_mask is a causal bias.")
    sizes, lengths = (mask.seq_len_q, mask.seq_len_kv), (query.shape[-2], key.shape[-2])
    if mask.variant == bias.CausalVariant.UPPER_LEFT or sizes[0] == sizes[1]:
        return "top_left"  # PyTorch treats both as is_causal, whatever their sizes.
    if sizes != lengths:
        raise ValueError(f"{_NAME}: attn_mask is for lengths {sizes}, but they are {lengths}.")
    return "bottom_right"


def _needs_no_broadcast(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    q, k, v = query.shape, key.shape, value.shape
    return (
        len(q) == len(k) == len(v) == 4
        and q[0] == k[0] == v[0]
        and k[1] == v[1]
        and (enable_gqa or k[1] == q[1] or k[1] == 1)
        and k[1] != 0
    )


def _broadcast(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[tuple[int, ...], list[Tensor]]:
    """The result's shape, and the inputs as [..., heads, tokens, dim] with the same batch axes."""
    inputs = [query, key, value]
    rank = max(query.dim(), key.dim(), value.dim())
    if min(query.dim(), key.dim(), value.dim()) < (3 if enable_gqa else 2):
        raise _mismatch("the inputs need 2 dimensions or more, and 3 with enable_gqa", inputs)
    q, k, v = (x[(None,) * (max(rank, 3) - x.dim())] for x in inputs)

    key_heads, value_heads = k.shape[-3], v.shape[-3]
    heads_rank = 3 if enable_gqa else 2
    try:
        leading = torch.broadcast_shapes(*(x.shape[:-heads_rank] for x in (q, k, v)))
    except RuntimeError as error:
        rule = "leading dimensions must broadcast, and grouped heads need enable_gqa=True"
        raise _mismatch(rule, inputs) from error
    *batch, heads = (*leading, q.shape[-3]) if enable_gqa else leading
    if heads == 0:
        k, v = k.sum(-3, keepdim=True), v.sum(-3, keepdim=True)  # One head that nothing reads.
    elif key_heads != value_heads:
        if any(count == 0 or heads % count != 0 for count in (key_heads, value_heads)):
            raise _mismatch("key heads and value heads must divide query heads", inputs)
        common = _least_common_multiple(key_heads, value_heads)
        k, v = _repeat_heads(k, common), _repeat_heads(v, common)

    def expand(x: Tensor, count: int) -> Tensor:
        return x.expand(*batch, count, *x.shape[-2:])

    shape = (*batch, heads, q.shape[-2], v.shape[-1])[-rank:]
    return shape, [expand(q, heads), expand(k, k.shape[-3]), expand(v, v.shape[-3])]


def _least_common_multiple(a: int, b: int) -> int:
    """torch.compile cannot trace math.lcm of symbolic sizes."""
    multiple = max(a, b)
    while multiple % min(a, b) != 0:
        multiple += max(a, b)
    return multiple


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    """A view, where x has one head or all of them."""
    copies = heads // x.shape[-3]
    return x.unsqueeze(-3).expand(*x.shape[:-2], copies, *x.shape[-2:]).flatten(-4, -3)


def _mismatch(rule: str, inputs: list[Tensor]) -> ValueError:
    q, k, v = (list(x.shape) for x in inputs)
    return ValueError(f"{_NAME}: {rule}, but query is {q}, key is {k} and value is {v}.")
