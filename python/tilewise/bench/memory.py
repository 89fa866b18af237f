"""How much memory a call takes."""

import ctypes
from collections.abc import Callable
from pathlib import Path

import torch


def peak_bytes(call: Callable[[], object], device: str) -> int | None:
    """The most that a call holds beyond what was held before it, its results included.

    On a GPU this is PyTorch's count, which covers tilewise's workspace. On the CPU it is the
    growth of the process, or None where the system cannot tell.
    """
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    try:
        ctypes.CDLL(None).malloc_trim(0)  # Reusing freed pages would not count as growth.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        before = _read_bytes("/proc/self/status", "VmHWM")
    except (OSError, AttributeError, KeyError):
        call()
        return None
    _results = call()
    return max(0, _read_bytes("/proc/self/status", "VmHWM") - before)


def free_bytes(device: str) -> int:
    if device == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]
    return _read_bytes("/proc/meminfo", "MemAvailable")


def _read_bytes(path: str, field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path(path).read_text().splitlines())
    return 1024 * int(fields[field].split()[0])
