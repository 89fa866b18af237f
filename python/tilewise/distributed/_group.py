"""Finds the process group, and makes sure that its ranks are making the same call."""

import contextlib
import reprlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

Group = dist.ProcessGroup | DeviceMesh | None


def process_group(group: Group) -> dist.ProcessGroup:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"distributed: the mesh must have one dimension, but its shape is {group.shape}. "
                'Pass the dimension that shares a sequence, as in mesh["context"].'
            )
        return group.get_group()
    if dist.get_rank(group) < 0:
        raise ValueError(f"distributed: rank {dist.get_rank()} is not a member of the group.")
    return group or dist.distributed_c10d._get_default_group()


def agree(
    group: dist.ProcessGroup, device: torch.device, common: Mapping[str, Any], own: Any
) -> list[Any]:
    """Return every rank's `own`. If one is an error, or `common` differs, all ranks raise."""
    calls: list[Any] = [None] * group.size()
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        dist.all_gather_object(calls, (common, own), group)
    for rank, (_, error) in enumerate(calls):
        if isinstance(error, Exception):
            raise type(error)(f"{error} (On rank {rank}.)")
    for name, first in calls[0][0].items():
        for rank, (other, _) in enumerate(calls):
            if other.get(name) != first:
                raise ValueError(
                    f"distributed: all ranks must agree on {name}, but rank 0 has "
                    f"{reprlib.repr(first)} and rank {rank} has {reprlib.repr(other.get(name))}."
                )
    return [own for _, own in calls]
