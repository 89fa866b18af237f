"""Exact attention that never writes the N x N matrix, on NVIDIA GPUs and CPUs."""

import importlib
from types import ModuleType

from tilewise._api import attention, attention_backward, merge
from tilewise._core import check_device_errors

__all__ = ["attention", "attention_backward", "check_device_errors", "merge"]

_NEED_TORCH = ("distributed", "flash_attn", "flash_attn_interface", "torch", "transformers")


def __getattr__(name: str) -> ModuleType:
    if name in _NEED_TORCH:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
