"""Reads the predicates from which Transformers builds its masks."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from transformers import masking_utils as masks


class Rule(NamedTuple):
    """A predicate, as the keywords of `tilewise.attention`."""

    left: int | None = None
    right: int | None = None
    chunk: int = 0
    document_ids: Tensor | None = None  # [batch, tokens]

    @property
    def is_positional(self) -> bool:
        return self.left is not None or self.right is not None or self.chunk > 0

    def keywords(self) -> dict[str, Any]:
        return {"window": (self.left, self.right), "chunk": self.chunk}


# The functions that make predicates. The last is newer than Transformers 5.17.
_FACTORIES = (
    "and_masks",
    "sliding_window_overlay",
    "sliding_window_bidirectional_overlay",
    "chunked_overlay",
    "packed_sequence_mask_function",
    "remap_positions_for_packed_sequence",
)
_UNKNOWN: tuple[str, tuple[Any, ...]] = ("", ())


@functools.cache
def label_predicates() -> None:
    """Have each predicate say how it was made: torch.compile cannot look into a closure."""
    for name in _FACTORIES:
        if hasattr(masks, name):
            setattr(masks, name, _labelling(name, getattr(masks, name)))


def _labelling(name: str, factory: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(factory)
    def make(*arguments: Any, **keywords: Any) -> Any:
        predicate = factory(*arguments, **keywords)
        predicate.made_by = (name, arguments) if not keywords else _UNKNOWN
        return predicate

    return make


def read_rule(predicate: Any, rule: Rule) -> Rule | None:
    """Narrow `rule` by the predicate. None means that no keywords express it."""
    if predicate is masks.bidirectional_mask_function:
        return rule
    if predicate is masks.causal_mask_function:
        return rule._replace(right=0)
    factory, arguments = getattr(predicate, "made_by", _UNKNOWN)
    if factory == "and_masks":
        for part in arguments:
            narrowed = read_rule(part, rule)
            if narrowed is None:
                return None
            rule = narrowed
        return rule
    if factory == "sliding_window_overlay":
        return rule._replace(left=_least(rule.left, arguments[0] - 1))
    if factory == "sliding_window_bidirectional_overlay":
        reach = arguments[0]
        return rule._replace(left=_least(rule.left, reach), right=_least(rule.right, reach))
    if factory == "chunked_overlay" and not rule.chunk:
        return rule._replace(chunk=arguments[0])
    if factory == "packed_sequence_mask_function" and rule.document_ids is None:
        return rule._replace(document_ids=arguments[0])
    if factory == "remap_positions_for_packed_sequence":  # Distances stay the same.
        return read_rule(arguments[0], rule)
    return None


def _least(bound: int | None, other: int) -> int:
    return other if bound is None else min(bound, other)
