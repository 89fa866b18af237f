"""Rotary position embeddings, differentiable in their input."""

from typing import Any

import torch
from torch import Tensor

from tilewise.flash_attn._shared import split_qkv, unpack
from tilewise.flash_attn.ops.triton.rotary import apply_rotary


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turn each pair (a, b) into (-b, a)."""
    axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack((-b, a), axis).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """The plain formula. cos and sin are [tokens, pairs] or [batch, tokens, pairs]."""
    cos, sin = (
        torch.stack((table, table), -1 if interleaved else -2).flatten(-2).unsqueeze(-2)
        for table in (cos, sin)
    )
    turned, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return torch.cat((turned * cos + rotate_half(turned, interleaved) * sin, rest), -1)


class _Rotation(torch.autograd.Function):
    """A rotation's derivative is the opposite rotation, so the input need not be kept."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        offsets: int | Tensor,
        cu_seqlens: Tensor | None,
        interleaved: bool,
    ) -> Tensor:
        is_tensor = isinstance(offsets, Tensor)
        ctx.save_for_backward(cos, sin, cu_seqlens, offsets if is_tensor else None)
        ctx.settings = (None if is_tensor else offsets, interleaved)
        return apply_rotary(x, cos, sin, offsets, cu_seqlens, None, interleaved)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (cos, sin, cu_seqlens, offsets), (offset, interleaved) = ctx.saved_tensors, ctx.settings
        offsets = offset if offsets is None else offsets
        turned_back = apply_rotary_emb(gradient, cos, -sin, interleaved, False, offsets, cu_seqlens)
        return turned_back, None, None, None, None, None


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate [batch, tokens, heads, dim], or [tokens, heads, dim] with `cu_seqlens`."""
    if not _is_recorded(x):
        return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, None, interleaved, inplace)
    out = _Rotation.apply(x, cos, sin, seqlen_offsets, cu_seqlens, interleaved)
    return _overwrite(x, out) if inplace else out


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotate q and k in place, in [batch, tokens, 3, heads, dim] or with their heads in a row."""
    q, k, v = split_qkv(qkv, num_heads_q)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    return _rotate_parts(qkv, [(q, cos, sin), (k, cos_k, sin_k)], v, interleaved, seqlen_offsets)


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotate k in place, in [batch, tokens, 2, heads, dim]."""
    k, v = unpack(kv, "kv", 2)
    return _rotate_parts(kv, [(k, cos, sin)], v, interleaved, seqlen_offsets)


def _rotate_parts(
    packed: Tensor,
    parts: list[tuple[Tensor, Tensor, Tensor]],
    v: Tensor,
    interleaved: bool,
    offsets: int | Tensor,
) -> Tensor:
    """`parts` are the views of `packed` that come before v, each with its cos and sin."""
    recorded = _is_recorded(packed)
    rotated = [apply_rotary_emb(*part, interleaved, not recorded, offsets) for part in parts]
    if not recorded:
        return packed
    join = torch.cat if packed.dim() == 4 else torch.stack
    return _overwrite(packed, join([*rotated, v], 2))


def _is_recorded(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def _overwrite(x: Tensor, rotated: Tensor) -> Tensor:
    try:
        return x.copy_(rotated)
    except RuntimeError:  # Autograd refuses leaves and unbound views, which flash-attn accepts.
        x.data.copy_(rotated)
        return rotated


class RotaryEmbedding(torch.nn.Module):
    """RoFormer's embedding (Su et al., 2021); with `scale_base`, XPos (Sun et al., 2022)."""

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        scale = None if scale_base is None else self._compute_scale(device)
        self.register_buffer("scale", scale, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotate q and k in place, and return qkv; or, given kv, take qkv as q and return both."""
        if max_seqlen is None:
            offset = seqlen_offset.max() if isinstance(seqlen_offset, Tensor) else seqlen_offset
            max_seqlen = qkv.shape[1] + int(offset)
        self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        for_q = (self._cos_cached, self._sin_cached)
        for_k = for_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *for_q, *for_k, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, *for_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *for_k, self.interleaved, seqlen_offset)

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return 1 / self.base ** (self._even_dimensions(device) / self.dim)

    def _compute_scale(self, device: Any) -> Tensor:
        return (self._even_dimensions(device) + 0.4 * self.dim) / (1.4 * self.dim)

    def _even_dimensions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32)

    def _update_cos_sin_cache(
        self, seqlen: int, device: Any = None, dtype: torch.dtype | None = None
    ) -> None:
        cached = self._cos_cached
        if (
            cached is not None
            and seqlen <= self._seq_len_cached
            and (cached.device, cached.dtype) == (device, dtype)
            and not (self.training and cached.is_inference())
        ):
            return
        self._seq_len_cached = seqlen
        position = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
        # Casting the module rounds its buffers, which would be far off at late positions.
        exact = self.inv_freq.dtype == torch.float32
        angle = position * (self.inv_freq.to(position) if exact else self._compute_inv_freq(device))
        tables = torch.stack((angle.cos(), angle.sin()))
        if self.scale_base is not None:
            scale = self._compute_scale(device) ** ((position - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / scale).to(dtype=dtype)
            tables = tables * scale
        self._cos_cached, self._sin_cached = tables.to(dtype=dtype)
