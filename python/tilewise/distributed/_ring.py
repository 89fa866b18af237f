"""Ring attention: queries stay where they are, and each rank's keys visit the others in turn."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from tilewise._options import LSE_AND_RESIDUAL, Options
from tilewise.distributed._schedule import Block, Step, shifted
from tilewise.torch import _operators
from tilewise.torch._direct import LIBRARY, Saved

Message = tuple[Tensor, int]  # With the rank at the other end.
# Starts the sends and the receives, and returns what to wait for.
Transport = Callable[[list[Message], list[Message]], Sequence[Any]]


def point_to_point(group: dist.ProcessGroup) -> Transport:
    def start(sends: list[Message], receives: list[Message]) -> Sequence[Any]:
        operations = [
            dist.P2POp(operation, x, group=group, group_peer=peer)
            for operation, messages in ((dist.isend, sends), (dist.irecv, receives))
            for x, peer in messages
        ]
        return dist.batch_isend_irecv(operations) if operations else []

    return start


class Ring(NamedTuple):
    """One rank's part. While it computes a step, the next step's keys are on their way."""

    steps: Sequence[Step]
    options: Options  # Of the whole sequence.
    transport: Transport

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Saved:
        partial = _Partial(q, v, self.options)
        keys, first_row = [k, v], 0
        for step, following in zip(self.steps, [*self.steps[1:], _IDLE], strict=True):
            sends, receives = _key_messages(following, k, v)
            transfers = self.transport(sends, receives)
            for block in step.blocks:
                qkv = (_rows(q, block.queries), *_block_keys(keys, block, first_row))
                results = LIBRARY.forward(qkv, self._options_of(block), LSE_AND_RESIDUAL)
                partial.merge(block, *results)
            _wait(transfers)
            keys, first_row = [x for x, _ in receives], following.borrowed.start
        return Saved(q, k, v, *partial.results(q.dtype))

    def backward(self, saved: Saved, grad_out: Tensor) -> list[Any]:
        """The gradients of q, k, v and the sinks. Those of borrowed keys go back to their owner."""
        inputs = (*saved[:3], self.options.sinks)
        totals: list[Any] = [x if x is None else _wide_zeros(x) for x in inputs]
        # Some of the rank's own blocks hide the first transfer, and the others hide the last.
        own, *others = self.steps
        steps = [own._replace(blocks=own.blocks[:1]), *others, own._replace(blocks=own.blocks[1:])]
        keys: list[Tensor] = []
        shares: list[Tensor] = []
        for previous, step, following in zip(
            [_IDLE, *steps[:-1]], steps, [*steps[1:], _IDLE], strict=True
        ):
            sends, receives = _key_messages(following, saved.k, saved.v)
            returned = _buffers((saved.k, saved.v), previous.lent)
            transfers = self.transport(
                sends + [(x, previous.source) for x in shares],
                receives + [(x, previous.target) for x in returned],
            )
            shares = self._differentiate(step, keys, saved, grad_out, totals)
            _wait(transfers)
            for total, share in zip(totals[1:3], returned, strict=False):
                _rows(total, previous.lent).add_(share)
            keys = [x for x, _ in receives]
        return [*(total.to(saved.q.dtype) for total in totals[:3]), totals[3]]

    def _differentiate(
        self, step: Step, keys: list[Tensor], saved: Saved, grad_out: Tensor, totals: list[Any]
    ) -> list[Tensor]:
        """Adds a step's gradients to the totals, and returns those that belong to its source."""
        if not step.borrowed:
            keys, sums = [saved.k, saved.v], totals[1:3]
        else:
            sums = [_wide_zeros(x) for x in keys] if len(step.blocks) > 1 else []
        for block in step.blocks:
            rows = block.queries
            k, v = _block_keys(keys, block, step.borrowed.start)
            lse, residual = (x[..., rows.start : rows.stop] for x in saved[4:])  # type: ignore[index]
            part = Saved(_rows(saved.q, rows), k, v, _rows(saved.out, rows), lse, residual)
            grad_q, *grad_keys, grad_sinks = LIBRARY.backward(
                (*part, _rows(grad_out, rows), None), self._options_of(block), (True,)
            )
            _rows(totals[0], rows).add_(grad_q)
            if grad_sinks is not None:
                totals[3] += grad_sinks
            if not sums:
                return grad_keys
            for total, share in zip(
                _block_keys(sums, block, step.borrowed.start), grad_keys, strict=True
            ):
                total.add_(share)
        return [x.to(saved.k.dtype) for x in sums] if step.borrowed else []

    def _options_of(self, block: Block) -> Options:
        options = self.options._replace(
            align="top_left",
            query_offset=block.first_query - block.origin,
            key_offset=block.first_key - block.origin,
            sinks=self.options.sinks if block.diagonal else None,
        )
        if block.plain:
            options = options._replace(causal=False, window_left=None, window_right=None, chunk=0)
        if (offsets := options.cu_seqlens_q) is None:
            return options
        # The documents outside the block become empty, so each keeps the index that dropout sees.
        return options._replace(
            cu_seqlens_q=(offsets - block.first_query).clamp_(0, len(block.queries)),
            cu_seqlens_k=(offsets - block.first_key).clamp_(0, len(block.keys)),
        )


