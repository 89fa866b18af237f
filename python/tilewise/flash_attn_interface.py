"""A mirror of the FlashAttention-3 module, `flash_attn_interface`, with its signatures.

The backward is always deterministic, so `deterministic` changes nothing. `max_seqlen`,
`num_splits`, `pack_gqa` and `scheduler_metadata` are hints that tilewise does not need.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise._options import Options
from tilewise.flash_attn._shared import backward_into, refuse, split_qkv
from tilewise.torch._direct import Saved
from tilewise.torch._routing import attend

__all__ = ["flash_attn_func", "flash_attn_qkvpacked_func", "flash_attn_varlen_func"]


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
    refuse(qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap, sm_margin)
    out, lse = attend(q, k, v, options, return_attn_probs)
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
    refuse(qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap, sm_margin)
    options = _with_sequences(options, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    out, lse = attend(q, k, v, options, return_attn_probs)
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
    refuse(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap, sm_margin)
    q, k, v = split_qkv(qkv, num_heads_q)
    out, lse = attend(q, k, v, options, return_attn_probs)
    return (out, lse) if return_attn_probs else out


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
    refuse(
        k_new=k_new,
        v_new=v_new,
        qv=qv,
        cu_seqlens_k_new=cu_seqlens_k_new,
        page_table=page_table,
        kv_batch_idx=kv_batch_idx,
        leftpad_k=leftpad_k,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        seqlens_rotary=seqlens_rotary,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
    )
    window_size = (window_size_left, window_size_right)
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap, sm_margin)
    options = _with_sequences(options, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    with torch.no_grad():
        out, lse = attend(q, k, v, options, True)
    if out_ is not None:
        if (out_.shape, out_.dtype, out_.device) != (out.shape, out.dtype, out.device):
            wanted, given = (f"{x.dtype} {list(x.shape)} on {x.device}" for x in (out, out_))
            raise ValueError(f"out_ must be {wanted}, but is {given}.")
        out_.detach().copy_(out)
        out = out_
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
    options = _options(softmax_scale, is_causal, window_size, 0, softcap, sm_margin)
    options = _with_sequences(options, cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k)
    return backward_into((dq, dk, dv), Saved(q, k, v, out, softmax_lse), dout, options)


def _options(
    scale: float | None,
    causal: bool,
    window: Sequence[int],
    chunk: int,
    softcap: float,
    sm_margin: int,
) -> Options:
    left, right = window
    return Options(
        scale,
        causal,
        None if left < 0 else left,
        None if right < 0 else right,
        softcap,
        chunk=chunk,
        spare_multiprocessors=sm_margin,
    )


def _with_sequences(
    options: Options,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
) -> Options:
    return options._replace(
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
    )
