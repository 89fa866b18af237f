"""FlashAttention-2's functions, with its signatures.

The backward is always deterministic and padding is always zeroed, so `deterministic` and
`zero_tensors` change nothing. `max_seqlen` is a hint that tilewise does not need.
"""

import math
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
    unpack,
    window_and_softcap,
)
from tilewise.flash_attn._stacked import attend_stacked
from tilewise.flash_attn._weights import signed_weights
from tilewise.torch import _dropout, _serving
from tilewise.torch._direct import Saved
from tilewise.torch._routing import attend

_NO_CACHE = Cache()


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on [batch, tokens, heads, dim]: out, or (out, lse, S_dmask) if asked."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    if return_attn_probs:
        return _forward((q, k, v), options, True)[:3]
    return attend(q, k, v, options, False)[0]


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """The same, on [batch, tokens, 3, heads, dim]."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    if return_attn_probs:
        return _forward(unpack(qkv, "qkv", 3), options, True)[:3]
    return attend_stacked(None, qkv, options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """The same, with k and v as [batch, tokens, 2, heads, dim]."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    if return_attn_probs:
        return _forward((q, *unpack(kv, "kv", 2)), options, True)[:3]
    return attend_stacked(q, kv, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention on sequences packed as [tokens, heads, dim]."""
    key_offsets, key_lengths = key_sequences(cu_seqlens_k, None, block_table)
    options = _options(
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        cu_seqlens_q,
        key_offsets,
        key_lengths,
    )
    if return_attn_probs:
        longest = (max_seqlen_q, max_seqlen_k)
        return _forward((q, k, v), options, True, longest, Cache(block_table))[:3]
    if block_table is None:
        return attend(q, k, v, options, False)[0]
    return _serving.attend(q, k, v, options, Cache(block_table), False)[0]


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """The same, on [tokens, 3, heads, dim]."""
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, cu_seqlens, cu_seqlens
    )
    if return_attn_probs:
        return _forward(unpack(qkv, "qkv", 3), options, True, (max_seqlen, max_seqlen))[:3]
    return attend_stacked(None, qkv, options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """The same, with k and v as [tokens, 2, heads, dim]."""
    options = _options(
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        cu_seqlens_q,
        cu_seqlens_k,
    )
    if return_attn_probs:
        return _forward((q, *unpack(kv, "kv", 2)), options, True, (max_seqlen_q, max_seqlen_k))[:3]
    return attend_stacked(q, kv, options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append k and v to the caches in place, and attend to those: out, or (out, lse) if asked."""
    batch = q.shape[0]
    lengths = lengths_of(cache_seqlens, q, batch)
    options = _options(
        0.0,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        seqused_k=lengths,
        num_splits=num_splits,
    )
    cache = new_cache(
        block_table,
        k,
        v,
        None,
        cache_batch_idx,
        cache_leftpad,
        rotary_cos,
        rotary_sin,
        None,
        rotary_interleaved,
        queries_advance(causal, window_size),
    )
    k_cache, v_cache = first_entries(k_cache, v_cache, cache, batch)
    out, lse = _serving.attend(q, k_cache, v_cache, options, cache, return_softmax_lse)
    return (out, _mark_empty_rows(lse)) if return_softmax_lse else out


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, ...]:
    """Return (out, lse, S_dmask, rng_state)."""
    window = (window_size_left, window_size_right)
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    with torch.no_grad():
        return _forward((q, k, v), options, return_softmax)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> tuple[Tensor, ...]:
    """Return (out, lse, S_dmask, rng_state)."""
    window = (window_size_left, window_size_right)
    sequences = (cu_seqlens_q, *key_sequences(cu_seqlens_k, seqused_k, block_table))
    options = _options(
        dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, *sequences, num_splits
    )
    cache = Cache(block_table, left_padding=leftpad_k)
    with torch.no_grad():
        return _forward((q, k, v), options, return_softmax, (max_seqlen_q, max_seqlen_k), cache)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Overwrite dq, dk and dv, trusting out and softmax_lse, and return sum(dout * out)."""
    window = (window_size_left, window_size_right)
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    options = options._replace(dropout_seed=rng_state if dropout_p else None)
    return backward_into((dq, dk, dv), Saved(q, k, v, out, softmax_lse), dout, options)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """The same, for packed sequences."""
    window = (window_size_left, window_size_right)
    options = _options(
        dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, cu_seqlens_q, cu_seqlens_k
    )
    options = options._replace(dropout_seed=rng_state if dropout_p else None)
    return backward_into((dq, dk, dv), Saved(q, k, v, out, softmax_lse), dout, options)


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def _options(
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    num_splits: int = 0,
) -> Options:
    left, right, softcap = window_and_softcap(window, softcap)
    return new_options(
        scale,
        causal,
        left,
        right,
        softcap,
        dropout_p,
        key_splits=num_splits,
        alibi_slopes=None if alibi_slopes is None else alibi_slopes.detach(),
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqused_k=seqused_k,
    )


def _mark_empty_rows(lse: Tensor) -> Tensor:
    return lse.nan_to_num(math.nan, math.inf, math.inf)


def _forward(
    qkv: Sequence[Tensor],
    options: Options,
    return_weights: bool,
    longest: tuple[int, int] | None = None,
    cache: Cache = _NO_CACHE,
) -> tuple[Tensor, ...]:
    q, k, v = qkv
    if options.dropout_p:
        options = Options(*_dropout.with_state(options, q))
        if return_weights and (cache.page_table is not None or cache.left_padding is not None):
            raise NotImplementedError("there is no S_dmask with block_table or leftpad_k.")
    out, lse = _serving.attend(q, k, v, options, cache, True)
    lse = _mark_empty_rows(lse)
    if not options.dropout_p:
        return out, lse, q.new_empty(0), q.new_zeros(2, dtype=torch.int64)
    weights = q.new_empty(0)
    if return_weights:
        weights = signed_weights(q, k, options, longest or (q.shape[1], k.shape[1]))
    return out, lse, weights, options.dropout_seed
