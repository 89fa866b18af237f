"""Checks a distributed call on all ranks together, and chooses its method."""

import itertools
import math
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from tilewise._options import FIRST_ARRAY, NO_STATISTICS, Options, Window, sides_of
from tilewise.distributed import _all_to_all
from tilewise.distributed._group import Group, agree, process_group
from tilewise.distributed._ring import Ring, RingAttention, point_to_point
from tilewise.distributed._schedule import Rule, schedule
from tilewise.distributed._sharding import Layout, Sharding
from tilewise.torch import _dropout, _routing
from tilewise.torch._direct import LIBRARY

Method = Literal["auto", "ring", "all_to_all"]

# What an H100 computes while a byte arrives: between NVLink's 1,300 and InfiniBand's 12,000.
_FLOPS_PER_BYTE = 4000


@torch.compiler.disable
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: Group = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    chunk: int = 0,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_seed: int | Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    layout: Layout = "zigzag",
    method: Method = "auto",
    spare_multiprocessors: int = 0,
) -> Tensor:
    """Return this rank's shard of `tilewise.attention` over the whole sequence.

    Every rank of the group must make the call, and its backward. The other keywords are those of
    `tilewise.attention`. The sinks' gradient is this rank's share, like that of any weight.

    Args:
        q, k, v: This rank's shards, as `shard` cuts them: [batch, tokens, heads, dim], or
            [tokens, heads, dim] with `cu_seqlens`.
        group: A process group or a one-dimensional DeviceMesh. The default is all ranks.
        dropout_seed: Rank 0's is used.
        cu_seqlens: [documents + 1]: where each packed document starts in the whole sequence.
        layout: What `shard` was given.
        method: "ring" moves keys and values. "all_to_all" gives each rank some of the heads.
    """
    group = process_group(group)
    q, k, v = _routing.autocast(q, k, v)
    options = Options(
        scale,
        causal,
        *sides_of(window),
        softcap,
        dropout_p,
        chunk=chunk,
        spare_multiprocessors=spare_multiprocessors,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        dropout_seed=dropout_seed,
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_k=cu_seqlens,
    )
    options, sharding, rule = _agree(q, k, v, options, group, layout, method)
    method = _choose(method, q, k, sharding, rule)
    if sharding.ranks == 1:
        return _routing.attend(q, k, v, options, False)[0]
    if method == "all_to_all":
        return _all_to_all.attend(q, k, v, options, sharding, group)
    ring = Ring(schedule(sharding, rule, group.rank()), options, point_to_point(group))
    out: Tensor = RingAttention.apply(ring, q, k, v, sinks)
    return out


def _agree(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    group: dist.ProcessGroup,
    layout: Layout,
    method: Method,
) -> tuple[Options, Sharding, Rule]:
    """A rank keeps its own error until all have met, so that none is left waiting."""
    try:
        options = Options(*_dropout.with_state(options, q))
        _check_own(q, k, v, options)
        offsets, seed = options.cu_seqlens_q, options.dropout_seed
        documents = None if offsets is None else tuple(offsets.tolist())
        common = {"layout": layout, "method": method, "cu_seqlens": documents}
        call: Any = (common | _describe(q, k, v, options), (q.shape[-3], _listed(seed)))
    except (ValueError, TypeError, NotImplementedError) as error:
        call = ({}, error)
    reports = agree(group, q.device, *call)

    sharding = Sharding.of_lengths([tokens for tokens, _ in reports], layout)
    if documents is not None:
        for low, high in itertools.pairwise((0, *documents, sharding.tokens)):
            if low > high:
                raise ValueError(
                    f"distributed: cu_seqlens must rise within the whole sequence's "
                    f"{sharding.tokens} tokens, but {low} comes before {high}."
                )
    if options.dropout_p:
        options = options._replace(dropout_seed=torch.tensor(reports[0][1], device=q.device))
    return options, sharding, Rule.of(options, sharding.tokens, documents)


def _check_own(q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
    packed = options.cu_seqlens_q is not None
    shapes = [list(x.shape) for x in (q, k, v)]
    if any(x.dim() != (3 if packed else 4) or x.shape[-3] != q.shape[-3] for x in (q, k, v)):
        raise ValueError(
            "distributed: q, k and v must have the same tokens, as [batch, tokens, heads, dim], "
            f"or [tokens, heads, dim] with cu_seqlens, but are {shapes}."
        )
    _routing.refuse_lost_gradients(options)
    if packed:
        empty = torch.zeros_like(options.cu_seqlens_q)
        options = options._replace(cu_seqlens_q=empty, cu_seqlens_k=empty)
    q, k, v = (x.narrow(-3, 0, 0) for x in (q, k, v))
    LIBRARY.forward((q, k, v), options, NO_STATISTICS)  # With no tokens, this only validates.


def _describe(q: Tensor, k: Tensor, v: Tensor, options: Options) -> dict[str, Any]:
    call: dict[str, Any] = dict(zip(Options._fields[:FIRST_ARRAY], options, strict=False))
    del call["spare_multiprocessors"]
    for name, x in (("q", q), ("k", k), ("v", v)):
        call[f"the shape of {name}"] = [*x.shape[:-3], "tokens", *x.shape[-2:]]
        call[f"whether {name} needs a gradient"] = x.requires_grad and torch.is_grad_enabled()
    for name in ("sinks", "alibi_slopes"):
        call[f"whether there are {name}"] = getattr(options, name) is not None
    return call | {"the type": q.dtype, "the kind of device": q.device.type}


def _listed(x: Tensor | None) -> list[int] | None:
    return None if x is None else x.tolist()


def _choose(method: Method, q: Tensor, k: Tensor, sharding: Sharding, rule: Rule) -> Method:
    """The method that leaves fewer bytes to wait for. Only the ring's hide behind arithmetic."""
    if method not in ("auto", "ring", "all_to_all"):
        raise ValueError(
            f"distributed: method must be 'auto', 'ring' or 'all_to_all', but is {method!r}."
        )
    tokens, ranks, heads, key_heads = sharding.tokens, sharding.ranks, q.shape[-2], k.shape[-2]
    if heads % ranks and method == "all_to_all":
        raise ValueError(
            f"distributed: method='all_to_all' needs the {ranks} ranks to divide the {heads} heads."
        )
    if method != "auto":
        return method
    if heads % ranks:
        return "ring"
    if len(rule.documents) > 2:  # Documents give the ring's ranks unequal work.
        return "all_to_all"
    own = tokens / ranks
    seen = min((rule.left + rule.right) / 2, rule.chunk or tokens, tokens)
    # All three are in units of a head's key and value.
    traded = own * (heads + math.lcm(key_heads, ranks)) * (ranks - 1) / ranks
    borrowed = min(tokens - own, 2 * seen) * key_heads
    hidden = own * seen * heads * 2 / (q.element_size() * _FLOPS_PER_BYTE)
    return "ring" if borrowed - hidden <= traded else "all_to_all"
