"""The native calls, for PyTorch tensors and for any other DLPack array."""

from typing import Any, Literal, TypeVar

from tilewise import _arrays
from tilewise._options import Options

Array = TypeVar("Array")
Window = tuple[int | None, int | None]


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
    dropout_seed: int | Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    heads_first: bool = False,
    query_offset: int = 0,
    key_offset: int = 0,
    head_offset: int = 0,
    spare_multiprocessors: int = 0,
) -> Any:
    """Return softmax(scale * q k^T) v, as the same kind of array as q.

    On PyTorch tensors the results are differentiable in q, k, v and sinks.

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
        dropout_seed: An integer or an int64 array [2] that fixes the mask, on every device.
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
    """
    left, right = _bounds(window)
    options = Options(  # By position: keywords would add a tenth to a small GPU call.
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
        sinks,
        alibi_slopes,
        dropout_seed,
        cu_seqlens_q,
        cu_seqlens_k,
        seqused_q,
        seqused_k,
    )
    out, lse = _front_end(q).attention(q, k, v, options, return_lse)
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
    window: Window | None = None,
    **keywords: Any,
) -> tuple[Array, ...]:
    """Return the gradients of q, k and v, followed by that of the sinks if there are any.

    The keywords are those that `attention` was given; with dropout they must include the seed.
    `out` and `lse` are trusted: pass those of a whole sequence with a part of its keys, and the
    result is that part's share of the gradients.
    """
    left, right = _bounds(window)
    options = Options(window_left=left, window_right=right, **keywords)
    gradients = _front_end(q).attention_backward((q, k, v, out, lse), grad_out, grad_lse, options)
    return tuple(gradients[: 3 if options.sinks is None else 4])


def _bounds(window: Window | None) -> Window:
    if window is None:
        return None, None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"attention: window must be a pair (left, right), but is {window!r}.")
    return window


def _front_end(q: object) -> Any:
    if not hasattr(q, "__torch_function__"):
        return _arrays
    import tilewise.torch._routing

    return tilewise.torch._routing
