"""The native calls, for PyTorch tensors and for any other DLPack array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import tilewise
from tilewise import _arrays
from tilewise._keywords import Features, read_features
from tilewise._options import Options, Window, new_options, sides_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

Array = TypeVar("Array")

_OPTIONS = frozenset(Options._fields) - {"window_left", "window_right"}


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    window: Window | None = None,
    align: Literal["bottom_right", "top_left"] = "bottom_right",
    chunk: int = 0,
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    dropout_p: float = 0.0,
    dropout_seed: int | tuple[int, int] | Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    heads_first: bool = False,
    query_offset: int = 0,
    key_offset: int = 0,
    head_offset: int = 0,
    spare_multiprocessors: int = 0,
    key_splits: int = 0,
    batch_invariant: bool = False,
    precision: Literal["full", "8bit"] = "full",
    **features: Unpack[Features],
) -> Any:
    """Return softmax(scale * q k^T) v, as the same kind of array as q.

    On PyTorch tensors the results are differentiable in q, k, v, the sinks, the bias and the
    tensors that score_mod captures.

    Args:
        q: [batch, tokens, heads, dim], or [tokens, heads, dim] with `cu_seqlens_q`.
        k: Like q. Its head count must divide q's.
        v: Like k, with any head size.
        causal: A query at position p sees only the keys up to p.
        scale: The default is 1 / sqrt(dim).
        return_lse: Return (out, lse), with each row's log-sum-exp as [batch, heads, tokens].
        window: (left, right): p sees the keys from p - left to p + right. None is no bound.
        align: Whether the last query lines up with the last key, or the first with the first.
        chunk: If positive, p sees key j only where p // chunk == j // chunk.
        softcap: If positive, a score s becomes softcap * tanh(s / softcap).
        alibi_slopes: [heads] or [batch, heads]: s -= slope * |p - j|.
        sinks: [heads]: a score that joins only the softmax's denominator.
        dropout_p: The share of weights to drop.
        dropout_seed: An integer, a tuple of two or an array [2]. It fixes the mask on any device.
            By default it is drawn from PyTorch's generator, or else from the operating system.
        cu_seqlens_q: [batch + 1]: where each packed sequence of queries starts.
        cu_seqlens_k: The same for keys and values.
        seqused_q: [batch]: how many leading queries of each sequence are used.
        seqused_k: The same for keys and values.
        heads_first: q, k, v and out have heads before tokens.
        query_offset: Added to every query's position, where q is part of a longer sequence.
        key_offset: Added to every key's position.
        head_offset: Added to the head index that dropout sees.
        spare_multiprocessors: How many to leave free, for communication kernels.
        key_splits: Cut a sequence's keys into at most this many parallel parts. 0 is automatic.
        batch_invariant: The bits of a sequence's out and lse depend on that sequence alone.
        precision: "8bit" quantises the inputs: faster on Hopper, with errors of a few percent.

    With these, k and v are caches that seqused_k says how far are filled. There is no backward.
        page_table: [batch, pages]: k and v are [pages, page size, heads, dim].
        cache_index: [batch]: each sequence's entry of the cache, or its row of the page table.
        left_padding: [batch]: the slot of each sequence's first key.
        new_k, new_v: [batch, tokens, heads, dim]: written into k and v before attending.
        cu_seqlens_new: [batch + 1], if new_k and new_v are packed.
        rotary_cos, rotary_sin: [positions, pairs]: rotate q and new_k.
        rotary_positions: [batch]: each sequence's first new position. The default is seqused_k.
        rotary_interleaved: A pair is columns (2m, 2m + 1) rather than (m, m + pairs).
        qv: Like q, with v's head size: scores are scale * (q k^T + qv v^T).
        k_descale, v_descale: [batch, key heads]: what a float8 cache's values are multiplied by.
        q_descale: The same for a float8 q. k and v are then float8 too, and out is bfloat16.

    These are for dense inputs, with no offsets, lengths or cache.
        mask: bool, broadcast to [batch, heads, queries, keys]. True keeps.
        bias: Broadcast likewise, and added to the scores.
        block_mask: bool, broadcast to [batch, heads, query blocks, key blocks]. True keeps.
        block_size: Of those blocks: a number, or (queries, keys). The default is 128.
        score_mod: (score, batch, head, query, key) gives the new score. For PyTorch tensors.
        mask_mod: (batch, head, query, key) gives True to keep. For PyTorch tensors.
    """
    left, right = sides_of(window)
    options = new_options(  # By position, which is quicker.
        scale,
        causal,
        left,
        right,
        softcap,
        dropout_p,
        align,
        chunk,
        query_offset,
        key_offset,
        head_offset,
        spare_multiprocessors,
        heads_first,
        key_splits,
        batch_invariant,
        precision,
        sinks,
        alibi_slopes,
        dropout_seed,
        cu_seqlens_q,
        cu_seqlens_k,
        seqused_q,
        seqused_k,
    )
    front_end = _front_end(q)
    cache, masks = read_features(features, front_end, q) if features else (None, None)
    out, lse = front_end.attention(q, k, v, options, return_lse, masks, cache)
    return (out, lse) if return_lse else out


def attention_backward(
    grad_out: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    grad_lse: Array | None = None,
    lse_residual: Array | None = None,
    window: Window | None = None,
    **keywords: Any,
) -> tuple[Array, ...]:
    """Return the gradients of q, k and v, then those of the sinks and the bias if there are any.

    The keywords are those that `attention` was given; with dropout they must include the seed.
    `out` and `lse` are trusted: pass those of a whole sequence with a part of its keys, and the
    result is that part's share of the gradients. `lse_residual` is what rounding took from `lse`.
    """
    left, right = sides_of(window)
    keywords.pop("return_lse", None)
    features = {name: keywords.pop(name) for name in tuple(keywords) if name not in _OPTIONS}
    options = Options(window_left=left, window_right=right, **keywords)
    front_end = _front_end(q)
    cache, masks = read_features(features, front_end, q)
    if cache is not None:
        given = ", ".join(sorted(name for name, value in features.items() if value is not None))
        raise NotImplementedError(f"attention: there is no backward with {given}.")
    tensors = (q, k, v, out, lse, lse_residual, grad_out, grad_lse)
    wanted = (options.sinks is not None, masks is not None and masks.bias is not None)
    gradients = front_end.attention_backward(tensors, options, masks, wanted)
    return tuple(x for x in gradients if x is not None)


def merge(
    outs: Array | Sequence[Array], lses: Array | Sequence[Array], *, dtype: Any = None
) -> tuple[Array, Array]:
    """Return (out, lse) over all keys, from those of the same queries over disjoint sets of keys.

    Args:
        outs: A list of outputs, or one array that has them along a first axis.
        lses: Their log-sum-exps, likewise. Where one is minus infinity, that output is not read.
        dtype: Of the result. The default is that of the outputs.
    """
    if isinstance(outs, (list, tuple)) and not outs:
        raise ValueError("attention: there are no outputs to merge.")
    front_end = _front_end(outs[0] if isinstance(outs, (list, tuple)) else outs)
    stacked = (front_end.stack(x) if isinstance(x, (list, tuple)) else x for x in (outs, lses))
    out, lse = front_end.merge(*stacked, dtype)
    return out, lse


def _front_end(q: object) -> Any:
    """The package imports its `torch` at first use."""
    package: Any = tilewise
    return package.torch._native if hasattr(q, "__torch_function__") else _arrays
