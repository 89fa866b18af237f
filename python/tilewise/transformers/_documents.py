"""Finds the documents packed in a batch's rows.

Transformers looks for them only in some models, and only with no cache and no padding mask.
"""

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from tilewise.transformers._mask import Mask

# A graph has fixed shapes, so it has room for this many documents, and one more for each 64 tokens.
_SPARE_DOCUMENTS = 256


def find_documents(mask: Mask, positions: Tensor | None) -> Tensor | None:
    """[batch, queries], rising by one with each new document. None if no row has two."""
    if mask.rule is not None and mask.rule.document_ids is not None:
        return mask.rule.document_ids
    batch, _, queries, keys = mask.shape
    if positions is None or positions.shape[1:] != (queries,) or not 1 < queries <= keys:
        return None
    if queries < keys and mask.rule is not None and mask.rule.right != 0:  # Cross-attention.
        return None
    first, tracing = mask.first_query, is_tracing(positions)
    if (tracing and isinstance(first, Tensor)) or first != 0:  # Earlier keys have no positions.
        return None
    used = torch.ones_like(positions, dtype=torch.bool)
    if mask.padding is not None:
        used = mask.padding[:, :queries].to(positions.device)
    restarts = (positions == 0) & used & (used.cumsum(-1) > 1)
    if tracing and mask.padding is not None:
        torch._assert_async(
            ~restarts.any(), "tilewise: in a graph, packed documents must have no attention_mask."
        )
        return None
    return restarts.cumsum(-1).expand(batch, -1) if tracing or restarts.any() else None


def document_offsets(ids: Tensor, padding: Tensor | None) -> Tensor:
    """Where each starts in the flattened batch. A run of padding is a document too."""
    if padding is not None:
        ids = 2 * ids + padding[:, : ids.shape[1]].to(ids.device)
    begins = torch.diff(ids, dim=-1, prepend=ids[:, :1] - 1).flatten() != 0
    numbers = begins.cumsum(0)
    if is_tracing(ids):
        count = len(ids) + _SPARE_DOCUMENTS + ids.numel() // 64
        torch._assert_async(
            numbers[-1] <= count,
            "tilewise: too many documents for a graph; pass cu_seq_lens_q and cu_seq_lens_k.",
        )
    else:
        count = int(numbers[-1])
    return torch.searchsorted(numbers, torch.arange(1, count + 2, device=ids.device))