class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ring: Ring, q: Tensor, k: Tensor, v: Tensor, _sinks: Tensor | None
    ) -> Tensor:
        saved = ring.forward(q, k, v)
        ctx.ring = ring
        ctx.save_for_backward(*saved)
        return saved.out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> Any:
        return None, *ctx.ring.backward(Saved(*ctx.saved_tensors), grad_out)


class _Partial:
    """The result over the keys so far: out in float32, and the log-sum-exp in float64."""

    def __init__(self, q: Tensor, v: Tensor, options: Options) -> None:
        lse = _operators.new_statistic(q, options)
        self.out = lse.new_empty(*q.shape[:-1], v.shape[-1])
        self.lse = lse.double()

    def merge(self, block: Block, out: Tensor, lse: Tensor, residual: Tensor) -> None:
        rows = block.queries
        total_out, total_lse = _rows(self.out, rows), self.lse[..., rows.start : rows.stop]
        lse = lse.double() + residual
        if block.diagonal:  # It comes first.
            total_out.copy_(out)
            total_lse.copy_(lse)
            return
        # A query of such a block has already seen itself, so its total is not empty.
        share = (lse - total_lse).to(self.out.dtype).sigmoid_()
        total_out.lerp_(out.to(self.out.dtype), share.mT.unsqueeze(-1))
        torch.logaddexp(total_lse, lse, out=total_lse)

    def results(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        lse = self.lse.to(self.out.dtype)
        return self.out.to(dtype), lse, (self.lse - lse).nan_to_num(0).to(lse.dtype)


_IDLE = Step((), 0, range(0), 0, range(0))


def _key_messages(step: Step, k: Tensor, v: Tensor) -> tuple[list[Message], list[Message]]:
    sends = [(_rows(x, step.lent).contiguous(), step.target) for x in (k, v) if step.lent]
    return sends, [(x, step.source) for x in _buffers((k, v), step.borrowed)]


def _buffers(like: Sequence[Tensor], rows: range) -> list[Tensor]:
    return [x.new_empty(*x.shape[:-3], len(rows), *x.shape[-2:]) for x in like if rows]


def _block_keys(tensors: Sequence[Tensor], block: Block, first_row: int) -> list[Tensor]:
    return [_rows(x, shifted(block.keys, -first_row)) for x in tensors]


def _rows(x: Tensor, rows: range) -> Tensor:
    return x.narrow(-3, rows.start, len(rows))


def _wide_zeros(x: Tensor) -> Tensor:
    return x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32))


def _wait(transfers: Sequence[Any]) -> None:
    for transfer in transfers:
        transfer.wait()
