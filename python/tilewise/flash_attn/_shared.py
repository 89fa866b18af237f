"""What the FlashAttention-2 and -3 mirrors have in common."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tilewise._options import Cache, Options
from tilewise.torch import _operators
from tilewise.torch._direct import LIBRARY, Saved

ROW_PADDING = 128  # flash-attn rounds the sizes of its side results up to this.


def lengths_of(cache_seqlens: int | Tensor | None, q: Tensor, batch: int) -> Tensor | None:
    if cache_seqlens is None or isinstance(cache_seqlens, Tensor):
        return cache_seqlens
    return q.new_full((batch,), cache_seqlens, dtype=torch.int64)


def key_sequences(
    offsets: Tensor | None, lengths: Tensor | None, page_table: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """(offsets, lengths). With a page table, the offsets only give the lengths."""
    if page_table is None or offsets is None:
        return offsets, lengths
    return None, offsets.diff() if lengths is None else lengths


def first_entries(k: Tensor, v: Tensor, cache: Cache, batch: int) -> tuple[Tensor, Tensor]:
    """With nothing to choose among them, flash-attn uses a larger cache's first entries."""
    if cache.page_table is None and cache.cache_index is None and k.shape[0] > batch:
        return k[:batch], v[:batch]
    return k, v


def window_and_softcap(
    window: Sequence[int], softcap: float
) -> tuple[int | None, int | None, float]:
    """As Options takes them. In flash-attn, a negative one is off."""
    left, right = window
    return None if left < 0 else left, None if right < 0 else right, 0.0 if softcap < 0 else softcap


def queries_advance(causal: bool, window: Sequence[int], chunk: int = 0) -> bool:
    """Without a mask, flash-attn rotates all of a sequence's queries to one position."""
    return causal or window[0] >= 0 or window[1] >= 0 or chunk > 0


def check_stacked(packed: Tensor, name: str, parts: int) -> None:
    if packed.dim() < 4 or packed.shape[-3] != parts:
        raise ValueError(f"{name} must be [..., {parts}, heads, dim], but is {list(packed.shape)}.")


def unpack(packed: Tensor, name: str, parts: int) -> Sequence[Tensor]:
    check_stacked(packed, name, parts)
    return packed.unbind(-3)


def split_qkv(qkv: Tensor, num_heads_q: int | None) -> Sequence[Tensor]:
    """Split [batch, tokens, 3, heads, dim] or [batch, tokens, q, k and v heads, dim]."""
    if qkv.dim() != 4:
        return unpack(qkv, "qkv", 3)
    if (
        num_heads_q is None
        or not 0 < num_heads_q < qkv.shape[2]
        or (qkv.shape[2] - num_heads_q) % 2
    ):
        raise ValueError(
            f"qkv is {list(qkv.shape)}, so it must hold num_heads_q query heads and then as many "
            f"key heads as value heads, but num_heads_q is {num_heads_q}."
        )
    key_heads = (qkv.shape[2] - num_heads_q) // 2
    return qkv.split([num_heads_q, key_heads, key_heads], dim=2)


def round_up(count: int) -> int:
    return (count + ROW_PADDING - 1) // ROW_PADDING * ROW_PADDING


def locate_rows(cu_seqlens: Tensor, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each packed row's sequence, its index within it, and whether it lies in a sequence at all."""
    offsets = cu_seqlens.long().contiguous()
    rows = torch.arange(tokens, device=offsets.device)
    sequence = torch.searchsorted(offsets[1:-1], rows, right=True)
    return sequence, rows - offsets[sequence], (rows >= offsets[0]) & (rows < offsets[-1])


@torch.no_grad()
def backward_into(
    given: tuple[Tensor | None, ...], saved: Saved, grad_out: Tensor, options: Options
) -> Tensor:
    """Overwrite the given dq, dk and dv, and return sum(grad_out * out), padded with zeros."""
    # FlashAttention-2 marks a row that sees no key with plus infinity.
    saved = saved._replace(lse=saved.lse.nan_to_num(math.nan, -math.inf, -math.inf))
    tensors: tuple[Any, ...] = (*saved, grad_out, None)
    if is_compiling() or not LIBRARY.is_direct((*tensors, *given), options):
        *gradients, _, delta = _operators.attention_backward(*tensors, *options)
        for target, gradient in zip(given, gradients, strict=True):
            if target is not None:
                target.copy_(gradient)
    else:
        *targets, delta = LIBRARY.backward(tensors, options, (), given, with_delta=True)
        torch.autograd.graph.increment_version(targets)

    tokens, offsets = delta.shape[-1], options.cu_seqlens_q
    padding = round_up(tokens) - tokens if offsets is None else ROW_PADDING * (len(offsets) - 1)
    return torch.nn.functional.pad(delta, (0, padding))
