"""The binding, for calls that need neither autograd nor the dispatcher."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewise import _core

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 11):
    raise ImportError(f"tilewise needs PyTorch 2.11 or later, but found {torch.__version__}.")

LIBRARY = _core.Torch(torch)


class Saved(NamedTuple):
    """What the backward needs of the forward."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor
    lse_residual: Tensor | None = None
