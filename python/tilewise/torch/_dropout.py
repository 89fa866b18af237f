"""Dropout's state as a tensor on the device, whose draw graphs and compilers can replay."""

import numbers
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config as compiler_config
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import checkpoint

from tilewise._options import Options

_INTEGERS: Any = (int, torch.SymInt, numbers.Integral)
_RATE = Options._fields.index("dropout_p")
_SEED = Options._fields.index("dropout_seed")


def with_state(settings: Any, q: Tensor, draws: bool = True) -> tuple[Any, ...]:
    """Any row that begins with the options, with a tensor for its seed if it has or needs one."""
    seed = settings[_SEED]
    if seed is None and draws and settings[_RATE]:
        seed = draw_state(q)
    elif isinstance(seed, _INTEGERS):
        seed = _filled((2,), seed, q)
    elif isinstance(seed, tuple):
        seed = torch.cat([_filled((1,), x, q) for x in seed])
    return *settings[:_SEED], seed, *settings[_SEED + 1 :]


def _filled(shape: tuple[int], bits: Any, q: Tensor) -> Tensor:
    if not isinstance(bits, _INTEGERS) or bits >= 2**64 or bits < -(2**63):
        raise TypeError(f"attention: dropout_seed must be an integer of 64 bits, but is {bits!r}.")
    signed = int(bits) - 2**64 if bits >= 2**63 else bits
    return torch.full(shape, signed, dtype=torch.int64, device=q.device)


def draw_state(q: Tensor) -> Tensor:
    if is_dynamo_compiling() and compiler_config.activation_memory_budget < 1:
        # The compiler may then draw again in the backward. Only a checkpoint's draws are replayed,
        # and only if they are not randint, which Inductor replaces with a draw of its own.
        state = q.new_empty(2, dtype=torch.int64)
        return checkpoint(lambda x: torch.ops.aten.random.default(x), state, use_reentrant=False)
    return torch.randint(2**62, (2,), device=q.device)  # The binding's draw_seed follows this.
