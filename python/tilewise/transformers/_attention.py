"""Translates a Transformers layer's call into `tilewise.attention`."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching import PagedAttentionCache

import tilewise
import tilewise.torch
from tilewise.transformers._batching import update_cache
from tilewise.transformers._documents import document_offsets, find_documents
from tilewise.transformers._mask import Mask, Spans
from tilewise.transformers._rules import Rule


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """An `AttentionInterface` function: [batch, heads, tokens, dim] in, and tokens first out."""
    if keywords.get("output_attentions"):
        raise NotImplementedError(
            "tilewise never forms the attention weights. For output_attentions=True, call "
            'model.set_attn_implementation("eager").'
        )
    options: dict[str, Any] = {"scale": scaling, "dropout_p": dropout, "sinks": s_aux}
    options["softcap"] = softcap or 0.0
    if query.dtype != value.dtype:  # Norms and rotations in float32 widen q and k.
        query, key = query.to(value.dtype), key.to(value.dtype)
    q = query.transpose(1, 2)

    if isinstance(keywords.get("cache"), PagedAttentionCache):
        k, v, key_offsets = update_cache(module, key, value, sliding_window is not None, keywords)
        options |= _layer_rule(True, sliding_window).keywords()
        return _attend_packed(q, k, v, keywords["cu_seq_lens_q"], key_offsets, options), None

    k, v = key.transpose(1, 2), value.transpose(1, 2)
    q = q.expand(k.shape[0], -1, -1, -1) if q.shape[0] == 1 else q  # A pooler's learned query.
    if position_bias is not None:
        options["bias"] = position_bias
    if isinstance(attention_mask, Tensor):
        return _attend_with_tensor(q, k, v, attention_mask, options), None

    if attention_mask is not None:
        rule = attention_mask.rule
    else:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        rule = _layer_rule(causal, sliding_window) if q.shape[1] > 1 else Rule()
    offsets = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    unpadded = attention_mask is None or attention_mask.padding is None
    if rule is not None and unpadded and offsets[0] is not None and offsets[1] is not None:
        out = _attend_packed(q, k, v, offsets[0], offsets[1], options | rule.keywords())
    elif attention_mask is not None:
        out = _attend_with_mask(q, k, v, attention_mask, keywords.get("position_ids"), options)
    else:
        assert rule is not None
        out = tilewise.attention(q, k, v, align="top_left", **options, **rule.keywords())
    return out, None


def _layer_rule(causal: bool, sliding_window: int | None) -> Rule:
    reach = None if sliding_window is None else sliding_window - 1
    return Rule(reach, 0 if causal else reach)


def _attend_with_mask(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, positions: Tensor | None, options: dict[str, Any]
) -> Any:
    rule, spans = mask.rule, None if "bias" in options else mask.spans
    ids = mask.once("documents", lambda: find_documents(mask, positions))
    if ids is not None:
        tokens = q.shape[1]
        k, v = k[:, :tokens], v[:, :tokens]  # The rest of a static cache is empty.
        if rule is None or spans is None or rule.chunk:
            same = (ids[:, None, :, None] == ids[:, None, None, :]).to(q.device)
            return _attend_with_tensor(q, k, v, mask.dense()[..., :tokens] & same, options)
        offsets = mask.once("offsets", lambda: document_offsets(ids, mask.padding))
        return _attend_packed(q, k, v, offsets, offsets, options | rule.keywords())
    if rule is None or spans is None:
        return tilewise.attention(q, k, v, **options, **mask.as_tensor(q.device))
    return _attend_spans(q, k, v, spans, options | rule.keywords())


def _attend_spans(q: Tensor, k: Tensor, v: Tensor, spans: Spans, options: dict[str, Any]) -> Any:
    if spans.ends is None:
        return tilewise.attention(q, k, v, **options)
    ends = spans.ends.to(q.device)
    if spans.query_offset is not None:
        options = options | {"align": "top_left", "query_offset": spans.query_offset}
    if spans.starts is None:
        return tilewise.attention(q, k, v, seqused_k=ends, **options)
    starts = spans.starts.to(q.device)
    if not torch.is_grad_enabled() and not options["dropout_p"]:  # A checkpoint must replay that.
        return tilewise.attention(q, k, v, left_padding=starts, seqused_k=ends, **options)
    # A cache has no backward. Laid end to end, the rows are packed sequences with gaps.
    rows = torch.arange(len(k) + 1, device=q.device) * k.shape[1]
    offsets = rows + torch.nn.functional.pad(starts, (0, 1))
    k, v = k.flatten(0, 1), v.flatten(0, 1)
    return tilewise.attention(q, k, v, cu_seqlens_k=offsets, seqused_k=ends - starts, **options)


def _attend_packed(
    q: Tensor, k: Tensor, v: Tensor, of_queries: Tensor, of_keys: Tensor, options: dict[str, Any]
) -> Any:
    offsets: dict[str, Any] = {
        "cu_seqlens_q": of_queries.to(q.device),
        "cu_seqlens_k": of_keys.to(q.device),
    }
    rows = q.shape[:2]
    q, k, v = (x.flatten(0, -3) for x in (q, k, v))
    return tilewise.attention(q, k, v, **offsets, **options).unflatten(0, rows)


def _attend_with_tensor(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: dict[str, Any]
) -> Any:
    """A tensor is the whole mask, as in eager attention."""
    mask = mask[..., : k.shape[1]]
    if mask.dtype == torch.bool:
        return tilewise.attention(q, k, v, mask=mask, **options)
    options = options | {"bias": mask + options["bias"] if "bias" in options else mask}
    return tilewise.attention(q, k, v, **options)
