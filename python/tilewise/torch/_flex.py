"""torch.nn.attention.flex_attention.flex_attention."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tilewise._options import Masks, Options
from tilewise.torch._native import attention
from tilewise.torch._tracing import with_functions

_WHOLE = 1 << 30  # The block size of PyTorch's mask that hides nothing.


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """PyTorch's function of this name, on [batch, heads, tokens, dim], with no need to compile it.

    `kernel_options` tune PyTorch's kernels, and change nothing here.
    """
    del kernel_options
    if return_aux is not None and return_lse:
        raise ValueError("flex_attention: give return_lse or return_aux, but not both.")
    if return_aux is not None and return_aux.max_scores:
        raise NotImplementedError("flex_attention: max_scores is not supported.")
    key, value = _checked_keys(query, key, value, enable_gqa)

    masks, mask_mod = Masks(), None
    if block_mask is not None and block_mask.BLOCK_SIZE[0] != _WHOLE:
        masks = _block_lists(block_mask, query.shape[2], key.shape[2])
    if block_mask is not None and getattr(block_mask.mask_mod, "__name__", "") != "noop_mask":
        mask_mod = block_mask.mask_mod
    masks = with_functions(masks, score_mod, mask_mod, query)

    wants_lse = return_lse or (return_aux is not None and return_aux.lse)
    out, lse = attention(query, key, value, Options(scale, heads_first=True), wants_lse, masks)
    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput  # Slow, but the caller has done it.

    return out, AuxOutput(lse=lse if wants_lse else None)


def _checked_keys(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor]:
    if not q.dim() == k.dim() == v.dim() == 4:
        rule = "the inputs must be [batch, heads, tokens, dim]"
    elif not enable_gqa and q.shape[1] != k.shape[1]:
        rule = "different head counts need enable_gqa=True"
    elif k.shape[0] == v.shape[0] == 1 != q.shape[0]:
        return k.expand(q.shape[0], -1, -1, -1), v.expand(q.shape[0], -1, -1, -1)
    else:
        return k, v
    shapes = f"query is {list(q.shape)}, key is {list(k.shape)} and value is {list(v.shape)}"
    raise ValueError(f"flex_attention: {rule}, but {shapes}.")


def _block_lists(block_mask: Any, queries: int, keys: int) -> Masks:
    if tuple(block_mask.seq_lengths) != (queries, keys):
        raise ValueError(
            f"flex_attention: block_mask is for lengths {tuple(block_mask.seq_lengths)}, but they "
            f"are {(queries, keys)}."
        )
    return Masks(
        block_queries=block_mask.BLOCK_SIZE[0],
        block_keys=block_mask.BLOCK_SIZE[1],
        partial_counts=block_mask.kv_num_blocks,
        partial_indices=block_mask.kv_indices,
        full_counts=block_mask.full_kv_num_blocks,
        full_indices=block_mask.full_kv_indices,
    )
