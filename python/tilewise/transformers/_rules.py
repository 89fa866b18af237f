"""Reads the predicates from which Transformers builds its masks."""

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


# Most predicates are closures. All from one factory share their code.
_ALL_OF = masks.and_masks().__code__
_WINDOW = masks.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = masks.sliding_window_bidirectional_overlay(1).__code__
_CHUNKS = masks.chunked_overlay(1, None).__code__  # type: ignore[arg-type]
_DOCUMENTS = masks.packed_sequence_mask_function(None).__code__  # type: ignore[arg-type]
_remap = getattr(masks, "remap_positions_for_packed_sequence", None)  # Newer than 5.17.
_IN_DOCUMENT_POSITIONS = _remap and _remap(None, None).__code__


def read_rule(predicate: Any, rule: Rule) -> Rule | None:
    """Narrow `rule` by the predicate. None means that no keywords express it."""
    if predicate is masks.bidirectional_mask_function:
        return rule
    if predicate is masks.causal_mask_function:
        return rule._replace(right=0)
    code = getattr(predicate, "__code__", None)
    if code is None:
        return None
    if code is _ALL_OF:
        for part in _captured(predicate, "mask_functions"):
            narrowed = read_rule(part, rule)
            if narrowed is None:
                return None
            rule = narrowed
        return rule
    if code is _WINDOW:
        return rule._replace(left=_least(rule.left, _captured(predicate, "sliding_window") - 1))
    if code is _TWO_SIDED_WINDOW:
        reach = _captured(predicate, "sliding_window")
        return rule._replace(left=_least(rule.left, reach), right=_least(rule.right, reach))
    if code is _CHUNKS and not rule.chunk:
        return rule._replace(chunk=_captured(predicate, "chunk_size"))
    if code is _DOCUMENTS and rule.document_ids is None:
        return rule._replace(document_ids=_captured(predicate, "packed_sequence_mask"))
    if code is _IN_DOCUMENT_POSITIONS:  # Within a document, distances stay the same.
        return read_rule(_captured(predicate, "mask_function"), rule)
    return None


def _captured(closure: Any, name: str) -> Any:
    return closure.__closure__[closure.__code__.co_freevars.index(name)].cell_contents


def _least(bound: int | None, other: int) -> int:
    return other if bound is None else min(bound, other)
