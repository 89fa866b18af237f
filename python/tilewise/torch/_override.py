"""Sends a program's own scaled_dot_product_attention calls to tilewise.

The kernel is registered for the aten operator itself. It therefore gets the calls from every thread
and every module, however they imported the function, and whichever back end PyTorch would choose.
"""

import functools
from typing import Any

import torch
import torch.nn.attention
from torch import Tensor

from tilewise.torch._routing import autocast
from tilewise.torch._sdpa import scaled_dot_product_attention

_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
# Like PyTorch's own, the kernel is a composite: it runs before autograd and torch.func.
_KEYS = ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "FuncTorchDynamicLayerFrontMode")
_GPU_TYPES = (torch.bfloat16, torch.float16, torch.float32)
_MAX_HEAD_DIM = 512


class Override:
    """In force from its creation until `remove`, or the end of its `with` block. They may nest."""

    _library: Any = None
    _count = 0

    def __init__(self) -> None:
        if Override._count == 0:
            Override._library = torch.library.Library("aten", "IMPL")
            for key in _KEYS:
                Override._library.impl(_OPERATOR, _kernel, key)
        Override._count += 1
        self._active = True

    def remove(self) -> None:
        if self._active:
            self._active = False
            Override._count -= 1
            if Override._count == 0:
                Override._library._destroy()

    def __enter__(self) -> "Override":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def override_sdpa() -> Override:
    """Make PyTorch's scaled_dot_product_attention run tilewise, in the whole process.

    Call it, or use it in a `with` statement. Types, head sizes and GPUs that tilewise has no kernel
    for stay with PyTorch.
    """
    return Override()


def _kernel(q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **keywords: Any) -> Any:
    q, k, v = autocast(q, k, v)  # Under torch.func, it has not yet run.
    fits = not q.is_nested and 0 < q.shape[-1] <= _MAX_HEAD_DIM and 0 < v.shape[-1] <= _MAX_HEAD_DIM
    if fits and (not q.is_cuda or (q.dtype in _GPU_TYPES and _has_kernels(q.device))):
        return scaled_dot_product_attention(q, k, v, *arguments, **keywords)
    return _OPERATOR.decompose(q, k, v, *arguments, **keywords)


@functools.cache
def _has_kernels(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


torch.nn.attention.register_flash_attention_impl("tilewise", register_fn=override_sdpa)
