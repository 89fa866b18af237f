"""Guard bands around every buffer of a call: inputs, results and workspace."""

import contextlib

import torch

from checks import wrapped_allocators

BAND = 1 << 16  # Bytes. More than a tile of the largest head size.
NAN_BYTE = 0xFF


class Guards:
    """Memory whose bytes start as NaN. A stray read spoils the results, and a stray write shows."""

    def __init__(self):
        self.bands, self.inputs = [], []

    def _new(self, like, device, size):
        room = torch.full((size + 2 * BAND,), NAN_BYTE, dtype=torch.uint8, device=device)
        self.bands += [room[:BAND], room[-BAND:]]
        offset = like.storage_offset() + BAND // like.itemsize
        tensor = torch.empty(0, dtype=like.dtype, device=device)
        return room, tensor.set_(room.untyped_storage(), offset, like.shape, like.stride())

    def around(self, x, may_change=False):
        """A copy with the same strides and alignment."""
        if not isinstance(x, torch.Tensor):
            return x
        given = torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())
        room, tensor = self._new(x, x.device, len(given))
        copy = room[BAND:-BAND].copy_(given)
        if not may_change:
            self.inputs.append((copy, given))
        return tensor

    def in_place_of(self, new):
        return self._new(new, new.device, new.nbytes)[1]

    def check(self):
        assert not self.bands or (torch.cat(self.bands) == NAN_BYTE).all(), "a stray write"
        assert all(torch.equal(*pair) for pair in self.inputs), "an input has changed"


@contextlib.contextmanager
def guarded():
    """Within it, all that tilewise allocates has guard bands. They are checked at the end."""
    guards = Guards()
    with wrapped_allocators(guards.in_place_of):
        yield guards
    guards.check()
