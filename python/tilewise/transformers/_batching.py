"""Continuous batching: `generate_batch` and its manager."""

import functools
import inspect
from typing import Any

from torch import Tensor
from transformers.generation.continuous_batching import (
    ContinuousBatchingManager,
    PagedAttentionCache,
)

NAMES = ("tilewise", "paged|tilewise")

_UPDATES_KEYWORDS = "kwargs" in inspect.signature(PagedAttentionCache.update).parameters
_switch_attention = ContinuousBatchingManager.switch_to_cb_friendly_attn


def admit() -> None:
    """The manager has no registry. It replaces or refuses any attention that it does not know."""

    @functools.wraps(_switch_attention)
    def switch(manager: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        if model.config._attn_implementation not in NAMES:
            _switch_attention(manager, model, *arguments, **keywords)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch  # type: ignore[method-assign,assignment]


def update_cache(
    module: Any, k: Tensor, v: Tensor, windowed: bool, keywords: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """Store the new keys and values. Return all of them, packed, and their offsets."""
    cache, layer = keywords["cache"], module.layer_idx
    if _UPDATES_KEYWORDS:
        k, v = cache.update(k, v, layer, keywords)
        return k[0].transpose(0, 1), v[0].transpose(0, 1), keywords["cu_seq_lens_k"]
    k, v = cache.update(k, v, layer, keywords["read_index"], keywords["write_index"])
    offsets = keywords["cu_seq_lens_k"]
    if isinstance(offsets, dict):
        offsets = offsets["sliding_attention" if windowed else "full_attention"]
    return k, v, offsets
