"""The native calls' keywords for caches and masks, which a plain call does not pay for."""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from tilewise._options import Cache, Masks, new_cache, new_masks


class Features(TypedDict, total=False):
    """`tilewise.attention` explains them."""

    new_k: Any
    new_v: Any
    cu_seqlens_new: Any
    page_table: Any
    cache_index: Any
    left_padding: Any
    rotary_cos: Any
    rotary_sin: Any
    rotary_positions: Any
    rotary_interleaved: bool
    qv: Any
    q_descale: Any
    k_descale: Any
    v_descale: Any
    mask: Any
    bias: Any
    block_mask: Any
    block_size: int | tuple[int, int]
    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | None


FEATURES = tuple(Features.__annotations__)
_FOR_CACHE = frozenset(FEATURES).intersection(Cache._fields)
_FOR_MASKS = frozenset(FEATURES).difference(_FOR_CACHE)


def read_features(
    features: Mapping[str, Any], front_end: Any, q: Any
) -> tuple[Cache | None, Masks | None]:
    """At most one of the two is not None."""
    for_cache: dict[str, Any] = {}
    for_masks: dict[str, Any] = {}
    for name, value in features.items():
        if name not in _FOR_CACHE and name not in _FOR_MASKS:
            raise TypeError(f"attention: got an unexpected keyword argument {name!r}.")
        if value is not None:
            (for_cache if name in _FOR_CACHE else for_masks)[name] = value
    interleaved = for_cache.pop("rotary_interleaved", False)
    size = for_masks.pop("block_size", 128)
    if for_cache and for_masks:
        raise NotImplementedError(
            f"attention: {next(iter(for_masks))} cannot be combined with {next(iter(for_cache))}."
        )
    if for_masks:
        return None, _read_masks(front_end, q, size, **for_masks)
    return (new_cache(rotary_interleaved=interleaved, **for_cache) if for_cache else None), None


def _read_masks(
    front_end: Any, q: Any, size: Any, score_mod: Any = None, mask_mod: Any = None, **arrays: Any
) -> Any:
    sizes = size if isinstance(size, (tuple, list)) else (size, size)
    if len(sizes) != 2:
        raise TypeError(f"attention: block_size must be a number or a pair, but is {size!r}.")
    return front_end.with_functions(new_masks(sizes[0], sizes[1], **arrays), score_mod, mask_mod, q)
