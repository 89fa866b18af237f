"""The ring's plan: which blocks of the score matrix a rank computes, and which keys it needs."""

import bisect
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tilewise._options import Options
from tilewise.distributed._sharding import Sharding


class Rule(NamedTuple):
    """Which keys a query sees, in the whole sequence."""

    left: int
    right: int
    chunk: int
    documents: tuple[int, ...]  # Where each starts, and where the last ends.
    needs_positions: bool  # Even where every key is visible.

    @classmethod
    def of(cls, options: Options, tokens: int, documents: tuple[int, ...] | None) -> "Rule":
        left, right = options.window_left, 0 if options.causal else options.window_right
        return cls(
            tokens if left is None else left,
            tokens if right is None else right,
            options.chunk,
            documents or (0, tokens),
            options.dropout_p > 0 or options.alibi_slopes is not None,
        )

    def document_at(self, token: int) -> range:
        """The tokens before the first document and after the last are in an empty one."""
        after = bisect.bisect_right(self.documents, token)
        if 0 < after < len(self.documents):
            return range(self.documents[after - 1], self.documents[after])
        return range(token, token)

    def keys_of(self, query: int) -> range:
        return self._reach(query, self.left, self.right)

    def queries_of(self, key: int) -> range:
        return self._reach(key, self.right, self.left)

    def _reach(self, token: int, before: int, after: int) -> range:
        document = self.document_at(token)
        seen = _overlap(range(token - before, token + after + 1), document)
        if self.chunk:
            first = token - (token - document.start) % self.chunk
            seen = _overlap(seen, range(first, first + self.chunk))
        return seen


class Block(NamedTuple):
    """One call of the kernel."""

    queries: range  # Rows of this rank's shard.
    keys: range  # Rows of their owner's shard.
    first_query: int  # The same rows' places in the whole sequence.
    first_key: int
    origin: int  # Where the document starts, from which masks and dropout count positions.
    plain: bool = False  # Every query sees every key, and positions do not matter.

    @property
    def diagonal(self) -> bool:
        """Each query is in exactly one such block."""
        return self.first_query == self.first_key


class Step(NamedTuple):
    """A rank attends to the keys of `source`, and `target` attends to that rank's."""

    blocks: tuple[Block, ...]
    source: int
    borrowed: range  # The rows of the source's shard that the blocks read.
    target: int
    lent: range


@functools.lru_cache(maxsize=16)
def schedule(sharding: Sharding, rule: Rule, rank: int) -> tuple[Step, ...]:
    """The rank's own keys first, and then those of the other ranks, from the nearest outwards.

    Keys come straight from their owner, rather than being handed round, so rows that are out of a
    rank's reach never travel to it.
    """
    ranks = sharding.ranks
    own = sorted(_blocks(sharding, rule, rank, rank), key=lambda block: not block.diagonal)
    steps = [Step(tuple(own), rank, range(0), rank, range(0))]
    for shift in sorted(range(1, ranks), key=lambda shift: min(shift, ranks - shift)):
        source, target = (rank - shift) % ranks, (rank + shift) % ranks
        blocks = _join(_blocks(sharding, rule, rank, source))
        lent = _key_rows(_blocks(sharding, rule, target, rank))
        steps.append(Step(tuple(blocks), source, _key_rows(blocks), target, lent))
    return tuple(steps)


def _blocks(sharding: Sharding, rule: Rule, rank: int, source: int) -> list[Block]:
    blocks = []
    pairs = itertools.product(_placed_pieces(sharding, rank), _placed_pieces(sharding, source))
    for (query_piece, query_shift), (key_piece, key_shift) in pairs:
        for queries, keys in _visible_parts(rule, query_piece, key_piece):
            sees_all = (
                rule.keys_of(queries[-1]).start <= keys.start
                and rule.keys_of(queries[0]).stop >= keys.stop
            )
            blocks.append(
                Block(
                    shifted(queries, query_shift),
                    shifted(keys, key_shift),
                    queries.start,
                    keys.start,
                    rule.document_at(queries.start).start,
                    sees_all and not rule.needs_positions,
                )
            )
    return blocks


def _placed_pieces(sharding: Sharding, rank: int) -> Iterator[tuple[range, int]]:
    """Each piece, with what turns its tokens into rows of the shard."""
    row = 0
    for piece in sharding.pieces(rank):
        if piece:
            yield piece, row - piece.start
        row += len(piece)


def _visible_parts(rule: Rule, queries: range, keys: range) -> list[tuple[range, range]]:
    if queries == keys:
        # A call has one position offset, so a document that began earlier needs its own.
        document = rule.document_at(queries.start)
        cut = document.stop - queries.start if document.start < queries.start else 0
        return [(part, part) for part in (queries[:cut], queries[cut:]) if part]
    # Two different pieces share at most one document.
    keys = _overlap(keys, range(rule.keys_of(queries[0]).start, rule.keys_of(queries[-1]).stop))
    if not keys:
        return []
    seeing = range(rule.queries_of(keys[0]).start, rule.queries_of(keys[-1]).stop)
    return [(_overlap(queries, seeing), keys)]


def _join(blocks: list[Block]) -> list[Block]:
    """Plain blocks that lie side by side in memory become one call, with one result to merge."""
    for along, across in (("keys", "queries"), ("queries", "keys")):
        joined: list[Block] = []
        for block in blocks:
            last = joined[-1] if joined else None
            if (
                last is not None
                and last.plain
                and block.plain
                and last.origin == block.origin
                and getattr(last, across) == getattr(block, across)
                and getattr(last, along).stop == getattr(block, along).start
            ):
                joined[-1] = last._replace(
                    queries=range(last.queries.start, block.queries.stop),
                    keys=range(last.keys.start, block.keys.stop),
                )
            else:
                joined.append(block)
        blocks = joined
    return blocks


def _key_rows(blocks: list[Block]) -> range:
    if not blocks:
        return range(0)
    return range(min(b.keys.start for b in blocks), max(b.keys.stop for b in blocks))


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def shifted(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)
