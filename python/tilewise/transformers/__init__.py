"""Makes `attn_implementation="tilewise"` work in Hugging Face Transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from tilewise.transformers import _batching
from tilewise.transformers._attention import attention
from tilewise.transformers._mask import describe_mask
from tilewise.transformers._rules import label_predicates

__all__ = ["register"]


def register() -> None:
    """Call it before loading a model. Calling it again changes nothing."""
    for name in _batching.NAMES:
        AttentionInterface.register(name, attention)
    AttentionMaskInterface.register("tilewise", describe_mask)
    label_predicates()
    _batching.admit()
