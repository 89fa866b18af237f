"""The ranks trade their tokens of all heads for all tokens of some heads, and attend alone."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewise._options import Options
from tilewise.distributed._sharding import Sharding
from tilewise.torch import _routing


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, sharding: Sharding, group: dist.ProcessGroup
) -> Tensor:
    ranks, key_heads = sharding.ranks, k.shape[-2]
    if key_heads % ranks:  # Ranks that share a key head each get a copy.
        k, v = (x.repeat_interleave(math.lcm(key_heads, ranks) // key_heads, -2) for x in (k, v))
    count = q.shape[-2] // ranks
    heads = slice(group.rank() * count, (group.rank() + 1) * count)
    sinks, slopes = (
        x if x is None else x[..., heads] for x in (options.sinks, options.alibi_slopes)
    )
    options = options._replace(head_offset=heads.start, sinks=sinks, alibi_slopes=slopes)
    q, k, v = (_gather_tokens(x, sharding, group) for x in (q, k, v))
    return _gather_heads(_routing.attend(q, k, v, options, False)[0], sharding, group)


def _gather_tokens(x: Tensor, sharding: Sharding, group: dist.ProcessGroup) -> Tensor:
    """[..., own tokens, heads, dim] to [..., tokens, own heads, dim]."""
    lengths = sharding.lengths()
    by_rank = x.unflatten(-2, (sharding.ranks, -1)).movedim((-3, -4), (0, 1)).flatten(0, 1)
    received = _Exchange.apply(by_rank, [x.shape[-3]] * sharding.ranks, lengths, group)
    return sharding.join(received.split(lengths), 0).movedim(0, -3)


def _gather_heads(x: Tensor, sharding: Sharding, group: dist.ProcessGroup) -> Tensor:
    """The inverse."""
    lengths = sharding.lengths()
    own = lengths[group.rank()]
    by_rank = sharding.deal(x.movedim(-3, 0), 0)
    received: Tensor = _Exchange.apply(by_rank, lengths, [own] * sharding.ranks, group)
    return received.unflatten(0, (sharding.ranks, own)).movedim((0, 1), (-3, -4)).flatten(-3, -2)


class _Exchange(torch.autograd.Function):
    """Sends sent[r] rows to each rank r, and returns the received[r] rows from each."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.reverse = received, sent, group
        result = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Exchange.apply(gradient, *ctx.reverse), None, None, None
