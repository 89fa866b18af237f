"""The binding's view of PyTorch, in which every route ends."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewise import _core
from tilewise.torch._dropout import draw_state

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 11):
    raise ImportError(f"tilewise needs PyTorch 2.11 or later, but found {torch.__version__}.")

LIBRARY = _core.Torch(torch, draw_state)


class Saved(NamedTuple):
    """What the backward needs of the forward."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor
    lse_residual: Tensor | None = None
