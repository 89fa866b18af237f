"""Which tokens each rank holds."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tilewise.distributed._group import Group, agree, process_group

Layout = Literal["zigzag", "contiguous"]


class Sharding(NamedTuple):
    """A sequence cut into pieces whose lengths differ by at most one.

    In the zigzag layout a rank holds a piece from each end, equally far in. Under a causal mask the
    early piece sees as many fewer keys as the late one sees more, so all ranks have equal work.
    """

    tokens: int
    ranks: int
    layout: Layout

    @classmethod
    def of_lengths(cls, lengths: Sequence[int], layout: Layout) -> "Sharding":
        sharding = cls(sum(lengths), len(lengths), layout)
        if sharding.lengths() != list(lengths):
            raise ValueError(
                f"distributed: the ranks hold {list(lengths)} tokens, but shard() deals "
                f"{sharding.tokens} tokens as {sharding.lengths()} with layout={layout!r}."
            )
        return sharding

    def pieces(self, rank: int) -> list[range]:
        if self.layout == "contiguous":
            count, numbers = self.ranks, [rank]
        elif self.layout == "zigzag":
            count, numbers = 2 * self.ranks, [rank, 2 * self.ranks - 1 - rank]
        else:
            raise ValueError(
                f"distributed: layout must be 'zigzag' or 'contiguous', but is {self.layout!r}."
            )
        return [range(i * self.tokens // count, (i + 1) * self.tokens // count) for i in numbers]

    def lengths(self) -> list[int]:
        return [sum(map(len, self.pieces(rank))) for rank in range(self.ranks)]

    def join(self, shards: Sequence[Tensor], dim: int) -> Tensor:
        """The whole sequence, from every rank's shard."""
        placed: list[tuple[range, Tensor]] = []
        for rank, x in enumerate(shards):
            pieces = self.pieces(rank)
            placed += zip(pieces, x.split([len(piece) for piece in pieces], dim), strict=True)
        return torch.cat([x for _, x in sorted(placed, key=lambda pair: pair[0].start)], dim)

    def deal(self, x: Tensor, dim: int) -> Tensor:
        """Every rank's shard, one after another."""
        dealt = [piece for rank in range(self.ranks) for piece in self.pieces(rank)]
        in_order = sorted(dealt, key=lambda piece: piece.start)
        parts = dict(zip(in_order, x.split([len(piece) for piece in in_order], dim), strict=True))
        return torch.cat([parts[piece] for piece in dealt], dim)


def shard(x: Tensor, group: Group = None, *, dim: int = 1, layout: Layout = "zigzag") -> Tensor:
    """Return this rank's tokens of x, which holds the whole sequence along `dim`."""
    group = process_group(group)
    pieces = Sharding(x.shape[dim], group.size(), layout).pieces(group.rank())
    return torch.cat([x.narrow(dim, piece.start, len(piece)) for piece in pieces], dim)


def unshard(x: Tensor, group: Group = None, *, dim: int = 1, layout: Layout = "zigzag") -> Tensor:
    """Return the whole sequence, on every rank.

    x's gradient is this rank's shard of the result's, as is right when all ranks go on to compute
    the same loss.
    """
    group = process_group(group)
    rows = x.detach().movedim(dim, 0)
    common = {"the other sizes": list(rows.shape[1:]), "the type": x.dtype, "layout": layout}
    lengths = agree(group, x.device, common, len(rows))
    sharding = Sharding.of_lengths(lengths, layout)

    padded = rows.new_zeros(max(lengths), *rows.shape[1:])
    padded[: len(rows)] = rows
    gathered = [torch.empty_like(padded) for _ in lengths]
    dist.all_gather(gathered, padded, group)
    shards = [part[:n].movedim(0, dim) for part, n in zip(gathered, lengths, strict=True)]
    shards[group.rank()] = x
    return sharding.join(shards, dim)
