"""What every front end translates its arguments into."""

from collections.abc import Sequence
from types import MethodType
from typing import Any, NamedTuple

Window = tuple[int | None, int | None]

# Which row statistics the binding's forward gives.
NO_STATISTICS, LSE, LSE_AND_RESIDUAL = range(3)


class Options(NamedTuple):
    """What any call can have. `tilewise.attention` explains the fields.

    The binding reads them in this order, and the PyTorch operators take them in it.
    """

    scale: float | None = None
    causal: bool = False
    window_left: int | None = None
    window_right: int | None = None
    softcap: float = 0.0
    dropout_p: float = 0.0
    align: str = "bottom_right"
    chunk: int = 0
    query_offset: int = 0
    key_offset: int = 0
    head_offset: int = 0
    spare_multiprocessors: int = 0
    heads_first: bool = False
    key_splits: int = 0
    batch_invariant: bool = False
    precision: str = "full"

    sinks: Any = None
    alibi_slopes: Any = None
    dropout_seed: Any = None
    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    seqused_q: Any = None
    seqused_k: Any = None


# The fields from here on are arrays.
FIRST_ARRAY = Options._fields.index("sinks")


class Cache(NamedTuple):
    """What only a forward can have, in the binding's order."""

    page_table: Any = None
    new_k: Any = None
    new_v: Any = None
    cu_seqlens_new: Any = None
    cache_index: Any = None
    left_padding: Any = None
    rotary_cos: Any = None
    rotary_sin: Any = None
    rotary_positions: Any = None
    rotary_interleaved: bool = False
    rotary_queries_advance: bool = True
    qv: Any = None
    k_descale: Any = None
    v_descale: Any = None
    q_descale: Any = None


class Masks(NamedTuple):
    """What only a dense call can have, in the binding's order."""

    block_queries: int = 128
    block_keys: int = 128
    mask: Any = None
    bias: Any = None
    block_mask: Any = None
    partial_counts: Any = None
    partial_indices: Any = None
    full_counts: Any = None
    full_indices: Any = None
    functions: str | None = None  # For tilewise._functions.load.
    reals: Sequence[float] = ()
    integers: Sequence[int] = ()
    captured: Sequence[Any] = ()


# Calling a class takes twice as long as calling its __new__: up to a tenth of a small GPU call.
new_options: type[Options] = MethodType(Options.__new__, Options)  # type: ignore[assignment]
new_masks: type[Masks] = MethodType(Masks.__new__, Masks)  # type: ignore[assignment]
new_cache: type[Cache] = MethodType(Cache.__new__, Cache)  # type: ignore[assignment]


def sides_of(window: Window | None) -> Window:
    if window is None:
        return None, None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"attention: window must be a pair (left, right), but is {window!r}.")
    return window


def settings_of(options: Options, masks: Masks | None) -> tuple[Any, ...]:
    """Both in one row, with the captured tensors last, as the binding and autograd take them."""
    return options if masks is None else options + masks[:-1] + tuple(masks.captured)


OPTION_COUNT = len(Options._fields)
FIRST_CAPTURED = OPTION_COUNT + len(Masks._fields) - 1
