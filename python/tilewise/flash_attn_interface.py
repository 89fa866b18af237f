"""A mirror of the FlashAttention-3 module, `flash_attn_interface`, with its signatures.

The backward is always deterministic, so `deterministic` changes nothing. `max_seqlen`,
`pack_gqa` and `scheduler_metadata` are hints that tilewise does not need, as is `num_splits` in a
call with no cache.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise._options import Cache, Options, new_cache, new_options
from tilewise.flash_attn._shared import (
    backward_into,
    first_entries,
    key_sequences,
    lengths_of,
    queries_advance,
    split_qkv,
    window_and_softcap,
)
from tilewise.flash_attn._stacked import attend_stacked
from tilewise.torch import _serving
from tilewise.torch._direct import Saved
from tilewise.torch._routing import attend

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on [batch, tokens, heads, dim]: out, or (out, lse) if asked."""
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap, sm_margin)
    out, lse = _attend(q, k, v, options, (qv, q_descale, k_descale, v_descale), return_attn_probs)
    return (out, lse) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """The same, on sequences packed as [tokens, heads, dim]."""
    sequences = (cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    options = _options(
        softmax_scale, causal, window_size, attention_chunk, softcap, sm_margin, sequences
    )
    out, lse = _attend(q, k, v, options, (qv, q_descale, k_descale, v_descale), return_attn_probs)
    return (out, lse) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """The same, on [batch, tokens, 3, heads, dim], or with q's, k's and v's heads in a row."""
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap, sm_margin)
    if qkv.dim() != 4 and not return_attn_probs and q_descale is k_descale is v_descale is None:
        return attend_stacked(None, qkv, options)
    q, k, v = split_qkv(qkv, num_heads_q)
    out, lse = _attend(q, k, v, options, (None, q_descale, k_descale, v_descale), return_attn_probs)
    return (out, lse) if return_attn_probs else out


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append k and v to the caches in place, and attend to those.

    Returns out, or if asked, out, lse and the two buffers for split keys, which are empty.
    """
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    sequences = (cu_seqlens_q, None, None, lengths_of(cache_seqlens, q, batch))
    options = _options(
        softmax_scale,
        causal,
        window_size,
        attention_chunk,
        softcap,
        sm_margin,
        sequences,
        num_splits,
    )
    cache = new_cache(
        page_table,
        k,
        v,
        cu_seqlens_k_new,
        cache_batch_idx,
        cache_leftpad,
        rotary_cos,
        rotary_sin,
        None if rotary_cos is None else rotary_seqlens,
        rotary_interleaved,
        queries_advance(causal, window_size, attention_chunk),
        qv,
        k_descale,
        v_descale,
        q_descale,
    )
    k_cache, v_cache = first_entries(k_cache, v_cache, cache, batch)
    out, lse = _serving.attend(q, k_cache, v_cache, options, cache, return_softmax_lse)
    return (out, lse, lse.new_empty(0), lse.new_empty(0)) if return_softmax_lse else out


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """(out, lse) from [parts, batch, tokens, heads, dim] and [parts, batch, tokens, heads]."""
    dtype = out.dtype if out_dtype is None and out is not None else out_dtype
    merged, lse = _serving.merge(out_partial, lse_partial.mT, dtype)
    return _copy_into(out, merged, "out"), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """Return an empty tensor: each call plans its own work, on the device."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, ...]:
    """Return out, lse and the two buffers for split keys, which are empty."""
    window_size = (window_size_left, window_size_right)
    key_offsets, key_lengths = key_sequences(cu_seqlens_k, seqused_k, page_table)
    sequences = (cu_seqlens_q, key_offsets, seqused_q, key_lengths)
    options = _options(
        softmax_scale, causal, window_size, attention_chunk, softcap, sm_margin, sequences
    )
    cache = Cache(
        page_table,
        k_new,
        v_new,
        cu_seqlens_k_new,
        kv_batch_idx,
        leftpad_k,
        rotary_cos,
        rotary_sin,
        None if rotary_cos is None else seqlens_rotary,
        rotary_interleaved,
        queries_advance(causal, window_size, attention_chunk),
        qv,
        k_descale,
        v_descale,
        q_descale,
    )
    if cu_seqlens_k is None and seqused_k is not None:  # A cache.
        options = options._replace(key_splits=num_splits)
        k, v = first_entries(k, v, cache, seqused_k.shape[0])
    with torch.no_grad():
        out, lse = _serving.attend(q, k, v, options, cache, True)
    out = _copy_into(out_, out, "out_")
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Overwrite dq, dk and dv, trusting out and softmax_lse, and return sum(dout * out)."""
    window_size = (window_size_left, window_size_right)
    sequences = (cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k)
    options = _options(softmax_scale, is_causal, window_size, 0, softcap, sm_margin, sequences)
    return backward_into((dq, dk, dv), Saved(q, k, v, out, softmax_lse), dout, options)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, extras: Sequence[Any], return_lse: bool
) -> tuple[Tensor, Any]:
    qv, q_descale, k_descale, v_descale = extras
    if qv is None and q_descale is None and k_descale is None and v_descale is None:
        return attend(q, k, v, options, return_lse)
    cache = Cache(qv=qv, k_descale=k_descale, v_descale=v_descale, q_descale=q_descale)
    return _serving.attend(q, k, v, options, cache, return_lse)


def _copy_into(given: Tensor | None, result: Tensor, name: str) -> Tensor:
    if given is None:
        return result
    if (given.shape, given.dtype, given.device) != (result.shape, result.dtype, result.device):
        wanted, found = (f"{x.dtype} {list(x.shape)} on {x.device}" for x in (result, given))
        raise ValueError(f"{name} must be {wanted}, but is {found}.")
    given.detach().copy_(result.detach())
    return given


def _options(
    scale: float | None,
    causal: bool,
    window: Sequence[int],
    chunk: int,
    softcap: float,
    sm_margin: int,
    sequences: Sequence[Tensor | None] = (None,) * 4,
    num_splits: int = 0,
) -> Options:
    cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k = sequences
    left, right, softcap = window_and_softcap(window, softcap)
    return new_options(
        scale,
        causal,
        left,
        right,
        softcap,
        chunk=0 if chunk < 0 else chunk,
        spare_multiprocessors=sm_margin,
        key_splits=num_splits,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
    )
