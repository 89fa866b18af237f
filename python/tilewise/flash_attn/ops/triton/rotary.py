"""The rotation behind rotary position embeddings."""

import torch
from torch import Tensor

from tilewise.flash_attn._shared import locate_rows


@torch.no_grad()
def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Turn each pair (a, b) of x's leading dimensions into (a cos - b sin, a sin + b cos).

    x is [batch, tokens, heads, dim], or [tokens, heads, dim] with `cu_seqlens`. cos and sin are
    [positions, pairs]. A token's position is its index in its sequence plus `seqlen_offsets`.
    """
    _check_shapes(x, cos, sin, cu_seqlens)
    real = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (t.to(real).unsqueeze(-2) for t in _rows(x, cos, sin, seqlen_offsets, cu_seqlens))
    if conjugate:
        sin = -sin
    pairs = cos.shape[-1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    a, b = x[..., first], x[..., second]
    out = x if inplace else x.clone()
    out[..., first], out[..., second] = (a * cos).addcmul(b, -sin), (a * sin).addcmul(b, cos)
    return out


def _check_shapes(x: Tensor, cos: Tensor, sin: Tensor, cu_seqlens: Tensor | None) -> None:
    if x.dim() != (4 if cu_seqlens is None else 3):
        raise ValueError(
            "apply_rotary: x must be [batch, tokens, heads, dim], or [tokens, heads, dim] with "
            f"cu_seqlens, but is {list(x.shape)}."
        )
    if cos.dim() != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            "apply_rotary: cos and sin must both be [positions, at most half of x's dim], but are "
            f"{list(cos.shape)} and {list(sin.shape)}, and x is {list(x.shape)}."
        )


def _rows(
    x: Tensor, cos: Tensor, sin: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The tables' row for each token."""
    tokens = x.shape[-3]
    if cu_seqlens is not None:
        sequence, index, used = locate_rows(cu_seqlens, tokens)
        position = index + (offsets[sequence] if isinstance(offsets, Tensor) else offsets)
        used = used[:, None]  # The other rows pass through.
        return _look_up(cos, position).where(used, 1), _look_up(sin, position).where(used, 0)
    if isinstance(offsets, Tensor):
        position = offsets.reshape(-1, 1) + torch.arange(tokens, device=x.device)
        return _look_up(cos, position), _look_up(sin, position)
    if not 0 <= offsets <= len(cos) - tokens:
        raise ValueError(
            f"apply_rotary: positions {offsets} to {offsets + tokens - 1} are needed, but cos and "
            f"sin have {len(cos)} rows."
        )
    return cos[offsets : offsets + tokens], sin[offsets : offsets + tokens]


def _look_up(table: Tensor, position: Tensor) -> Tensor:
    """NaN outside the table: raising would need a synchronisation, or would end the GPU context."""
    inside = position.clamp(0, len(table) - 1)
    return table[inside].where((inside == position).unsqueeze(-1), torch.nan)
