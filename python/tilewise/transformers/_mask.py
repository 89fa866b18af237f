"""What a model's layers get in place of an N x N mask, and how it becomes keywords."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from tilewise.transformers._rules import Rule, read_rule

_NOT_A_TENSOR = (
    "This model computes with its attention mask by itself, so it cannot use "
    'attn_implementation="tilewise". If it supports "sdpa", call tilewise.torch.override_sdpa().'
)


class Spans(NamedTuple):
    """The slots [starts[b], ends[b]) that hold sequence b's keys. None is the whole axis."""

    starts: Tensor | None = None
    ends: Tensor | None = None
    query_offset: int | None = None  # The first query's slot, if the last is not at the last key.


class Mask:
    """Built once for a forward, and shared by its layers."""

    ndim = 4

    def __init__(self, arguments: dict[str, Any], rule: Rule | None, padding: Tensor | None):
        self.arguments = arguments  # For `sdpa_mask`.
        self.rule = rule
        self.padding = padding  # [batch, keys]. True keeps.
        self.shape = (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"])
        # A static cache counts on the device, and in place.
        self.first_query = arguments["q_offset"] - arguments["kv_offset"]
        self.spans = None if rule is None else self._find_spans(rule)
        self._memo: dict[str, Any] = {}

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_NOT_A_TENSOR} (It asked for the mask's {name!r}.)")

    def __radd__(self, _other: object) -> NoReturn:
        raise TypeError(_NOT_A_TENSOR)

    __add__ = __getitem__ = __radd__

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        if torch.compiler.is_compiling():  # A checkpointed layer may have no side effect.
            return compute()
        if name not in self._memo:
            self._memo[name] = compute()
        return self._memo[name]

    def as_tensor(self, device: torch.device) -> dict[str, Any]:
        """Keywords with no lengths, as a bias needs. A known rule leaves only the keys to mask."""
        rule, first = self.rule, self.first_query
        if rule is None or rule.chunk or rule.document_ids is not None or isinstance(first, Tensor):
            return {"mask": self.dense().to(device)}
        keywords = rule.keywords() | {"align": "top_left", "query_offset": first}
        if self.padding is None:
            return keywords
        return keywords | {"mask": self.padding[:, None, None].to(device)}

    def dense(self) -> Tensor:
        mask: Tensor = self.once(
            "dense",
            lambda: masking_utils.sdpa_mask(**self.arguments, allow_is_causal_skip=False),
        )
        return mask

    def _find_spans(self, rule: Rule) -> Spans | None:
        """None, if the keys have gaps or if that cannot be known."""
        batch, _, queries, keys = self.shape
        stop, padding = self.first_query + queries, self.padding  # Just after the last query.
        if rule.chunk and self.arguments["kv_offset"] != 0:
            return None
        if padding is None:
            if not rule.is_positional or (not isinstance(stop, Tensor) and stop == keys):
                return Spans()
            if rule.right != 0 or (not isinstance(stop, Tensor) and stop > keys):
                return None
            zeros = torch.zeros(batch, dtype=torch.int64, device=self.arguments["device"])
            return Spans(ends=zeros + stop)
        if is_tracing(padding):
            return None

        slots = torch.arange(keys, device=padding.device)
        used = padding & (slots < stop) if rule.right == 0 else padding
        counts = used.sum(-1)
        ends = torch.where(counts > 0, (used * (slots + 1)).amax(-1), stop).clamp(0, keys)
        starts = ends - counts
        gaps = used != ((slots >= starts[:, None]) & (slots < ends[:, None]))
        tests = torch.stack([x.any() for x in (gaps, starts > 0, ends < keys, ends != stop)])
        has_gaps, has_left, has_right, ends_early = tests.tolist()
        if has_gaps:
            return None
        if not (ends_early and rule.is_positional):
            # The step that fills a static cache must look like the others, or it compiles anew.
            needs_ends = has_left or has_right or isinstance(stop, Tensor)
            return Spans(starts if has_left else None, ends if needs_ends else None)
        return None if has_left else Spans(None, ends, int(self.first_query))


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Mask:
    """An `AttentionMaskInterface` function."""
    if isinstance(attention_mask, Mask):  # `generate` builds it ahead for a static cache.
        return attention_mask
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        padding = padding[:, kv_offset : kv_offset + kv_length].expand(batch_size, -1)
        if not isinstance(q_offset, Tensor) and not is_tracing(padding) and padding.all():
            attention_mask = padding = None
    arguments = {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset.clone() if isinstance(q_offset, Tensor) else q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": attention_mask,
        "use_vmap": use_vmap,
        "device": device,
    }
    return Mask(arguments, read_rule(mask_function, Rule()), padding)
